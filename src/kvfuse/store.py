"""The on-disk cache of exported and rewritten models."""

import hashlib
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from . import graph_passes, runtime
from .graph_passes import Error, files
from .graph_passes.layout import METADATA_KEY
from .rewriting import rewrite

Progress = Callable[[str], AbstractContextManager[object]]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CHECKPOINT_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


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


def exported(model: str, progress: Progress) -> Path:
    """The folder that holds the float32 export of a Hugging Face id or checkpoint folder."""
    label, key = model, "export"
    if (local := Path(model).resolve()).is_dir():
        label, key = local.name, _stamps(file for file in local.iterdir() if file.is_file())
    opset = 18 if runtime.onnxruntime().__version__.startswith("1.22.") else 23
    return _entry(label, f"{key} {opset}", lambda folder: _export(model, folder, opset, progress))


def rewritten(
    path: Path,
    dtype: str | None,
    progress: Progress,
    kv_cache: str | None = None,
    max_kl: float | None = None,
) -> Path:
    """The rewritten form of the ONNX file `path`, which is `path` if it is one."""
    model = files.load(path)
    if METADATA_KEY in model.metadata_props:
        if wanted := dtype or kv_cache:
            raise Error(f"{path} is already rewritten; to get {wanted}, name the original export")
        return path
    stamps = _stamps(files.source_files(path, model))
    del model

    def write(folder: Path) -> None:
        with progress("Rewriting the model (once)"):
            report = rewrite(path, folder / "model.onnx", dtype, kv_cache, max_kl=max_kl)
        if not report.layers or report.fused_layers < report.layers:
            reason = f" Left {report.declined[0]}" if report.declined else ""
            raise Error(f"{path} cannot run in place. {str(report).splitlines()[0]}{reason}")

    key = repr((stamps, dtype, kv_cache, max_kl, _passes_digest()))
    return _entry(f"{path.absolute().parent.name}-{dtype or 'fused'}", key, write) / "model.onnx"


def _stamps(sources: Iterable[Path]) -> str:
    paths = sorted(file.resolve() for file in sources)
    return repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in paths])


def _passes_digest() -> str:
    """Unlike the version, it also changes between two installs from a working tree."""
    sources = sorted(Path(graph_passes.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _entry(label: str, key: str, write: Callable[[Path], None]) -> Path:
    """A folder that `write` filled, now or earlier. It appears whole or not at all."""
    digest = hashlib.sha256(repr((label, key)).encode()).hexdigest()[:16]
    folder = root() / "models" / f"{re.sub(r'[^A-Za-z0-9]+', '-', label)[:80].strip('-')}-{digest}"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
            staged = Path(scratch, "model")
            write(staged)
            staged.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # else another process finished first
            raise Error(f"cannot write to {folder.parent} ({error}); set KVFUSE_CACHE") from error
    return folder


def _export(model_id: str, folder: Path, opset: int, progress: Progress) -> None:
    is_local = Path(model_id).is_dir()
    subject = f"{model_id} " + ("holds no ONNX file" if is_local else "is no file or folder")
    try:
        import huggingface_hub
        import transformers

        from .export import export_dynamo
    except ImportError as error:
        raise Error(
            f"{subject}, and exporting a Hugging Face model needs kvfuse's "
            f"`export` extra: pip install torch transformers ({error})"
        ) from error
    logging.disable(logging.WARNING)
    try:
        if not is_local:
            huggingface_hub.snapshot_download(model_id, allow_patterns=_CHECKPOINT_FILES)
        transformers.logging.disable_progress_bar()
        with (
            progress(f"Exporting {model_id} to ONNX (once; this takes minutes)"),
            warnings.catch_warnings(action="ignore"),
        ):
            export_dynamo(model_id, folder, opset)
    except Exception as error:  # the hub, transformers and torch share no narrower base
        summary = " ".join(str(error).strip().splitlines()[:3])
        raise Error(f"{subject}, and exporting it failed: {summary}") from error
    finally:
        logging.disable(logging.NOTSET)
