"""Attention spelled with Concat and Softmax: what varies between exporters, and near misses."""

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from tests.support.passes.comparing import PADDED, Rewritten, after, padded
from tests.support.passes.decoders import END, LOWEST, Decoder


def with_extra(step, extra):
    """A decoder in which `extra(decoder, value)` is applied to the result of a step."""
    method = getattr(Decoder, step)
    return Decoder.but(**{step: lambda d, *inputs: extra(d, method(d, *inputs))})


def _idle(d, x):
    return d.op("Identity", d.cast(x, "FLOAT"))


def _split_scale(d, q, keys, values):
    keys = d.op("Transpose", d.repeat(keys), perm=[0, 1, 3, 2])
    product = d.op("MatMul", *(d.op("Mul", x, d.size**-0.25) for x in (q, keys)))
    return d.op("MatMul", d.softmax(d.hide(product)), d.repeat(values))


def _merged_heads(d, q, keys, values):
    def merged(x):
        shape = d.op("Concat", [-1], d.op("Shape", x, start=2), axis=0)
        return d.op("Reshape", x, shape)

    def apart(x):
        shape = d.op("Concat", [-1, d.heads], d.op("Shape", x, start=1), axis=0)
        return d.op("Reshape", x, shape)

    keys = d.op("Transpose", merged(d.repeat(keys)), perm=[0, 2, 1])
    scores = d.hide(apart(d.scale(d.op("MatMul", merged(q), keys))))
    return apart(d.op("MatMul", d.softmax(merged(scores)), merged(d.repeat(values))))


def _with_sinks(d, scores):
    shape = d.op("Concat", d.op("Shape", scores, end=3), [1], axis=0)
    sinks = d.op("Expand", d.weight(1, d.heads, 1, 1), shape)
    logits = d.op("Concat", scores, sinks, axis=-1)
    logits = d.op("Sub", logits, d.op("ReduceMax", logits, [-1]))
    return d.op("Slice", d.op("Softmax", logits, axis=-1), [0], [-1], [3])


def _cap(d, scores):
    return d.op("Mul", d.op("Tanh", d.op("Div", scores, 2.0)), 2.0)


def _head_norm(d, x):
    mean = d.op("ReduceMean", d.op("Pow", x, 2.0), [-1])
    return d.op("Mul", d.op("Div", x, d.op("Sqrt", d.op("Add", mean, 0.01))), d.weight(d.size))


