"""Choosing tokens on the host, for a model with settings that the Sample op lacks."""

import numpy as np
from numpy.typing import NDArray

from ..cache.sampler import Sampler
from ..cache.slots import Integers
from ..format.errors import Error
from .penalties import Penaliser, Scores
from .settings.generation_settings import Cutoffs

_PRIME = 2**31 - 1
_TOP_H_TOKENS = 100  # as in transformers


class HostDraws:
    """Draws one answer's tokens from the model's logits, with the noise that Sample would use."""

    def __init__(
        self, prompt: list[int], penaliser: Penaliser, cutoffs: Cutoffs, sampler: Sampler
    ) -> None:
        self._tokens = np.array(prompt, np.int64)
        self._penaliser, self._cutoffs, self._sampler = penaliser, cutoffs, sampler

    def follow(self, logits: NDArray[np.float32], draft: list[int]) -> list[int]:
        """A token for each row of `logits`, up to the first that `draft` did not foresee."""
        first = len(self._tokens)
        seeds = self._sampler.seeds(first + np.arange(len(logits))[None])[0].tolist()
        for scores, seed, guess in zip(logits, seeds, [*draft, None], strict=True):
            self._penaliser.apply(scores, self._tokens)
            token = draw(scores, self._sampler.settings, self._cutoffs, seed)
            self._tokens = np.append(self._tokens, token)
            if token != guess:
                break
        return list(self._tokens[first:].tolist())


def draw(scores: Scores, settings: NDArray[np.float32], cutoffs: Cutoffs, seed: int) -> int:
    """`settings` and `seed` are Sample's, and with no cutoffs so is the token."""
    temperature, top_k, top_p = settings
    best = int(scores.argmax())
    if not scores[best] > -np.inf:
        raise Error("the model's generation settings rule out every token")
    if not temperature or scores[best] == np.inf:
        return best
    tokens = _likeliest(scores, int(top_k) or len(scores))
    with np.errstate(over="ignore"):
        scaled = (scores[tokens] - scores[best]) / temperature
        if cutoffs.top_h:
            first = (scores[_likeliest(scores, _TOP_H_TOKENS)] - scores[best]) / temperature
            kept = _likeliest(scaled, _count_within_entropy(first, cutoffs.top_h))
            tokens, scaled = tokens[kept], scaled[kept]
    if top_p < 1:
        mass = np.sort(_softmax(scaled))[::-1].cumsum()
        kept = _likeliest(scaled, int(np.searchsorted(mass, top_p)) + 1)
        tokens, scaled = tokens[kept], scaled[kept]
    scaled = _cut_off(scaled, cutoffs)
    return int(tokens[(scaled + _gumbel_noise(seed, tokens)).argmax()])


def _likeliest(scores: Scores, count: int) -> Integers:
    """The indices of the `count` highest, unsorted. Of equals, the first are taken."""
    if count >= len(scores):
        return np.arange(len(scores))
    least = np.partition(scores, -count)[-count]
    above = np.flatnonzero(scores > least)
    return np.concatenate([above, np.flatnonzero(scores == least)[: count - len(above)]])


def _count_within_entropy(scaled: Scores, share: float) -> int:
    entropy = _entropies(np.sort(_softmax(scaled))[::-1]).cumsum()
    return max(int((entropy <= share * entropy[-1]).sum()), 1)


def _cut_off(scaled: Scores, cutoffs: Cutoffs) -> Scores:
    if cutoffs.min_p:
        scaled = _without(scaled, np.exp(scaled) < cutoffs.min_p)
    if cutoffs.typical_p < 1:
        chances = _softmax(scaled)
        with np.errstate(divide="ignore"):
            oddness = abs(np.log(chances) + _entropies(chances).sum())
        order = oddness.argsort()
        last = min(int(np.searchsorted(chances[order].cumsum(), cutoffs.typical_p)), len(order) - 1)
        scaled = _without(scaled, oddness > oddness[order[last]])
    if 0 < (epsilon := cutoffs.epsilon_cutoff) < 1:
        chances = _softmax(scaled)
        scaled = _without(scaled, chances < min(epsilon, chances.max()))
    if 0 < (eta := cutoffs.eta_cutoff) < 1:
        chances = _softmax(scaled)
        least = min(eta, eta**0.5 * np.exp(-_entropies(chances).sum()), chances.max())
        scaled = _without(scaled, chances < least)
    return scaled


def _without(scaled: Scores, dropped: NDArray[np.bool_]) -> Scores:
    return np.where(dropped, np.float32(-np.inf), scaled)


def _softmax(scaled: Scores) -> NDArray[np.float64]:
    weights = np.exp(scaled - scaled.max()).astype(np.float64)
    return np.asarray(weights / weights.sum())


def _entropies(chances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each token's part of the entropy."""
    return np.asarray(-chances * np.log(np.where(chances > 0, chances, 1)))


def _gumbel_noise(seed: int, tokens: Integers) -> Scores:
    x = (tokens + seed) % _PRIME
    for _ in range(3):
        x = (x * x + seed) % _PRIME
    uniform = ((x >> 8).astype(np.float32) + 0.5) * 2.0**-23
    return np.asarray(-np.log(-np.log(uniform)))
