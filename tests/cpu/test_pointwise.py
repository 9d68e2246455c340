"""Each step of Pointwise for each instruction set, against float64."""

import math

import numpy as np
import pytest

from kvfuse.format.ops import POINTWISE
from kvfuse.format.ops.pointwise import BINARY_STEPS, UNARY_STEPS
from tests.support.cpu.dense import OneNode
from tests.support.graphs import TYPES, typed

STEPS = {
    "Identity": lambda x: x,
    "Neg": np.negative,
    "Abs": np.abs,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Exp": np.exp,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "Pow": np.power,
}
SIZES = np.concatenate(
    [np.linspace(0, 6, 301), np.geomspace(1e-20, 1e20, 81), [86, np.inf, np.nan]]
)
VALUES = np.concatenate([SIZES, -SIZES]).astype(np.float32)


@pytest.mark.parametrize("step", UNARY_STEPS + BINARY_STEPS)
def test_steps(kernels, step):
    operands = [VALUES, np.random.default_rng(0).permutation(VALUES)][: 1 + (step in BINARY_STEPS)]
    formula = " ".join([step, "x0", "x1"][: 1 + len(operands)])
    node = OneNode(POINTWISE, operands, [np.float32], kernels, formula=formula)
    with np.errstate(all="ignore"):
        expected = STEPS[step](*(each.astype(float) for each in operands)).astype(np.float32)
    np.testing.assert_allclose(*node.run(operands, VALUES.shape), expected, 1.5e-6, 1e-37)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_chain_over_mixed_types_and_a_vector(dense_back_end, dtype):
    random = np.random.default_rng(0)
    x, y, vector = operands = [
        typed(random.normal(size=shape), each)
        for shape, each in (((3, 29, 203), "fp16"), ((3, 29, 203), dtype), (203, "fp32"))
    ]
    formula = "Pow x0 3;Pow x1 2;Mul t0 -0.5;Sub t2 t1;Add t3 x2"
    to = TYPES[dtype]
    node = OneNode(
        POINTWISE, operands, [to.numpy()], dense_back_end, 2, formula=formula, to=int(to)
    )
    expected = x.astype(float) ** 3 * -0.5 - y.astype(float) ** 2 + vector
    found = node.run(operands, x.shape)[0].astype(float)
    np.testing.assert_allclose(found, expected, 4e-3 if dtype == "bf16" else 5e-4, 1e-5)


def test_an_input_of_another_shape_is_refused():
    operands = [np.zeros((2, 8), np.float32), np.zeros(7, np.float32)]
    node = OneNode(POINTWISE, operands, [np.float32], "best", formula="Add x0 x1")
    with pytest.raises(Exception, match=r"has shape \[7\], and the first \[2,8\]"):
        node.run(operands, (2, 8))
