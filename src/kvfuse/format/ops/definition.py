"""What an op definition holds, and helpers for writing bodies that are valid from opset 13 on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

DOMAIN = "ai.kvfuse"
VERSION = 2
OLDEST_ONNX_OPSET = 13
CONTRIB = "com.microsoft"

Setting = int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Op:
    """An op's signature and its specification.

    `body(op, *inputs, **attributes)` is traced once for each combination of input types and
    attribute values, so it may branch in Python on them. An omitted input is None.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Setting]  # with their defaults
    body: Callable[..., Any]

    def matches(self, node: ir.Node | None) -> bool:
        return node is not None and node.domain == DOMAIN and node.op_type == self.name

    def input(self, node: ir.Node, name: str) -> ir.Value | None:
        index = self.inputs.index(name)
        return node.inputs[index] if index < len(node.inputs) else None


def cast(op: OpBuilder, x: ir.Value, dtype: ir.DataType | None) -> Any:
    assert dtype is not None
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def to_float(op: OpBuilder, x: ir.Value) -> Any:
    return cast(op, x, ir.DataType.FLOAT)


def to_long(op: OpBuilder, x: ir.Value) -> Any:
    return cast(op, x, ir.DataType.INT64)


def dim(op: OpBuilder, x: ir.Value, axis: int) -> Any:
    """The size of one axis, as a scalar."""
    return op.Gather(op.Shape(x), op.Constant(value_int=axis))


def arange(op: OpBuilder, end: ir.Value) -> Any:
    return op.Range(op.Constant(value_int=0), end, op.Constant(value_int=1))


def reduce(op: OpBuilder, kind: str, x: ir.Value, axis: int, keepdims: int = 1) -> Any:
    """ReduceMean or ReduceMax, whose axes became an input in opset 18."""
    if (op.version or 0) >= 18:
        return getattr(op, kind)(x, [axis], keepdims=keepdims)
    return getattr(op, kind)(x, axes=[axis], keepdims=keepdims)
