"""The machine code for each AMD chip is what the kernels mean, and NVIDIA's others compile.

It takes the kernels that the tests have planned from the simulator's cache, so `make test-amd`
runs it after them. With --exhaustive, nothing is sampled.
"""

import itertools
import os
import re
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.simulator.rocm import rocm_path

from . import models
from .chips import CHIPS, NVIDIA_CHIPS
from .compilers import read_code, with_nvrtc, with_rocm_6, with_rocm_7
from .sources import kernels_in, planned_kernels
from .waits import FAULTS_OF_WAITS, missing_waits

WIDE_LOAD = r"global_load_(dwordx4|b128)"
ELEMENT_BYTES = {"Fp8": 1, "Half": 2, "BFloat": 2}
FUNCTIONS = (
    "summarise_requests sample_requests "
    "decode prefill project_rows project_batch summarise_logits sample indexer_logits markov_step "
    "latent_attention project_heads "
    "monokernel project_one project_staged project_choices project_staged_groups mix_choices"
)
STREAMED = ("project_one", "project_batch", "project_choices", "mix_choices")
STAGED = ("project_staged", "project_staged_groups")
KERNELS_A_COMPILE = 100


@pytest.fixture(scope="module")
def planned(pytestconfig):
    """The benchmarks' kernels, for AMD's chips and for NVIDIA's."""
    if not pytestconfig.getoption("--amd"):
        pytest.skip("it takes minutes, and follows the other tests: make test-amd")
    with tempfile.TemporaryDirectory() as folder:
        paths = models.of_benchmarks(Path(folder))
        return [
            planned_kernels(paths, chips, Path(folder, "cache")) for chips in (CHIPS, NVIDIA_CHIPS)
        ]


@pytest.fixture(scope="module")
def benchmarked(planned):
    return planned[0]


@pytest.fixture(scope="module")
def simulated(benchmarked, exhaustive):
    """Each goes to one of the chips of its wave size, which a hash of its text chooses.

    Their headers tell the wave size, and those of older builds are left out.
    """
    dealt = {chip: set() for chip in CHIPS}
    headers = {chip: {kernel.headers for kernel in benchmarked[chip]} for chip in CHIPS}
    for kernel in kernels_in(rocm_path() / "cache"):
        chips = [chip for chip in CHIPS if kernel.headers in headers[chip]]
        for turn, chip in enumerate(chips):
            if exhaustive or turn == zlib.crc32(kernel.body.encode()) % len(chips):
                dealt[chip].add(kernel)
    return dealt


def sample_of(kernels, exhaustive):
    """For each chip one form of every kernel function, and another than the other chips get."""
    sample = {}
    for turn, (chip, of_chip) in enumerate(kernels.items()):
        by_function = {}
        for kernel in sorted(of_chip):
            by_function.setdefault(kernel.function, []).append(kernel)
        sample[chip] = {forms[turn * len(forms) // len(kernels)] for forms in by_function.values()}
    return kernels if exhaustive else sample


def in_parallel(kernels, work):
    """`work(chip, some, source)` gets a chip's kernels in batches, named k0, k1 and so on."""
    assert {k.function for each in kernels.values() for k in each} >= set(FUNCTIONS.split())
    jobs = []
    for chip, of_chip in kernels.items():
        print(f"{chip.name}: {len(of_chip)} kernels")
        for headers, group in itertools.groupby(sorted(of_chip), lambda kernel: kernel.headers):
            while some := list(itertools.islice(group, KERNELS_A_COMPILE)):
                source = headers + "".join(k.definition(f"k{n}") for n, k in enumerate(some))
                jobs.append((chip, some, source.encode()))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda job: work(*job), jobs))


def assert_no_faults(kernels, compiler, faults, disassembles=True):
    def faults_in(chip, some, source):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(compiler(chip.name, source))
            codes = read_code(file.name, disassembles)
        return [
            f"{chip.name}: {fault} in {kernel.body[:300]}"
            for n, kernel in enumerate(some)
            for fault in faults(chip, kernel, codes[f"k{n}"])
        ]

    if found := "\n".join(itertools.chain.from_iterable(in_parallel(kernels, faults_in))):
        pytest.fail(found, pytrace=False)


