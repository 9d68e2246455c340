"""The short seeded conversations that both models hold, and the ways of holding them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache import KVCache
from ...cache.copying import CopyingCache, further_inputs, made_up_inputs
from ...cache.signature import Signature
from ...cache.slots import Flags, Step
from ...format.errors import Error
from ...format.layout import Layout

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PADDED = "padded batch"
SPARE_SLOTS = 5  # so that a capacity taken for the length shows

_DECODE_STEPS = 4
_SECOND_TURN_TOKENS = 6
_PADDED_TURNS = ((9, 2, 6), (1, 1, 1), (1, 1, 1), (3, 3, 3))

# By stage and step: [real tokens, vocabulary]. The step of a far position is its length.
Logits = dict[tuple[str, int], NDArray[np.float32]]


class _Turn(NamedTuple):
    stage: str
    tokens: NDArray[Any]
    real: Flags


def random_tokens(
    signature: Signature, random: np.random.Generator, shape: tuple[int, ...]
) -> NDArray[Any]:
    """Ids, or embeddings that are exact in every float type."""
    if signature.embedding_width:
        return random.integers(-16, 17, (*shape, signature.embedding_width)).astype(np.float32) / 16
    # Without a fixed vocabulary, ids that any model has.
    return random.integers((signature.logits.shape or [None])[-1] or 32, size=shape)


def require_finite(logits: NDArray[Any]) -> None:
    if not np.isfinite(logits.astype(np.float32)).all():
        raise Error("its own logits are not finite, so there is nothing to match")


class Conversations:
    """One of a single row, and one of a left-padded batch.

    With `splits_batch`, the original gets a batch's feed a row at a time: ORT's GroupQueryAttention
    refuses a batch's second turn.
    """

    def __init__(
        self, signature: Signature, layout: Layout, prompt_tokens: int, splits_batch: bool
    ) -> None:
        if signature.fixed_tokens not in (None, 1) or signature.fixed_batch not in (None, 1):
            raise Error("the model's batch and its tokens a step must each be variable, or 1")
        self._signature, self._layout, self._splits_batch = signature, layout, splits_batch
        self._random = np.random.default_rng(0)
        self.skipped: dict[str, str] = {}
        single = [
            ("prompt", prompt_tokens),
            *[("decode", 1)] * _DECODE_STEPS,
            *(("second turn", tokens) for tokens in (_SECOND_TURN_TOKENS, 1)),
        ]
        self._conversations = [[s for stage, n in single for s in self._steps(stage, (n,))]]
        if signature.fixed_batch:
            self.skipped[PADDED] = "the model was exported for a batch of 1"
        elif not signature.takes_padding:
            self.skipped[PADDED] = "the model takes no attention_mask"
        else:
            self._conversations.append([s for n in _PADDED_TURNS for s in self._steps(PADDED, n)])

    def keep_what_runs(self, original: "InferenceSession") -> Logits:
        """As `copying`, but it drops each step that the original refuses, and says why."""
        logits: Logits = {}
        for steps in self._conversations:
            cache = self._for_original(original, len(steps[0].real), _slots(steps))
            kept: list[_Turn] = []
            for step in steps:
                trial = copy.copy(cache)
                try:
                    require_finite(result := self._real_logits(trial, step))
                except Error as error:
                    if not logits:
                        raise
                    what = f"a step of the {step.stage}" if kept else step.stage
                    self.skipped[what] = f"stock ONNX Runtime cannot run the original: {error}"
                    if not kept:
                        break
                else:
                    logits[step.stage, len(kept)], cache = result, trial
                    kept.append(step)
            steps[:] = kept
        return logits

    def copying(self, session: "InferenceSession", is_original: bool = False) -> Logits:
        if is_original:
            return self._play(partial(self._for_original, session))
        return self._play(partial(CopyingCache, session, self._layout))

    def new_cache(self, session: "InferenceSession", batch: int, capacity: int) -> KVCache:
        others = further_inputs(self._signature, self._layout)
        return KVCache(
            session, batch, capacity, made_up_inputs(self._signature, others, (batch, 1))
        )

    def in_place(self, session: "InferenceSession") -> Logits:
        longest = self._longest_in_place()
        if longest and _slots(self._conversations[0]) - SPARE_SLOTS > longest:
            self.skipped[f"KVCache past {longest} tokens"] = "the model cannot be decoded further"
        return self._play(partial(self.new_cache, session), longest)

    def rows_alone(self, original: "InferenceSession") -> Logits:
        """What KVCache promises: each row's logits are those of its own text, with no padding."""

        def new_cache(batch: int, slots: int) -> _RowsAlone:
            new_row = partial(CopyingCache, original, self._layout, 1, slots)
            return _RowsAlone([_Row(new_row, self._layout.rotary_switch) for _ in range(batch)])

        return self._play(new_cache, self._longest_in_place())

    def _longest_in_place(self) -> int | None:
        # An original that takes one token a step cannot run a text afresh past its switch.
        switch = self._layout.rotary_switch if self._signature.fixed_tokens else None
        return min(filter(None, (self._layout.longest, switch)), default=None)

    def _for_original(self, session: "InferenceSession", batch: int, slots: int) -> CopyingCache:
        kind = _RowByRow if self._splits_batch and batch > 1 else CopyingCache
        return kind(session, self._layout, batch, slots)

    def _steps(self, stage: str, lengths: tuple[int, ...]) -> Iterator[_Turn]:
        real = np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]
        tokens = random_tokens(self._signature, self._random, real.shape)
        # The last slot, which is all that a pruned head gives, may be padding.
        is_split = self._signature.fixed_tokens or (self._signature.last_only and not real.all())
        parts = (np.split(array, max(lengths) if is_split else 1, 1) for array in (tokens, real))
        return (_Turn(stage, *part) for part in zip(*parts, strict=True))

    def _play(self, new_cache: Callable[[int, int], Any], longest: int | None = None) -> Logits:
        logits: Logits = {}
        for steps in filter(None, self._conversations):
            cache, length = new_cache(len(steps[0].real), _slots(steps)), 0
            for index, step in enumerate(steps):
                length += step.real.shape[1]
                if length <= (longest or length):
                    logits[step.stage, index] = self._real_logits(cache, step)
        return logits

    def _real_logits(self, cache: Any, step: _Turn) -> NDArray[np.float32]:
        logits, real = (
            cache.step(step.tokens.copy(), None if step.real.all() else step.real),
            step.real,
        )
        if self._signature.last_only:
            logits, real = logits[:, -1:], real[:, -1:]
        if logits.shape[:2] != real.shape:
            raise Error("the model does not give logits for every token")
        return np.asarray(logits[real], np.float32)


