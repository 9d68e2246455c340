"""Products become Projects that take in their biases, selections, siblings and Reshapes."""

import numpy as np
import pytest

from tests.support.passes.dense import WIDTH, f32, fused, ops

_END = 2**63 - 1


def _widths(model):
    return [tuple(n.attributes["widths"].value) for n in model.graph if n.op_type == "Project"]


def _half_of_the_shape(w, y):
    half = w.op("Div", w.op("Shape", y, start=-1), [2])
    return w.op("Slice", y, half, [_END], [2]), w.op("Slice", y, [0], half, [-1])


def _hundreds_of_tokens(w, y):
    return w.op("Div", w.op("Gather", w.op("Shape", y), [1]), [100])


HALVES = {
    "Split": lambda w, y: w.op("Split", y, axis=-1, num_outputs=2, outputs=2),
    "Slice": lambda w, y: [w.op("Slice", y, [a], [b], [2]) for a, b in ((-24, _END), (0, 24))],
    "strided": lambda w, y: [w.op("Slice", y, [a], [_END], [-1], [2]) for a in (1, 0)],
    "by shape": _half_of_the_shape,
    "Gather": lambda w, y: [
        w.op("Gather", y, part, axis=-1)
        for part in np.random.default_rng(0).permutation(48).reshape(2, 24) - 5
    ],
}


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize("name", HALVES)
def test_a_packed_gate_is_one_project(name, bits):
    def build(w, x):
        y = w.project(w.rms_norm(x, WIDTH), WIDTH, 48, True, bits, 16, zero_points=True)
        gate, up = HALVES[name](w, y)
        return w.op("Mul", w.silu(gate), up)

    model = fused(build)
    assert ops(model) == ["Project", "Pointwise"]
    assert _widths(model) == [(24, 24)]


def test_a_selection_passes_through_a_pointwise():
    def build(w, x):
        y = w.op("Mul", w.op("Clip", w.project(x, WIDTH, 48), f32(-1), f32(1)), w.vector(48))
        return w.op("Split", y, [32, 8, 8], axis=2, outputs=3)

    assert set(ops(fused(build))) == {"Project", "Pointwise"}


@pytest.mark.parametrize(
    ("select", "kept"),
    [
        (lambda w, y: (y, w.op("Slice", y, [0], [8], [2])), "Slice"),
        (lambda w, y: w.op("Slice", y, [1], [_END], [1]), "Slice"),
        (lambda w, y: w.op("Gather", y, np.int64(3), axis=2), "Gather"),
        (lambda w, y: w.op("Slice", y, [0], w.op("Shape", y, start=1, end=2), [2]), "Slice"),
        (lambda w, y: w.op("Slice", y, _hundreds_of_tokens(w, y), [8], [2]), "Slice"),
        (lambda w, y: w.op("Slice", y, [-1], [-_END], [2], [-1]), "Slice"),
    ],
    ids=[
        "the whole is read",
        "of tokens",
        "drops the axis",
        "by the token count",
        "by a long step",
        "reversed",
    ],
)
def test_other_selections_are_left(select, kept):
    found = ops(fused(lambda w, x: select(w, w.project(x, WIDTH, 48))))
    assert found.count("Project") == found.count(kept) == 1


def test_siblings_pack_in_threes_with_or_without_a_bias():
    def build(w, x):
        return [w.project(x, WIDTH, 8 * index, bias=index % 2) for index in range(1, 6)]

    assert sorted(map(len, _widths(fused(build)))) == [2, 3]


def test_siblings_of_different_formats_stay_apart():
    def build(w, x):
        return [w.project(x, WIDTH, 8, bits=bits, block=16) for bits in (0, 4, 8)]

    assert _widths(fused(build)) == [(8,)] * 3


def test_a_weight_stored_in_16_bits_stays_so():
    def build(w, x):
        weight = w.random.normal(size=(WIDTH, 8)).astype(np.float16)
        return w.op("MatMul", x, w.op("Cast", weight, to=1))

    (node,) = fused(build).graph
    assert node.inputs[1].const_value.dtype.numpy() == np.float16


def _flat_mlp(w, x, **settings):
    flat = w.op("Reshape", x, [-1, WIDTH])
    up = w.op("Gemm", w.layer_norm(flat, WIDTH), w.vector((WIDTH, 48)), w.vector(48), **settings)
    down = w.op("Gemm", w.op("Relu", up), w.vector((WIDTH, 48)), transB=1)
    return w.op("Reshape", w.op("Add", flat, down), w.op("Shape", x))


def test_work_on_flattened_tokens_loses_its_reshapes():
    assert ops(fused(_flat_mlp)) == ["Project", "Pointwise", "Project", "Pointwise"]


def test_a_scaled_gemm_is_left():
    assert "Gemm" in ops(fused(lambda w, x: _flat_mlp(w, x, alpha=2.0)))


def test_flattened_tokens_that_mix_keep_their_reshapes():
    def build(w, x):
        y = w.op("Gemm", w.op("Reshape", x, [-1, WIDTH]), w.vector((WIDTH, WIDTH)))
        return w.op("Reshape", w.op("Softmax", y, axis=0), w.op("Shape", x))

    assert ops(fused(build)).count("Reshape") == 2


IDLE = {
    "Reshape": lambda w, y: w.op("Reshape", y, [0, 0, -1]),
    "there and back": lambda w, y: w.op("Squeeze", w.op("Unsqueeze", y, [1]), [1]),
    "Expand": lambda w, y: w.op("Expand", y, w.op("Shape", y)),
    "open Slice": lambda w, y: w.op("Slice", y, [0], [_END], [1]),
    "Slice to the size": lambda w, y: w.op("Slice", y, [0], w.op("Shape", y, start=1, end=2), [1]),
}


@pytest.mark.parametrize("name", IDLE)
def test_idle_moves_go(name):
    assert ops(fused(lambda w, x: IDLE[name](w, w.project(x, WIDTH, 8)))) == ["Project"]


@pytest.mark.parametrize(
    "bounds",
    [
        lambda w, x: ([0], [100]),
        lambda w, x: ([-100], [_END]),
        lambda w, x: ([0], w.op("Min", w.op("Shape", x, start=1, end=2), [100])),
    ],
    ids=["first 100", "last 100", "at most 100"],
)
def test_a_slice_that_only_a_long_step_would_feel_stays(bounds):
    model = fused(lambda w, x: w.op("Slice", w.op("Neg", x), *bounds(w, x), [1]), shape=(1, 120))
    assert "Slice" in ops(model)
