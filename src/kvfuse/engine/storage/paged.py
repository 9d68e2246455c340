"""One pool of pages, in which a step runs prompts and decoding sequences together."""

from array import array
from collections.abc import Callable
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...cache import buffers, paged
from ..limits import DEFAULT_LIMITS, Limits
from ..sampling import BatchSampler, Draw
from ..sequences import Sequence
from ..steps import Piece, Run, Step
from . import PositionLimit, Storage, sizing
from .pages import Pages, Place
from .sizing import PAGE

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class PagedStorage(Storage):
    def __init__(
        self,
        session: "InferenceSession",
        limits: Limits = DEFAULT_LIMITS,
        positions: PositionLimit | None = None,
        share: float = 1,
    ) -> None:
        """`share` is of the memory that a pool takes by default."""
        self._model = model = paged.PagedModel(session)
        super().__init__(session, model.layout, model.vocabulary, positions)
        self.gpu = model.gpu
        costs = sizing.Costs(model.token_bytes, model.window_token_bytes, model.state_bytes)
        room = sizing.budget(limits, self.gpu, share)
        sizes = sizing.sizes(room, costs, model.window, self.model_positions, limits)
        self._pool = paged.Pool(model, *sizes, page_size=PAGE)
        self.pages = Pages(sizes, model.window, limits.step_tokens)
        self.rows, self.tokens = limits.rows, sizes.pages * PAGE
        self.positions = min(self.model_positions, self.tokens)

    @property
    def used_tokens(self) -> int:
        return self.tokens - self.pages.whole.available * PAGE

    def bytes_a_step(self, length: int) -> int:
        model = self._model
        kinds = model.kinds + model.window_kinds + model.state_kinds
        return self.layout.weight_bytes + buffers.bytes_a_step(kinds, length)

    def admit(self, sequence: Sequence) -> bool:
        if place := self.pages.admit(sequence.tokens, sequence.reusable, sequence.goal):
            sequence.place, sequence.fed = place, place.named * PAGE
        return place is not None

    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        points = sequence.place.points if self._model.state_bytes else ()
        return min([sequence.fed + budget, *(point for point in points if point > sequence.fed)])

    def reserve(self, piece: Piece, length: int) -> bool:
        pages, place = self.pages, piece.place
        if not pages.reserve(place, length):
            return False
        return not pages.states.size or pages.reserve_state(place, piece.start, bool(piece.draft))

    def runs_ahead(self, pieces: list[Piece]) -> bool:
        return self._model.runs_ahead

    def prepare(self, step: Step, sampler: BatchSampler) -> Run:
        pieces, count = step.pieces, step.count
        ends = list(accumulate(len(piece.tokens) for piece in pieces))
        ready = self._pool.prepare(self._described(step, ends), count)
        draws: list[Draw | None] = [draw for piece in pieces for draw in piece.draws]
        sampled = sampler.step(draws + [None] * (ready.draw_count - len(draws)), count)
        unknown = [(end - 1, piece) for end, piece in zip(ends, pieces, strict=True) if piece.after]
        with_states = self.keeps_states and count == 1

        def run(on_launch: Callable[[], None]) -> None:
            sampled.on_bound = on_launch
            for at, piece in unknown:  # NumPy's indexing by a list would let other threads in
                ready.tokens[at] = piece.tokens[0]
            states = self._pool.run(ready, sampled, with_states).states
            drawn, row = sampled.tokens.ravel().tolist(), 0
            for piece in pieces:
                piece.read(sampled, drawn, row, count)
                if states is not None:
                    piece.states = states[row : row + len(piece.draws)]
                row += len(piece.draws)

        return run

    def commit(self, piece: Piece, length: int) -> int:
        if self._model.state_bytes and length < piece.end:
            self.pages.undo_state(piece.place)
            return piece.start
        self.pages.commit(piece.place, length)
        return length

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.place)

    def close(self) -> None:
        del self._pool

    def _described(self, step: Step, ends: list[int]) -> paged.Step:
        model, pieces = self._model, step.pieces
        places: list[Place] = [piece.place for piece in pieces]
        width = sizing.pages_for(max(piece.end for piece in pieces) + step.count - 1)
        wanted = (range(end - len(p.draws), end) for end, p in zip(ends, pieces, strict=True))
        return paged.Step(
            tokens=np.fromiter(chain.from_iterable(piece.tokens for piece in pieces), np.int64),
            counts=np.diff(ends, prepend=0),
            lengths=np.array([piece.start for piece in pieces]),
            pages=_table([p.pages for p in places], width) if model.token_bytes else None,
            window_pages=_table([p.window_pages for p in places], width) if model.window else None,
            states=np.array([*map(self.pages.move_state, places)]) if model.state_bytes else None,
            wanted=np.fromiter(chain.from_iterable(wanted), np.int64),
        )


def _table(rows: "list[array[int]]", width: int) -> NDArray[np.int32]:
    table = np.zeros((len(rows), width), np.int32)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row[:width]
    return table
