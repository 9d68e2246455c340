"""From any source to a fused model's files: by the builder, the passes, or torch and the passes."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engine.settings.configs import CONFIG, read_json, text_config
from ..format import paths, staging
from ..format.errors import Error, UnknownFamily
from . import entries, exporting, places, sources
from .forms import Form, Watcher
from .sources import Checkpoint, Repository

if TYPE_CHECKING:
    from ..graph_passes import Report


@dataclass(frozen=True)
class Job:
    """A model to write."""

    dst: paths.StrPath
    form: Form
    watcher: Watcher
    calibrate: paths.StrPath | None = None
    provider: str | None = None
    suffix: str = ""  # of each activity's text

    def make(self, source: Checkpoint | Repository, fetched: Path) -> "Report":
        if not fetched.is_dir():
            return self.rewrite(fetched)
        if (reason := _why_exported(source.name, fetched)) is None:
            return self.build(fetched)
        warnings.warn(f"{reason}. It goes through torch's exporter", stacklevel=2)
        dtype = None if self.form.dtype == "fp32" else self.form.dtype or _saved_type(fetched)
        job = replace(self, form=self.form._replace(dtype=dtype))
        if entries.is_whole(kept := exporting.entry_of(source)):
            return job.rewrite(kept)
        with places.writing(), staging.scratch(places.models()) as scratch:
            with self.watcher.activity(exporting.activity(source.name) + self.suffix):
                exporting.export(source.name, fetched, scratch / "export")
            return job.rewrite(scratch / "export")

    def build(self, checkpoint: Path) -> "Report":
        from ..rewriting.building import build

        with self.watcher.activity(f"Building the model{self.suffix}") as advance:
            return build(checkpoint, self.dst, **self._options(), progress=advance)

    def rewrite(self, export: paths.StrPath) -> "Report":
        from ..rewriting import rewrite

        if self.form.dtype == "fp32":
            raise Error("fp32 is for a checkpoint; with no dtype, an export keeps its own type")
        is_lossy = self.form.kv_cache or self.form.quantize
        verb = "Rewriting and measuring" if is_lossy else "Rewriting"
        with self.watcher.activity(f"{verb} the model{self.suffix}") as advance:
            return rewrite(export, self.dst, **self._options(), progress=advance)

    def _options(self) -> dict[str, Any]:
        return self.form._asdict() | {"calibrate": self.calibrate, "provider": self.provider}


def rewrite(model: paths.StrPath, job: Job, revision: str | None) -> "Report":
    if isinstance(source := sources.find(model, revision), Path):
        return job.rewrite(model)  # what comes along depends on whether that is a folder
    return job.make(source, fetch(source))


def build(model: paths.StrPath, job: Job, revision: str | None) -> "Report":
    from ..rewriting.building import check_family

    source = sources.repository(model, revision)
    found = source.fetch(check_family) if source else paths.as_path(model)
    if found.suffix == ".onnx" and found.is_file():
        raise Error(f"{model} is an ONNX export, not a checkpoint; `kvfuse rewrite` takes it")
    return job.build(found)


def fetch(source: Checkpoint | Repository) -> Path:
    """Refuses a model that cannot be made here before its weights are downloaded."""
    return source.fetch(partial(_why_exported, source.name))


def _why_exported(name: str, checkpoint: Path) -> str | None:
    """None if the builder takes it. Raises if it does not, and torch is missing."""
    from ..rewriting.building import check_family

    try:
        check_family(checkpoint)
    except UnknownFamily as error:
        exporting.require(f"{error}. Exporting {name} instead")
        return str(error)
    return None


def _saved_type(checkpoint: Path) -> str | None:
    """Its own 16-bit type. In another it could overflow, or choose other tokens."""
    config = read_json(checkpoint / CONFIG)
    sections = config, text_config(config)
    stated = [each[key] for each in sections for key in ("dtype", "torch_dtype") if each.get(key)]
    if "bfloat16" in stated:
        return "bf16"
    return "fp16" if stated and all(name == "float16" for name in stated) else None
