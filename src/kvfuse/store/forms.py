"""What is asked of a model, and who hears how making it goes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..graph_passes import Report

Advance = Callable[[int, int], object]  # is told how much is done, and of how much


class Form(NamedTuple):
    """`rewrite`'s and `build`'s arguments of the same names."""

    dtype: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    max_kl: float | None = None

    def __str__(self) -> str:
        cache = self.kv_cache and f"{self.kv_cache} cache"
        return ", ".join(filter(None, (self.dtype, self.quantize, cache)))


class Watcher:
    """This one shows nothing."""

    def __init__(self, advance: Advance | None = None) -> None:
        self._advance = advance

    def activity(self, text: str) -> AbstractContextManager[Advance | None]:
        """Is entered around a long piece of work."""
        return nullcontext(self._advance)

    def made(self, report: "Report") -> None:
        """Is called when a new entry is in the store."""


AS_IT_IS, UNWATCHED = Form(), Watcher()
