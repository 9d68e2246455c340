"""A cache's rows, and the runs by which each gets the logits of its own text.

Mostly a step is one run. But a run has one rotation for all its rows, and gives every row as many
tokens as the fullest gets, so some steps take several. A run of only some rows names them in its
mask. Where the model or the session cannot follow that, it takes a copy of them, or all rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..format.errors import Error
from ..format.sizes import PICKED_MARK
from .ancestry import Ancestry
from .binding import Binding
from .buffers import Bindable, Places
from .carried import Carried, Run
from .compressed import WholeBuffers
from .runner import Inputs, Request, Result, Runner
from .slots import Flags, Integers, PackedSlots, SharedSlots, Step, empty_slots
from .states import States
from .texts import LONG, SHORT, TORN, Texts
from .windows import Windows

_FEW_TOKENS = 16  # a row; running more for rows that are idle costs more than a copy of one row
_LONGEST_CHECK = 8  # tokens of a draft, with the one before it; more are a prompt


class Rows:
    """`slots` says what the rows hold. Setting it back undoes the steps since.

    `carried` may then be ahead of them, until the next call begins.
    """

    def __init__(
        self,
        runner: Runner,
        batch: int,
        capacity: int,
        inputs: Inputs,
        carried: Carried | None = None,
    ) -> None:
        layout, signature = runner.layout, runner.signature
        if (fixed := signature.fixed_batch) not in (None, batch):
            raise Error(f"the model was exported for a batch of {fixed}, and this needs {batch}")
        self.runner, self.batch, self.capacity, self._inputs = runner, batch, capacity, inputs
        self.buffers = WholeBuffers(runner.kinds, batch, capacity)
        self.carried = carried or self._nothing_carried()
        # By the buffers that a run writes, and whether it reads them too.
        self._bindings: WeakKeyDictionary[Bindable, dict[bool, Binding]] = WeakKeyDictionary()
        self.switch = layout.rotary_switch or layout.steady_length
        feeds_again = bool(self.switch or self.carried)
        self.texts = Texts.blank(signature.tokens, batch, capacity) if feeds_again else None
        self.slots = empty_slots(layout.padding, batch, layout.takes_row_ends and layout.causal)
        shares_slots = type(self.slots) is SharedSlots
        self._runs_alone = layout.mixes_rows or (shares_slots and feeds_again)
        if self._runs_alone:
            self.slots = PackedSlots(self.slots.lengths)
        self._pads_alone = bool(layout.states) and (self._runs_alone or not layout.takes_marks)
        if layout.states and not self._pads_alone:
            self.slots = PackedSlots(self.slots.lengths, layout.takes_row_ends, marks_padding=True)
        self._ceiling = min(capacity, layout.positions or capacity)
        self._is_plain = not (self.switch or self._pads_alone or (self._runs_alone and batch > 1))
        self._ancestry: Ancestry | None = None
        self._all = np.arange(batch)
        self._has_row_inputs = any(
            map(signature.is_per_row, map(runner.further_inputs.__getitem__, inputs))
        )

    @property
    def nbytes(self) -> int:
        return self.buffers.nbytes + (self.carried.nbytes if self.carried else 0)

    def begin(self, rows: Integers | None, tokens: int) -> None:
        """Before a call's steps, of these rows or of all. If it raises, see `advance`."""
        if self.carried:
            named = self._all if rows is None else rows
            self._catch_up(self.carried, named)
            self.carried.begin(named, is_prompt=tokens > _LONGEST_CHECK)

    def end(self) -> None:
        if self.carried:
            self.carried.end()

    def advance(
        self, request: Request, tokens: NDArray[Any], real: Flags | None, result: Result
    ) -> None:
        """If it raises, the caller sets `slots` back."""
        step = self.slots.plan(tokens, real)
        if type(self.slots) is SharedSlots:
            self.check_room(int(step.after.lengths.max()))
            self._check_slots(step.total)
            _refuse_gaps(step)
        elif not self._is_plain or step.total > self._ceiling:
            self._advance_with_care(self._all, step, request, tokens, real, result)
            return
        elif self.texts:
            self.texts.append(self._all, self.slots.lengths, tokens, real)
        self._run(self._all, step, request, real, result)

    def can_pick(self, tokens: int) -> bool:
        """Whether some rows can take that many where they are. Windows would grow for all rows."""
        most = self.carried and self.carried.most_steps
        is_packed = type(self.slots) is PackedSlots
        return self.runner.picks_rows and is_packed and tokens <= (most or tokens)

    def advance_picked(
        self,
        rows: Integers,
        request: Request,
        tokens: NDArray[Any],
        real: Flags | None,
        result: Result,
    ) -> None:
        """As `advance`, for rows that `can_pick` allows."""
        step = self.slots.of_rows(rows).plan(tokens, real)
        self._advance_with_care(rows, step, request, tokens, real, result)

    def check_room(self, longest: int) -> None:
        limit = self.runner.layout.positions
        if limit is not None and longest > limit:
            raise Error(f"the model has {limit} positions, and {longest} are needed")
        self._check_slots(longest)

    def steps_together(self, most: int, rows: Integers | None = None) -> int:
        """How many steps of one token can be one run."""
        lengths = self.slots.lengths if rows is None else self.slots.lengths[rows]
        shortest, longest = lengths.min(), int(lengths.max())
        if self.switch and (shortest < self.switch or self.runner.layout.steady_length):
            most = min(most, self.switch - longest)
        if self.carried and self.carried.most_steps:
            most = min(most, self.carried.most_steps)
        return 1 if self._runs_alone else max(most, 1)

    def crop(self, lengths: Integers) -> None:
        self.slots = self.slots.cropped(lengths)
        self._ancestry = self._ancestry and self._ancestry.changed_from(self.slots.extents)

    def reordered(self, rows: Integers) -> "Rows":
        """In place if the batch stays: beams differ only in their last few tokens."""
        extents, ancestry = self.slots.extents, self._ancestry or Ancestry.unrelated(self.batch)
        new = self if len(rows) == self.batch else self.copy_of(rows, self.capacity)
        if new is self:
            texts = self.texts and self.texts.of_rows(rows, self.capacity, extents.max())
            inputs = self._inputs_of(rows)
            if any(inputs[name] is not self._inputs[name] for name in inputs):
                self._bindings.clear()
            if self.carried:
                self.carried.rewind(extents, self._all)
            alike = ancestry.alike(np.arange(self.batch), rows, extents)
            self.buffers.move(rows, alike, extents[rows])
            if self.carried:
                self.carried.reorder(rows, alike)
            self.slots, self.texts, self._inputs = self.slots.of_rows(rows), texts, inputs
        new._ancestry = ancestry.of_rows(rows, extents)
        return new

    def copy(self, capacity: int) -> "Rows":
        new = self.copy_of(np.arange(self.batch), capacity)
        new._ancestry = self._ancestry
        return new

    def copy_of(self, rows: Integers, capacity: int, with_kept: bool = True) -> "Rows":
        carried = self.carried and self.carried.of_rows(rows, capacity, with_kept)
        new = Rows(self.runner, len(rows), capacity, self._inputs_of(rows), carried)
        new.slots = self.slots.of_rows(rows)
        sizes = new.slots.extents
        new.buffers.copy(Places(np.arange(len(rows))), self.buffers, Places(rows), sizes)
        new.texts = self.texts and self.texts.of_rows(rows, capacity, sizes.max())
        return new

    @contextmanager
    def apart(self, rows: Integers, tokens: int) -> Iterator["Rows"]:
        """A copy of the rows, to add up to `tokens` to: ORT cannot bind part of a GPU's tensor."""
        if type(self.slots) is SharedSlots:
            raise Error("this model computes with its mask, so its rows can only step together")
        starts = self.slots.extents[rows]
        part = self.copy_of(rows, min(int(starts.max()) + tokens, self.capacity), with_kept=False)
        yield part
        if self.carried and part.carried:
            self.carried.take(rows, part.carried)
        if self.texts and part.texts:
            starts = starts * (part.texts.rotations == self.texts.rotations[rows])
            self._tear(rows[starts == 0])
            self.texts.tokens[rows, : part.capacity] = part.texts.tokens
        source = Places(np.arange(len(rows)), starts)
        self.buffers.copy(Places(rows, starts), part.buffers, source, part.slots.extents - starts)
        if self.texts and part.texts:
            self.texts.rotations[rows] = part.texts.rotations
        self._set_lengths(rows, part.slots.lengths)

    def _nothing_carried(self) -> Carried | None:
        """For empty rows. None if no layer forgets."""
        runner = self.runner
        if runner.window:
            counts_ones = not runner.layout.takes_row_ends
            return Windows(
                runner.window_kinds, runner.window, counts_ones, self.batch, self.capacity
            )
        return States(runner.state_kinds, self.batch) if runner.state_kinds else None

    def _catch_up(self, carried: Carried, named: Integers) -> None:
        """Brings it to those rows' lengths, after a crop or a call that failed."""
        carried.rewind(lengths := self.slots.extents, named)
        if (carried.lengths[named] == lengths[named]).all():
            return
        carried.rewind(lengths, self._all)
        carried.begin(self._all, is_prompt=False)
        picks = self.can_pick(self.runner.chunk)
        if self.batch > 1 and not (picks or self.runner.signature.fixed_batch):
            for row in np.flatnonzero(lengths - carried.lengths > _FEW_TOKENS)[:, None]:
                with self.apart(row, 0) as part:
                    part.begin(None, 0)
        assert self.texts is not None
        self.crop(carried.lengths[:, None].copy())
        filling = self.runner.filling
        while (behind := lengths - self.slots.extents).any():
            rows, count = self._all, min(int(behind.max()), self.runner.chunk)
            if picks:  # those that need little padding
                rows = np.flatnonzero((behind > 0) & (behind >= count - _FEW_TOKENS))
            places = self.slots.lengths[rows] + np.arange(count)
            real = places < lengths[rows, None]
            tokens = self.texts.tokens[rows[:, None], places * real]
            tokens[~real] = 0
            step = filling, tokens, None if real.all() else real
            advance = partial(self.advance_picked, rows) if picks else self.advance
            advance(*step, self.runner.result(filling, len(rows), count))

    def _execute(
        self, rows: Integers, step: Step, request: Request, real: Flags | None, result: Result
    ) -> None:
        """`rows` are all, in order, or fewer."""
        running = self.carried.running(step, request.steps, rows) if self.carried else nullcontext()
        with running as run:
            step = run.step if run else step
            if len(rows) < self.batch:
                step.attention_mask[:, 0] += PICKED_MARK * (rows + 1)
            self.runner.run(step, self._binding(rows, run), request, real, result)

    def _binding(self, rows: Integers, run: Run | None) -> Binding:
        past, present = (run.past, run.present) if run else (self.buffers, self.buffers)
        presents: dict[Bindable, Bindable] = {self.buffers: self.buffers, past: present}
        if self._has_row_inputs and len(rows) < self.batch:
            return self.runner.binding(presents, self._inputs_of(rows))
        bindings = self._bindings.setdefault(present, {})
        if (binding := bindings.get(past is present)) is None:
            binding = bindings[past is present] = self.runner.binding(presents, self._inputs)
        return binding

    def _run(
        self, rows: Integers, step: Step, request: Request, real: Flags | None, result: Result
    ) -> None:
        self._execute(rows, step, request, real, result)
        after = step.after
        if request.steps > 1:
            fed = result.values[:, :-1]
            if self.texts:
                self.texts.append(rows, after.lengths, fed, None)
            after = after._replace(lengths=after.lengths + fed.shape[1])
        if len(rows) == self.batch:
            self.slots = after
        else:
            self._set_lengths(rows, after.lengths)

    def _advance_with_care(
        self,
        rows: Integers,
        step: Step,
        request: Request,
        tokens: NDArray[Any],
        real: Flags | None,
        result: Result,
    ) -> None:
        given = np.ones(tokens.shape[:2], bool) if real is None else real
        ends, counts = step.after.extents, given.sum(axis=1)
        self.check_room(int(ends.max()))
        is_stepping = counts > 0
        is_long = is_stepping & (ends > (self.switch or self.capacity))
        if self.switch:
            self._rotate(rows[is_stepping], is_long[is_stepping])
        if self.texts:
            self.texts.append(rows, self.slots.lengths[rows], tokens, real)
        is_unsteady = self.runner.layout.steady_length is not None and is_long.any()
        goes_alone = len(rows) > 1 and (self._runs_alone or is_unsteady)
        goes_alone |= self._pads_alone and counts.min() < step.input_ids.shape[1]
        is_alike = is_long.any() == is_long[is_stepping].all()
        fits = not goes_alone and is_alike and step.total <= self._ceiling_for(is_long.any())
        if fits and (is_stepping.all() if len(rows) < self.batch else (rows == self._all).all()):
            self._run(rows, step, request, real, result)
            return
        for array in result:
            if array is not None:
                array[~is_stepping] = 0
        kinds = np.arange(len(rows)) if goes_alone else (2 * counts + is_long) * (not fits)
        groups = [is_stepping & (kinds == kind) for kind in np.unique(kinds[is_stepping])]
        if self.can_pick(tokens.shape[1]):
            for members in map(np.flatnonzero, groups):
                members = members[np.argsort(rows[members])]
                self._run_picked(rows[members], members, request, tokens, real, result)
        elif goes_alone or (
            tokens.shape[1] > _FEW_TOKENS and not self.runner.signature.fixed_batch
        ):
            for row in np.flatnonzero(counts)[:, None]:
                mask = None if real is None else real[row]
                with self.apart(row, tokens.shape[1]) as part:
                    part.advance(request.of_rows(row), tokens[row], mask, result.of_row(row[0]))
        else:
            for group in groups:
                self._run_only(group, is_long[group].any(), request, tokens, given, result)

    def _run_picked(
        self,
        rows: Integers,
        members: Integers,
        request: Request,
        tokens: NDArray[Any],
        real: Flags | None,
        result: Result,
    ) -> None:
        """Steps `rows`, which rise. They are the `members` of the other arguments."""
        own = None if real is None else real[members]
        step = self.slots.of_rows(rows).plan(tokens[members], own)
        part = self.runner.result(request, len(rows), tokens.shape[1])
        self._run(rows, step, request.of_rows(members), own, part)
        result.take(members, part, slice(None))

    def _run_only(
        self,
        members: Flags,
        is_long: bool | np.bool_,
        request: Request,
        tokens: NDArray[Any],
        real: Flags,
        result: Result,
    ) -> None:
        """Steps rows that get equally many tokens. The others run padding.

        A row that is too long for this run poses as empty, and gets back what that overwrites.
        """
        real, lengths = real & members[:, None], self.slots.lengths
        count = int(real.sum(axis=1).max())
        is_hidden = lengths + count > self._ceiling_for(is_long)
        step = self.slots._replace(lengths=lengths * ~is_hidden).plan(tokens, real)
        part = self.runner.result(request, *real.shape)
        with self.buffers.first_slots_kept((np.minimum(lengths, count) * is_hidden)[:, 0]):
            self._execute(self._all, step, request, real, part)
        result.take(members, part, members)
        self._set_lengths(members, step.after.lengths[members])

    def _rotate(self, rows: Integers, is_long: Flags) -> None:
        """Gives the keys of these rows the rotation of the length that they will have."""
        assert self.texts is not None
        lengths, wanted = self.slots.extents, np.where(is_long, LONG, SHORT)
        if (steady := self.runner.layout.steady_length) and lengths[rows[is_long]].any():
            raise Error(
                f"past {steady} tokens the model's rotation depends on the length, so no cached "
                "key holds there; reset the row, and feed its whole text in one step"
            )
        for index in np.flatnonzero(self.texts.rotations[rows] != wanted):
            row = rows[index : index + 1]
            if length := int(lengths[row[0]]):
                fresh = self._fed_again(row, self.texts.tokens[row, :length], is_long[index])
                self._tear(row)
                self.buffers.copy(Places(row), fresh.buffers, Places(0 * row), lengths[row])
            self.texts.rotations[row] = wanted[index]

    def _fed_again(self, row: Integers, text: NDArray[Any], is_long: bool) -> "Rows":
        """Rows of which the first starts with `text` [1, tokens], in the rotation asked for."""
        runner, length, switch = self.runner, text.shape[1], self.switch or 0
        # The long rotation takes a long run: with more tokens after the text, or a long neighbour.
        has_neighbour = is_long and runner.signature.fixed_tokens is not None
        if not runner.layout.causal or (has_neighbour and self._runs_alone):
            raise Error(f"this model cannot take a row across {switch} tokens; reset it first")
        rows, capacity = row.repeat(1 + has_neighbour), max(length, switch + 1 if is_long else 0)
        fresh = Rows(runner, len(rows), capacity, self._inputs_of(rows))
        first = runner.chunk
        if is_long and not has_neighbour:
            text, first = text.take(np.arange(capacity), axis=1, mode="clip"), switch + 1
        for part in np.split(text, range(first, text.shape[1], runner.chunk), axis=1):
            fresh._set_lengths(slice(1, None), switch)
            step = fresh.slots.plan(part.repeat(len(rows), axis=0), None)
            room = runner.result(runner.filling, len(rows), part.shape[1])
            fresh._run(fresh._all, step, runner.filling, None, room)
        return fresh

    def _tear(self, rows: Integers) -> None:
        """All their slots are about to be written."""
        assert self.texts is not None
        self.texts.rotations[rows] = TORN
        kept = self.slots.extents.copy()
        kept[rows] = 0
        self._ancestry = self._ancestry and self._ancestry.changed_from(kept)

    def _set_lengths(self, rows: Any, new: Integers | int) -> None:
        lengths = self.slots.lengths.copy()
        lengths[rows] = new
        self.slots = self.slots._replace(lengths=lengths)

    def _inputs_of(self, rows: Integers) -> Inputs:
        tensors, signature = self.runner.further_inputs, self.runner.signature
        return {
            name: value[rows] if signature.is_per_row(tensors[name]) else value
            for name, value in self._inputs.items()
        }

    def _ceiling_for(self, is_long: bool | np.bool_) -> int:
        """The most slots that a row of a run may reach, with its padding."""
        return self._ceiling if is_long or not self.switch else min(self._ceiling, self.switch)

    def _check_slots(self, needed: int) -> None:
        if needed > self.capacity:
            raise Error(f"the cache is full: {needed} slots are needed, of {self.capacity}")


def _refuse_gaps(step: Step) -> None:
    mask = step.attention_mask
    if step.after.lengths.min() == step.total:
        return
    runs = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(axis=1)
    if runs.max() > 1:
        raise Error(
            f"row {runs.argmax()} would have padding between its tokens, which this model may "
            "count as distance, as it computes with its mask; pad only a row's first step, or "
            "rows that have ended"
        )
