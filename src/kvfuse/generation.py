"""Greedy decoding of one sequence."""

import operator
import time
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from .cache import KVCache
from .graph_passes import Error
from .sampling import likeliest
from .signature import read_layout

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PREFILL_CHUNK = 256  # tokens; bounds the memory that a long prompt's logits take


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
        self._end_tokens = end_tokens
        self.tokens = 0
        self.reached_end = False
        self.prefill_seconds = 0.0
        self.decode_steps = 0
        self.decode_seconds = 0.0
        self.decode_bytes = 0

    def __iter__(self) -> Iterator[int]:
        token = self._prefill(self.reused_tokens)
        while token not in self._end_tokens:
            self.tokens += 1
            yield token
            if self._cache.lengths[0] == self._slots:
                return
            token = self._decode(token)
        self.reached_end = True

    def _reusable(self, prompt: list[int]) -> int:
        """How many of the cached tokens `prompt` starts with. Its last token is always fed."""
        held = self._sequence[: self._cache.lengths[0]]
        switch = self._cache.layout.rotary_switch
        if switch and (len(held) > switch) != (len(prompt) > switch):
            return 0
        return sum(1 for _ in takewhile(bool, map(operator.eq, held, prompt[:-1])))

    def _prefill(self, kept: int) -> int:
        cache, sequence = self._cache, self._sequence
        start = time.perf_counter()
        # The first chunk must already be long enough to take the rotation of the whole.
        switch = cache.layout.rotary_switch or 0
        chunk = cache.fixed_tokens or max(PREFILL_CHUNK, switch + 1)
        cache.crop(kept)
        for first in range(kept, len(sequence), chunk):
            logits = cache.step([sequence[first : first + chunk]])
        self.prefill_seconds += time.perf_counter() - start
        return likeliest(logits[0, -1])

    def _decode(self, token: int) -> int:
        cache = self._cache
        self._sequence.append(token)
        if len(self._sequence) - 1 == cache.layout.rotary_switch:
            return self._prefill(0)  # the cached keys have the other rotation
        start = time.perf_counter()
        following = likeliest(cache.step([[token]])[0, 0])
        self.decode_seconds += time.perf_counter() - start
        self.decode_steps += 1
        live_bytes = int(cache.lengths[0]) * cache.bytes_per_token
        self.decode_bytes += cache.layout.weight_bytes + live_bytes
        return following
