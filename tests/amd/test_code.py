"""The machine code for each AMD chip, at the benchmarks' sizes, is what the kernels mean.

`--exhaustive` compiles every kernel of more models.
"""

import itertools
import re
import tempfile
from pathlib import Path

import pytest

from tests.ops import catalogue
from tests.provider.decoders import DECODERS

from . import models
from .chips import CHIPS
from .compilers import compile_for, read_code
from .sources import planned_kernels

pytestmark = pytest.mark.simulator  # with --gpu, the kernels are run instead

WIDE_LOAD = r"global_load_(dwordx4|b128)"
# Kernels outside a decode step may spill a little. So may the monokernel, which is timed first.
MOST_SCRATCH_BYTES = {"prefill": 128, "monokernel": 128}
ELEMENT_BYTES = {"Fp8": 1, "Half": 2, "BFloat": 2}

FUNCTIONS = (
    "decode prefill project_rows project_batch summarise_logits sample indexer_logits markov_step"
)
ATTENTION = r"decode|prefill"
PROJECTIONS = r"project_rows|project_batch.*, 1, \d+>\(p\)|project_batch.*CacheEpilogue"
MANY_ROWS = r"project_batch.*, 32, \d+>\(p\)"


def chosen_models(folder, exhaustive):
    """Each model, a pattern for the kernels to take of it, and whether its sizes are real."""
    folders = (folder / str(number) for number in itertools.count())
    sparse = [(path, "", True) for path in models.sparse(next(folders))]
    if not exhaustive:
        small = models.one_layer(next(folders), "llama-3.2-1b")
        large = models.one_layer(next(folders), "llama-3.1-8b", bits=4, kv_cache="fp8")
        tiny = models.one_layer(next(folders), "smollm2-135m", vocabulary=1 << 14)
        return [
            (tiny, "monokernel", True),
            (small, f"{ATTENTION}|{PROJECTIONS}|summarise|sample|locate", True),
            (large, f"{ATTENTION}|{PROJECTIONS}|{MANY_ROWS}", True),
            (models.PLAIN.rewritten, "decode", True),
            (models.PAGED.rewritten, "decode|append", True),
            *sparse,
        ]
    forms = [{}, {"dtype": "bf16"}, {"bits": 4, "kv_cache": "fp8"}]
    shapes = ["smollm2-135m", "llama-3.2-1b", "llama-3.1-8b"]
    real = [
        models.one_layer(next(folders), shape, vocabulary=1 << 14, **form)
        for shape, form in itertools.product(shapes, forms)
    ]
    real += [model.rewritten for model in (models.PLAIN, models.MASKED, models.PAGED)]
    others = [getattr(catalogue, name) for name in dir(catalogue) if name.isupper()]
    others += DECODERS.values()
    unreal = [(model.rewritten, "", False) for model in others]
    return [*unreal, *((path, "", True) for path in real), *sparse]


@pytest.fixture(scope="module")
def kernels(exhaustive):
    """For each chip, its kernels, and whether the sizes of each are real."""
    with tempfile.TemporaryDirectory() as folder:
        chosen = chosen_models(Path(folder), exhaustive)
        planned = planned_kernels([path for path, *_ in chosen], Path(folder, "cache"))
    return {
        chip: {
            kernel: is_real
            for (_, pattern, is_real), of_model in zip(chosen, planned[chip], strict=True)
            for kernel in of_model
            if re.match(pattern, kernel.body)
        }
        for chip in CHIPS
    }


def fewest_instructions(kernel, wave):
    """Of 16-byte loads and of matrix products, from the template's arguments."""
    numbers = [int(number) for number in re.findall(r"\b\d+\b", kernel.body)]
    if kernel.function in ("decode", "prefill"):
        size, stored = numbers[2], kernel.body.split(", ")[1]
        key_loads = size * ELEMENT_BYTES[stored] // wave  # of a tile: before the loop, and in it
        return (2 * key_loads if kernel.function == "decode" else 2), 2 * size // 16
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


def faults(chip, kernel, code, is_real):
    if code.shared_bytes > chip.shared_bytes:
        yield f"{code.shared_bytes} bytes of shared memory"
    if not is_real:
        return
    if code.scratch_bytes > MOST_SCRATCH_BYTES.get(kernel.function, 0):
        yield f"{code.scratch_bytes} bytes spilled"
    if code.count("s_swappc"):
        yield "a call that was not inlined"
    loads, products = fewest_instructions(kernel, chip.wave)
    if code.count(WIDE_LOAD) < loads:
        yield f"{code.count(WIDE_LOAD)} wide loads, not {loads}"
    if code.count(chip.matrix_instruction) < products:
        yield f"{code.count(chip.matrix_instruction)} matrix instructions, not {products}"
    if kernel.function in ("decode", "prefill", "project_batch") and code.count("flat_load"):
        yield "flat loads"


# One test, so that parallel workers do not each build the models.
def test_no_spills_and_the_loads_and_products_that_were_meant(kernels, tmp_path):
    found = []
    for chip, of_chip in kernels.items():
        assert {kernel.function for kernel in of_chip} >= set(FUNCTIONS.split())
        for headers in {kernel.headers for kernel in of_chip}:
            named = {f"k{n}": k for n, k in enumerate(of_chip) if k.headers == headers}
            source = headers + "".join(kernel.definition(name) for name, kernel in named.items())
            (tmp_path / "code").write_bytes(compile_for(chip.name, source))
            codes = read_code(tmp_path / "code")
            found += [
                f"{chip.name}: {fault} in {kernel.body[:300]}"
                for name, kernel in named.items()
                for fault in faults(chip, kernel, codes[name], of_chip[kernel])
            ]
        print(f"{chip.name}: {len(of_chip)} kernels")
    assert not found, "\n".join(found)