SPELLINGS = {
    **{
        f"an idle Cast after {step}": with_extra(step, _idle)
        for step in ("split", "rotate", "append", "repeat", "scale", "hide", "softmax", "attend")
    },
    "Concat on axis 2": Decoder.but(append=lambda d, past, new: d.op("Concat", past, new, axis=2)),
    "a scale split over Q and K": Decoder.but(attend=_split_scale),
    "a slightly different scale": Decoder.but(scale=lambda d, x: d.op("Div", x, 4.01)),
    "heads merged with the batch": Decoder.but(attend=_merged_heads),
    "one KV head, broadcast": Decoder.but(kv_heads=1, repeat=lambda d, x: x),
    "NaN made zero": with_extra("softmax", lambda d, x: d.op("Where", d.op("IsNaN", x), 0.0, x)),
    "a floor on the scores": with_extra("hide", lambda d, x: d.op("Max", x, LOWEST)),
    "a soft cap": with_extra("scale", _cap),
    "sinks": Decoder.but(softmax=_with_sinks),
    "head norms": Decoder.but(rotate=lambda d, x: Decoder.rotate(d, _head_norm(d, x))),
    "no rotation": Decoder.but(rotate=lambda d, x: x),
    "one token a step": Decoder.but(count=1),
    "opset 13": Decoder.but(opset=13),
    "three layers": Decoder.but(layers=3),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    decoder = SPELLINGS[name]
    steps = [step for step in PADDED if decoder.count in ("tokens", step.tokens)]
    Rewritten(decoder).assert_fused().check(steps)


def test_on_a_gpu(gpu):
    model = Rewritten(SPELLINGS["sinks"]).check(backends=[gpu])
    assert kvfuse.cpu_nodes(model.session(gpu)) == {}


def _tiled(d, x):
    return d.op("Tile", x, [1, d.heads // d.kv_heads, 1, 1])


def _by_length(d, scores):
    return d.op("Mul", scores, d.op("Where", d.op("Equal", d.total, 300), 0.5, 0.25))


def _three_parts(d, past, new):
    return d.op("Concat", past, d.op("Slice", new, [0], [0], [2]), new, axis=2)


def _exposing(step):
    return with_extra(step, lambda d, x: d.expose(x, "extra") if not d.graph.outputs else x)


def _summing(d, past, new):
    present = Decoder.append(d, past, new)
    d.expose(d.op("ReduceSum", present), f"sum{len(d.graph.outputs)}")
    return present


# The decoder, and the op and the reason that the report must give.
DECLINED = {
    "heads tiled, not repeated": (Decoder.but(repeat=_tiled), "Transpose", "adjacent"),
    "Softmax over the queries": (
        Decoder.but(softmax=lambda d, x: d.op("Softmax", x, axis=2)),
        "Softmax",
        "not over the keys",
    ),
    "a cap after the mask": (with_extra("hide", _cap), "Add", "before the soft cap"),
    "clipped scores": (with_extra("hide", lambda d, x: d.op("Max", x, -5.0)), "Max", "clips"),
    "a scale for one length": (Decoder.but(scale=_by_length), "Mul", "only scaling"),
    "a negative scale": (Decoder.but(scale=lambda d, x: d.op("Mul", x, -0.25)), "Mul", "scaling"),
    "scaled weights": (
        with_extra("softmax", lambda d, x: d.op("Mul", x, 1.01)),
        "Mul",
        "changes the attention weights",
    ),
    "scaled values": (with_extra("repeat", lambda d, x: d.op("Mul", x, 1.01)), "Softmax", "scaled"),
    "a cache read backwards": (
        with_extra("repeat", lambda d, x: d.op("Slice", x, [-1], [-END], [2], [-1])),
        "Slice",
        "not updated by Concat",
    ),
    "a Concat of three": (Decoder.but(append=_three_parts), "Concat", "not updated by Concat"),
    "the weights as an output": (_exposing("softmax"), "Softmax", "other readers"),
    "the scores as an output": (_exposing("scale"), "Unsqueeze", "outside attention"),
    "repeated keys as an output": (_exposing("repeat"), "Unsqueeze", "outside attention"),
    "another reader of the cache": (Decoder.but(append=_summing), "ReduceSum", "outside attention"),
    "heads of 12": (Decoder.but(size=12), "Softmax", "head size 12"),
    "the new tokens first": (
        Decoder.but(append=lambda d, past, new: d.op("Concat", new, past, axis=2)),
        "Concat",
        "does not extend a graph input",
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_is_not_attention_is_left_as_it_was(name):
    decoder, op_type, reason = DECLINED[name]
    model = Rewritten(decoder).assert_declined(op_type, reason)
    model.check([after(5, 3, batch=2)], ["bodies"], tolerance=1e-6)


@pytest.mark.parametrize("step", ["split", "rotate", "attend", "merge"])
def test_a_value_in_the_middle_is_still_an_output(step):
    Rewritten(_exposing(step)).assert_fused(wholly=False).check(PADDED[:5])


@pytest.mark.parametrize("which", ["past", "present"])
@pytest.mark.parametrize("in_branch", [False, True])
def test_the_shape_of_a_cache_still_gives_the_length(which, in_branch):
    def append(d, past, new):
        present = Decoder.append(d, past, new)

        def shape():
            return d.op("Shape", past if which == "past" else present)

        branches = {"then_branch": d.branch(shape), "else_branch": d.branch(shape)}
        sizes = d.op("If", d.op("Greater", d.tokens, 2), **branches) if in_branch else shape()
        d.expose(d.cast(sizes, "FLOAT"), f"shape{len(d.graph.outputs)}")
        return present

    Rewritten(Decoder.but(append=append)).assert_fused(wholly=False).check()


def test_a_mask_cut_to_the_repeated_keys_length():
    def attend(d, q, keys, values):
        keys = d.op("Transpose", d.repeat(keys), perm=[0, 1, 3, 2])
        bias = d.op("Add", d.mask, d.op("Mul", d.cast(d.distance, "FLOAT"), -0.1))
        bias = d.op("Slice", bias, [0], d.op("Shape", keys, start=3), [3])
        scores = d.op("Add", d.scale(d.op("MatMul", q, keys)), bias)
        return d.op("MatMul", d.softmax(scores), d.repeat(values))

    Rewritten(Decoder.but(attend=attend)).assert_fused(wholly=False).check()


def test_a_guard_that_zeroes_a_real_token_is_kept():
    def guard(d, x):
        return d.op("Where", d.op("Equal", d.queries, 40), 0.0, x)

    Rewritten(with_extra("attend", guard)).assert_fused(wholly=False).check([after(39, 3)])


def test_a_declined_layer_beside_a_fused_one():
    def softmax(d, scores):
        weights = Decoder.softmax(d, scores)
        return d.op("Mul", weights, 2.0) if d.graph.outputs else weights

    model = Rewritten(Decoder.but(layers=2, softmax=softmax)).check()
    assert [layer.fused for layer in model.report.details] == [True, False]


def test_a_model_with_no_mask_follows_its_past():
    model = Rewritten(Decoder.but(visible=lambda d: d.causal)).assert_fused()
    model.check(PADDED[:5], in_place=False)


def test_a_mask_that_attention_does_not_read_is_not_taken_for_the_length():
    def merge(d, x):
        real = d.input("attention_mask", "int64", ["batch", "tokens"])
        return d.op("Mul", Decoder.merge(d, x), d.op("Unsqueeze", d.cast(real, "FLOAT"), [2]))

    model = Rewritten(Decoder.but(visible=lambda d: d.causal, merge=merge))
    model.assert_fused(wholly=False).check([after(5, 2, attention_mask=[[1, 1]])], in_place=False)


def test_attention_inside_a_local_function():
    class InFunction:
        def save(self, path):
            inner = Decoder().graph
            inputs = [ir.val(v.name, v.dtype, v.shape) for v in inner.inputs]
            outputs = [ir.val(v.name, v.dtype, v.shape) for v in inner.outputs]
            for value in list(inner.initializers.values()):
                node = ir.node(
                    "Constant", [], {"value": inner.initializers.pop(value.name).const_value}
                )
                inner.insert_before(inner[0], node)
                value.replace_all_uses_with(node.outputs[0])
            call = ir.node("Decoder", inputs, domain="local", outputs=outputs)
            opsets = {**inner.opset_imports, "local": 1}
            graph = ir.Graph(inputs, outputs, nodes=[call], opset_imports=opsets, name="outer")
            function = ir.Function("local", "Decoder", graph=inner, attributes=[])
            ir.save(ir.Model(graph, ir_version=10, functions=[function]), path)

    Rewritten(InFunction()).assert_fused().check()


def test_a_scale_that_the_caller_may_override():
    def scale(d, scores):
        factor = d.constant(np.float32(0.25))
        d.graph.inputs.append(factor)
        return d.op("Mul", scores, factor)

    Rewritten(Decoder.but(scale=scale)).assert_declined("Mul", "only scaling")


def _evicting(kept, window):
    """As transformers keeps a windowed layer's cache: only its last tokens are passed on."""

    def attention(d, *inputs):
        mixed, *caches = Decoder.attention(d, *inputs)
        return mixed, *(d.op("Slice", cache, [-kept], [END], [2]) for cache in caches)

    def visible(d):
        near = d.op("And", d.causal, d.op("Less", d.distance, window))
        columns = d.op("Unsqueeze", d.op("Neg", d.total), [0])
        return d.op("And", near, d.op("Slice", d.real, columns, [END], [3]))

    return Decoder.but(attention=attention, visible=visible, present_length="kept")


def test_a_cache_that_evicts_keeps_every_token_instead():
    model = Rewritten(_evicting(kept=4, window=5)).assert_fused()
    names = ["logits", "present.0.key", "present.0.value"]
    pasts = {}
    for step in (after(0, 7), after(7), after(8, 3), padded(1, "111111111011")):
        logits = []
        for session in (model.stock, model.session("cpu")):
            step.feeds = pasts.get(session, {})
            result, keys, values = session.run(names, model.feeds(step))
            pasts[session] = {"past_key_values.0.key": keys, "past_key_values.0.value": values}
            logits.append(result)
        np.testing.assert_allclose(*logits, atol=1e-4)


def test_a_cache_that_evicts_what_the_mask_would_show():
    Rewritten(_evicting(kept=4, window=7)).assert_declined("Concat", "evicts tokens")


@pytest.mark.parametrize("softmax_type", ["FLOAT", "FLOAT16"])
def test_a_model_in_fp16(softmax_type):
    class Halved(Decoder):
        def constant(self, values, dtype=None):
            is_float = dtype == "fp32" or np.asarray(values).dtype == np.float32
            is_angle = values is self.__dict__.get("frequencies")
            return super().constant(
                np.maximum(values, -65504) if is_float else values,
                "fp16" if is_float and not is_angle else dtype,
            )

        def type(self, dtype):
            return super().type("fp16" if dtype == "fp32" else dtype)

        def softmax(self, scores):
            return self.cast(super().softmax(self.cast(scores, softmax_type)), "FLOAT16")

    def waves(d):
        return [d.cast(wave, "FLOAT16") for wave in Decoder.waves.func(d)]

    Rewritten(Halved.but(waves=waves)).assert_fused().check(tolerance=2e-2)
