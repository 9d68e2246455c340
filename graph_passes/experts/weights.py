"""Reads the weights of MoE and QMoE, in each of ORT's layouts, without changing a code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format import codes, streamed
from ...format.errors import Declined
from ...format.graph import FLOAT_TYPES, Array, attribute, constant, is_constant, operand, optional
from ...format.weights import Tensor, Weight
from ..dense.weights import shape_of, tensor_of

_UINT8 = ir.DataType.UINT8
_BLOCK_SIZES = (256, 128, 64, 32, 16)
_MXFP4_BLOCK = 32
_CUTLASS_TILE = 64  # inputs
_CUTLASS_ROWS = 4  # the most that it mixes
_JUDGED_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Experts:
    count: int
    weight: Weight
    bias: Array | None  # [count, out_features]


class _Inputs(NamedTuple):
    """The places of one matrix's parts among a node's inputs."""

    weight: int
    bias: int
    scales: int | None = None
    zero_points: int = 0
    global_scale: int = 0


_INPUTS = {
    "MoE": (_Inputs(2, 3), _Inputs(4, 5)),
    "QMoE": (_Inputs(2, 4, 3, 11, 15), _Inputs(5, 7, 6, 12, 16)),
}


def read_experts(node: ir.Node, width: int, dtype: ir.DataType) -> tuple[Experts, Experts]:
    """The gates' rows and then the other halves'; and the projections back to `width`."""
    if not all(map(is_constant, filter(None, node.inputs[2:]))):
        raise Declined(node, "its weights are not constant")
    places = _INPUTS[node.op_type]
    sizing = optional(node, places[0].scales or places[0].weight)
    if sizing is None or len(shape_of(sizing)) < 2:
        raise Declined(node, "it has no scale for each output")
    count, rows = shape_of(sizing)[:2]
    shapes = [(count, rows, width), (count, width, rows // 2)]
    if node.op_type == "MoE":
        weights = [
            Weight.from_parts(
                [_tensor(node, each.weight, shape, *FLOAT_TYPES), None, None], shape[2]
            )
            for each, shape in zip(places, shapes, strict=True)
        ]
    else:
        weights = _quantised(node, shapes, dtype)
    biases = [_bias(node, each.bias, shape) for each, shape in zip(places, shapes, strict=True)]
    # ORT takes a fusion of 0 with no third matrix for 1, as the first exports of gpt-oss had it.
    if attribute(node, "swiglu_fusion", 0) != 2:
        order = np.arange(rows).reshape(-1, 2).T.ravel()
        weights[0] = weights[0].taken((rows * np.arange(count)[:, None] + order).ravel())
        biases[0] = None if biases[0] is None else np.ascontiguousarray(biases[0][:, order])
    return Experts(count, weights[0], biases[0]), Experts(count, weights[1], biases[1])


def _tensor(node: ir.Node, index: int, shape: tuple[int, ...], *types: ir.DataType) -> Tensor:
    value = optional(node, index)
    if value is None or shape_of(value) != shape or tensor_of(value).dtype not in types:
        raise Declined(node, f"input {index} is not a {types[0]} constant of {list(shape)}")
    return tensor_of(value)


def _bias(node: ir.Node, index: int, shape: tuple[int, ...]) -> Array | None:
    if optional(node, index) is None:
        return None
    bias = streamed.reader(_tensor(node, index, shape[:2], *FLOAT_TYPES))(0, shape[0])
    return np.array(bias) if bias.any() else None


def _quantised(
    node: ir.Node, shapes: list[tuple[int, int, int]], dtype: ir.DataType
) -> list[Weight]:
    places, usual = _INPUTS["QMoE"], attribute(node, "expert_weight_bits", 4)
    bits = [attribute(node, f"fc{n}_expert_weight_bits", usual) for n in (1, 2)]
    if unknown := set(bits) - {4, 8}:
        raise Declined(node, f"{min(unknown)}-bit weights are not supported")
    if attribute(node, "quant_type") == "fp4":
        return [_mxfp4(node, *each) for each in zip(places, shapes, strict=True)]
    stored = [_integers(node, *each) for each in zip(places, shapes, bits, strict=True)]
    # Either matrix may have one shape both ways round, but never both of them.
    is_transposed = any(
        shape_of(operand(node, each.weight))[1] != shape[1]
        for each, shape in zip(places, shapes, strict=True)
    )
    stated = attribute(node, "weights_prepacked", -1)
    may_be_for_cuda = stated != 0 and dtype != ir.DataType.FLOAT
    if may_be_for_cuda and all(width % _CUTLASS_TILE == 0 for *_, width in shapes):
        ordered = [_in_plain_order(weight) for weight in stored]
        # Older exports for CUDA, with a scale a row, differ from the others only in their codes.
        is_older = not attribute(node, "block_size") and not _has_peaks(stored[0])
        if is_transposed or stated == 1 or (is_older and _has_peaks(ordered[0])):
            return ordered
    if is_transposed or stated == 1:
        raise Declined(node, "its weights are not in ORT's layout for the CPU or for CUDA")
    return stored


def _integers(node: ir.Node, places: _Inputs, shape: tuple[int, int, int], bits: int) -> Weight:
    """With its codes in the order in which they are stored."""
    assert places.scales is not None
    (count, rows, width), stated = shape, max(attribute(node, "block_size", 0), 0)
    block = stated or next((size for size in _BLOCK_SIZES if width % size == 0), 0)
    if block not in _BLOCK_SIZES or width % block:
        raise Declined(node, f"{width} inputs in blocks of {block} are not supported")
    blocks, zeros = width // block, None
    packed, sides = (count, rows, blocks, block * bits // 8), (rows, width * bits // 8)
    if shape_of(operand(node, places.weight))[1:] != sides:
        sides = width, rows * bits // 8
    data = streamed.reshaped(_tensor(node, places.weight, (count, *sides), _UINT8), packed)
    if stated:
        scales = _tensor(node, places.scales, packed[:3], *FLOAT_TYPES)
    else:
        scales = _tensor(node, places.scales, packed[:2], *FLOAT_TYPES)
        scales = _converted(scales, scales.dtype, packed[:3], lambda each: each.repeat(blocks))
    if optional(node, places.zero_points):
        zeros = _tensor(node, places.zero_points, (count, rows, -(-blocks * bits // 8)), _UINT8)
    return Weight.from_parts([data, scales, zeros], width, bits, block)


def _has_peaks(weight: Weight) -> bool:
    """Whether each row has a code at an end of its range, as ORT's quantisers leave them."""
    packed = streamed.reader(weight.data)(0, min(weight.out_features, _JUDGED_ROWS))
    steps = codes.unpack(packed, weight.bits).astype(int) - (middle := 1 << (weight.bits - 1))
    peaks = np.abs(steps.reshape(-1, weight.in_features)).max(axis=1)
    return bool(np.all((peaks == 0) | (peaks >= middle - 1)))


