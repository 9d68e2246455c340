"""The store's folders. Each appears whole or not at all, and is known to be whole when used."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..format import record, staging
from ..format.paths import files_under
from ..format.record import Record

_SEAL = ".seal"  # each file's digest, and its stamp when it last had that digest


def make(entry: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a folder, and puts that in the place of a missing or damaged `entry`."""
    with staging.scratch(entry.parent) as scratch:
        staged = scratch / "entry"
        write(staged)
        known = Record.of(staged).files  # gigabytes are hashed once
        seal = {
            name: [known.get(name) or record.digest(file), record.stamp(file)]
            for name, file in files_under(staged).items()
        }
        (staged / _SEAL).write_text(json.dumps(seal))
        with staging.locked(entry.parent):
            if not is_whole(entry):  # else another process finished first, and may be using it
                aside = [(entry, scratch / "damaged")] if os.path.lexists(entry) else []
                staging.move_all([*aside, (staged, entry)])


def is_whole(entry: Path) -> bool:
    """Reads only the files that were touched since they were last found whole."""
    seal = _seal_of(entry)
    try:
        now = {name: (digest, record.stamp(entry / name)) for name, (digest, _) in seal.items()}
        touched = [name for name in seal if now[name] != seal[name]]
        if any(record.digest(entry / name) != seal[name][0] for name in touched):
            return False
    except OSError:
        return False
    if touched:
        with suppress(OSError), staging.locked(entry):  # a store may be read-only
            (staged := entry / f"{_SEAL}.new").write_text(json.dumps(now))
            staged.replace(entry / _SEAL)
    return bool(seal)


def identity(file: Path) -> str:
    """Changes when the file does. For an entry's, it outlasts a move of the store."""
    if not (sealed := _seal_of(file.parent).get(file.name)):
        return f"{file.resolve()} {record.stamp(file)}"
    digest, stamp = sealed
    return digest if stamp == record.stamp(file) else record.digest(file)


def _seal_of(entry: Path) -> dict[str, tuple[str, str]]:
    try:
        seal = json.loads((entry / _SEAL).read_bytes())
        return {name: (digest, stamp) for name, (digest, stamp) in seal.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
