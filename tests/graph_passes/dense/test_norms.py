"""Every spelling of a norm becomes Norm, and nothing else does."""

import numpy as np
import pytest

from tests.support.passes.dense import WIDTH, f32, fused, ops


def _mean(w, x, axis=-1):
    if w.graph.graph.opset_imports[""] < 18:
        return w.op("ReduceMean", x, axes=[axis])
    return w.op("ReduceMean", x, [axis])


def _variance(w, x, axis=-1, power=2):
    return w.op("Add", _mean(w, w.op("Pow", x, f32(power)), axis), f32(0.05))


def _divided(w, x, **settings):
    return w.op("Div", x, w.op("Sqrt", _variance(w, x, **settings)))


def _gain(w, x):
    return w.op("Mul", w.vector(WIDTH, 1), x)


def _centred(w, x, axis=-1):
    return w.op("Sub", x, _mean(w, x, axis))


def _centred_twice(w, x):
    factor = w.op("Reciprocal", w.op("Sqrt", _variance(w, _centred(w, x))))
    return _gain(w, w.op("Mul", _centred(w, x), factor))


SPELLINGS = {
    "divided": ("rms", lambda w, x: _gain(w, _divided(w, x))),
    "no gain": ("rms", _divided),
    "power": (
        "rms",
        lambda w, x: _gain(w, w.op("Mul", w.op("Pow", _variance(w, x), f32(-0.5)), x)),
    ),
    "one plus w": (
        "rms",
        lambda w, x: w.op("Mul", _divided(w, x), w.op("Add", f32(1), w.vector(WIDTH))),
    ),
    "gain of rank 3": ("rms", lambda w, x: w.op("Mul", _divided(w, x), w.vector((1, 1, WIDTH), 1))),
    "simplified op": ("rms", lambda w, x: w.rms_norm(x, WIDTH)),
    "op": ("layer", lambda w, x: w.layer_norm(x, WIDTH)),
    "op, no bias": ("layer", lambda w, x: w.layer_norm(x, WIDTH, bias=False)),
    "op, gain outside": (
        "layer",
        lambda w, x: _gain(w, w.op("LayerNormalization", x, np.ones(WIDTH, np.float32), axis=2)),
    ),
    "decomposed": (
        "layer",
        lambda w, x: w.op("Add", _gain(w, _divided(w, _centred(w, x))), w.vector(WIDTH)),
    ),
    "centred, then the RMS op": ("layer", lambda w, x: w.rms_norm(_centred(w, x), WIDTH)),
    "centred twice": ("layer", _centred_twice),
}


@pytest.mark.parametrize("opset", [14, 21])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, opset):
    kind, build = SPELLINGS[name]
    (node,) = fused(build, opset=opset).graph
    assert (node.op_type, node.attributes["norm"].value) == ("Norm", kind)


def test_a_gain_longer_than_the_probes_read_is_folded():
    def build(w, x):
        wide = w.project(x, WIDTH, 5376)
        gain = w.op("Add", f32(1), w.vector(5376))
        return w.op("RMSNormalization", wide, gain)

    assert ops(fused(build, opset=23)) == ["Project", "Norm"]


def test_a_16_bit_norm_computed_in_float32_keeps_no_cast():
    def build(w, x):
        return _gain(w, w.op("Cast", _divided(w, w.op("Cast", x, to=1)), to=10))

    assert ops(fused(build, "fp16")) == ["Norm"]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("op_type", "vectors"), [("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1)]
)
def test_skip_norms(op_type, vectors, has_bias):
    def build(w, x):
        parts = [w.vector(WIDTH, 1) for _ in range(vectors + has_bias)]
        update = w.project(x, WIDTH, WIDTH)
        y, *_, total = w.op(f"com.microsoft:{op_type}", update, x, *parts, outputs=4, epsilon=0.05)
        return w.project(y, WIDTH, 8), total

    assert ops(fused(build)) == ["Project", "Pointwise", "Project"]


@pytest.mark.parametrize(
    "build",
    [
        lambda w, x: _gain(w, _divided(w, x, axis=1)),
        lambda w, x: _gain(w, _divided(w, x, power=4)),
        lambda w, x: w.op("Div", w.op("Tanh", x), w.op("Sqrt", _variance(w, x))),
        lambda w, x: w.op("Div", x, w.op("Sqrt", _variance(w, _centred(w, x)))),
    ],
    ids=["over tokens", "fourth power", "another numerator", "only the variance centred"],
)
def test_near_misses_are_left(build):
    assert "Norm" not in ops(fused(build))


def test_centring_over_another_axis_stays_outside():
    model = fused(lambda w, x: _divided(w, _centred(w, x, axis=1)))
    assert ops(model) == ["ReduceMean", "Sub", "Norm"]


def test_a_second_gain_after_the_bias_stays_outside():
    assert ops(fused(lambda w, x: _gain(w, w.layer_norm(x, WIDTH)))) == ["Norm", "Pointwise"]


def test_a_norm_that_the_residual_also_reads_is_computed_once():
    def build(w, x):
        normed = w.layer_norm(x, WIDTH)
        return w.op("Add", normed, w.project(normed, WIDTH, WIDTH))

    model = fused(build)
    assert ops(model) == ["Norm", "Project", "Pointwise"]
    assert model.graph[1].attributes["norm"].value == ""
