"""Changes to a step's logits that depend on the tokens so far, in transformers' order."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ..cache.slots import Integers
from ..format.errors import Error
from .settings.generation_settings import Penalties

Scores = NDArray[np.float32]  # [vocabulary]


class Penaliser:
    """Applies `penalties` to one answer, of up to `max_tokens` after `prompt_tokens`."""

    def __init__(
        self,
        penalties: Penalties,
        prompt_tokens: int,
        max_tokens: int,
        end_tokens: Collection[int],
        vocabulary: int,
    ) -> None:
        def present(tokens: Iterable[int]) -> Integers:
            return np.array([token for token in tokens if token < vocabulary], np.int64)

        self._penalties, self._prompt_tokens = penalties, prompt_tokens
        self._last_length = prompt_tokens + max_tokens - 1
        self._ends = present(end_tokens)
        self._suppressed = present(penalties.suppress_tokens)
        self._suppressed_first = present(penalties.begin_suppress_tokens)
        bad_words = [w for w in penalties.bad_words_ids if len(w) > 1 or w[0] not in end_tokens]
        self._biases = _SequenceBiases(dict(penalties.sequence_bias))
        self._bad_words = _SequenceBiases(dict.fromkeys(bad_words, -np.inf))
        for name, sequences in {
            "sequence_bias": dict(penalties.sequence_bias),
            "bad_words_ids": bad_words,
            "forced_bos_token_id": [penalties.forced_bos_token_id],
            "forced_eos_token_id": [penalties.forced_eos_token_id],
        }.items():
            if (token := max((t for s in sequences for t in s), default=0)) >= vocabulary:
                raise Error(f"{name} holds {token}, outside the vocabulary of {vocabulary}")

    def apply(self, scores: Scores, tokens: Integers) -> None:
        """Changes the `scores` of the token that follows `tokens`, in place."""
        penalties, length, prompt = self._penalties, len(tokens), tokens[: self._prompt_tokens]
        new = length - len(prompt)
        self._biases.add(scores, tokens)
        _discourage(scores, prompt, 1 / penalties.encoder_repetition_penalty)
        _discourage(scores, tokens, penalties.repetition_penalty)
        _ban_repeats(scores, tokens, tokens, penalties.no_repeat_ngram_size)
        _ban_repeats(scores, tokens, prompt, penalties.encoder_no_repeat_ngram_size)
        self._bad_words.add(scores, tokens)
        if length < penalties.min_length or new < penalties.min_new_tokens:
            scores[self._ends] = -np.inf
        forces_first = length - new == 1 and bool(penalties.forced_bos_token_id)
        if forces_first and not new:
            _force(scores, penalties.forced_bos_token_id)
        if penalties.forced_eos_token_id and length == self._last_length:
            _force(scores, penalties.forced_eos_token_id)
        if penalties.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if (decay := penalties.exponential_decay_length_penalty) and new > decay[0]:
            ends = self._ends[np.isfinite(scores[self._ends])]
            with np.errstate(over="ignore"):
                scores[ends] += abs(scores[ends]) * (np.float64(decay[1]) ** (new - decay[0]) - 1)
        scores[self._suppressed] = -np.inf
        if new == forces_first:
            scores[self._suppressed_first] = -np.inf


class _SequenceBiases:
    """Each bias goes to the last token of its sequence, where the text ends with the others."""

    def __init__(self, biases: dict[tuple[int, ...], float]) -> None:
        followers: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, bias in biases.items():
            followers[sequence[:-1]][sequence[-1]] = bias
        self._followers = {
            start: (np.array([*each]), np.array([*each.values()], np.float32))
            for start, each in followers.items()
        }
        self._lengths = sorted({len(start) for start in followers})

    def add(self, scores: Scores, tokens: Integers) -> None:
        for length in self._lengths:
            ending = tuple(tokens[len(tokens) - length :].tolist())
            if len(ending) == length and (found := self._followers.get(ending)):
                scores[found[0]] += found[1]


def _discourage(scores: Scores, tokens: Integers, penalty: float) -> None:
    if penalty != 1:
        seen = scores[tokens]
        scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _ban_repeats(scores: Scores, tokens: Integers, source: Integers, size: int) -> None:
    """Bans each token that would complete a run of `size` tokens that `source` has."""
    if 0 < size <= len(source):
        followers = np.arange(size - 1, len(source))
        for back in range(1, size):
            followers = followers[source[followers - back] == tokens[-back]]
        scores[source[followers]] = -np.inf


def _force(scores: Scores, tokens: tuple[int, ...]) -> None:
    scores.fill(-np.inf)
    scores[list(tokens)] = 0
