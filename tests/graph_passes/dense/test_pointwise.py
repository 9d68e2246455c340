"""Chains of elementwise nodes become Pointwise, whose bodies stay fast on ORT's CPU."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

from kvfuse import Error
from kvfuse.format.ops import attach_functions
from tests.support.passes.dense import WIDTH, f32, fused, ops, run

ACTIVATIONS = {
    "Gelu": lambda w, x: w.op("Gelu", x),
    "tanh Gelu": lambda w, x: w.op("Gelu", x, approximate="tanh"),
    "contrib Gelu": lambda w, x: w.op("com.microsoft:Gelu", x),
    "BiasGelu": lambda w, x: w.op("com.microsoft:BiasGelu", x, w.vector(WIDTH)),
    "FastGelu": lambda w, x: w.op("com.microsoft:FastGelu", x, w.vector(WIDTH)),
    "QuickGelu": lambda w, x: w.op("com.microsoft:QuickGelu", x),
    "SiLU": lambda w, x: w.silu(x),
    "Mish": lambda w, x: w.op("Mish", x),
    "LeakyRelu": lambda w, x: w.op("LeakyRelu", x, alpha=0.3),
    "HardSigmoid": lambda w, x: w.op("HardSigmoid", x),
    "HardSwish": lambda w, x: w.op("HardSwish", x),
    "Clip": lambda w, x: w.op("Clip", x, f32(-0.5), f32(1)),
    "Clip above": lambda w, x: w.op("Clip", x, None, f32(1)),
    "Clip to infinity": lambda w, x: w.op("Clip", x, f32(0), f32(np.inf)),
    "integer power": lambda w, x: w.op("Pow", x, np.int64(2)),
    "number first": lambda w, x: w.op("Sub", f32(1e-5), x),
    "row first": lambda w, x: w.op("Sub", w.vector((1, 1, WIDTH)), x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    (node,) = fused(ACTIVATIONS[name]).graph
    assert node.op_type == "Pointwise"
    assert node.inputs[0].name == "x"


@pytest.mark.parametrize(
    ("name", "kernel"), [("Gelu", "Gelu"), ("tanh Gelu", "FastGelu"), ("SiLU", "QuickGelu")]
)
def test_ort_runs_an_activation_as_one_kernel(name, kernel, tmp_path):
    model = fused(lambda w, x: w.op("Neg", ACTIVATIONS[name](w, x)))
    run(model, np.ones((1, 1, WIDTH), np.float32), optimised=tmp_path / "model.onnx")
    assert ops(ir.load(tmp_path / "model.onnx")) == [kernel, "Neg"]


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    def build(w, x):
        random, values = np.random.default_rng(seed), [x]

        def pick():
            return values[-random.integers(1, min(len(values), 5) + 1)]

        for _ in range(40):
            kind = random.choice(["Add", "Sub", "Mul", "Min", "Max", "Tanh", "Abs", "Sigmoid"])
            if kind in ("Tanh", "Abs", "Sigmoid"):
                values.append(w.op(kind, pick()))
            else:
                other = [pick(), w.vector(WIDTH), f32(random.normal())][random.integers(3)]
                values.append(w.op(kind, *[pick(), other][:: random.choice([1, -1])]))
        return [w.op("Add", values[index], x) for index in (-1, -2, 20)]

    model = fused(build)
    assert set(ops(model)) == {"Pointwise"}
    assert all(len(n.inputs) <= 8 and n.inputs[0].const_value is None for n in model.graph)


def test_a_chain_is_cut_at_eight_inputs():
    def build(w, x):
        return functools.reduce(lambda y, _: w.op("Add", y, w.vector(WIDTH)), range(10), x)

    assert [len(node.inputs) for node in fused(build).graph] == [4, 8]


def test_a_value_read_twice_is_computed_once():
    def build(w, x):
        shared = w.op("Tanh", x)
        return w.op("Neg", shared), w.op("Exp", shared)

    formulas = sorted(node.attributes["formula"].value for node in fused(build).graph)
    assert formulas == ["Exp x0", "Neg x0", "Tanh x0"]


@pytest.mark.parametrize(
    "build",
    [
        lambda w, x: w.op("Add", x, w.op("ReduceMax", x, [1])),
        lambda w, x: w.op("Add", x, w.vector((5, WIDTH))),
        lambda w, x: w.op("Add", x, w.vector((1, 1, 1, WIDTH))),
        lambda w, x: w.op("Min", x, f32(np.inf)),
        lambda w, x: w.op("Cast", w.op("Cast", x, to=6), to=1),
    ],
    ids=["broadcast", "a matrix", "a new axis", "infinity", "through integers"],
)
def test_what_the_op_cannot_hold_is_left(build):
    assert "Pointwise" not in ops(fused(build))


@pytest.mark.parametrize("formula", ["Loop x0", "Add x0", "Add x0 t3", ""])
def test_a_damaged_formula_is_an_error(formula):
    model = fused(ACTIVATIONS["SiLU"])
    model.graph[0].attributes["formula"] = ir.AttrString("formula", formula)
    with pytest.raises(Error, match="Pointwise has no"):
        attach_functions(model)
