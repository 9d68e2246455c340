"""How many leading slots two rows have alike, from the reorders that made them.

Rows stand in a line, those of one ancestor together. Two rows then share the least that any two
neighbours between them share, as in a suffix array, so the record grows only with the batch.
"""

from typing import NamedTuple

import numpy as np

from .slots import Integers


class Ancestry(NamedTuple):
    places: Integers  # [batch]: each row's place in the line
    shared: Integers  # [batch]: the slots that each place has in common with the next
    intact: Integers  # [batch]: each row's slots that are as the last reorder left them

    @classmethod
    def unrelated(cls, batch: int) -> "Ancestry":
        return cls(np.arange(batch), np.zeros(batch, np.int64), np.zeros(batch, np.int64))

    def alike(self, first: Integers, second: Integers, extents: Integers) -> Integers:
        """For each pair of rows. `extents` are all rows' slots in use."""
        low, high = np.sort([self.places[first], self.places[second]], axis=0)
        alike = np.minimum(self.intact[first], self.intact[second])
        least, span = self.shared, 1  # least[i] is the least of shared[i : i + span]
        while (far := high - low >= span).any():
            ends = np.minimum(least[low[far]], least[high[far] - span])
            alike[far] = np.minimum(alike[far], ends)
            least, span = np.minimum(least[:-span], least[span:]), 2 * span
        return np.where(first == second, extents[first], alike)

    def of_rows(self, rows: Integers, extents: Integers) -> "Ancestry":
        line = np.argsort(self.places[rows], kind="stable")
        shared = self.alike(rows[line], np.roll(rows[line], -1), extents)
        return Ancestry(np.argsort(line), shared, extents[rows])

    def changed_from(self, slots: Integers) -> "Ancestry":
        """Each row's slots from this one on may be written again."""
        return self._replace(intact=np.minimum(self.intact, slots))
