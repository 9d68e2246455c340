"""Chooses the codes of a band of a matrix's rows.

Each function takes float32 [rows, blocks, block size] and gives the parts of a `Weight`.
"""

import numpy as np
import onnx_ir as ir

from ...format import codes
from ...format.graph import Array

INT4_BLOCK = 32

_LARGEST_FP8, _LARGEST_INT8, _LARGEST_INT4 = 448, 127, 15
_LEAST_SCALE = np.float32(1e-30)  # to divide by
_SHARES_OF_RANGE = (1, 0.95, 0.9, 0.85, 0.8)  # clipping a few weights makes the others' steps finer
_CACHED_WEIGHTS = 1 << 16
_MOST_GROUP_BLOCKS = 24  # the time that error feedback takes grows with it
# A short text overstates how inputs go together, and misses those that are seldom active.
_TRUST_IN_CORRELATIONS = 0.8
_LEAST_POWER = 0.05  # of the median input's


def to_fp8(blocks: Array, scale_type: ir.DataType) -> list[Array]:
    """Any scale rounds alike, and with a power of two a product is exact in 16 bits."""
    least = np.maximum(np.abs(blocks).max(axis=2) / _LARGEST_FP8, np.float32(scale_type.tiny))
    scales = np.exp2(np.ceil(np.log2(least)))
    numbers = (blocks / scales[..., None]).astype(ir.DataType.FLOAT8E4M3FN.numpy())
    return [numbers.view(np.uint8), scales]


def to_int8(blocks: Array, scale_type: ir.DataType) -> list[Array]:
    scales = _held_in(scale_type, np.abs(blocks).max(axis=2) / _LARGEST_INT8)
    steps = np.rint(blocks / scales[..., None]) + (_LARGEST_INT8 + 1)
    return [steps.clip(0, 255).astype(np.uint8), scales]


def groups_of(width: int) -> tuple[int, int]:
    """How many groups of adjacent inputs pass errors among themselves, and the size of each."""
    blocks = -(-width // INT4_BLOCK)
    count = -(-blocks // _MOST_GROUP_BLOCKS)
    return count, -(-blocks // count) * INT4_BLOCK


def input_products(inputs: Array) -> Array:
    """xᵀx within each group, [groups, size, size], of float32 [tokens, width]."""
    count, size = groups_of(inputs.shape[1])
    padded = np.pad(inputs, [(0, 0), (0, count * size - inputs.shape[1])])
    return np.stack([group.T @ group for group in np.hsplit(padded, count)])


class Int4Rounding:
    """Keeps a matrix's outputs close, rather than its weights, given its `input_products`.

    Columns are rounded in turn, those with the strongest inputs first, and each makes up for the
    errors of the earlier ones as far as their inputs go together (Frantar et al., "GPTQ", 2022).
    """

    def __init__(self, products: Array) -> None:
        count, size, _ = products.shape
        powers = np.einsum("gii->gi", products).astype(np.float64)
        typical = np.median(powers[powers > 0]) if powers.any() else 1
        powers = powers / typical + _LEAST_POWER
        orders = np.argsort(-powers, axis=1, kind="stable")
        self._powers = powers.astype(np.float32).reshape(-1, 1, INT4_BLOCK)
        self._columns = orders + size * np.arange(count)[:, None]
        # [group, turn, earlier turn]: the share of that one's error which this one takes on.
        self._shares = np.empty(products.shape, np.float32)
        for group, backwards in enumerate(orders[:, ::-1]):
            trusted = products[group, backwards][:, backwards].astype(np.float64)
            trusted *= _TRUST_IN_CORRELATIONS / typical
            np.fill_diagonal(trusted, powers[group, backwards])
            factor = np.linalg.cholesky(trusted)
            self._shares[group] = (factor / factor.diagonal())[::-1, ::-1].T

    def __call__(self, blocks: Array, scale_type: ir.DataType) -> list[Array]:
        rows, count, _ = blocks.shape
        # With the rows last, every step below works on long, contiguous vectors.
        columns = np.zeros((self._columns.size, rows), np.float32)
        columns[: count * INT4_BLOCK] = blocks.reshape(rows, -1).T
        scales, zeros = self._grids(columns.reshape(-1, INT4_BLOCK, rows), scale_type)
        chosen = self._codes(columns, scales, zeros)[: count * INT4_BLOCK]
        packed = codes.pack(chosen.T, 4).reshape(rows, count, -1)
        return [packed, scales[:count].T, codes.pack(zeros[:count].T.astype(np.uint8), 4)]

    def _grids(self, blocks: Array, scale_type: ir.DataType) -> tuple[Array, Array]:
        """The best scale and zero point, each [blocks, rows], for [blocks, block size, rows]."""
        low, high = blocks.min(axis=1, initial=0), blocks.max(axis=1, initial=0)
        shares = np.array(_SHARES_OF_RANGE, np.float32)[:, None, None]
        scales = _held_in(scale_type, (high - low) / _LARGEST_INT4 * shares)
        zeros = np.rint((_LARGEST_INT4 - (high + low) / scales) / 2).clip(0, _LARGEST_INT4)
        errors = np.empty_like(scales)
        step = max(_CACHED_WEIGHTS // blocks[0].size, 1)
        for part in (slice(top, top + step) for top in range(0, len(blocks), step)):
            for scale, zero, error in zip(scales, zeros, errors, strict=True):
                exact = blocks[part] / scale[part, None]
                exact += zero[part, None]
                exact -= _nearest_code(exact)
                error[part] = (self._powers[part] @ np.square(exact, out=exact))[:, 0]
        best = (errors * np.square(scales)).argmin(axis=0)[None]
        return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zeros, best, 0)[0]

    def _codes(self, columns: Array, scales: Array, zeros: Array) -> Array:
        """uint8 [width, rows]. Errors go to a batch of later turns in one product."""
        errors, shares = columns[self._columns], self._shares  # a column, until its turn
        result = np.empty(columns.shape, np.uint8)
        for first in range(0, errors.shape[1], INT4_BLOCK):
            batch = slice(first, first + INT4_BLOCK)
            targets = errors[:, batch] + shares[:, batch, :first] @ errors[:, :first]
            for turn in range(first, batch.stop):
                column = self._columns[:, turn]
                scale, zero = scales[column // INT4_BLOCK], zeros[column // INT4_BLOCK]
                recent = (shares[:, turn, None, first:turn] @ errors[:, first:turn])[:, 0]
                result[column] = code = _nearest_code(
                    (targets[:, turn - first] + recent) / scale + zero
                )
                errors[:, turn] -= (code - zero) * scale
        return result


def _nearest_code(exact: Array) -> Array:
    nearest: Array = np.rint(exact)
    return nearest.clip(0, _LARGEST_INT4, out=nearest)


def _held_in(dtype: ir.DataType, scales: Array) -> Array:
    """Codes are chosen for the scales as they will be stored."""
    return np.maximum(scales.astype(dtype.numpy()).astype(np.float32), _LEAST_SCALE)
