"""Pointwise: a chain of elementwise arithmetic, as one op that a GPU kernel can take in."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..errors import Error
from .definition import Kernels, Op, to_float
from .limits import MOST_POINTWISE_INPUTS
from .signature import FLOATS, repeated

BINARY_STEPS = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Pow")
UNARY_STEPS = (
    *("Identity", "Neg", "Abs", "Relu", "Sigmoid", "Tanh"),
    *("Erf", "Exp", "Log", "Sqrt", "Reciprocal", "Softplus"),
)


def _body(op: OpBuilder, *inputs: ir.Value, formula: str, to: int) -> Any:
    """Computes `formula` in float32 for each element, and gives the result the type `to`.

    The formula is steps joined by ";", the last of which is the result: "Sigmoid x0;Mul x0 t0". An
    argument is xN (an input), tN (the result of step N) or a number. x0 has the result's shape; the
    other inputs have it too, or are constants as long as its last axis.
    """
    terms = {f"x{index}": to_float(op, value) for index, value in enumerate(inputs)}
    for index, step in enumerate(formula.split(";")):
        kind, *names = step.split(" ")
        if kind not in {1: UNARY_STEPS, 2: BINARY_STEPS}.get(len(names), ()):
            raise Error(f"Pointwise has no step {step!r}")
        arguments = [terms[name] if name in terms else _number(op, name) for name in names]
        terms[f"t{index}"] = y = getattr(op, kind)(*arguments)
    return y if to == ir.DataType.FLOAT else op.Cast(y, to=to)


def _number(op: OpBuilder, text: str) -> Any:
    try:
        return op.Constant(value_float=float(text))
    except ValueError as error:
        raise Error(f"Pointwise has no argument {text!r}") from error


POINTWISE = Op(
    "Pointwise",
    inputs={"x": repeated(FLOATS, MOST_POINTWISE_INPUTS)},
    outputs={"y": FLOATS},
    attributes={"formula": "", "to": int(ir.DataType.FLOAT)},
    body=_body,
    kernels=Kernels.CPU | Kernels.GPU,
)