def _slots(steps: list[_Turn]) -> int:
    return sum(step.real.shape[1] for step in steps) + SPARE_SLOTS


class _RowByRow(CopyingCache):
    """Gives the model a batch's own feed, padding included, but one row of it at a time."""

    def __init__(self, session: "InferenceSession", layout: Layout, batch: int, slots: int) -> None:
        super().__init__(session, layout, batch, slots)
        self._rows = [CopyingCache(session, layout, 1, slots) for _ in range(batch)]

    def run(self, step: Step) -> NDArray[Any]:
        rows, logits = list(map(copy.copy, self._rows)), []
        for index, row in enumerate(rows):
            parts = {
                name: getattr(step, name)[index : index + 1]
                for name in ("input_ids", "attention_mask", "position_ids")
            }
            after = step.after.of_rows(np.array([index]))
            logits.append(row.run(step._replace(**parts, after=after)))
        self._rows, self.slots = rows, step.after
        return np.concatenate(logits)


class _Row:
    """Runs its whole text again when it passes `switch`, as the keys before it no longer hold."""

    def __init__(self, new_cache: Callable[[], CopyingCache], switch: int | None) -> None:
        self._new_cache, self._switch, self._cache = new_cache, switch, new_cache()
        self._text: list[NDArray[Any]] = []

    def step(self, tokens: NDArray[Any]) -> NDArray[Any]:
        before = len(self._text)
        self._text += list(tokens)
        if self._switch and before <= self._switch < len(self._text):
            self._cache = self._new_cache()
            return self._cache.step(np.array([self._text]))[0, -len(tokens) :]
        return self._cache.step(tokens[None])[0, :]


class _RowsAlone(NamedTuple):
    rows: list[_Row]

    def step(self, tokens: NDArray[Any], real: Flags | None) -> NDArray[Any]:
        real = np.ones(tokens.shape[:2], bool) if real is None else real
        results = {
            index: row.step(tokens[index, real[index]])
            for index, row in enumerate(self.rows)
            if real[index].any()
        }
        logits = np.zeros((*real.shape, next(iter(results.values())).shape[-1]), np.float32)
        for index, result in results.items():
            logits[index, real[index]] = result  # a pruned head's one row fills them all
        return logits
