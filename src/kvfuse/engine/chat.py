"""A conversation that keeps its cache between turns."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING

from ..cache.sampler import GREEDY, Sampler
from .drafts import Drafter
from .generation import Generation
from .settings.generation_settings import NO_SETTINGS, GenerationSettings
from .text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class Chat:
    """With `raw`, the turns are one text that the user and the model continue in turn."""

    def __init__(
        self,
        session: "InferenceSession",
        text: Tokenizer,
        end_tokens: Collection[int],
        max_tokens: int,
        raw: bool,
        sampler: Sampler = GREEDY,
        drafter: Drafter | None = None,
        settings: GenerationSettings = NO_SETTINGS,
        positions: int | None = None,
    ) -> None:
        self._session, self._text, self._raw, self._drafter = session, text, raw, drafter
        self._end_tokens, self._max_tokens, self._sampler = end_tokens, max_tokens, sampler
        self._settings, self._positions = settings, positions
        self._turns: list[str] = []  # the user's and the model's, alternately
        self.generation: Generation | None = None  # of the latest turn

    def answer(self, prompt: str) -> Iterator[str]:
        """The answer's text as it comes. A prompt that is refused stays out of the conversation."""
        # All is encoded again, because a template may change how it shows earlier turns.
        tokens = self._text.encode(prompt, chat=not self._raw, earlier=self._turns)
        stops = self._settings.stop_strings
        self.generation = Generation(
            self._session,
            tokens,
            self._max_tokens,
            self._end_tokens,
            self.generation,
            self._sampler,
            self._drafter,
            settings=self._settings,
            positions=self._positions,
            is_complete=partial(self._text.completes, stops) if stops else None,
        )
        self._turns += [prompt, ""]
        return self._recorded(self._text.stream(self.generation, tokens))

    def _recorded(self, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            self._turns[-1] += piece
            yield piece
