"""Where the store is, and what its entries are called."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..format import record, staging
from ..format.errors import Error

NAME = re.compile(r"[A-Za-z0-9-]*-[0-9a-f]{16}")  # of an entry, in every version so far
_PACKAGES = "kvfuse", "kvfuse.graph_passes", "kvfuse.models"  # apart, in an editable install


def root() -> Path:
    if folder := os.environ.get("KVFUSE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvfuse")


def models() -> Path:
    return root() / "models"


def place(kind: str, label: str, key: object) -> Path:
    digest = hashlib.sha256(repr((label, key)).encode()).hexdigest()[:16]
    return root() / kind / f"{re.sub(r'[^A-Za-z0-9]+', '-', label)[:80].strip('-')}-{digest}"


def sweep() -> None:
    """Removes what killed processes left."""
    with suppress(OSError):  # it shows if something must be written
        staging.sweep(models())


@contextmanager
def writing() -> Iterator[None]:
    try:
        models().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Error(f"cannot write to {models()} ({error}); set KVFUSE_CACHE") from error


@cache
def code_digest() -> str:
    """Of the whole package, as builders, passes, fitting code and its texts all decide a model.

    Unlike the version, it also changes between two installs from a working tree.
    """
    homes = (Path(spec.origin).parent for spec in map(find_spec, _PACKAGES) if spec and spec.origin)
    found = dict.fromkeys(file for home in homes for file in sorted(home.rglob("*")))
    files = (file for file in found if "__pycache__" not in file.parts and file.is_file())
    return hashlib.sha256("".join(map(record.digest, files)).encode()).hexdigest()
