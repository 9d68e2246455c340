"""What the store holds, where each entry came from, and removing entries."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..format import staging
from ..format.errors import Error
from . import entries, exporting, places, sources

EXPORT = "torch's export"  # the form of an entry that is not fused

_ORIGIN = ".origin.json"
_DERIVED = "kernels", "graphs", "checks"  # folders of small files, which are made again in moments
_DERIVED_FILE = re.compile(r"(graph-)?[0-9a-f]{16}(\.\w+)*|\.partial-.*")

_Result = TypeVar("_Result")


class Origin(NamedTuple):
    model: str  # an id, or an absolute path
    commit: str | None
    form: str
    code: str  # the digest of what made it


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    bytes: int
    model: str | None = None  # an earlier version's entry does not say
    commit: str | None = None
    form: str | None = None
    is_outdated: bool = False  # another version of kvfuse made it, so this one never finds it


def add(
    entry: Path,
    origin: Origin,
    write: Callable[[Path], _Result],
    on_arrival: Callable[[], None] = lambda: None,
) -> _Result:
    """Has `write` fill a folder, which becomes `entry`. What that replaces is removed last."""
    results = []

    def write_all(folder: Path) -> None:
        results.append(write(folder))
        (folder / _ORIGIN).write_text(json.dumps(origin._asdict()))

    with places.writing():
        entries.make(entry, write_all)
    on_arrival()
    _remove_replaced(entry, origin)
    return results[0]


def _remove_replaced(entry: Path, new: Origin) -> None:
    """Removes the model's earlier entries of this form, but for commits that are still named."""
    kept = sources.remembered_commits() - {None, new.commit}
    for other in _folders():
        old = None if other == entry else _origin(other)
        if old and (old.model, old.form) == (new.model, new.form) and old.commit not in kept:
            with suppress(Error):  # in a shared store, it may be another user's
                _remove(other)


def models() -> list[Entry]:
    return list(map(_described, _folders()))


def everything() -> list[Entry]:
    derived = filter(_is_derived, (places.root() / name for name in _DERIVED))
    return [*models(), *(Entry(folder.name, folder, _size(folder)) for folder in derived)]


def named(names: Iterable[str]) -> list[Entry]:
    """The entries that have these names, or were made of these models."""
    known, found = everything(), list[Entry]()
    for name in names:
        path = Path(name).absolute()
        spellings = {name, str(path), str(path.resolve())}
        matches = [
            entry
            for entry in known
            if spellings & {entry.name, entry.model, str(entry.path), _folder_of(entry.model)}
        ]
        if not (name and matches):
            raise Error(f"the store has no entry of {name!r}; `kvfuse cache` lists them")
        found += matches
    return list(dict.fromkeys(found))


def remove(chosen: Iterable[Entry]) -> None:
    for entry in chosen:
        _remove(entry.path)
    places.sweep()


def _folder_of(model: str | None) -> str | None:
    """An export is mostly named by its folder."""
    return str(Path(model).parent) if model and model.endswith(".onnx") else None


def _folders() -> list[Path]:
    """Only these are kvfuse's: KVFUSE_CACHE may name a folder that holds other things too."""
    found = sorted(places.models().glob("*"))
    return [each for each in found if places.NAME.fullmatch(each.name) and each.is_dir()]


def _is_derived(folder: Path) -> bool:
    """A folder of the user's may have the same name."""
    return folder.is_dir() and all(_DERIVED_FILE.fullmatch(file.name) for file in folder.glob("*"))


def _described(folder: Path) -> Entry:
    if (origin := _origin(folder)) is None:
        return Entry(folder.name, folder, _size(folder), is_outdated=True)
    code = exporting.code_digest() if origin.form == EXPORT else places.code_digest()
    return Entry(folder.name, folder, _size(folder), *origin[:3], origin.code != code)


def _origin(folder: Path) -> Origin | None:
    try:
        origin = Origin(**json.loads((folder / _ORIGIN).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    texts = origin._replace(commit="") if origin.commit is None else origin
    return origin if all(isinstance(text, str) for text in texts) else None


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another process has removed it
                size += Path(parent, name).lstat().st_size
    return size


def _remove(folder: Path) -> None:
    """It goes at once, so nobody opens half of it. A process that has it open runs on."""
    try:
        places.models().mkdir(exist_ok=True)
        with staging.scratch(places.models()) as scratch, suppress(FileNotFoundError):
            folder.rename(scratch / "removed")
    except OSError as error:
        raise Error(f"cannot remove {folder} ({error.strerror})") from error
