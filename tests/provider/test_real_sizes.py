"""Layers of the benchmarks' sizes. On a large GPU they take other kernels than tiny ones do."""

import dataclasses

import pytest

import kvfuse
from fixtures.seeded import SHAPES, write_llama


@pytest.mark.parametrize(
    ("shape", "layers", "exported", "converted", "bits"),
    [
        ("smollm2-135m", 3, "fp16", None, 0),
        ("smollm2-135m", 3, "fp32", "fp16", 0),
        ("smollm2-135m", 3, "fp32", "bf16", 0),
        ("llama-3.2-1b", 2, "fp16", None, 0),
        ("llama-3.1-8b", 1, "fp32", "fp16", 0),
        ("llama-3.1-8b", 1, "fp16", None, 4),
    ],
)
def test_logits_match_the_originals(
    pytestconfig, tmp_path, shape, layers, exported, converted, bits
):
    if not pytestconfig.getoption("--gpu"):
        pytest.skip("the simulator would take minutes; run it with --gpu")
    sizes = dataclasses.replace(SHAPES[shape], layers=layers, vocabulary=8192, positions=1024)
    original = write_llama(tmp_path / "original", sizes, exported, bits=bits)
    kvfuse.rewrite(original, tmp_path / "rewritten", converted)
    result = kvfuse.verify(original, tmp_path / "rewritten", "gpu", prompt_tokens=520)
    assert result.passed, str(result)
