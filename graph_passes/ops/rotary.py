"""The cosines and sines of a step's tokens, computed once for all layers."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Op, to_float


def _angles(op: OpBuilder, positions: ir.Value, frequencies: ir.Value, *, amplitude: float) -> Any:
    """`amplitude` times the cosine and sine of positions [B,S] times frequencies [R/2]."""
    angles = op.Mul(op.Unsqueeze(to_float(op, positions), [2]), frequencies)
    return op.Mul(op.Cos(angles), amplitude), op.Mul(op.Sin(angles), amplitude)


def _lookup(op: OpBuilder, positions: ir.Value, cos_table: ir.Value, sin_table: ir.Value) -> Any:
    """The rows of two [positions, R/2] tables, as float. Locate has checked the positions."""
    return [to_float(op, op.Gather(table, positions)) for table in (cos_table, sin_table)]


ROTARY_ANGLES = Op(
    "RotaryAngles", ("positions", "frequencies"), ("cos", "sin"), {"amplitude": 1.0}, _angles
)
ROTARY_LOOKUP = Op(
    "RotaryLookup", ("positions", "cos_table", "sin_table"), ("cos", "sin"), {}, _lookup
)
