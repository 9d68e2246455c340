"""Which cache slots each row's tokens take, and the model inputs that say so.

The states are immutable: a step that fails simply keeps the earlier one.
"""

from typing import NamedTuple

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


class SharedSlots(NamedTuple):
    """For models that honour any mask: a token, real or not, takes the same slot in every row."""

    lengths: Integers  # [batch, 1]
    mask: Integers  # [batch, slots in use]

    def plan(self, ids: Integers, real: Flags | None) -> Step:
        batch, tokens = ids.shape
        used = self.mask.shape[1]
        mask = np.empty((batch, used + tokens), np.int64)
        mask[:, :used] = self.mask
        if real is None:
            mask[:, used:] = 1
            positions = _positions(self.lengths, tokens)
            return Step(ids, mask, positions, None, SharedSlots(self.lengths + tokens, mask))
        mask[:, used:] = real
        totals = self.lengths + real.cumsum(axis=1)
        return Step(ids, mask, (totals - 1) * real, None, SharedSlots(totals[:, -1:].copy(), mask))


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
            order = np.argsort(~real, axis=1, kind="stable")[:, : max(counts.max(), 1)]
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


def _positions(lengths: Integers, tokens: int) -> Integers:
    return lengths if tokens == 1 else lengths + np.arange(tokens)
