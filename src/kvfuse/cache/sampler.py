"""How the next token is chosen."""

import copy
import math
import secrets
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.errors import Error
from ..format.sizes import LARGEST_VOCABULARY
from .slots import Integers

_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 1e-30, 1e30  # both, and their inverses, are float32s
_WORD = 2**64 - 1


class Sampler:
    """Temperature 0 is greedy. Otherwise top-k (0 for all) and then top-p limit the draw.

    With a seed, a draw depends only on that, the row and the position: up to rounding, on every
    device. Without one, each use has noise of its own.
    """

    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None
    ) -> None:
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise Error(f"temperature must be 0 or more, not {temperature!r}")
        if not isinstance(top_k, Integral) or top_k < 0:
            raise Error(f"top_k must be a whole number, 0 or more, not {top_k!r}")
        if not isinstance(top_p, Real) or not 0 < top_p <= 1:
            raise Error(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise Error(f"seed must be a whole number, 0 or more, not {seed!r}")
        self.seed: int | None = seed
        self.key: int | None = None if seed is None else _key_of(int(seed))
        temperature = temperature if temperature > _LOWEST_TEMPERATURE else 0
        self.settings: NDArray[np.float32] = np.array(
            [min(temperature, _HIGHEST_TEMPERATURE), min(top_k, LARGEST_VOCABULARY), top_p],
            np.float32,
        )
        self._rows: Integers | None = None

    @property
    def is_greedy(self) -> bool:
        return not self.settings.item(0)

    def seeded(self) -> "Sampler":
        """Itself if it has a seed; or else a copy with a new one, for draws that share noise."""
        if self.key is not None:
            return self
        twin = copy.copy(self)
        twin.seed = secrets.randbits(64)
        twin.key = _key_of(twin.seed)
        return twin

    def of_rows(self, rows: Integers) -> "Sampler":
        """For a step of only these rows: each still draws as it would in the whole batch."""
        part = copy.copy(self)
        part._rows = rows if self._rows is None else self._rows[rows]
        return part

    def seeds(self, positions: Integers) -> Integers:
        """One for each of `positions` [batch, steps]."""
        rows = np.arange(len(positions)) if self._rows is None else self._rows
        key = secrets.randbits(64) if self.key is None else self.key
        if positions.size == 1:  # Python's integers are quicker for one
            return np.array([[_mixed(key, positions.item() + (rows.item() << 32))]])
        return seeds_of(np.array([key], np.uint64), positions + (rows[:, None] << 32))


def seeds_of(keys: NDArray[np.uint64], counters: Integers) -> Integers:
    """31 bits for each counter, by the SplitMix64 hash."""
    return np.asarray(_mixed(keys, counters.view(np.uint64)), np.int64)


def _mixed(key: Any, counter: Any) -> Any:
    """Of Python's integers, or of uint64 arrays."""
    x = (key + counter * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    return (((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD) >> 33


def _key_of(seed: int) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


GREEDY = Sampler(seed=0)
