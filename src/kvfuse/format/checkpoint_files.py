"""The files that hold a checkpoint's weights, in a folder or a repository."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import Error

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_PICKLES = ".bin", ".pt", ".pth"


def shard_names(weight_map: Mapping[str, object], index: object) -> list[str]:
    """`index` is what an error calls the file that holds the map."""
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if not name.endswith(".safetensors") or Path(name).name != name:
            raise Error(f"{index} names {name!r}, not a safetensors file beside it")
    return names


def no_weights(problem: str, names: Iterable[str]) -> Error:
    """`names` are those of the files that are there."""
    if any(name.endswith(_PICKLES) for name in names):
        problem += (
            ". kvfuse loads no pickles; if you trust these, load the model in transformers, "
            "call save_pretrained, and name that folder"
        )
    return Error(problem)
