"""Decoding one sequence, on a session that samples."""

import math
import operator
import time
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from .cache import KVCache
from .graph_passes import Error
from .sampling import GREEDY, Sampler
from .signature import read_layout

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PREFILL_CHUNK = 2048  # tokens; bounds the memory that a long prompt takes
_MOST_STEPS = 32  # of one run
_LONGEST_RUN = 0.05  # seconds, so that text still flows


class Generation:
    """Iterates over the tokens that follow `prompt`, and keeps count of what they cost.

    It takes over the cache of an `earlier` one, and feeds only what the two do not share.
    """

    def __init__(
        self,
        session: "InferenceSession",
        prompt: list[int],
        max_tokens: int,
        end_tokens: Collection[int],
        earlier: "Generation | None" = None,
        sampler: Sampler = GREEDY,
    ) -> None:
        if not prompt:
            raise Error("the prompt is empty")
        layout = read_layout(session.get_modelmeta().custom_metadata_map)
        slots = len(prompt) + max_tokens - 1  # the last token is never fed
        positions = layout.positions or slots
        if len(prompt) > positions:
            raise Error(f"the prompt has {len(prompt)} tokens, and the model {positions} positions")
        self.is_cut_short = slots > positions
        self._slots = min(slots, positions)
        self._cache: KVCache = earlier._cache if earlier else KVCache(session, capacity=self._slots)
        self._cache.grow(self._slots)
        self.prompt_tokens = len(prompt)
        self.reused_tokens = earlier._reusable(prompt) if earlier else 0
        self._sequence = list(prompt)
        self._end_tokens, self._sampler = end_tokens, sampler
        self._step_seconds = math.inf
        self.tokens = 0
        self.reached_end = False
        self.prefill_seconds = 0.0
        self.decode_steps = 0
        self.decode_seconds = 0.0
        self.decode_bytes = 0

    def __iter__(self) -> Iterator[int]:
        chosen = self._prefill(self.reused_tokens)
        while True:
            for token in chosen:
                if token in self._end_tokens:
                    self.reached_end = True
                    return
                self.tokens += 1
                self._sequence.append(token)
                yield token
            if self._cache.lengths[0] == self._slots:
                return
            chosen = self._decode()

    def _reusable(self, prompt: list[int]) -> int:
        """How many of the cached tokens `prompt` starts with. Its last token is always fed."""
        held = self._sequence[: self._cache.lengths[0]]
        switch = self._cache.layout.rotary_switch
        if switch and (len(held) > switch) != (len(prompt) > switch):
            return 0
        return sum(1 for _ in takewhile(bool, map(operator.eq, held, prompt[:-1])))

    def _prefill(self, kept: int) -> list[int]:
        cache, sequence = self._cache, self._sequence
        start = time.perf_counter()
        # The first chunk must already be long enough to take the rotation of the whole.
        switch = cache.layout.rotary_switch or 0
        chunk = cache.fixed_tokens or max(PREFILL_CHUNK, switch + 1)
        cache.crop(kept)
        for first in range(kept, len(sequence), chunk):
            chosen = cache.sample([sequence[first : first + chunk]], 1, self._sampler)
        self.prefill_seconds += time.perf_counter() - start
        return list(chosen[0].tolist())

    def _decode(self) -> list[int]:
        """It may run past the end token; the next turn crops what that leaves in the cache."""
        cache, switch = self._cache, self._cache.layout.rotary_switch
        length = int(cache.lengths[0])
        if length == switch:
            return self._prefill(0)  # the cached keys have the other rotation
        room = (min(switch, self._slots) if switch and length < switch else self._slots) - length
        most = min(room, _MOST_STEPS, int(_LONGEST_RUN / self._step_seconds))
        steps = max(most, 1) if cache.runs_ahead else 1
        start = time.perf_counter()
        chosen = cache.sample([self._sequence[-1:]], steps, self._sampler)
        seconds = time.perf_counter() - start
        self._step_seconds = seconds / steps
        self.decode_seconds += seconds
        self.decode_steps += steps
        live_bytes = (length + (steps + 1) // 2) * cache.bytes_per_token
        self.decode_bytes += steps * (cache.layout.weight_bytes + live_bytes)
        return list(chosen[0].tolist())
