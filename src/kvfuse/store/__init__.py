"""The on-disk cache of exported and rewritten models."""

import hashlib
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from .. import graph_passes
from ..engine import companions
from ..format import files, record, staging
from ..format.errors import Error
from ..format.layout import METADATA_KEY
from ..graph_passes import Report
from ..rewriting import rewrite
from ..rewriting.outputs import put
from ..session import runtime
from . import entries, hub

Progress = Callable[[str], AbstractContextManager[object]]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def root() -> Path:
    if folder := os.environ.get("KVFUSE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvfuse")


def is_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not (model.endswith(".onnx") or Path(model).exists())


def is_checkpoint(model: str) -> bool:
    """Whether `model` is a folder that transformers saved, with no ONNX file in it."""
    folder = Path(model)
    return any(folder.glob("*.safetensors")) and not any(folder.glob("*.onnx"))


def exported(model: str, progress: Progress, revision: str | None = None) -> Path:
    """The folder that holds the float32 export of a Hugging Face id or checkpoint folder."""
    _prepare()
    if not (local := Path(model).resolve()).is_dir():
        return _exported_from_hub(model, revision or hub.MAIN, progress)
    found = {*local.iterdir(), *companions.found_in(local).values()}
    sources = sorted(entries.identity(file) for file in found if file.is_file())
    if not entries.is_whole(entry := _export_entry(local.name, sources)):
        with _exporting(f"{model} holds no ONNX file"):
            _export(model, local, entry, progress)
    return entry


def rewritten(
    path: Path,
    dtype: str | None,
    progress: Progress,
    kv_cache: str | None = None,
    max_kl: float | None = None,
    on_rewrite: Callable[[Report], None] = lambda _: None,
) -> Path:
    """The rewritten form of the ONNX file `path`, which is `path` if it is one."""
    model = files.load(path)
    if METADATA_KEY in model.metadata_props:
        if wanted := dtype or kv_cache:
            raise Error(f"{path} is already rewritten; to get {wanted}, name the original export")
        return path
    sources = sorted(map(entries.identity, files.source_files(path, model)))
    del model
    beside = companions.of(path)
    digests = sorted((name, record.digest(file)) for name, file in beside.items())
    label = f"{path.absolute().parent.name}-{dtype or 'fused'}"
    entry = _place("models", label, (sources, digests, dtype, kv_cache, max_kl, _code_digest()))
    reports = []

    def write(folder: Path) -> None:
        report = rewrite(path, folder / files.DEFAULT_NAME, dtype, kv_cache, max_kl=max_kl)
        if not report.layers or report.fused_layers < report.layers:
            reason = f" Left {report.declined[0]}" if report.declined else ""
            raise Error(f"{path} cannot run in place. {str(report).splitlines()[0]}{reason}")
        for name, file in beside.items():
            put(file, folder / name)
        reports.append(report)

    _prepare()
    if not entries.is_whole(entry):
        with progress("Rewriting the model (once)"), _writing():
            entries.make(entry, write)
        on_rewrite(*reports)
    return entry / files.DEFAULT_NAME


def _exported_from_hub(model_id: str, revision: str, progress: Progress) -> Path:
    """The export of the commit that the Hub names, or else of the one that it last named."""
    last_seen = _place("revisions", model_id, revision)
    text = last_seen.read_text("ascii", "replace") if last_seen.is_file() else ""
    known = text if hub.COMMIT.fullmatch(text) else None
    silence = None
    try:
        commit: str | None = hub.commit_of(model_id, revision)
    except hub.NoAnswer as error:
        silence, commit = error, known
    if commit is None or not entries.is_whole(_export_entry(model_id, commit)):
        with _exporting(f"{model_id} is no file or folder", _remedy(model_id, commit)):
            checkpoint = hub.download(model_id, known if silence and known else revision)
            commit = checkpoint.name
            if not entries.is_whole(entry := _export_entry(model_id, commit)):
                _export(model_id, checkpoint, entry, progress)
    if silence:
        warnings.warn(
            f"the Hub did not say where {revision} of {model_id} is now ({silence}); "
            f"using commit {commit[:7]}, which is on this machine",
            stacklevel=3,
        )
    if commit != known:
        with suppress(OSError):  # a store may be read-only
            last_seen.parent.mkdir(exist_ok=True)
            with staging.scratch(_models()) as scratch:
                (scratch / "commit").write_text(commit)
                (scratch / "commit").replace(last_seen)
    return _export_entry(model_id, commit)


def _remedy(model_id: str, commit: str | None) -> str:
    """An export may be deleted to save room, while what was rewritten from it stays."""
    rewrites = sorted(_models().glob(f"{_export_entry(model_id, commit).name}-*"))
    whole = " or ".join(map(str, filter(entries.is_whole, rewrites)))
    return whole and f"; to run what was made of it earlier, name {whole}"


def _models() -> Path:
    return root() / "models"


def _prepare() -> None:
    with suppress(OSError):  # it shows if something must be written
        _models().mkdir(parents=True, exist_ok=True)
        staging.sweep(_models())


def _place(kind: str, label: str, key: object) -> Path:
    digest = hashlib.sha256(repr((label, key)).encode()).hexdigest()[:16]
    return root() / kind / f"{re.sub(r'[^A-Za-z0-9]+', '-', label)[:80].strip('-')}-{digest}"


def _export_entry(label: str, sources: object) -> Path:
    exporter = record.digest(Path(__file__).parent.with_name("export.py"))
    return _place("models", label, (sources, _opset(), exporter))


def _opset() -> int:
    return 18 if runtime.onnxruntime().__version__.startswith("1.22.") else 23


@cache
def _code_digest() -> str:
    """Of the whole package, as passes, fitting code and its texts all decide a rewrite.

    Unlike the version, it also changes between two installs from a working tree.
    """
    homes = Path(__file__).parents[1], Path(graph_passes.__file__).parent
    found = (file for home in homes for file in sorted(home.rglob("*")) if file.is_file())
    digests = (record.digest(file) for file in found if "__pycache__" not in file.parts)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        _models().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Error(f"cannot write to {_models()} ({error}); set KVFUSE_CACHE") from error


@contextmanager
def _exporting(subject: str, remedy: str = "") -> Iterator[None]:
    """Silences the libraries, and turns their failures into one line."""
    try:
        import transformers  # noqa: F401

        from .. import export  # noqa: F401  (torch's absence shows before a long download)
    except ImportError as error:
        raise Error(
            f"{subject}, and exporting a Hugging Face model needs kvfuse's "
            f"`export` extra: pip install torch transformers ({error})"
        ) from error
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # the hub, transformers and torch share no narrower base
        summary = " ".join(str(error).strip().splitlines()[:3])
        raise Error(f"{subject}, and exporting it failed: {summary}{remedy}") from error
    finally:
        logging.disable(logging.NOTSET)


def _export(name: str, checkpoint: Path, entry: Path, progress: Progress) -> None:
    import transformers

    from ..export import export_dynamo

    transformers.logging.disable_progress_bar()
    with progress(f"Exporting {name} to ONNX (once; this takes minutes)"), _writing():
        entries.make(entry, partial(export_dynamo, checkpoint, opset=_opset()))
