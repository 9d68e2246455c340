"""The models that kvfuse keeps on disk: each is made once, from whatever names it.

An entry that is there is found without importing the builder, the passes or onnx.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine import companions
from ..format import paths, record
from ..format.errors import Error
from . import catalogue, entries, exporting, graphs, making, places
from .catalogue import Origin
from .forms import AS_IT_IS, UNWATCHED, Form, Watcher
from .places import root
from .sources import Checkpoint, Repository, Source, find

if TYPE_CHECKING:
    from ..graph_passes import Report

__all__ = ["Form", "Source", "Watcher", "find", "fused", "onnx_file", "original", "root"]

_ONCE = " (once)"


def onnx_file(model: paths.StrPath, watcher: Watcher = UNWATCHED) -> Path:
    """The ONNX file that `model` names, as it is; for a checkpoint or an id, the fused model."""
    return source if isinstance(source := find(model), Path) else fused(source, watcher=watcher)


def fused(source: Source, form: Form = AS_IT_IS, watcher: Watcher = UNWATCHED) -> Path:
    """The ONNX file of the model that runs in place, which is `source` if it is one."""
    if isinstance(source, Path):
        return _rewritten(source, form, watcher)
    origin = Origin(source.name, source.commit, str(form), places.code_digest())
    entry = _place(source.label, form, source.key())
    if not _is_there(entry):
        found = _fetched(source, making.fetch)

        def write(folder: Path) -> "Report":
            report = _job(folder, form, watcher).make(source, found)
            _complete(source.name, found, folder, report)
            return report

        watcher.made(catalogue.add(entry, origin, write, source.remember))
    source.remember()
    return entry / paths.DEFAULT_NAME


def original(source: Source, watcher: Watcher = UNWATCHED) -> Path:
    """The ONNX file to compare a fused model with. For a checkpoint, that is torch's export."""
    if isinstance(source, Path):
        return source
    origin = Origin(source.name, source.commit, catalogue.EXPORT, exporting.code_digest())
    entry = exporting.entry_of(source)

    def require_torch(_: Path) -> None:
        exporting.require(f"The original of {source.name} is torch's export of it, which")

    if not _is_there(entry):
        if not (found := _fetched(source, lambda each: each.fetch(require_torch))).is_dir():
            return found
        require_torch(found)
        with watcher.activity(exporting.activity(source.name) + _ONCE):
            write = partial(exporting.export, source.name, found)
            catalogue.add(entry, origin, write, source.remember)
    return entry / paths.DEFAULT_NAME


def _rewritten(path: Path, form: Form, watcher: Watcher) -> Path:
    beside, prepared = companions.of(path), graphs.prepared(path)
    if prepared.is_fused:
        if form != AS_IT_IS:
            wanted = str(form) or "a limit with --max-kl"
            remedy = "name the original export or checkpoint"
            raise Error(f"{path} is already rewritten; to get {wanted}, {remedy}")
        return path
    own = sorted(map(entries.identity, {path, *map(path.parent.joinpath, prepared.data)}))
    digests = sorted((name, record.digest(file)) for name, file in beside.items())
    entry = _place(path.absolute().parent.name, form, (own, digests))

    def write(folder: Path) -> "Report":
        report = _job(folder, form, watcher).rewrite(path)
        _complete(str(path), path, folder, report)
        return report

    if not _is_there(entry):
        origin = Origin(str(path.absolute()), None, str(form), places.code_digest())
        watcher.made(catalogue.add(entry, origin, write))
    return entry / paths.DEFAULT_NAME


def _job(folder: Path, form: Form, watcher: Watcher) -> making.Job:
    return making.Job(folder / paths.DEFAULT_NAME, form, watcher, suffix=_ONCE)


def _place(label: str, form: Form, key: object) -> Path:
    label = f"{label}-{str(form) or 'fused'}"
    return places.place("models", label, (key, tuple(form), places.code_digest()))


def _is_there(entry: Path) -> bool:
    places.sweep()
    return entries.is_whole(entry)


def _fetched(
    source: Checkpoint | Repository, fetch: Callable[[Checkpoint | Repository], Path]
) -> Path:
    """The Hub's cache may be emptied to save room, while what was made of it stays."""
    try:
        return fetch(source)
    except Error as error:
        made = (each.path for each in catalogue.models() if each.model == source.name)
        if earlier := " or ".join(map(str, filter(entries.is_whole, made))):
            raise Error(f"{error}; to run what was made of it earlier, name {earlier}") from error
        raise


def _complete(name: str, found: Path, folder: Path, report: "Report") -> None:
    """Makes `folder` one that `generate` takes, or raises."""
    from ..rewriting.outputs import put

    if not report.layers or report.fused_layers < report.layers:
        reason = f" Left {report.declined[0]}" if report.declined else ""
        raise Error(f"{name} cannot run in place. {str(report).splitlines()[0]}{reason}")
    if not found.is_dir():
        for companion, file in companions.of(found).items():
            put(file, folder / companion)
    elif _has_only_older_vocabulary(found):
        if exporting.is_installed():
            exporting.convert_tokenizer(name, found, folder)
        else:
            warnings.warn(
                f"{name} has no tokenizer.json. To have one converted from its vocabulary, install "
                f"the `export` extra, run `kvfuse cache --remove {name}`, and try again",
                stacklevel=2,
            )


def _has_only_older_vocabulary(checkpoint: Path) -> bool:
    present = {name for name in companions.VOCABULARIES if (checkpoint / name).exists()}
    return bool(present) and "tokenizer.json" not in present
