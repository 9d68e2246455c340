"""What the ops that read weights share: their operands, and pieces of their bodies."""

from typing import Any, NamedTuple

import onnx_ir as ir
from onnxscript import OpBuilder

from ..codes import INT, MXFP4, MXFP4_SCALES, numbers_in_bytes
from ..graph import Array
from .definition import CONTRIB, arange, to_float
from .signature import FLOATS, Setting, one_of, optional

WEIGHT = {
    "weight": one_of(*FLOATS.types, ir.DataType.UINT8),
    "scales": optional(one_of(*FLOATS.types, ir.DataType.UINT8)),
    "zero_points": optional(one_of(ir.DataType.UINT8, ir.DataType.FLOAT)),
}
WEIGHT_ATTRIBUTES: dict[str, Setting] = {
    "in_features": 0,
    "out_features": 0,
    "bits": 0,
    "block_size": 0,
    "format": INT,
}


class Layout(NamedTuple):
    in_features: int
    bits: int
    block_size: int
    format: str


def product(
    op: OpBuilder,
    x: ir.Value,
    weight: ir.Value,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
    layout: Layout,
    out_features: int,
    accuracy_level: int = 0,
) -> Any:
    """x · weightᵀ in float32, for one matrix."""
    if scales is None or layout.format != INT:
        matrix = dequantised(op, weight, scales, zero_points, layout)
        return op.MatMul(x, op.Transpose(matrix, perm=[1, 0]))
    in_features, bits, block_size, _ = layout
    # ORT's MatMulNBits takes float zero points only with fewer than 8 bits.
    is_apart = bits == 8 and zero_points is not None and zero_points.dtype == ir.DataType.FLOAT
    y = op.MatMulNBits(
        x,
        weight,
        to_float(op, scales),
        None if is_apart else zero_points,
        K=in_features,
        N=out_features,
        bits=bits,
        block_size=block_size,
        accuracy_level=accuracy_level,
        _domain=CONTRIB,
        _version=1,
    )
    if not is_apart:
        return y
    shifts = op.Mul(op.Sub(op.Constant(value_float=128.0), zero_points), to_float(op, scales))
    sums = _block_sums(op, x, in_features, block_size)
    return op.Add(y, op.MatMul(sums, op.Transpose(shifts, perm=[1, 0])))


def dequantised(
    op: OpBuilder,
    weight: ir.Value,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
    layout: Layout,
) -> Any:
    """float32 [..., in_features], for any leading axes. `zero_points` must have its `dtype`.

    Codes are looked up in tables, as opset 13 has no type of 4 or 8 bits but the integers.
    """
    if scales is None:
        return to_float(op, weight)
    in_features, bits, block_size, format = layout
    blocks, table = -(-in_features // block_size), numbers_in_bytes(format, bits)
    if format == INT and zero_points is None:
        table = table - (1 << (bits - 1))
    leading = op.Slice(op.Shape(scales), [0], [-1])

    def shaped(x: ir.Value, *last: int) -> Any:
        return op.Reshape(x, op.Concat(leading, op.Constant(value_ints=list(last)), axis=0))

    numbers = shaped(_looked_up(op, table, weight), blocks, block_size)
    if zero_points is not None:
        if zero_points.dtype == ir.DataType.UINT8:
            padded = shaped(_looked_up(op, table, zero_points), blocks + blocks % (8 // bits))
            zero_points = op.Slice(padded, [0], [blocks], [-1])
        numbers = op.Sub(numbers, op.Unsqueeze(zero_points, [-1]))
    factors = _looked_up(op, MXFP4_SCALES, scales) if format == MXFP4 else to_float(op, scales)
    rows = shaped(op.Mul(numbers, op.Unsqueeze(factors, [-1])), blocks * block_size)
    return op.Slice(rows, [0], [in_features], [-1]) if in_features % block_size else rows


def _looked_up(op: OpBuilder, table: Array, codes: ir.Value) -> Any:
    return op.Gather(op.Constant(value=ir.tensor(table)), op.Cast(codes, to=ir.DataType.INT32))


def _block_sums(op: OpBuilder, x: ir.Value, width: int, block_size: int) -> Any:
    channels, blocks = (
        arange(op, op.Constant(value_int=n)) for n in (width, -(-width // block_size))
    )
    is_in_block = op.Equal(op.Unsqueeze(op.Div(channels, block_size), [1]), blocks)
    return op.MatMul(x, op.Cast(is_in_block, to=ir.DataType.FLOAT))
