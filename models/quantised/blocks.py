"""What the formats share: from groups of codes to the blocks that Project reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from ...format import codes, streamed
from ...format.errors import Error
from ...format.graph import Array
from ...format.weights import Tensor, Weight
from ..checkpoint import Checkpoint
from ..config import Config

UINT8, WORDS = ir.DataType.UINT8, [ir.DataType.INT32]

_BLOCK_SIZES = (128, 64, 32, 16)
_ONE_GROUP = -1


class Coded(NamedTuple):
    weight: Weight
    order: Array | None = None  # the input channel that each column multiplies, if not its own


class Format(Protocol):
    @property
    def skipped(self) -> Sequence[str]:
        """Patterns for the tensors that it has no use for."""

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        """Whether this module is quantised: any may have been left as it was."""

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded: ...


@dataclass(frozen=True)
class Groups:
    """Runs of a row's codes, each with one scale and zero point."""

    bits: int
    size: int = _ONE_GROUP
    format: str = codes.INT

    def count(self, columns: int) -> int:
        return 1 if self.size == _ONE_GROUP else -(-columns // self.size)

    def words(self, count: int) -> int:
        """The int32 words that hold so many codes."""
        return -(-count * self.bits // 32)

    def order(self, checkpoint: Checkpoint, name: str, columns: int) -> Array | None:
        """What sorts the columns by their groups, which the tensor `name` may list."""
        if name not in checkpoint:
            return None
        groups = checkpoint.take(name, [columns], (*WORDS, ir.DataType.INT64))
        listed = streamed.reader(groups)(0, columns)
        order = np.argsort(listed, kind="stable").astype(np.int32)
        if not np.array_equal(listed[order], self._of_columns(np.arange(columns))):
            raise Error(f"{checkpoint.folder}: {name} does not make groups of {self.size}")
        return None if np.array_equal(order, np.arange(columns)) else order

    def coded(
        self,
        packed: Tensor,
        columns: int,
        scales: Tensor,
        zero_points: Tensor | None = None,
        order: Array | None = None,
    ) -> Coded:
        """`packed` has a row of codes for each output, in elements of any type, low bits first.

        `scales` and the uint8 `zero_points` are [outputs, groups].
        """
        bits, span = self.bits, columns if self.count(columns) == 1 else self.size
        block = next((size for size in _BLOCK_SIZES if span % size == 0), _BLOCK_SIZES[-1])
        groups = self._of_columns(np.arange(0, columns, block))
        row_bytes = len(groups) * block * bits // 8

        def in_blocks(rows: Array) -> Array:
            data = rows.view(np.uint8)[:, :row_bytes]
            if order is not None:
                data = codes.pack(codes.unpack(data, bits).take(order, axis=1), bits)
            if data.shape[1] < row_bytes:
                data = np.pad(data, [(0, 0), (0, row_bytes - data.shape[1])])
            return data.reshape(len(rows), len(groups), -1)

        def packed_zeros(rows: Array) -> Array:
            return codes.pack(rows.take(groups, axis=1), bits)

        weight = Weight(
            by_rows(packed, UINT8, [len(groups), block * bits // 8], in_blocks),
            columns,
            by_rows(scales, scales.dtype, [len(groups)], lambda rows: rows.take(groups, axis=1)),
            zero_points
            and by_rows(zero_points, UINT8, [-(-len(groups) * bits // 8)], packed_zeros),
            bits,
            block,
            self.format,
        )
        return Coded(weight, order)

    def unpacked(self, words: Tensor, count: int) -> Tensor:
        """The first `count` codes of each row, a byte each."""
        return by_rows(
            words, UINT8, [count], lambda w: codes.unpack(w.view(np.uint8), self.bits)[:, :count]
        )

    def _of_columns(self, columns: Array) -> Array:
        return np.zeros_like(columns) if self.size == _ONE_GROUP else columns // self.size


def group_size(settings: Config, name: str = "group_size") -> int:
    size = settings.integer(name, _ONE_GROUP, lowest=_ONE_GROUP)
    if size != _ONE_GROUP and (not size or size % _BLOCK_SIZES[-1]):
        raise settings.unimplemented(name, f"it has multiples of {_BLOCK_SIZES[-1]}")
    return size


def by_rows(
    tensor: Tensor, dtype: ir.DataType, row: Sequence[int], convert: Callable[[Array], Array]
) -> Tensor:
    """`convert` makes a row of this shape from each of the tensor's."""

    def start() -> streamed.Reader:
        read = streamed.reader(tensor)
        return lambda first, stop: convert(np.ascontiguousarray(read(first, stop)))

    return streamed.Banded(dtype, [tensor.shape.numpy()[0], *row], start)
