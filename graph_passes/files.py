"""Reading and writing model files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from . import bands
from .errors import Error
from .ops import DOMAIN, VERSION

StrPath = str | os.PathLike[str]

_DEFAULT_NAME = "model.onnx"
_COMPANIONS = ("*.json", "*.jinja", "*.txt", "*.model")
_SMALLEST_EXTERNAL_TENSOR = 4096  # bytes; ORT's shape inference cannot read external ones


def find_model(path: StrPath) -> Path:
    """The ONNX file that `path` is, or that the folder `path` holds."""
    path = Path(path)
    if not path.exists():
        raise Error(f"{path}: no such file or folder")
    if not path.is_dir():
        return path
    if (path / _DEFAULT_NAME).exists():
        return path / _DEFAULT_NAME
    found = sorted(path.glob("*.onnx"))
    if len(found) != 1:
        names = ", ".join(file.name for file in found)
        raise Error(f"{path}: " + (f"name one of {names}" if found else "holds no .onnx file"))
    return found[0]


def load(path: Path) -> ir.Model:
    """Loads the graph. External weights stay on disk."""
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, OSError, ir.serde.SerdeError) as error:
        raise Error(f"{path}: not a readable ONNX model ({error})") from error
    if not model.graph.outputs:
        raise Error(f"{path}: not an ONNX model, or one with no outputs")
    if (version := model.opset_imports.get(DOMAIN, VERSION)) > VERSION:
        raise Error(
            f"{path}: uses {DOMAIN} version {version}, and this kvfuse reads up to {VERSION}; "
            "upgrade kvfuse"
        )
    for tensor in _external_tensors(model):
        file = Path(tensor.path)
        if not file.is_file() or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise Error(f"{path}: its external data {file} is missing or cut off")
    return model


def open_external_data(path: Path, model: ir.Model) -> None:
    """Checks that the weights may be read: a model must not name files outside its folder.

    In the Hugging Face cache, a model and its data are links into one other folder.
    """
    home, readable = path.resolve().parent, set()
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if not isinstance(tensor, ir.ExternalTensor):
                continue
            if path.is_symlink() and (file := Path(tensor.path).resolve()).parent == home:
                extent = tensor.offset, tensor.length, tensor.dtype
                value.const_value = tensor = ir.ExternalTensor(
                    file.name, *extent, shape=tensor.shape, name=tensor.name, base_dir=home
                )
            if tensor.size and tensor.path not in readable:
                try:
                    bands.view(tensor, [1]).numpy()
                except (OSError, ValueError) as error:
                    raise Error(f"{path}: its external data cannot be read ({error})") from error
                readable.add(tensor.path)


def source_files(path: Path, model: ir.Model) -> set[Path]:
    """The model's file and its external data."""
    return {path, *(Path(tensor.path) for tensor in _external_tensors(model))}


def output_path(source: StrPath, destination: StrPath, inputs: set[Path]) -> Path:
    """Where the model goes: `destination` is a folder if it is one, or if `source` is."""
    path = Path(destination)
    if path.is_dir() or (Path(source).is_dir() and path.suffix != ".onnx"):
        path /= find_model(source).name
    for file in (path, _data_path(path)):
        if file.exists() and any(file.samefile(other) for other in inputs):
            raise Error(f"{file} belongs to the input model; choose another output")
    return path


def save(model: ir.Model, path: Path) -> None:
    """Writes beside `path` first, so that a failure leaves an earlier output whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".kvfuse-") as folder:
            staged = Path(folder, path.name)
            data = _data_path(staged)
            ir.save(model, staged, "protobuf", data.name, _SMALLEST_EXTERNAL_TENSOR)
            if data.exists() and data.stat().st_size:
                data.replace(_data_path(path))
            staged.replace(path)
    except OSError as error:
        raise Error(f"{path}: cannot be written ({error})") from error


def copy_companions(source: Path, destination: Path) -> None:
    """Copies the config and tokenizer files from one folder to another."""
    if not source.samefile(destination):
        for file in (file for pattern in _COMPANIONS for file in source.glob(pattern)):
            shutil.copyfile(file, destination / file.name)


def _data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value
