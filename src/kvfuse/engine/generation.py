"""Decoding one sequence, on a session that samples."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from ..cache import PREFILL_CHUNK, KVCache
from ..cache.sampler import GREEDY, Sampler
from ..format.errors import Error
from ..format.layout import STATES, read_layout
from .drafts import Drafter, shared_length
from .host_draws import HostDraws
from .markov_head import MarkovHead
from .penalties import Penaliser
from .settings.generation_settings import NO_SETTINGS, GenerationSettings

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOST_STEPS = 32  # of one run
_LONGEST_RUN = 0.05  # seconds, so that text still flows


class Generation:
    """Iterates over the tokens that follow `prompt`, and keeps count of what they cost.

    It takes over the cache of an `earlier` one, and feeds only what the two do not share. A
    `drafter` changes the time that the tokens take, not the tokens. Where `settings` need the
    logits, the session must be opened with `samples="host"`. `positions` lowers the model's limit,
    and `is_complete` may end the answer, given the text's tokens so far.
    """

    def __init__(
        self,
        session: "InferenceSession",
        prompt: list[int],
        max_tokens: int,
        end_tokens: Collection[int],
        earlier: "Generation | None" = None,
        sampler: Sampler = GREEDY,
        drafter: Drafter | None = None,
        *,
        settings: GenerationSettings = NO_SETTINGS,
        positions: int | None = None,
        is_complete: Callable[[list[int]], bool] | None = None,
    ) -> None:
        if not prompt:
            raise Error("the prompt is empty")
        layout = read_layout(session.get_modelmeta().custom_metadata_map)
        slots = len(prompt) + max_tokens - 1  # the last token is never fed
        positions = min(filter(None, (layout.longest, positions)), default=slots)
        if len(prompt) > positions:
            raise Error(f"the prompt has {len(prompt)} tokens, and the model {positions} positions")
        self.is_cut_short = slots > positions
        self._slots = min(slots, positions)
        self._cache: KVCache = earlier._cache if earlier else KVCache(session, capacity=self._slots)
        self._cache.grow(self._slots)
        if drafter and (self._cache.fixed_tokens or not layout.causal):
            raise Error("this model takes one token a step, so it cannot check a draft")
        self.prompt_tokens = len(prompt)
        self.reused_tokens = earlier._reusable(prompt) if earlier else 0
        self._cache.crop(self.reused_tokens)  # now, in case this one is never iterated
        self._sequence = list(prompt)
        self._end_tokens, self._is_complete, self.drafter = end_tokens, is_complete, drafter
        self._sampler = sampler.seeded()  # fresh noise for each answer, which the drafter shares
        self._host: HostDraws | None = None
        if settings.need_logits:
            penaliser = Penaliser(
                settings.penalties, len(prompt), max_tokens, end_tokens, self._cache.vocabulary
            )
            self._host = HostDraws(prompt, penaliser, settings.cutoffs, self._sampler)
        self._step_seconds = math.inf
        self.tokens = 0
        self.reached_end = False
        self.prefill_seconds = 0.0
        self.decode_steps = 0
        self.decode_seconds = 0.0
        self.decode_bytes = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    def __iter__(self) -> Iterator[int]:
        chosen = self._prefill()
        while True:
            for token in chosen:
                if token in self._end_tokens:
                    self.reached_end = True
                    return
                self.tokens += 1
                self._sequence.append(token)
                yield token
                if self._is_complete and self._is_complete(self._sequence):
                    self.reached_end = True
                    return
            if self._cache.lengths[0] == self._slots:
                return
            chosen = self._decode()

    def _reusable(self, prompt: list[int]) -> int:
        """How many of the cached tokens `prompt` starts with. Its last token is always fed."""
        return shared_length(self._sequence[: self._cache.lengths[0]], prompt[:-1])

    def _prefill(self) -> list[int]:
        cache, sequence = self._cache, self._sequence
        start = time.perf_counter()
        # The cache would feed a shorter first chunk again, once the rotation changes.
        chunk = max(PREFILL_CHUNK, (cache.layout.rotary_switch or 0) + 1)
        cache.crop(self.reused_tokens)
        *earlier, last = range(self.reused_tokens, len(sequence), chunk)
        for first in earlier:
            (cache.last_logits if self._host else cache.sample)([sequence[first : first + chunk]])
        chosen = self._tokens_after(sequence[last:], 1)
        if self.drafter:
            self.drafter.read(sequence)
        self._share_state(-1)
        self.prefill_seconds += time.perf_counter() - start
        return chosen

    def _decode(self) -> list[int]:
        """It may run past the end token; the next turn crops what that leaves in the cache."""
        cache = self._cache
        length = int(cache.lengths[0])
        room = self._slots - length
        start = time.perf_counter()
        chosen = self._check_draft(self.drafter, room) if self.drafter else self._run_ahead(room)
        seconds = time.perf_counter() - start
        self._step_seconds = seconds / len(chosen)
        self.decode_seconds += seconds
        self.decode_steps += len(chosen)
        passes = 1 if self.drafter else len(chosen)
        live_bytes = cache.bytes_a_step(length + (len(chosen) + 1) // 2)
        self.decode_bytes += passes * (cache.layout.weight_bytes + live_bytes)
        return chosen

    def _run_ahead(self, room: int) -> list[int]:
        most = min(room, _MOST_STEPS, int(_LONGEST_RUN / self._step_seconds))
        steps = max(most, 1) if self._cache.runs_ahead else 1
        return self._tokens_after(self._sequence[-1:], steps)

    def _tokens_after(self, ids: list[int], most: int) -> list[int]:
        if self._host:
            return self._host.follow(self._cache.last_logits([ids])[0], [])
        return list(self._cache.sample([ids], most, self._sampler)[0].tolist())

    def _check_draft(self, drafter: Drafter, room: int) -> list[int]:
        """The model's own draws, as far as the draft foresaw them, and one more."""
        cache, sequence = self._cache, self._sequence
        draft = drafter.propose(sequence, room - 1, self._sampler)
        draft = list(takewhile(lambda t: t < cache.vocabulary and t not in self._end_tokens, draft))
        ids = [sequence[-1:] + draft]
        if self._host:
            drawn = self._host.follow(cache.last_logits(ids, each=True)[0], draft)
        else:
            drawn = cache.sample_each(ids, self._sampler)[0].tolist()
        accepted = shared_length(draft, drawn)
        cache.crop(len(sequence) + accepted)
        self._share_state(accepted)
        self.drafted_tokens += len(draft)
        self.accepted_tokens += accepted
        return drawn[: accepted + 1]

    def _share_state(self, token: int) -> None:
        """`token` is the last of the step that stays in the cache."""
        if isinstance(self.drafter, MarkovHead):
            if (states := self._cache.states) is None:
                raise Error(f"the model has no output {STATES}, which a Markov head reads")
            self.drafter.state = states[:, [token]]