def has_merging_projection(kernels):
    return any("Splits<" in kernel.body for each in kernels.values() for kernel in each)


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
    if kernel.function in STREAMED:
        pieces = int(re.search(r"StreamShape<.*?(\d+)>", kernel.body)[1])
        return pieces, pieces
    if kernel.function in STAGED:  # the loads before the loop and in it, and a step's products
        shape = re.search(r"StagedShape<(.*?)>", kernel.body)[1]
        rows, _, tiles, chunks, *_ = map(int, shape.split(","))
        return 4, rows // 16 * tiles * chunks // 2
    others = {
        "summarise_logits": (2, 0),
        "sample": (8, 0),
        "summarise_requests": (4, 0),
        "sample_requests": (8, 0),
        "monokernel": (8, 8),
        "indexer_logits": (2, 8),
        "markov_step": (1, 0),
        "attend_shared": (16, 32),
        "latent_attention": (3, 17),
        "project_heads": (2, 8),
    }
    return others.get(kernel.function, (0, 0))


def most_scratch_bytes(chip, kernel):
    """As docs/gpus.md lists them."""
    if kernel.function == "monokernel":
        return 384
    if chip.wave == 64 or not re.match("decode|prefill|indexer_logits", kernel.function):
        return 0
    arguments = kernel.body.split(", ")
    if kernel.function == "indexer_logits":
        return 512 if int(arguments[4]) > 32 else 384 if arguments[2] == "float" else 0
    head_size = int(arguments[8])
    return 384 if arguments[1] == "float" or head_size > 256 else 0


def faults_at_any_size(chip, kernel, code):
    if code.shared_bytes > chip.shared_bytes:
        yield f"{code.shared_bytes} bytes of shared memory"
    if code.scratch_bytes > most_scratch_bytes(chip, kernel):
        yield f"{code.scratch_bytes} bytes spilled"


def faults_at_real_sizes(chip, kernel, code):
    yield from faults_at_any_size(chip, kernel, code)
    if chip.wave == 64:
        yield from missing_waits(kernel.function, code.instructions)
    if code.count("s_swappc"):
        yield "a call that was not inlined"
    loads, products = fewest_instructions(kernel, chip.wave)
    if code.count(WIDE_LOAD) < loads:
        yield f"{code.count(WIDE_LOAD)} wide loads, not {loads}"
    if code.count(chip.matrix_instruction) < products:
        yield f"{code.count(chip.matrix_instruction)} matrix instructions, not {products}"
    if kernel.function in ("decode", "prefill", *STREAMED, *STAGED) and code.count("flat_load"):
        yield "flat loads"


def test_the_benchmarks_kernels_have_the_loads_products_and_waits_that_were_meant(benchmarked):
    assert has_merging_projection(benchmarked)
    assert all(
        {k.function for k in each} >= set(FUNCTIONS.split()) for each in benchmarked.values()
    )
    assert_no_faults(benchmarked, with_rocm_6, faults_at_real_sizes)


@pytest.mark.parametrize("compiler", [with_rocm_6, with_rocm_7])
def test_a_monokernel_without_its_waits_would_be_caught(benchmarked, compiler, tmp_path):
    """In some of them, the compiler happens to wait there for a reason of its own."""
    (chip,) = (chip for chip in CHIPS if chip.name == "gfx942")

    def faults_without_waits(kernel):
        source = (kernel.headers + kernel.definition("k0")).replace("s_waitcnt vmcnt(0)", "")
        (tmp_path / "code").write_bytes(compiler(chip.name, source.encode()))
        code = read_code(tmp_path / "code", disassembles=True)["k0"]
        return set(missing_waits(kernel.function, code.instructions))

    kernels = sorted(kernel for kernel in benchmarked[chip] if kernel.function == "monokernel")
    assert any(len(faults_without_waits(kernel)) == 2 for kernel in kernels)


def test_rocm_7_makes_them_too(benchmarked, exhaustive):
    """The kernels are not tuned to it, so what costs only time is listed, and does not fail."""

    def faults(chip, kernel, code):
        for fault in faults_at_real_sizes(chip, kernel, code):
            if "shared memory" in fault or fault in FAULTS_OF_WAITS:
                yield fault
            else:
                print(f"{chip.name}: {fault} in {kernel.function}")

    assert_no_faults(sample_of(benchmarked, exhaustive), with_rocm_7, faults)


def test_they_compile_for_nvidias_other_chips(planned, exhaustive):
    def compiles(chip, some, source):
        code = with_nvrtc(chip.name, source)
        return code.startswith(b"\x7fELF") and all(
            b".text.k%d\0" % n in code for n in range(len(some))
        )

    assert all(in_parallel(sample_of(planned[1], exhaustive), compiles))


def test_the_tests_kernels_fit_the_chips(simulated):
    assert has_merging_projection(simulated)
    assert_no_faults(simulated, with_rocm_6, faults_at_any_size, disassembles=False)
