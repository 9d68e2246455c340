"""Repacks weights in ONNX's own block quantisation into Project's format, which is MatMulNBits'."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format import streamed
from ...format.errors import Declined
from ...format.graph import FLOAT_TYPES, Array, is_constant
from ..editor import Editor
from .weights import shape_of, tensor_of

_CODE_TYPES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8)
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_BLOCK_OF_A_ROW = 64


class Repacked(NamedTuple):
    inputs: list[ir.Value | None]  # the weight, scales and zero points
    settings: dict[str, int]


def repack(
    editor: Editor,
    node: ir.Node,
    parts: tuple[ir.Value, ir.Value, ir.Value | None],
    block_size: int,
    is_transposed: bool,
) -> Repacked:
    """`parts` are the codes, scales and zero points. Blocks run along rows, unless transposed.

    A `block_size` of 0 means one scale and zero point for each row, or for all.
    """
    codes, scales, zeros = parts
    by_row, block_size = not block_size, block_size or _BLOCK_OF_A_ROW
    if not all(part is None or is_constant(part) for part in parts) or len(shape_of(codes)) != 2:
        raise Declined(node, "its codes, scales and zero points are not constant matrices")
    dtype, scale_type = tensor_of(codes).dtype, tensor_of(scales).dtype
    if dtype not in _CODE_TYPES or scale_type not in FLOAT_TYPES or block_size not in _BLOCK_SIZES:
        raise Declined(node, f"{dtype} in blocks of {block_size} is not supported")
    order = -1 if is_transposed else 1
    rows, width = shape_of(codes)[::order]
    count, bits = -(-width // block_size), dtype.bitwidth
    shapes = [(), (1,), (rows,)] if by_row else [(rows, count)]
    if any(part and shape_of(part)[::order] not in shapes for part in (scales, zeros)):
        raise Declined(node, "it has not one scale and zero point a block")

    def read(value: ir.Value) -> Array:
        tensor = tensor_of(value)
        if isinstance(tensor, ir.ExternalTensor):  # which would keep what it has unpacked
            tensor = streamed.view(tensor, shape_of(value))
        array = np.asarray(tensor.numpy())
        if by_row and value is not codes:
            return np.broadcast_to(array.reshape(-1, 1), (rows, count))
        return array.T if is_transposed else array

    def lazy(dtype: ir.DataType, shape: tuple[int, ...], make: Callable[[], Array]) -> ir.Value:
        tensor = ir.LazyTensor(lambda: ir.Tensor(make().reshape(shape)), dtype, ir.Shape(shape))
        return editor.initializer("weight", tensor)

    def packed(value: ir.Value | None, *shape: int) -> ir.Value:
        def make() -> Array:
            unsigned = np.zeros((rows, np.prod(shape) * 8 // bits), np.uint8)
            if value is not None:
                array = read(value).astype(np.uint8)
                unsigned[:, : array.shape[1]] = array
            if dtype.is_signed():  # Project's codes count from the lowest
                unsigned ^= 1 << (bits - 1)
            return _pack(unsigned, bits)

        return lazy(ir.DataType.UINT8, (rows, *shape), make)

    is_centred = zeros is None and dtype.is_signed()  # as Project is without zero points
    return Repacked(
        [
            packed(codes, count, block_size * bits // 8),
            lazy(scale_type, (rows, count), lambda: np.ascontiguousarray(read(scales))),
            None if is_centred else packed(zeros, -(-count * bits // 8)),
        ],
        {"in_features": width, "out_features": rows, "bits": bits, "block_size": block_size},
    )


def from_float_zero_points(editor: Editor, zeros: ir.Value, bits: int) -> ir.Value:
    """Packed like codes if each is one, as the kernels read those faster; otherwise in float32."""
    tensor = streamed.mapped(tensor_of(zeros), ir.DataType.FLOAT, lambda z: z.astype(np.float32))
    read, (rows, count) = streamed.reader(tensor), shape_of(zeros)
    if all(np.isin(read(*band), np.arange(1 << bits)).all() for band in streamed.bands(tensor)):
        tensor = streamed.Banded(
            ir.DataType.UINT8,
            (rows, -(-count * bits // 8)),
            lambda: lambda first, stop: _pack(read(first, stop).astype(np.uint8), bits),
        )
    return editor.initializer("weight", tensor)


def _pack(codes: Array, bits: int) -> Array:
    if bits == 8:
        return codes
    codes = np.pad(codes, [(0, 0), (0, 1)]) if codes.shape[1] % 2 else codes
    return np.asarray((codes[:, ::2] & 15) | (codes[:, 1::2] << 4))
