"""A `KVCache` that grows as it must, with a row for each sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...cache import KVCache
from ...cache.windows import MOST_SLACK
from ...format.errors import Error
from ...format.sizes import LONGEST_CACHE
from ..drafts import shared_length
from ..limits import DEFAULT_LIMITS, Limits
from ..sampling import BatchSampler, Draw, DrawStep
from ..sequences import Sequence
from ..steps import Piece, Run, Step
from . import PositionLimit, Storage, sizing

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_ROOM_TO_ANSWER = 4096  # tokens that a row gets at first, if its answer may be longer
_SCORED_CHUNK = 256  # tokens, all of which get logits


@dataclass(eq=False)
class _Row:
    index: int
    length: int  # of the tokens that are known to be there


class _Run(NamedTuple):
    pieces: list[Piece]  # of one token each, or only one
    sampled: DrawStep
    is_of_all_rows: bool


class DenseStorage(Storage):
    """A row keeps its text when its sequence ends, for a later one that starts alike."""

    def __init__(
        self,
        session: "InferenceSession",
        limits: Limits = DEFAULT_LIMITS,
        positions: PositionLimit | None = None,
        reason: str | None = None,
    ) -> None:
        self._cache = cache = KVCache(session, capacity=1)
        if cache.embedding_width:
            raise Error("the model takes embeddings and no token ids; run it through KVCache")
        super().__init__(session, cache.layout, cache.vocabulary, positions)
        self.dense_reason, self.gpu = reason, cache.gpu
        self.checks_drafts = not cache.fixed_tokens and cache.layout.causal
        self.rows = limits.rows if cache.has_separate_rows else 1
        self.tokens = min(self.rows * self.model_positions, limits.cache_tokens or LONGEST_CACHE)
        if limits.cache_bytes or self.rows > 1:  # half, as growing holds two caches
            fitting = _tokens_in(
                sizing.budget(limits, self.gpu) // 2, cache, self.rows, limits.step_tokens
            )
            self.tokens = min(self.tokens, max(fitting, 1))
        self.positions = min(self.model_positions, self.tokens)
        # The cache would feed a shorter first chunk again, once the rotation changes.
        self._chunk = max(limits.step_tokens, (cache.layout.rotary_switch or 0) + 1)
        self._batch, self._capacity = 1, 1  # that the cache has after the steps prepared so far
        self._used: dict[int, _Row] = {}
        self._texts: dict[int, list[int]] = {}  # of the other rows
        self._is_cramped = False

    @property
    def used_tokens(self) -> int:
        return sum(row.length for row in self._used.values())

    def bytes_a_step(self, length: int) -> int:
        return self.layout.weight_bytes + self._cache.bytes_a_step(length)

    def admit(self, sequence: Sequence) -> bool:
        if self._is_cramped and not self._used:  # long texts have left room for few rows
            self._capacity, self._texts, self._is_cramped = 1, {}, False
        start = sequence.tokens[: sequence.reusable]
        shared = {
            index: shared_length(self._texts.get(index, ()), start)
            for index in range(min(self._batch + 1, self.rows))
            if index not in self._used
        }
        for index in sorted(shared, key=lambda index: -shared[index]):
            if self._make_room(index, sequence.goal, sequence.limit):
                self._texts.pop(index, None)
                sequence.fed = shared[index]
                sequence.place = self._used[index] = _Row(index, sequence.fed)
                return True
        self._is_cramped = True
        return False

    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        """Whatever the budget: in some of these models, the cuts change the logits."""
        most = _SCORED_CHUNK if sequence.is_scoring else self._chunk
        return sequence.fed + min(self._chunk, most)

    def reserve(self, piece: Piece, length: int) -> bool:
        limit = piece.sequence.limit
        return length <= self._capacity or self._make_room(piece.place.index, length, limit)

    def runs_ahead(self, pieces: list[Piece]) -> bool:
        """Where the cache must loop on the host, that still costs less than the engine's loop."""
        return len(pieces) == self._next_batch()

    def prepare(self, step: Step, sampler: BatchSampler) -> Run:
        self._batch = batch = self._next_batch()
        self._texts = {index: text for index, text in self._texts.items() if index < batch}
        runs = []
        if decoding := [piece for piece in step.pieces if piece.is_decoding]:
            draws: list[Draw | None] = [None] * batch
            for piece in decoding:
                draws[piece.place.index] = piece.draws[0]
            runs.append(_Run(decoding, sampler.step(draws, step.count), True))
        for piece in step.pieces:
            if not piece.is_decoding:
                runs.append(_Run([piece], sampler.step(_draws_of_one_row(piece)), False))
        return partial(self._run, step, runs, batch, self._capacity)

    def commit(self, piece: Piece, length: int) -> int:
        piece.place.length = length
        return length

    def release(self, sequence: Sequence) -> None:
        row = self._used.pop(sequence.place.index)
        self._texts[row.index] = sequence.tokens[: row.length]

    def close(self) -> None:
        self._cache = KVCache(self.session, capacity=1)

    def _make_room(self, index: int, length: int, limit: int) -> bool:
        most = self.tokens // (max([index, *self._used]) + 1)
        if max(length, self._capacity) > most:
            return False
        if length > self._capacity:
            ample = max(2 * self._capacity, min(length + _ROOM_TO_ANSWER, limit - 1))
            self._capacity = min(ample, most, self.positions)
        return True

    def _next_batch(self) -> int:
        """It changes seldom, as a change copies the cache."""
        needed, most = max(self._used) + 1, min(self.rows, self.tokens // self._capacity)
        if needed <= self._batch <= most and (self._batch < 4 * needed and needed > 1):
            return self._batch
        return min(1 << (needed - 1).bit_length(), most)

    def _run(
        self, step: Step, runs: list[_Run], batch: int, capacity: int, on_launch: Callable[[], None]
    ) -> None:
        try:
            cache = self._resized(batch, capacity)
        except Exception:
            self._is_cramped = True  # or every later request would ask for the same size
            raise
        lengths = cache.lengths
        for piece in step.pieces:
            if lengths[piece.place.index] > piece.start:
                cache.crop(piece.start, piece.place.index)
        for pieces, sampled, is_of_all_rows in runs:
            sampled.on_bound = on_launch
            if is_of_all_rows:
                self._decode(pieces, sampled, step.count)
            else:
                self._read(pieces[0], sampled)

    def _resized(self, batch: int, capacity: int) -> KVCache:
        if capacity < self._cache.capacity or not self._cache.lengths.any():
            self.close()  # first, so that the two never take memory together
            self._cache = KVCache(self.session, batch, capacity)
        cache = self._cache
        if batch != (before := cache.batch):
            cache.reorder(np.arange(batch) % before)
            cache.crop(capacity * (np.arange(batch) < before))
        cache.grow(capacity)
        return cache

    def _decode(self, pieces: list[Piece], sampled: DrawStep, count: int) -> None:
        cache = self._cache
        ids, mask = np.zeros((2, cache.batch, 1), np.int64)
        for piece in pieces:
            ids[piece.place.index], mask[piece.place.index] = piece.tokens[0], 1
        cache.draw(ids, sampled, attention_mask=mask if len(pieces) < cache.batch else None)
        drawn = sampled.tokens.ravel().tolist()
        for piece in pieces:
            piece.read(sampled, drawn, piece.place.index, count)
            if self.keeps_states and count == 1 and cache.states is not None:
                piece.states = cache.states[piece.place.index]

    def _read(self, piece: Piece, sampled: DrawStep) -> None:
        cache, wanted = self._cache, len(piece.draws)
        cache.draw([piece.tokens], sampled, rows=[piece.place.index] if cache.batch > 1 else None)
        piece.read(sampled, sampled.tokens.ravel().tolist(), len(sampled.tokens) - wanted, 1)
        if self.keeps_states and wanted and cache.states is not None:
            piece.states = cache.states[0, -wanted:]


def _tokens_in(nbytes: int, cache: KVCache, rows: int, chunk: int) -> int:
    """Sliding windows stop growing: at most, each row has two with their slack, and one a chunk."""
    growth = cache.lasting_bytes_per_token
    window = max(each.window for each in cache.layout.caches)
    slots = 2 * rows * (window + MOST_SLACK) + chunk
    left = nbytes - slots * (cache.bytes_per_token - growth)
    return max(nbytes // cache.bytes_per_token, left // max(growth, 1))


def _draws_of_one_row(piece: Piece) -> list[Draw | None]:
    """A cache draws after a row's last token, or after each."""
    if len(piece.draws) < 2:
        return [*piece.draws] or [None]
    unwanted = range(piece.start + 1, piece.draws[0].position)
    return [*(Draw(piece.sequence.sampler, position) for position in unwanted), *piece.draws]