def _in_plain_order(weight: Weight) -> Weight:
    rows, *rest = weight.data.shape.numpy()
    together = (rows // _CUTLASS_ROWS, _CUTLASS_ROWS, *rest)
    convert = partial(_from_cutlass, width=weight.in_features, bits=weight.bits)
    data = _converted(streamed.reshaped(weight.data, together), _UINT8, together, convert)
    return replace(weight, data=streamed.reshaped(data, (rows, *rest)))


def _from_cutlass(packed: Array, width: int, bits: int) -> Array:
    """Undoes the order in which CUTLASS's mixed product for sm_80 wants its codes."""
    rows_together, pairs_in_word = 16 // bits, 16 // bits
    x = codes.unpack(packed, bits)
    # A word holds its even codes first; neighbouring rows take turns by tiles; and within 4 words
    # of a row, each has the pairs that one lane of a matrix instruction takes.
    x = x.reshape(-1, 2, pairs_in_word).swapaxes(1, 2)
    x = x.reshape(-1, width // _CUTLASS_TILE, rows_together, _CUTLASS_TILE).swapaxes(1, 2)
    x = x.reshape(-1, 4, pairs_in_word, 2).swapaxes(1, 2)
    return codes.pack(x.reshape(-1, width), bits)


def _mxfp4(node: ir.Node, places: _Inputs, shape: tuple[int, int, int]) -> Weight:
    """ORT's codes are transposed."""
    assert places.scales is not None
    (count, rows, width), factors = shape, optional(node, places.global_scale)
    if width % _MXFP4_BLOCK or (factors and (constant(factors) != 1).any()):
        raise Declined(node, "its MXFP4 weights have a part of a block, or a further scale")
    packed = (count, rows, width // _MXFP4_BLOCK, _MXFP4_BLOCK // 2)
    data = _tensor(node, places.weight, (count, width, rows // 2), _UINT8)
    data = _converted(
        data, _UINT8, packed, lambda x: codes.pack(codes.unpack(x, 4).swapaxes(1, 2), 4)
    )
    scales = _tensor(node, places.scales, packed[:3], ir.DataType.FLOAT8E8M0, _UINT8)
    scales = _converted(scales, _UINT8, packed[:3], lambda each: each.view(np.uint8))
    return Weight.from_parts([data, scales, None], width, 4, _MXFP4_BLOCK, codes.MXFP4)


def _converted(
    tensor: Tensor, dtype: ir.DataType, shape: tuple[int, ...], convert: Callable[[Array], Array]
) -> Tensor:
    """`convert` takes a band of the first axis."""

    def start() -> streamed.Reader:
        read = streamed.reader(tensor)
        return lambda first, stop: convert(read(first, stop)).reshape(-1, *shape[1:])

    return streamed.Banded(dtype, shape, start)
