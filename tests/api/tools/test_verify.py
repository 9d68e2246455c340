"""`kvfuse verify` must pass what is right, and fail what is wrong."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from fixtures.exports import export
from fixtures.seeded import write_llama
from kvfuse.tools.comparison import conversations
from tests.support.api import stock


def with_attention(**attributes):
    def edit(graph):
        node = next(node for node in graph if node.op_type == "Attention")
        node.attributes.update(
            {each.name: each for each in ir.convenience.convert_attributes(attributes)}
        )

    return edit


def failures(result):
    return {(check.mode, check.stage) for check in result.checks if not check.passed}


def test_a_match_as_text_and_as_json(command, rewritten):
    arguments = "verify", export("optimum"), rewritten(), "--device=cpu"
    status, out, _ = command(*arguments)
    assert status == 0
    assert out.splitlines()[-1] == "The logits match: the relative error may be 1.0e-04."
    result = json.loads(command(*arguments, "--json").out)
    assert (result["passed"], result["device"], result["own_error"]) == (True, "cpu", None)
    assert len(result["checks"]) == 15
    assert all(check["passed"] and check["error"] < 1e-4 for check in result["checks"])


@pytest.mark.parametrize(
    ("exporter", "dtype"), [("optimum", None), ("optimum", "bf16"), ("genai-int4", None)]
)
def test_a_wrong_scale_is_a_mismatch(command, rewritten, tmp_path, exporter, dtype):
    stock.edited(rewritten(exporter, dtype=dtype), tmp_path, with_attention(scale=0.15))
    status, out, _ = command("verify", export(exporter), tmp_path, "--device=cpu")
    assert status == 1
    assert "MISMATCH" in out


def test_it_says_which_stage_and_mode_went_wrong(rewritten, tmp_path):
    """The window reaches only the kernel, and the first turn is too short to meet it."""
    stock.edited(rewritten(), tmp_path, with_attention(window=25))
    result = kvfuse.verify(export("optimum"), tmp_path, "cpu")
    modes, stages = ("copying", "in place"), ("second turn", "far position")
    assert failures(result) == {(mode, stage) for mode in modes for stage in stages}
    result = kvfuse.verify(export("optimum"), tmp_path, "cpu", prompt_tokens=3)
    assert failures(result) == {(mode, "far position") for mode in modes}
    assert kvfuse.verify(export("optimum"), tmp_path, "cpu", tolerance=10).passed


def test_an_ignored_padding_mask_shows_in_the_padded_batch(rewritten, tmp_path):
    def forget_padding(graph):
        for node in graph:
            if node.op_type == "Attention":
                node.replace_input_with(4, node.inputs[4] and ones(graph, node))

    def ones(graph, node):
        occupied = node.inputs[4]
        free = ir.node("Not", [occupied], outputs=[ir.Value(name=f"{node.name}_free")])
        every = ir.node("Or", [occupied, *free.outputs], outputs=[ir.Value(name=f"{node.name}_1")])
        graph.insert_before(node, [free, every])
        return every.outputs[0]

    result = kvfuse.verify(
        export("optimum"), stock.edited(rewritten(), tmp_path, forget_padding), "cpu"
    )
    assert {stage for _, stage in failures(result)} == {"padded batch"}


def test_logits_that_are_not_finite_still_give_valid_json(command, rewritten, tmp_path):
    def poison(graph):
        weight = max(graph.initializers.values(), key=lambda value: value.const_value.size)
        weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32("nan"))

    stock.edited(rewritten(), tmp_path, poison)
    status, out, _ = command("verify", export("optimum"), tmp_path, "--device=cpu", "--json")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["passed"]) == (1, False)
    assert {check["error"] for check in result["checks"]} == {None}


def test_a_run_that_fails_is_a_mismatch(rewritten, monkeypatch):
    monkeypatch.setattr(conversations, "SPARE_SLOTS", -1)
    result = kvfuse.verify(export("optimum"), rewritten(), "cpu")
    assert not result.passed
    assert "Failed to run in place: the cache is full" in str(result)


def test_a_bf16_original_that_stock_ort_cannot_run(tmp_path, gpu):
    original = write_llama(tmp_path / "in", "tiny", "bf16")
    kvfuse.rewrite(original, tmp_path / "out.onnx")
    result = kvfuse.verify(original, tmp_path / "out.onnx", gpu)
    assert result.passed, str(result)
    assert 1e-3 < result.own_error < 0.05


def test_the_simulated_fp16_error_is_near_a_real_fp16_exports(rewritten):
    real = kvfuse.verify(export("genai-fp16"), rewritten("genai-fp16"), "cpu")
    simulated = kvfuse.verify(export("genai-fp32"), rewritten("genai-fp32", dtype="fp16"), "cpu")
    assert 0.5 < simulated.own_error / real.own_error < 1.5


def test_wrong_arguments(rewritten):
    original = export("optimum")
    for arguments, message in [
        ((rewritten(), original), "name the original first"),
        ((original, original), "has not been rewritten"),
        ((original, rewritten("genai-fp32")), "only one has the input position_ids"),
        ((original, rewritten(), "cpu", float("nan")), "tolerance must be a positive number"),
        ((original, rewritten(), "cpu", "1"), "tolerance must be a positive number"),
        ((original, rewritten(), "cpu", None, None), "prompt_tokens must be positive"),
        ((export("genai-fp32"), rewritten("genai-fp32"), "cpu", None, 600), "cannot run the orig"),
    ]:
        with pytest.raises(kvfuse.Error, match=message):
            kvfuse.verify(*arguments)


def test_a_model_that_gives_only_the_last_tokens_logits(tmp_path):
    def keep_the_last(graph):
        every, last = graph.outputs[0], ir.val("logits", ir.DataType.FLOAT, ["batch_size", 1, 256])
        every.name = "every"
        index = ir.node("Constant", [], {"value_ints": [-1]})
        graph.extend(
            [index, ir.node("Gather", [every, *index.outputs], {"axis": 1}, outputs=[last])]
        )
        graph.outputs[0] = last

    original = stock.edited(export("genai-fp32"), tmp_path / "in", keep_the_last)
    kvfuse.rewrite(original, tmp_path / "out")
    result = kvfuse.verify(original, tmp_path / "out", "cpu")
    assert result.passed, str(result)
    assert result.skipped == {}
