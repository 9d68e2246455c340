"""The states of recurrent layers.

A call's first run reads one bank and writes another, and its later runs work in place. So the state
before the latest call is always there, at the cost of no copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Self

import numpy as np

from .buffers import Buffers, Kind, Places
from .carried import Carried, Run
from .slots import Integers, Step

_NONE = -1  # the length of a state that is torn, or of a text that is gone


class _Bank:
    """A state for each row. Its memory is allocated when it is first needed."""

    def __init__(self, kinds: list[Kind], batch: int) -> None:
        self.lengths = np.full(batch, _NONE)
        self._kinds = kinds
        self.allocated: Buffers | None = None

    @property
    def buffers(self) -> Buffers:
        self.allocated = self.allocated or Buffers(self._kinds, len(self.lengths), 1)
        return self.allocated

    def copy(self, rows: Integers, source: "_Bank", origins: Integers) -> None:
        self.lengths[rows] = _NONE
        if (is_held := source.lengths[origins] != _NONE).any():
            self.buffers.copy(Places(rows), source.buffers, Places(origins), is_held * 1)
        self.lengths[rows] = source.lengths[origins]


class States(Carried):
    def __init__(self, kinds: list[Kind], batch: int) -> None:
        self._kinds, self._rows = kinds, np.arange(batch)
        self._live, self._before_call, self._before_prompt = (_Bank(kinds, batch) for _ in range(3))
        self._is_kept = np.zeros(batch, bool)  # whether this call has filled `_before_call`
        self._blank = cache(lambda: _blank(kinds))  # copies share it
        self._live.buffers  # noqa: B018  # so that too large a batch is refused now

    @property
    def lengths(self) -> Integers:
        return self._live.lengths

    @property
    def nbytes(self) -> int:
        return sum(bank.allocated.nbytes for bank in self._banks if bank.allocated)

    def rewind(self, lengths: Integers) -> None:
        for bank in self._banks:
            bank.lengths[bank.lengths > lengths] = _NONE
        if (self._live.lengths == lengths).all():
            return
        if (self._before_call.lengths == lengths).all():
            self._swap()
        for bank in (self._before_call, self._before_prompt):
            rows = np.flatnonzero(bank.lengths > self._live.lengths)
            self._live.copy(rows, bank, rows)
        if len(rows := np.flatnonzero(self._live.lengths == _NONE)):
            self._live.copy(rows, self._blank(), 0 * rows)

    def begin(self, rows: Integers, is_prompt: bool) -> None:
        self._is_kept.fill(False)
        if is_prompt:
            rows = rows[self._live.lengths[rows] > 0]
            self._before_prompt.copy(rows, self._live, rows)

    @contextmanager
    def running(self, step: Step, steps: int) -> Iterator[Run]:
        after = self._live.lengths + step.counts + (steps - 1)
        past = self._live.buffers
        if steps == 1 and not self._is_kept.any():
            self._before_call.lengths.fill(_NONE)
            self._swap()
            self._is_kept.fill(True)
        else:
            self._keep(self._rows)
            self._live.lengths.fill(_NONE)
        yield Run(step, past, self._live.buffers)
        self._live.lengths = after

    def of_rows(self, rows: Integers, capacity: int, with_kept: bool) -> Self:
        new = type(self)(self._kinds, len(rows))
        new._blank = self._blank
        new._is_kept.fill(not with_kept)
        for target, bank in zip(new._banks, self._banks[: 3 if with_kept else 1], strict=False):
            target.copy(new._rows, bank, rows)
        return new

    def reorder(self, rows: Integers, alike: Integers) -> None:
        if (rows != self._rows).any():
            self._before_call.copy(self._rows, self._live, rows)
            self._swap()
            for bank in (self._before_call, self._before_prompt):
                bank.lengths[rows != self._rows] = _NONE

    def take(self, rows: Integers, part: Self) -> None:
        self._keep(rows)
        self._live.copy(rows, part._live, part._rows)

    def skip_to(self, length: int) -> None:
        self._live.lengths.fill(length)

    @property
    def _banks(self) -> tuple[_Bank, ...]:
        return self._live, self._before_call, self._before_prompt

    def _swap(self) -> None:
        self._live, self._before_call = self._before_call, self._live

    def _keep(self, rows: Integers) -> None:
        rows = rows[~self._is_kept[rows]]
        self._before_call.copy(rows, self._live, rows)
        self._is_kept[rows] = True


def _blank(kinds: list[Kind]) -> _Bank:
    bank = _Bank(kinds, 1)
    bank.buffers.clear()
    bank.lengths.fill(0)
    return bank
