"""What an op definition holds, and helpers for writing bodies that are valid from opset 13 on."""

from collections.abc import Callable, Iterator, Mapping
from enum import Flag, auto
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .signature import Bounded, Operand, Setting

DOMAIN = "ai.kvfuse"
VERSION = 3
OLDEST_ONNX_OPSET = 13
CONTRIB = "com.microsoft"


class Kernels(Flag):
    """What runs an op in place of its body. Each names a C++ function, such as make_select_top."""

    NONE = 0
    CPU = auto()
    GPU = auto()
    FOLDING_GPU = auto()  # a stage that takes in the nodes after it


class Op:
    """An op's signature and its specification. custom_ops/generate.py writes the C++ side from it.

    `body(op, *inputs, **attributes)` is traced once for each combination of input types and
    attribute values, so it may branch in Python on them. An omitted input is None.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, Operand],
        outputs: Mapping[str, Operand],
        attributes: Mapping[str, Setting | Bounded],
        body: Callable[..., Any],
        kernels: Kernels = Kernels.NONE,
    ) -> None:
        self.name, self.body, self.kernels = name, body, kernels
        self.takes, self.gives = inputs, outputs
        self.bounds = {key: each for key, each in attributes.items() if isinstance(each, Bounded)}
        # The names in order, and the defaults.
        self.inputs = tuple(inputs)
        self.outputs = tuple(key for key, each in outputs.items() for _ in range(each.most))
        self.attributes: Mapping[str, Setting] = {
            key: each.default if isinstance(each, Bounded) else each
            for key, each in attributes.items()
        }

    def attribute_faults(self, settings: Mapping[str, Any]) -> Iterator[str]:
        for name, value in settings.items():
            if name in self.bounds and not self.bounds[name].allows(value):
                yield f"{name} is {value}, not {self.bounds[name]}"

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


def cache_to_float(op: OpBuilder, cache: ir.Value) -> Any:
    """Flat, or ORT would reuse one layer's buffer for another's whose axes have the same names.

    A sliding window's cache may be shorter than the others.
    """
    if cache.dtype == ir.DataType.FLOAT:
        return cache
    return op.Reshape(op.Cast(op.Reshape(cache, [0, 0, -1]), to=ir.DataType.FLOAT), op.Shape(cache))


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
