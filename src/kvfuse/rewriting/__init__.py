"""`kvfuse.rewrite`: from an exported model's files to the rewritten ones."""

import filecmp
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from ..engine import companions
from ..engine.settings import position_limits
from ..engine.settings.configs import GENAI_CONFIG
from ..engine.text.tokenizer import companions_folder
from ..format import files, paths
from ..format.errors import Error
from ..format.record import Record
from ..graph_passes import Report, rewrite_model
from ..session import gathering
from ..session.libraries import library_path
from . import genai
from .lossy import Conversion, Progress
from .outputs import RECORDED_KEY, Companions, Content, Output, is_in


def rewrite(
    src: paths.StrPath,
    dst: paths.StrPath,
    dtype: str | None = None,
    kv_cache: str | None = None,
    calibrate: paths.StrPath | None = None,
    max_kl: float | None = None,
    quantize: str | None = None,
    progress: Progress | None = None,
    provider: str | None = None,
) -> Report:
    """Rewrites the ONNX file or folder `src` into `dst`, and reports what fused and what did not.

    `dst` is a folder unless it is named *.onnx. If either is a folder, the tokenizer, configs and
    draft head come along. Only files that kvfuse wrote are replaced: another in the way raises.

    `dtype`, "fp16" or "bf16", stores a float32 model's weights and cache in that type.
    `kv_cache="fp8"` stores the cache in 8 bits, and `quantize` the weights in "int4", "int8" or
    "fp8". An fp8 cache and int4 are fitted to the text file `calibrate` if there is one. `max_kl`
    is the KL divergence that all this may cause. `progress(done, total)` counts quantised weights.

    `provider`, "rocm" or "cuda", readies the file for your own session on that provider of ORT's.
    """
    gathering.check_provider(provider)
    source = paths.find_model(src)
    companions.check(source)
    conversion = Conversion(companions_folder(source), dtype, kv_cache, calibrate, max_kl, quantize)
    model = files.load(source)
    positions = position_limits.position_limit(companions_folder(source), _vocabulary(model))
    files.open_external_data(source, model)
    inputs = files.source_files(source, model)
    with paths.blamed_on(paths.as_path(dst), "cannot be written"):
        output = _output(source, Path(src).is_dir(), os.fspath(dst), inputs)
    with paths.blamed_on(source, "cannot be rewritten; it is damaged, or this is a bug in kvfuse"):
        report = rewrite_model(model, positions)
        conversion.convert(model, report, Path(dst), progress)
        if provider:
            gathering.gather(model)
        model.metadata_props[RECORDED_KEY] = "1"
        output.write(partial(files.save, model))
    return report


def _vocabulary(model: ir.Model) -> int | None:
    shape = next((value.shape for value in model.graph.outputs if value.name == "logits"), None)
    return size if shape and isinstance(size := shape[-1], int) else None


def _output(source: Path, is_from_folder: bool, dst: str, inputs: set[Path]) -> Output:
    path = Path(dst)
    is_to_folder = dst.endswith(os.sep) or path.is_dir() or path.suffix.lower() != ".onnx"
    if is_to_folder and path.is_file():
        is_input = any(map(path.samefile, inputs))
        problem = "belongs to the input model" if is_input else "is a file, not a folder"
        raise Error(f"{path} {problem}; choose another output")
    if is_to_folder:
        path /= source.name.removesuffix(".onnx") + ".onnx"
    if is_in(source, path.parent) or paths.HEAD_FILE in (source.name, path.name):
        return Output(path, None, inputs=inputs)
    earlier = Record.of(path.parent)
    if not (is_from_folder or is_to_folder or earlier.companions):
        _refuse_another_tokenizer(source, path)
        return Output(path, None, inputs=inputs)
    beside = _companions(source, path.name)

    def retires(name: str) -> bool:
        """Variants of one model may share a folder, but other programs open its model.onnx."""
        is_variant = not is_from_folder and earlier.models.get(name) == beside.digest
        return is_to_folder and (name == paths.DEFAULT_NAME or not is_variant)

    return Output(path, beside, retires, inputs)


def _companions(source: Path, model_name: str) -> Companions:
    found: dict[str, Content] = dict(companions.of(source))
    if GENAI_CONFIG not in found:
        return Companions.of(found)
    config_for = partial(genai.config_for, source.with_name(GENAI_CONFIG))
    # The digest is the same under any name, and with any build of the library.
    unnamed = Companions.of(found | {GENAI_CONFIG: config_for("")})
    found |= {GENAI_CONFIG: config_for(model_name), genai.LIBRARY: Path(library_path())}
    return replace(unnamed, contents=found)


def _refuse_another_tokenizer(source: Path, path: Path) -> None:
    own, other = (companions_folder(model) / "tokenizer.json" for model in (source, path))
    if own.is_file() and other.is_file() and not filecmp.cmp(own, other, shallow=False):
        raise Error(f"{path} would open with {other}, which is not its own; choose another output")
