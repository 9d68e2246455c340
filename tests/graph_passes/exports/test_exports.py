"""A tiny Llama from each real exporter, against itself under stock ONNX Runtime."""

import functools

import onnx_ir as ir
import pytest

import kvfuse
from fixtures.exports import CONCAT_EXPORTERS, EXPORTERS, export

CONVERSIONS = [("optimum", "fp16"), ("dynamo23", "bf16"), ("genai-fp32", "bf16")]
VARIANTS = [*((exporter, None) for exporter in EXPORTERS), *CONVERSIONS]
FLOAT32 = (*CONCAT_EXPORTERS, "genai-fp32")
STAGES = ("prompt", "decode", "second turn", "padded batch", "far position")
MODES = ("copying", "in place", "no library")


@pytest.fixture(scope="session")
def rewritten(tmp_path_factory):
    @functools.cache
    def rewrite(exporter, dtype):
        folder = tmp_path_factory.mktemp(exporter)
        report = kvfuse.rewrite(export(exporter), folder, dtype)
        assert (report.fused_layers, report.layers, report.declined) == (2, 2, [])
        return folder

    return rewrite


@pytest.mark.parametrize(("exporter", "dtype"), VARIANTS)
def test_logits_match_the_originals(rewritten, exporter, dtype, device):
    result = kvfuse.verify(export(exporter), rewritten(exporter, dtype), device)
    assert result.passed, str(result)
    ran = {(check.mode, check.stage) for check in result.checks}
    modes = (*MODES, "unrounded") if exporter == "genai-int4-cpu" else MODES
    assert ran == {(mode, stage) for mode in modes for stage in STAGES}
    if exporter in FLOAT32 and dtype is None:
        assert result.worst() < 1e-4
    else:
        # A reference gone wrong would excuse anything. int4-cpu rounds activations to int8.
        most = 0.1 if exporter == "genai-int4-cpu" else 0.05 if dtype == "bf16" else 0.01
        assert result.worst() <= 2 * result.own_error < 2 * most


@pytest.mark.parametrize(("exporter", "dtype"), VARIANTS)
def test_nothing_of_the_original_graph_is_left(rewritten, exporter, dtype):
    graph = ir.load(rewritten(exporter, dtype) / "model.onnx").graph
    assert [node.op_type for node in graph if node.domain != "ai.kvfuse"] == []
    (mask,) = (value for value in graph.inputs if value.name == "attention_mask")
    assert [node.op_type for node in mask.consumers()] == ["Locate"]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_inputs_and_outputs_keep_their_names_order_and_types(rewritten, exporter):
    def interface(folder):
        graph = ir.load(folder / "model.onnx").graph
        return [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]

    assert interface(rewritten(exporter, None)) == interface(export(exporter))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_gpu_runs_every_node(rewritten, exporter, gpu):
    assert kvfuse.cpu_nodes(kvfuse.session(rewritten(exporter, None), gpu)) == {}
