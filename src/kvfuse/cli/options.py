"""The arguments that several commands share."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .. import store
from ..engine import companions
from ..engine.settings.configs import CONFIG, read_json, text_config
from ..format import files
from ..format.errors import Error
from ..graph_passes import Report
from ..session import devices, runtime
from .terminal import note, progress


class Dtype(StrEnum):
    fp16 = "fp16"
    bf16 = "bf16"


class CacheType(StrEnum):
    fp8 = "fp8"


ModelArgument = Annotated[
    str, typer.Argument(help="An ONNX file or folder, or a Hugging Face id or checkpoint.")
]
DtypeOption = Annotated[
    Dtype | None, typer.Option(help="Store a float32 model's weights and cache in this type.")
]
CacheOption = Annotated[CacheType | None, typer.Option(help="Store the KV cache in 8 bits.")]
MaxKlOption = Annotated[
    float | None, typer.Option(help="The KL divergence that a conversion to 8 bits may cause.")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, gpu or gpu:N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RevisionOption = Annotated[
    str | None,
    typer.Option(help="The branch, tag or commit of a Hugging Face id.", show_default="main"),
]


def source_of(
    model: str, device: devices.Device, dtype: Dtype | None, revision: str | None = None
) -> tuple[Path, Dtype | None]:
    """The ONNX file that MODEL stands for, exported if need be, and the type to rewrite it in."""
    runtime.onnxruntime()  # its absence shows before a long export
    if revision is not None and not store.is_hub_id(model):
        raise Error(f"--revision is for a Hugging Face id, and {model} is a path")
    if not (store.is_hub_id(model) or store.is_checkpoint(model)):
        companions.check(source := files.find_model(model))
        return source, dtype
    folder = store.exported(model, writing, revision)
    return files.find_model(folder), dtype or (None if device is devices.CPU else _saved_in(folder))


def _saved_in(folder: Path) -> Dtype | None:
    """A checkpoint's own 16-bit type. In another it could overflow, or choose other tokens."""
    config = read_json(folder / CONFIG)
    sections = config, text_config(config)
    stated = [each[key] for each in sections for key in ("dtype", "torch_dtype") if each.get(key)]
    if "bfloat16" in stated:
        return Dtype.bf16
    return Dtype.fp16 if stated and all(name == "float16" for name in stated) else None


def stored_rewrite(
    source: Path,
    dtype: Dtype | None,
    kv_cache: CacheType | None = None,
    max_kl: float | None = None,
) -> Path:
    """The rewritten form of `source`, from the store. What a new one loses is shown."""

    def show_damage(report: Report) -> None:
        if report.damage:
            note(str(report.damage))

    return store.rewritten(
        source, dtype and dtype.value, writing, kv_cache and kv_cache.value, max_kl, show_damage
    )


@contextmanager
def writing(activity: str) -> Iterator[None]:
    """Shows progress. SIGTERM then unwinds as Ctrl-C does, which removes what is half written."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress(activity):
            yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
