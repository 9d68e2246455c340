"""`kvfuse cache`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ..store import catalogue, places
from .options import JsonOption
from .terminal import show


@dataclass(frozen=True)
class Listing:
    folder: Path
    entries: list[catalogue.Entry]
    is_removed: bool

    def __str__(self) -> str:
        rows = [(each.name, _megabytes(each.bytes), _origin(each)) for each in self.entries]
        names, sizes = (max((len(row[i]) for row in rows), default=0) for i in range(2))
        lines = [f"{name:{names}}  {size:>{sizes}}  {rest}".rstrip() for name, size, rest in rows]
        count = "1 entry" if len(rows) == 1 else f"{len(rows)} entries"
        total = f"{count}, {_megabytes(sum(each.bytes for each in self.entries))},"
        return "\n".join(
            [*lines, f"{total} {'removed from' if self.is_removed else 'in'} {self.folder}"]
        )


def cache(
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Remove this entry, or all of this model. May repeat."),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove what other versions of kvfuse made.")
    ] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the models that kvfuse keeps, or remove some."""
    entries = catalogue.everything()
    if removes := bool(remove or prune or clear):
        named = {each.name for each in catalogue.named(remove or ())}
        entries = [e for e in entries if clear or e.name in named or (prune and e.is_outdated)]
        catalogue.remove(entries)
    show(Listing(places.root(), entries, removes), as_json)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _origin(entry: catalogue.Entry) -> str:
    model = f"{entry.model} at {entry.commit[:7]}" if entry.commit else entry.model
    return ", ".join(filter(None, (model, entry.form, "outdated" if entry.is_outdated else "")))
