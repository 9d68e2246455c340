"""The machine code for each AMD chip is what the kernels mean.

It takes the kernels that the tests have planned from the simulator's cache, so `make test-amd`
runs it after them.
"""

import itertools
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.simulator.rocm import rocm_path

from . import models
from .chips import CHIPS
from .compilers import compile_for, read_code
from .sources import kernels_in, planned_kernels

WIDE_LOAD = r"global_load_(dwordx4|b128)"
ELEMENT_BYTES = {"Fp8": 1, "Half": 2, "BFloat": 2}
FUNCTIONS = (
    "decode prefill project_rows project_batch summarise_logits sample indexer_logits markov_step "
    "monokernel"
)
KERNELS_A_COMPILE = 100


@pytest.fixture(scope="module")
def benchmarked(pytestconfig):
    if not pytestconfig.getoption("--amd"):
        pytest.skip("it takes minutes, and follows the other tests: make test-amd")
    with tempfile.TemporaryDirectory() as folder:
        paths = models.of_benchmarks(Path(folder))
        return planned_kernels(paths, Path(folder, "cache"))


@pytest.fixture(scope="module")
def simulated(benchmarked):
    """Their headers tell the wave size, and those of older builds are left out."""
    kernels = kernels_in(rocm_path() / "cache")
    headers = {chip: {kernel.headers for kernel in benchmarked[chip]} for chip in CHIPS}
    return {chip: {k for k in kernels if k.headers in headers[chip]} for chip in CHIPS}


def compile_together(chip, kernels, disassembles):
    source = kernels[0].headers + "".join(k.definition(f"k{n}") for n, k in enumerate(kernels))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compile_for(chip.name, source))
        codes = read_code(file.name, disassembles)
    return [(chip, kernel, codes[f"k{n}"]) for n, kernel in enumerate(kernels)]


def faults_in(kernels, faults, disassembles):
    assert all({k.function for k in each} >= set(FUNCTIONS.split()) for each in kernels.values())
    assert any("Splits<" in kernel.body for each in kernels.values() for kernel in each)
    jobs = []
    for chip, of_chip in kernels.items():
        print(f"{chip.name}: {len(of_chip)} kernels")
        for _, group in itertools.groupby(sorted(of_chip), lambda kernel: kernel.headers):
            while some := list(itertools.islice(group, KERNELS_A_COMPILE)):
                jobs.append((chip, some))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = pool.map(lambda job: compile_together(*job, disassembles), jobs)
        return "\n".join(
            f"{chip.name}: {fault} in {kernel.body[:300]}"
            for chip, kernel, code in itertools.chain.from_iterable(compiled)
            for fault in faults(chip, kernel, code)
        )


def fewest_instructions(kernel, wave):
    """Of 16-byte loads and of matrix products, from the template's arguments."""
    numbers = [int(number) for number in re.findall(r"\b\d+\b", kernel.body)]
    if kernel.function in ("decode", "prefill"):
        size, stored = numbers[2], kernel.body.split(", ")[1]
        key_loads = size * ELEMENT_BYTES[stored] // wave  # of a tile: before the loop, and in it
        return (2 * key_loads if kernel.function == "decode" else 2), (size + min(size, 128)) // 16
    if kernel.function == "project_rows":
        pairs, _, depth = numbers[-3:]
        return 2 * pairs * depth, 0
    if kernel.function == "project_batch":
        return numbers[-1], numbers[-1]
    others = {
        "summarise_logits": (2, 0),
        "sample": (8, 0),
        "monokernel": (8, 8),
        "indexer_logits": (2, 8),
        "markov_step": (1, 0),
    }
    return others.get(kernel.function, (0, 0))


def most_scratch_bytes(chip, kernel):
    """As docs/gpus.md lists them."""
    if kernel.function == "monokernel":  # it is timed before it is used
        return 128
    if chip.wave == 64 or not re.match("decode|prefill|indexer_logits", kernel.function):
        return 0
    arguments = kernel.body.split(", ")
    if kernel.function == "indexer_logits":
        return 384 if arguments[2] == "float" else 0
    head_size = int(arguments[7])
    if arguments[1] == "float" or head_size > 256:
        return 384
    if kernel.function != "prefill":
        return 0
    return 128 if head_size <= 128 else 192


def faults_at_any_size(chip, kernel, code):
    if code.shared_bytes > chip.shared_bytes:
        yield f"{code.shared_bytes} bytes of shared memory"
    if code.scratch_bytes > most_scratch_bytes(chip, kernel):
        yield f"{code.scratch_bytes} bytes spilled"


def faults_at_real_sizes(chip, kernel, code):
    yield from faults_at_any_size(chip, kernel, code)
    if code.count("s_swappc"):
        yield "a call that was not inlined"
    loads, products = fewest_instructions(kernel, chip.wave)
    if code.count(WIDE_LOAD) < loads:
        yield f"{code.count(WIDE_LOAD)} wide loads, not {loads}"
    if code.count(chip.matrix_instruction) < products:
        yield f"{code.count(chip.matrix_instruction)} matrix instructions, not {products}"
    if kernel.function in ("decode", "prefill", "project_batch") and code.count("flat_load"):
        yield "flat loads"


def test_the_benchmarks_kernels_have_the_loads_and_products_that_were_meant(benchmarked):
    if found := faults_in(benchmarked, faults_at_real_sizes, disassembles=True):
        pytest.fail(found, pytrace=False)


def test_the_tests_kernels_fit_the_chips(simulated):
    if found := faults_in(simulated, faults_at_any_size, disassembles=False):
        pytest.fail(found, pytrace=False)
