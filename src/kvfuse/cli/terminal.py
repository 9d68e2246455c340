"""What the commands print. Results go to stdout; progress and figures go to stderr."""

import json
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import rich.progress
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def show(result: Any, as_json: bool = False, *properties: str) -> None:
    """Prints a dataclass as its text, or as JSON with the named properties too."""

    def without_infinity(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: None if value == math.inf else value for name, value in fields}

    if as_json:
        summary = {name: getattr(result, name) for name in properties}
        print(json.dumps(summary | asdict(result, dict_factory=without_infinity), indent=2))
    else:
        print("\n".join(map(_printable, str(result).splitlines())))


def track(activity: str, items: list[int]) -> Iterable[int]:
    """Draws only between items, so that no thread of its own disturbs a timing."""
    console = Console(stderr=True)
    return rich.progress.track(
        items, activity, auto_refresh=False, console=console, disable=not console.is_terminal
    )


@contextmanager
def progress(activity: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        note(f"{activity}...")
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        progress.add_task(activity, total=None)
        yield


def note(message: str) -> None:
    print(_printable(message), file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    """One line that cannot steer a terminal: names in it come from files and models."""
    return "".join(character if character.isprintable() else " " for character in text)
