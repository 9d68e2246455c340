"""A model's own settings, from the configs beside it, as transformers reads them."""

from pathlib import Path

from .text import read_json


def position_limit(folder: Path) -> int | None:
    """How many positions the model in `folder` has, if its config says."""
    return read_json(folder / "config.json").get("max_position_embeddings")
