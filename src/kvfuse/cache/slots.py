"""Which cache slots each row's tokens take, and the model inputs that say so.

The states are immutable: a step that fails simply keeps the earlier one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Step(NamedTuple):
    input_ids: NDArray[Any]  # or embeddings, [batch, tokens, width]
    attention_mask: Integers
    position_ids: Integers
    columns: Integers | None  # where each of the caller's tokens went, if any moved
    after: "SharedSlots | PackedSlots"

    @property
    def total(self) -> int:
        """The slots that the longest row has in use once the step is run."""
        return int(self.attention_mask.shape[1])

    @property
    def past(self) -> int:
        return self.total - int(self.input_ids.shape[1])

    @property
    def counts(self) -> Integers:
        """[batch]: the real tokens of a step of packed slots."""
        return self.after.extents - self.position_ids[:, 0]

    def as_given(self, logits: NDArray[Any]) -> NDArray[Any]:
        """The step's logits, in the order of the caller's tokens."""
        return logits if self.columns is None else _taken(logits, self.columns)


class SharedSlots(NamedTuple):
    """For models that honour any mask: a token, real or not, takes the same slot in every row.

    Padding moves to the left of the step, so that a prompt leaves no gap before what follows it.
    """

    lengths: Integers  # [batch, 1]
    mask: Integers  # [batch, slots in use]

    def plan(self, ids: NDArray[Any], real: Flags | None) -> Step:
        if real is None:
            columns, after = None, self.lengths + ids.shape[1]
            positions = _positions(self.lengths, ids.shape[1])
        else:
            order = np.argsort(real, axis=1, kind="stable")[:, -_widest(real) :]
            columns = -real[:, ::-1].cumsum(axis=1)[:, ::-1] * real
            ids, real = _taken(ids, order), _taken(real, order)
            totals = self.lengths + real.cumsum(axis=1)
            positions, after = (totals - 1) * real, totals[:, -1:].copy()
        used = self.mask.shape[1]
        mask = np.empty((len(ids), used + ids.shape[1]), np.int64)
        mask[:, :used] = self.mask
        mask[:, used:] = 1 if real is None else real
        return Step(ids, mask, positions, columns, SharedSlots(after, mask))

    @property
    def extents(self) -> Integers:
        """[batch]: the slots in use."""
        return np.full(len(self.mask), self.mask.shape[1])

    def of_rows(self, rows: Integers) -> "SharedSlots":
        return SharedSlots(self.lengths[rows], self.mask[rows])

    def cropped(self, lengths: Integers) -> "SharedSlots":
        mask = self.mask * (self.mask.cumsum(axis=1) <= lengths)
        return SharedSlots(lengths, mask[:, : mask.nonzero()[1].max(initial=-1) + 1])


class PackedSlots(NamedTuple):
    """Each row's tokens fill its slots from 0 on, and the mask tells the model where it ends.

    Padding moves to the right of the step and is run as if it were real. No real token attends to
    it, and the next step overwrites it.
    """

    lengths: Integers  # [batch, 1]
    marks_ends: bool = False  # the model does not count the mask's ones; see Locate
    marks_padding: bool = False  # so that no state takes it in

    def plan(self, ids: NDArray[Any], real: Flags | None) -> Step:
        if real is None:
            columns, after = None, self.lengths + ids.shape[1]
        else:
            order = np.argsort(~real, axis=1, kind="stable")[:, : _widest(real)]
            ids = _taken(ids, order)
            columns = (real.cumsum(axis=1) - 1) * real
            after = self.lengths + real.sum(axis=1, keepdims=True)
        tokens = ids.shape[1]
        mask = self.mask(tokens)
        if self.marks_padding and real is not None:
            for row, start, end in zip(mask, after.flat, (self.lengths + tokens).flat, strict=True):
                row[start:end] = 0 if self.marks_ends else -1
        positions = _positions(self.lengths, tokens)
        return Step(ids, mask, positions, columns, PackedSlots(after, *self[1:]))

    def mask(self, tokens: int) -> Integers:
        """For a step of that many tokens, all real."""
        totals = [length + tokens for (length,) in self.lengths.tolist()]
        width = max(totals)
        mask = np.empty((len(totals), width), np.int64)
        mask.fill(1)
        for row, total in enumerate(totals):
            if total < width:
                mask[row, total:] = total - width if self.marks_ends else 0
        return mask

    @property
    def extents(self) -> Integers:
        """[batch]: the slots in use."""
        return self.lengths[:, 0]

    def of_rows(self, rows: Integers) -> "PackedSlots":
        return self._replace(lengths=self.lengths[rows])

    def cropped(self, lengths: Integers) -> "PackedSlots":
        return self._replace(lengths=lengths)


def empty_slots(padding: str, batch: int, marks_ends: bool = False) -> SharedSlots | PackedSlots:
    lengths = np.zeros((batch, 1), np.int64)
    if padding == "anywhere" and not marks_ends:
        return SharedSlots(lengths, np.zeros((batch, 0), np.int64))
    return PackedSlots(lengths, marks_ends)


def _taken(array: NDArray[Any], columns: Integers) -> NDArray[Any]:
    return array[np.arange(len(array))[:, None], columns]


def _widest(real: Flags) -> int:
    return max(int(real.sum(axis=1).max()), 1)


def _positions(lengths: Integers, tokens: int) -> Integers:
    return lengths if tokens == 1 else lengths + np.arange(tokens)
