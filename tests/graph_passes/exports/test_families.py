"""A tiny model of each family, against itself under stock ONNX Runtime.

`python -m benchmarks.families` takes every family through every exporter; these are a sample.
"""

import functools

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from fixtures import exports
from fixtures.families import DESIGNED_FOR, OTHERS
from tests.simulator.trace import tracing

_CORE = [family for family in DESIGNED_FOR if family != "tiny"]
_GENAI = ("mistral", "qwen3", "gemma2", "phi3", "phi3-longrope", "olmo", "phi2", "granite")
EXPORTS = [
    *(("optimum", family) for family in (*_CORE, *OTHERS) if family != "starcoder2"),
    *(("genai-fp32", family) for family in _GENAI),
    ("genai-int4", "qwen3"),
    ("optimum-fp16", "qwen2"),
    ("dynamo18", "gemma2"),
    ("dynamo23", "gpt2"),
    ("dynamo23", "phi3-longrope"),
]
# Between them, every kind of norm, position, gate and residual.
ON_GPU = [
    *(("optimum", family) for family in ("gemma3", "gpt-neox", "opt", "olmo")),
    ("genai-fp32", "phi3-longrope"),
    ("dynamo18", "gemma2"),
    ("optimum-fp16", "qwen2"),
]
WITH_OTHER_NODES = ("bloom", "gpt-oss")  # ALiBi, and experts that are spelled out


@pytest.fixture(scope="session")
def rewritten(tmp_path_factory):
    assert exports.export_all(EXPORTS) == {}

    @functools.cache
    def rewrite(exporter, family):
        folder = tmp_path_factory.mktemp(family)
        report = kvfuse.rewrite(exports.export(exporter, family), folder)
        assert (report.fused_layers, report.layers, report.declined) == (2, 2, [])
        return folder

    return rewrite


def _assert_matches(exporter, family, folder, device):
    result = kvfuse.verify(exports.export(exporter, family), folder, device)
    assert result.passed, str(result)
    assert not result.skipped
    assert result.worst() < (0.01 if exporter.endswith(("int4", "fp16")) else 1e-4)


@pytest.mark.parametrize(("exporter", "family"), EXPORTS)
def test_every_layer_fuses_to_the_originals_logits(rewritten, exporter, family):
    folder = rewritten(exporter, family)
    _assert_matches(exporter, family, folder, "cpu")
    if family not in WITH_OTHER_NODES:
        assert {node.domain for node in ir.load(folder / "model.onnx").graph} == {"ai.kvfuse"}


@pytest.mark.parametrize(("exporter", "family"), ON_GPU)
def test_the_gpu_runs_the_whole_model(rewritten, exporter, family):
    folder = rewritten(exporter, family)
    assert kvfuse.cpu_nodes(kvfuse.session(folder, "gpu:0")) == {}
    _assert_matches(exporter, family, folder, "gpu:0")


@pytest.mark.simulator
@pytest.mark.parametrize("family", ["gpt-neox", "opt", "olmo"])
def test_biases_clipping_and_activations_launch_no_kernel(rewritten, family):
    session = kvfuse.session(rewritten("optimum", family), "gpu:0")
    cache = kvfuse.KVCache(session, capacity=16)
    cache.step(np.array([[3, 4, 5]]))
    with tracing() as trace:
        cache.step(np.array([[6]]))
    kernels = {name.rpartition("_")[0] for name in trace.details("launch", "replayed")}
    assert {"project_rows", "decode"} <= kernels
    assert not kernels & {"append", "pointwise", "normalise"}
