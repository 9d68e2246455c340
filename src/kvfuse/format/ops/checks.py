"""Bounds checks for function bodies. ONNX has no assert, but Gather checks its indices."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder


def failure(op: OpBuilder, name: str, bad: ir.Value, value: ir.Value) -> Any:
    """Zero, or, if anything is `bad`, an error whose text holds `name` and mostly `value`."""
    index = op.Where(bad, op.Where(op.Equal(value, 0), -2, value), 0)
    zero = op.Gather(
        op.Constant(value_ints=[0]), op.Where(op.Equal(index, -1), -2, index), _name=name
    )
    return op.ReduceSum(zero, keepdims=0)


def either(op: OpBuilder, *conditions: ir.Value) -> Any:
    return reduce(op.Or, conditions)


def outside(op: OpBuilder, x: ir.Value, lowest: ir.Value | int, highest: ir.Value) -> Any:
    return op.Or(op.Less(x, lowest), op.Greater(x, highest))


def mismatch(op: OpBuilder, name: str, sizes: ir.Value, expected: ir.Value) -> Any:
    return failure(op, name, op.Not(op.Equal(sizes, expected)), sizes)


def caches_differ(op: OpBuilder, name: str, caches: Sequence[ir.Value], axes: list[int]) -> Any:
    """One check for all, as each node of a body costs time whenever the model is opened."""
    shapes = op.Reshape(op.Concat(*map(op.Shape, caches), axis=0), [-1, 4])
    sizes = op.Gather(shapes, axes, axis=1)
    return mismatch(op, name, sizes, op.Gather(sizes, [0]))


def position_failure(op: OpBuilder, positions: ir.Value, limit: ir.Value) -> Any:
    bad = op.Or(op.Less(positions, 0), op.GreaterOrEqual(positions, limit))
    return failure(op, "seqlens_k_gives_a_position_outside_the_rotary_table", bad, positions)


def after(op: OpBuilder, failures: list[ir.Value], x: ir.Value) -> Any:
    """The integers `x`, once every check has passed."""
    return reduce(op.Add, failures, x)
