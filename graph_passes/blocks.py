"""Repacks weights in ONNX's own block quantisation into Project's format, which is MatMulNBits'."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from . import bands
from .editor import Editor
from .errors import Declined
from .graph import FLOAT_TYPES, Array, is_constant
from .weights import shape_of, tensor_of

_CODE_TYPES = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT8, ir.DataType.UINT8)
_BLOCK_SIZES = (16, 32, 64, 128, 256)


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
    """`parts` are the codes, scales and zero points. Blocks run along rows, unless transposed."""
    codes, scales, zeros = parts
    if not all(part is None or (is_constant(part) and len(shape_of(part)) == 2) for part in parts):
        raise Declined(node, "its codes, scales and zero points are not constant matrices")
    dtype, scale_type = tensor_of(codes).dtype, tensor_of(scales).dtype
    if dtype not in _CODE_TYPES or scale_type not in FLOAT_TYPES or block_size not in _BLOCK_SIZES:
        raise Declined(node, f"{dtype} in blocks of {block_size} is not supported")
    order = -1 if is_transposed else 1
    rows, width = shape_of(codes)[::order]
    count, bits = -(-width // block_size), dtype.bitwidth
    if any(part and shape_of(part)[::order] != (rows, count) for part in (scales, zeros)):
        raise Declined(node, "it has not one scale and zero point a block")

    def read(value: ir.Value) -> Array:
        tensor = tensor_of(value)
        if isinstance(tensor, ir.ExternalTensor):  # which would keep what it has unpacked
            tensor = bands.view(tensor, shape_of(value))
        return np.asarray(tensor.numpy()).T if is_transposed else np.asarray(tensor.numpy())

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
            return unsigned if bits == 8 else (unsigned[:, ::2] & 15) | (unsigned[:, 1::2] << 4)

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
