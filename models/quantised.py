"""The formats of quantised checkpoints."""

from collections.abc import Sequence
from typing import Protocol

from ..format.weights import Weight
from .checkpoint import Checkpoint
from .config import Config


class Format(Protocol):
    skipped: Sequence[str]

    def holds(self, checkpoint: Checkpoint, module: str) -> bool: ...

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Weight: ...


def format_of(config: Config) -> Format | None:
    if config.get("quantization_config"):
        raise config.unimplemented("quantization_config")
    return None
