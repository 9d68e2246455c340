"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .. import devices, runtime, store
from ..graph_passes import files
from ..terminal import progress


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


def source_of(model: str, device: devices.Device, dtype: Dtype | None) -> tuple[Path, Dtype | None]:
    """The ONNX file that MODEL stands for, exported if need be, and the type to rewrite it in."""
    runtime.onnxruntime()  # its absence shows before a long export
    if not (store.is_hub_id(model) or store.is_checkpoint(model)):
        return files.find_model(model), dtype
    source = files.find_model(store.exported(model, progress))
    return source, dtype or (None if device is devices.CPU else Dtype.fp16)
