"""The cosines and sines of a step's tokens, computed once for all layers."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .checks import after, position_failure
from .definition import Kernels, Op, dim, to_float, to_long
from .signature import ANY, FLOAT32, INT32, INT64, REALS, like, optional


def _is_long(
    op: OpBuilder, positions: ir.Value, mask: ir.Value | None, total: ir.Value | None, above: int
) -> Any:
    if mask is not None:
        return op.Greater(dim(op, mask, 1), above)
    if total is not None:
        return op.Greater(op.ReduceSum(to_long(op, total), keepdims=0), above)
    return op.GreaterOrEqual(op.ReduceMax(positions, keepdims=0), above)


def _by_pair(op: OpBuilder, positions: ir.Value, axes: ir.Value | None) -> Any:
    """[B,S,R/2 or 1]: the position by which each pair of channels turns."""
    if axes is None:
        return op.Unsqueeze(positions, [2])
    return op.Transpose(op.Gather(positions, axes), perm=[1, 2, 0])


def _rows(op: OpBuilder, table: ir.Value, positions: ir.Value, axes: ir.Value | None) -> Any:
    if axes is None:
        return to_float(op, op.Gather(table, positions))
    by_pair = _by_pair(op, positions, axes)
    found = op.GatherElements(table, op.Reshape(by_pair, op.Concat([-1], op.Shape(axes), axis=0)))
    return op.Reshape(to_float(op, found), op.Shape(by_pair))


def _angles(
    op: OpBuilder,
    positions: ir.Value,
    frequencies: ir.Value,
    long_frequencies: ir.Value | None,
    attention_mask: ir.Value | None,
    total_sequence_length: ir.Value | None,
    axes: ir.Value | None,
    *,
    amplitude: float,
    long_amplitude: float,
    switch_above: int,
) -> Any:
    """`amplitude` times the cosine and sine of positions [B,S] times frequencies [R/2].

    Given `long_frequencies`, the whole step uses them and `long_amplitude` if its length exceeds
    `switch_above`. The length is the width of `attention_mask`, or `total_sequence_length`, or
    without either the largest position plus one.

    Multi-axis rotary has positions [A,B,S], and the constant `axes` [R/2] names the axis of each
    pair. Text is at the same position on every axis, so a model that makes its own needs neither.
    """
    gain = op.Constant(value_float=amplitude)
    if long_frequencies is not None:
        is_long = _is_long(op, positions, attention_mask, total_sequence_length, switch_above)
        frequencies = op.Where(is_long, long_frequencies, frequencies)
        gain = op.Where(is_long, op.Constant(value_float=long_amplitude), gain)
    angles = op.Mul(to_float(op, _by_pair(op, positions, axes)), frequencies)
    return op.Mul(op.Cos(angles), gain), op.Mul(op.Sin(angles), gain)


def _lookup(
    op: OpBuilder,
    positions: ir.Value,
    cos_table: ir.Value,
    sin_table: ir.Value,
    long_cos_table: ir.Value | None,
    long_sin_table: ir.Value | None,
    attention_mask: ir.Value | None,
    total_sequence_length: ir.Value | None,
    axes: ir.Value | None,
    *,
    switch_above: int,
) -> Any:
    """The rows of two [positions, R/2] tables, as float. Locate has checked the positions.

    Given long tables, the step chooses as RotaryAngles does, and checks against its choice.
    `axes` is as for RotaryAngles.
    """
    tables = cos_table, sin_table
    if long_cos_table is None or long_sin_table is None:
        return [_rows(op, table, positions, axes) for table in tables]
    is_long = _is_long(op, positions, attention_mask, total_sequence_length, switch_above)
    limit = op.Where(is_long, dim(op, long_cos_table, 0), dim(op, cos_table, 0))
    positions = after(op, [position_failure(op, positions, limit)], positions)
    in_short, in_long = op.Where(is_long, 0, positions), op.Where(is_long, positions, 0)
    return [
        op.Where(
            is_long,
            _rows(op, long, in_long, axes),
            _rows(op, short, in_short, axes),
        )
        for short, long in zip(tables, (long_cos_table, long_sin_table), strict=True)
    ]


_LENGTHS = {"attention_mask": optional(ANY), "total_sequence_length": optional(INT32)}

ROTARY_ANGLES = Op(
    "RotaryAngles",
    inputs={
        "positions": INT64,
        "frequencies": FLOAT32,
        "long_frequencies": optional(FLOAT32),
        **_LENGTHS,
        "axes": optional(INT64),
    },
    outputs={"cos": FLOAT32, "sin": FLOAT32},
    attributes={"amplitude": 1.0, "long_amplitude": 1.0, "switch_above": 0},
    body=_angles,
    kernels=Kernels.GPU,
)
ROTARY_LOOKUP = Op(
    "RotaryLookup",
    inputs={
        "positions": INT64,
        "cos_table": REALS,
        "sin_table": like("cos_table"),
        "long_cos_table": optional(like("cos_table")),
        "long_sin_table": optional(like("cos_table")),
        **_LENGTHS,
        "axes": optional(INT64),
    },
    outputs={"cos": FLOAT32, "sin": FLOAT32},
    attributes={"switch_above": 0},
    body=_lookup,
    kernels=Kernels.GPU,
)
