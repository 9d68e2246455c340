"""Permute: an activation's channels, in the order of a quantised weight's columns."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Kernels, Op
from .signature import FLOAT32, INT32


def _body(op: OpBuilder, x: ir.Value, order: ir.Value) -> Any:
    """x[..., order], for a constant `order` that lists the channels of the last axis, from 0.

    GPTQ's `desc_act` scatters each group over a row. With the columns sorted by group, the weight
    has Project's format, and its input is put in the same order.
    """
    return op.Gather(x, order, axis=-1)


PERMUTE = Op(
    "Permute",
    inputs={"x": FLOAT32, "order": INT32},
    outputs={"y": FLOAT32},
    attributes={},
    body=_body,
    kernels=Kernels.GPU,
)
