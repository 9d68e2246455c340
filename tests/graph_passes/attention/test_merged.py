"""Decoders that are merged by If(use_cache_branch), with their weights in the outer scope."""

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from tests.support.passes.comparing import PADDED, PLAIN, Rewritten, after, padded
from tests.support.passes.decoders import KINDS, Decoder

from .test_group_query import GroupQuery


def without_past(decoder):
    """The same decoder as it is traced for a first prompt."""
    return decoder.but(
        cache_input=lambda d, name: None,
        append=lambda d, past, new: d.op("Identity", new),
        past=lambda d: d.constant(0),
        total=lambda d: d.tokens,
    )


class Merged:
    """As optimum's merge_decoders joins them."""

    def __init__(self, with_past, for_prompts=None):
        self.decoders = with_past, for_prompts or without_past(with_past)

    def save(self, path):
        graphs = [decoder().graph for decoder in self.decoders]
        inputs = {v.name: ir.val(v.name, v.dtype, v.shape) for g in graphs for v in g.inputs}
        outputs = [ir.val(v.name, v.dtype, v.shape) for v in graphs[0].outputs]
        weights = {}
        for graph in graphs:
            while graph.inputs:
                (value := graph.inputs.pop()).replace_all_uses_with(inputs[value.name])
            for name, value in list(graph.initializers.items()):
                if len(value.shape) == 2:
                    tensor = graph.initializers.pop(name).const_value
                    shared = ir.val(f"weight_{len(weights)}", const_value=ir.tensor(tensor.numpy()))
                    value.replace_all_uses_with(weights.setdefault(tensor.tobytes(), shared))
        switch = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
        branches = dict(zip(("then_branch", "else_branch"), graphs, strict=True))
        graph = ir.Graph(
            [*inputs.values(), switch],
            outputs,
            nodes=[ir.node("If", [switch], branches, outputs=outputs, name="choice")],
            initializers=weights.values(),
            opset_imports=graphs[0].opset_imports,
            name="merged",
        )
        ir.save(ir.Model(graph, ir_version=10), path)


def _weight_bytes(graph):
    values = (v for g in (graph, *graph.subgraphs()) for v in g.initializers.values())
    return sum(value.const_value.nbytes for value in values if len(value.const_value.shape) > 1)


def _dummy_past(batch, length):
    shape = (batch, Decoder.kv_heads, length, Decoder.size)
    return {f"past_key_values.{n}.{kind}": np.ones(shape) for n in (0, 1) for kind in KINDS}


TWO_LAYERS = Decoder.but(layers=2)
DUMMIES = [after(0, **_dummy_past(1, 1)), padded(4, "1111", "0011", **_dummy_past(2, 1))]


@pytest.fixture(scope="module")
def equal():
    return Rewritten(Merged(TWO_LAYERS))


def test_equal_branches_become_one_decoder(equal, backend):
    equal.assert_fused().check([*PADDED, *DUMMIES], [backend])
    assert equal.report.declined == []
    assert _weight_bytes(equal.graph) == _weight_bytes(ir.load(equal.original).graph)


def test_it_keeps_its_inputs_and_runs_through_the_api(equal):
    assert [v.name for v in equal.graph.inputs] == [v.name for v in equal.stock.get_inputs()]
    result = kvfuse.verify(equal.original, equal.path, "cpu")
    assert result.passed, str(result)
    assert result.skipped == {}


def test_two_transposes_that_one_branch_has_as_one():
    def attention(d, q, k, v, *pasts):
        d.new_keys = d.op("Transpose", d.op("Reshape", k, [0, 0, -1, d.size]), perm=[0, 2, 3, 1])
        return Decoder.attention(d, q, k, v, *pasts)

    def attend(d, q, keys, values):
        weights = d.softmax(d.hide(d.scale(d.op("MatMul", q, d.new_keys))))
        return d.op("MatMul", weights, values)

    decoder = Decoder.but(kv_heads=4, rotate=lambda d, x: x, repeat=lambda d, x: x)
    prompts = without_past(decoder).but(attention=attention, attend=attend)
    Rewritten(Merged(decoder, prompts)).assert_fused().check(PLAIN)


def test_branches_with_a_long_window_are_equal_too():
    def causal(d):
        return d.op("And", Decoder.causal.func(d), d.op("Less", d.distance, 4096))

    Rewritten(Merged(Decoder.but(causal=causal))).assert_fused().check()


def _clamped(d):
    return d.op("Unsqueeze", d.op("Min", d.op("Range", 0, d.tokens, 1), 40), [1])


PROMPTS = without_past(TWO_LAYERS)
DIFFERENT = {
    "traced for one token": Merged(TWO_LAYERS.but(visible=lambda d: d.real), PROMPTS),
    "another scale": Merged(TWO_LAYERS, PROMPTS.but(scale=lambda d, x: d.op("Mul", x, 0.2501))),
    "other weights": Merged(
        TWO_LAYERS, PROMPTS.but(weight=lambda d, *s, spread=1: Decoder.weight(d, *s, spread=0.3))
    ),
    "another mask on long prompts": Merged(TWO_LAYERS, PROMPTS.but(queries=_clamped)),
    "no mask to give the length": Merged(TWO_LAYERS.but(visible=lambda d: d.causal)),
    "GroupQueryAttention": Merged(GroupQuery.but(layers=2)),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_choice_stays_if_it_may_matter(name):
    model = Rewritten(DIFFERENT[name]).assert_fused(wholly=False)
    assert "If 'choice': only its branch with a past is fused" in model.reasons
    assert [node.op_type for node in model.graph] == ["If"]
    model.check([*PLAIN, after(0, 50), after(0, 3, **_dummy_past(1, 1))], in_place=False)
    with pytest.raises(kvfuse.Error, match="cannot be written in place"):
        kvfuse.KVCache(model.session("cpu"))


def test_a_choice_that_stays_on_a_gpu(gpu):
    model = Rewritten(DIFFERENT["traced for one token"])
    model.check([after(0, 4), after(4), after(5)], [gpu], in_place=False)


def test_a_choice_that_stays_stores_its_weights_once_and_is_rewritten_once(tmp_path):
    model = Rewritten(DIFFERENT["traced for one token"])
    assert _weight_bytes(model.graph) == _weight_bytes(ir.load(model.original).graph)
    report = kvfuse.rewrite(model.path, tmp_path / "new.onnx")
    assert (report.fused_layers, report.nodes_before) == (2, report.nodes_after)
    assert (tmp_path / "new.onnx").read_bytes() == model.path.read_bytes()
    with pytest.raises(kvfuse.Error, match="cannot convert to fp16"):
        kvfuse.rewrite(model.original, tmp_path, dtype="fp16")
