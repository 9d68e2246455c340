"""Files that appear whole or not at all, whatever ends the process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".partial-"


@contextmanager
def locked(folder: Path, waits: bool = True) -> Iterator[None]:
    """The kernel drops the lock when its process ends, even by SIGKILL."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, which `sweep` leaves alone while this process lives."""
    with ExitStack() as stack:
        with locked(parent):  # no sweep comes between making it and locking it
            folder = Path(tempfile.mkdtemp(dir=parent, prefix=_PREFIX))
            stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def sweep(parent: Path) -> None:
    """Removes the scratch folders of processes that were killed."""
    with locked(parent):
        for folder in parent.glob(f"{_PREFIX}*"):
            with suppress(OSError), locked(folder, waits=False):
                shutil.rmtree(folder)


def move_all(moves: Iterable[tuple[Path, Path]]) -> None:
    """Renames each in turn, and back again if one fails."""
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
