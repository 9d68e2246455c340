"""From a checkpoint's folder to a fused model's files."""

import os
import shutil
from pathlib import Path

import onnx_ir as ir

from ..engine import companions
from ..engine.settings import position_limits
from ..engine.settings.configs import CONFIG, GENAI_CONFIG, read_json, section
from ..format import files, paths
from ..format.checkpoint_files import INDEX
from ..format.errors import Error
from ..graph_passes import Report
from ..graph_passes.attention.details import earlier_details
from ..graph_passes.convert.precision import DTYPES
from ..graph_passes.editor import Editor
from ..models import quantised
from ..models.checkpoint import Checkpoint
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.families import describe_text_model
from ..session import gathering
from .lossy import Conversion, Progress
from .outputs import RECORDED_KEY, Companions, Output

_DTYPES = {"fp32": ir.DataType.FLOAT, **DTYPES}
# A new code and its share of the scales, once in the scratch file and once in the model.
_BYTES_TO_QUANTISE_A_WEIGHT = {"int4": 1.6, "int8": 2.2, "fp8": 2.2}


def check_family(folder: Path) -> None:
    """Raises UnknownFamily unless the builder implements this config. It reads no weights."""
    _describe(folder)


def build(
    source: paths.StrPath,
    dst: paths.StrPath,
    dtype: str | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    calibrate: paths.StrPath | None = None,
    max_kl: float | None = None,
    progress: Progress | None = None,
    provider: str | None = None,
) -> Report:
    """`kvfuse.build`, for a folder. `progress` counts quantised weights, then written bytes."""
    if dtype not in (None, *_DTYPES):
        raise Error(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    gathering.check_provider(provider)
    folder, place = paths.as_path(source), paths.as_path(dst)
    with paths.blamed_on(folder, "cannot be built; it is damaged, or this is a bug in kvfuse"):
        decoder, quantisation = _describe(folder)
        conversion = Conversion(folder, None, kv_cache, calibrate, max_kl, quantize)
        checkpoint = Checkpoint(folder, section(read_json(folder / INDEX), "weight_map"))
        positions = position_limits.position_limit(folder)
        model = decoder.build(checkpoint, quantisation, _DTYPES.get(dtype or ""), positions)
        with paths.blamed_on(place, "cannot be written"):
            output = _output(checkpoint, os.fspath(dst))
            _check_room(model, quantize, place)
        report = _report(model, checkpoint)
        conversion.convert(model, report, place, progress)
        if provider:
            gathering.gather(model)
        model.metadata_props[RECORDED_KEY] = "1"
        output.write(lambda path: files.save(model, path, progress))
    return report


def _describe(folder: Path) -> tuple[Decoder, quantised.Format | None]:
    with paths.blamed_on(file := folder / CONFIG, "its settings are out of range"):
        if not folder.exists():
            raise Error(f"{folder}: no such folder")
        if not file.is_file():
            raise Error(f"{folder}: not a checkpoint's folder, as it holds no {CONFIG}")
        config = Config(read_json(file), file)
        return describe_text_model(config), quantised.format_of(config)


def _output(checkpoint: Checkpoint, dst: str) -> Output:
    path, folder = Path(dst), checkpoint.folder
    is_to_folder = dst.endswith(os.sep) or path.is_dir() or path.suffix.lower() != ".onnx"
    if is_to_folder and path.is_file():
        raise Error(f"{path} is a file, not a folder; choose another output")
    if is_to_folder:
        path /= paths.DEFAULT_NAME
    if path.parent.is_dir() and path.parent.samefile(folder):
        return Output(path, None, inputs=checkpoint.files)
    beside = companions.of(folder / paths.DEFAULT_NAME)
    beside.pop(GENAI_CONFIG, None)  # it describes another graph
    return Output(path, Companions.of(beside), lambda _: is_to_folder, checkpoint.files)


def _check_room(model: ir.Model, quantize: str | None, place: Path) -> None:
    def room(tensor: ir.TensorProtocol) -> float:
        if quantize and len(tensor.shape) == 2:
            return tensor.size * _BYTES_TO_QUANTISE_A_WEIGHT[quantize]
        return tensor.nbytes

    tensors = (value.const_value for value in model.graph.initializers.values())
    needed = sum(room(tensor) for tensor in tensors if tensor is not None)
    folder = next(each for each in (place.absolute(), *place.absolute().parents) if each.is_dir())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise Error(
            f"{place}: the model needs {needed / 1e6:,.0f} MB of disk, and {free / 1e6:,.0f} MB "
            "are free"
        )


def _report(model: ir.Model, checkpoint: Checkpoint) -> Report:
    report = Report(nodes_after=len(model.graph), skipped=checkpoint.skipped)
    report.details = earlier_details(Editor(model, report))
    report.layers = report.fused_layers = len(report.details)
    return report
