"""Greedy decoding of one sequence."""

import time
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .cache import KVCache
from .graph_passes import Error
from .signature import read_layout

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PREFILL_CHUNK = 256  # tokens; bounds the memory that a long prompt's logits take


class Generation:
    """Iterates over the tokens that follow `prompt`, and keeps count of what they cost."""

    def __init__(
        self,
        session: "InferenceSession",
        prompt: list[int],
        max_tokens: int,
        end_tokens: Collection[int],
    ) -> None:
        if not prompt:
            raise Error("the prompt is empty")
        layout = read_layout(session.get_modelmeta().custom_metadata_map)
        slots = len(prompt) + max_tokens - 1  # the last token is never fed
        positions = layout.positions or slots
        if len(prompt) > positions:
            raise Error(f"the prompt has {len(prompt)} tokens, and the model {positions} positions")
        self.is_cut_short = slots > positions
        self._cache = KVCache(session, capacity=min(slots, positions))
        self._sequence = list(prompt)
        self._end_tokens = end_tokens
        self.tokens = 0
        self.reached_end = False
        self.prefill_seconds = 0.0
        self.decode_steps = 0
        self.decode_seconds = 0.0
        self.decode_bytes = 0

    def __iter__(self) -> Iterator[int]:
        token = self._prefill()
        while token not in self._end_tokens:
            self.tokens += 1
            yield token
            if self._cache.lengths[0] == self._cache.capacity:
                return
            token = self._decode(token)
        self.reached_end = True

    def _prefill(self) -> int:
        cache, sequence = self._cache, self._sequence
        start = time.perf_counter()
        # The first chunk must already be long enough to take the rotation of the whole.
        switch = cache.layout.rotary_switch or 0
        chunk = cache.fixed_tokens or max(PREFILL_CHUNK, switch + 1)
        cache.reset()
        for first in range(0, len(sequence), chunk):
            logits = cache.step([sequence[first : first + chunk]])
        self.prefill_seconds += time.perf_counter() - start
        return _likeliest(logits[0, -1])

    def _decode(self, token: int) -> int:
        cache = self._cache
        self._sequence.append(token)
        if len(self._sequence) - 1 == cache.layout.rotary_switch:
            return self._prefill()  # the cached keys have the other rotation
        start = time.perf_counter()
        following = _likeliest(cache.step([[token]])[0, 0])
        self.decode_seconds += time.perf_counter() - start
        self.decode_steps += 1
        live_bytes = int(cache.lengths[0]) * cache.bytes_per_token
        self.decode_bytes += cache.layout.weight_bytes + live_bytes
        return following


def _likeliest(logits: NDArray[Any]) -> int:
    # NumPy compares float16 slowly. Positive floats are ordered as their bits are.
    token = int(logits.view(f"i{logits.itemsize}").argmax())
    if not logits[token] > 0:
        token = int(logits.argmax())
    unsigned = f"u{logits.itemsize}"
    has_negative_nan = logits.view(unsigned).max() > np.array(-np.inf, logits.dtype).view(unsigned)
    if has_negative_nan or not np.isfinite(logits[token]):
        raise Error("the logits are not finite; if the model overflows fp16, use --dtype bf16")
    return token
