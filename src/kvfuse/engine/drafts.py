"""Guesses at a sequence's next tokens. A wrong guess costs time, and changes no token."""

import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ..cache import PREFILL_CHUNK, KVCache
from ..cache.sampler import GREEDY, Sampler

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

LONGEST_DRAFT = 7  # with the token before it, the most that the decode kernels take in a step


class Drafter(Protocol):
    def read(self, prompt: list[int]) -> None:
        """Does the work that a new prompt needs."""

    def propose(self, sequence: list[int], most: int, sampler: Sampler) -> list[int]:
        """Up to `most` tokens that may follow `sequence`."""


class Lookup:
    """Proposes what followed the sequence's ending the last time that it occurred."""

    def read(self, prompt: list[int]) -> None:
        pass

    def propose(self, sequence: list[int], most: int, sampler: Sampler) -> list[int]:
        tokens = np.array(sequence)
        followers, matched = np.arange(1, len(tokens)), 0
        while matched < min(LONGEST_DRAFT, len(tokens) - 1):
            longer = followers[followers > matched]
            longer = longer[tokens[longer - 1 - matched] == tokens[-1 - matched]]
            if not longer.size:
                break
            followers, matched = longer, matched + 1
        if matched < 2:  # one token recurs by chance
            return []
        # The longer the match, the further it is trusted. A short loop is gone round again.
        return list(np.resize(tokens[followers[-1] :], min(most, matched)).tolist())


class DraftModel:
    """Proposes a smaller model's draws. Sharing the sampler's noise, the two tend to agree."""

    def __init__(self, session: "InferenceSession") -> None:
        self._cache = KVCache(session, capacity=1)
        self._held: list[int] = []
        self._foreseen: list[int] = []  # the last sequence, and its draft
        self._length = LONGEST_DRAFT // 2

    def read(self, prompt: list[int]) -> None:
        self._foreseen = []
        self._follow(prompt, 1, GREEDY)

    def propose(self, sequence: list[int], most: int, sampler: Sampler) -> list[int]:
        if self._foreseen:
            was_right = shared_length(self._foreseen, sequence) == len(self._foreseen)
            self._length = min(max(self._length + (1 if was_right else -1), 1), LONGEST_DRAFT)
        draft = self._follow(sequence, min(most, self._length), sampler)
        self._foreseen = sequence + draft
        return draft

    def _follow(self, sequence: list[int], count: int, sampler: Sampler) -> list[int]:
        cache = self._cache
        if positions := cache.layout.longest:
            count = min(count, positions - len(sequence) + 1)
        if count < 1:
            return []
        if len(sequence) + count > cache.capacity:
            cache.grow(max(len(sequence) + count, 2 * cache.capacity))
        kept = shared_length(self._held, sequence[:-1])
        cache.crop(kept)
        self._held = sequence[:kept]
        # Models that share a tokenizer may pad their vocabularies to different sizes.
        new = np.minimum([sequence[kept:]], cache.vocabulary - 1)
        *earlier, last = np.hsplit(new, range(PREFILL_CHUNK, new.size, PREFILL_CHUNK))
        for ids in earlier:
            cache.sample(ids)
        draft: list[int] = cache.sample(last, count, sampler)[0].tolist()
        self._held = sequence + draft[:-1]
        return draft


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
