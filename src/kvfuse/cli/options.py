"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .. import store
from ..session import runtime

_MOST_THREADS = 1024


class Dtype(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


class WeightType(StrEnum):
    int4 = "int4"
    int8 = "int8"
    fp8 = "fp8"


class CacheType(StrEnum):
    fp8 = "fp8"


class Provider(StrEnum):
    rocm = "rocm"
    cuda = "cuda"


MODEL_HELP = "A Hugging Face id, a checkpoint's folder, or an ONNX file or folder."

ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP)]
OutArgument = Annotated[  # a Path would lose a final slash
    str, typer.Argument(metavar="OUT", help="The folder to write, or a file named *.onnx.")
]
DtypeOption = Annotated[
    Dtype | None,
    typer.Option(help="The type of the weights and the cache.", show_default="the model's own"),
]
QuantizeOption = Annotated[WeightType | None, typer.Option(help="Round the weights to this type.")]
CacheOption = Annotated[CacheType | None, typer.Option(help="Store the KV cache in 8 bits.")]
MaxKlOption = Annotated[
    float | None,
    typer.Option(help="The KL divergence that --quantize and --kv-cache may cause."),
]
CalibrateOption = Annotated[
    Path | None,
    typer.Option(metavar="TEXT_FILE", help="Fit int4 weights and an fp8 cache to this text."),
]
ProviderOption = Annotated[
    Provider | None,
    typer.Option(help="Ready the file for your own session on this provider of ONNX Runtime's."),
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, gpu or gpu:N.")]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        min=1, max=_MOST_THREADS, help="The CPU threads to run on.", show_default="one a core"
    ),
]
TokenizerOption = Annotated[
    Path | None, typer.Option(help="The folder of tokenizer.json, if not the model's.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RevisionOption = Annotated[
    str | None,
    typer.Option(help="The branch, tag or commit of a Hugging Face id.", show_default="main"),
]


def form_of(
    dtype: Dtype | None,
    quantize: WeightType | None,
    kv_cache: CacheType | None,
    max_kl: float | None,
) -> store.Form:
    return store.Form(
        dtype and dtype.value, quantize and quantize.value, kv_cache and kv_cache.value, max_kl
    )


def source_to_run(model: str, revision: str | None = None) -> store.Source:
    runtime.onnxruntime()  # its absence shows before a long download
    return store.find(model, revision, prefers_checkpoint=True)
