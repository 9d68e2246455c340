"""Which cache slots each row's tokens take, and the model inputs that say so.

The states are immutable: a step that fails simply keeps the earlier one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Step(NamedTuple):
    input_ids: Integers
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

    def as_given(self, logits: NDArray[Any]) -> NDArray[Any]:
        """The step's logits, in the order of the caller's tokens."""
        if self.columns is None:
            return logits
        return logits[np.arange(len(logits))[:, None], self.columns]


class SharedSlots(NamedTuple):
    """For models that honour any mask: a token, real or not, takes the same slot in every row.

    Padding moves to the left of the step, so that a prompt leaves no gap before what follows it.
    """

    lengths: Integers  # [batch, 1]
    mask: Integers  # [batch, slots in use]

    def plan(self, ids: Integers, real: Flags | None) -> Step:
        if real is None:
            columns, after = None, self.lengths + ids.shape[1]
            positions = _positions(self.lengths, ids.shape[1])
        else:
            order = np.argsort(real, axis=1, kind="stable")[:, -_widest(real) :]
            columns = -real[:, ::-1].cumsum(axis=1)[:, ::-1] * real
            ids, real = np.take_along_axis(ids, order, 1), np.take_along_axis(real, order, 1)
            totals = self.lengths + real.cumsum(axis=1)
            positions, after = (totals - 1) * real, totals[:, -1:].copy()
        used = self.mask.shape[1]
        mask = np.empty((len(ids), used + ids.shape[1]), np.int64)
        mask[:, :used] = self.mask
        mask[:, used:] = 1 if real is None else real
        return Step(ids, mask, positions, columns, SharedSlots(after, mask))


class PackedSlots(NamedTuple):
    """For models that count the mask's ones: each row's tokens fill its slots from 0 on.

    Padding moves to the right of the step and is run as if it were real. No real token attends to
    it, and the next step overwrites it.
    """

    lengths: Integers  # [batch, 1]

    def plan(self, ids: Integers, real: Flags | None) -> Step:
        if real is None:
            columns, after = None, self.lengths + ids.shape[1]
        else:
            counts = real.sum(axis=1, keepdims=True)
            order = np.argsort(~real, axis=1, kind="stable")[:, : _widest(real)]
            ids = np.take_along_axis(ids, order, axis=1)
            columns, after = (real.cumsum(axis=1) - 1) * real, self.lengths + counts
        batch, tokens = ids.shape
        totals = [length + tokens for (length,) in self.lengths.tolist()]
        mask = np.zeros((batch, max(totals)), np.int64)
        for row, total in enumerate(totals):
            mask[row, :total] = 1
        return Step(ids, mask, _positions(self.lengths, tokens), columns, PackedSlots(after))


def empty_slots(padding: str, batch: int) -> SharedSlots | PackedSlots:
    lengths = np.zeros((batch, 1), np.int64)
    if padding == "anywhere":
        return SharedSlots(lengths, np.zeros((batch, 0), np.int64))
    return PackedSlots(lengths)


def _widest(real: Flags) -> int:
    return max(int(real.sum(axis=1).max()), 1)


def _positions(lengths: Integers, tokens: int) -> Integers:
    return lengths if tokens == 1 else lengths + np.arange(tokens)
