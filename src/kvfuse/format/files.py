"""Reading and writing model files."""

import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from . import validity
from .errors import Error
from .ops import DOMAIN, VERSION, variants
from .record import Record

StrPath = str | os.PathLike[str]

HEAD_FILE = "markov_head.onnx"  # a draft head, beside its model
DEFAULT_NAME = "model.onnx"
_HUB_FOLDER = "onnx"  # where a Hugging Face repository keeps its exports
_SMALLEST_EXTERNAL_TENSOR = 4096  # bytes; ORT's shape inference cannot read external ones
_LARGEST_PROTOBUF = 2**31
_LFS_POINTER = re.compile(rb"version \S+git-lfs")
_LONGEST_CAUSE = 200


def as_path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"a file or folder is named by a str or a Path, not {reprlib.repr(value)}")
    return Path(value)


def find_model(path: StrPath) -> Path:
    """The ONNX file that `path` is, or that the folder `path` holds."""
    with blamed_on(path := as_path(path), "cannot be opened"):
        return _model_at(path)


def _model_at(path: Path) -> Path:
    if not path.exists():
        raise Error(f"{path}: no such file or folder")
    if not path.is_dir():
        return path
    if last := last_written(path):
        return last
    if (path / DEFAULT_NAME).exists():
        return path / DEFAULT_NAME
    found = sorted(path.glob("*.onnx"))
    found = [file for file in found if file.name != HEAD_FILE] or found
    if not found and (path / _HUB_FOLDER).is_dir():
        return _model_at(path / _HUB_FOLDER)
    if len(found) != 1:
        names = ", ".join(file.name for file in found)
        raise Error(f"{path}: " + (f"name one of {names}" if found else "holds no .onnx file"))
    return found[0]


def last_written(folder: Path) -> Path | None:
    """The model that kvfuse last wrote in `folder`, unless the user has a model.onnx there."""
    record, models = Record.for_opening(folder), {file.name: file for file in folder.glob("*.onnx")}
    is_users = DEFAULT_NAME in models and DEFAULT_NAME not in record.models
    return None if is_users else models.get(record.last)


def load(path: Path) -> ir.Model:
    """Loads the graph. External weights stay on disk."""
    with blamed_on(path, "not a readable ONNX model; is it cut off?"):
        _check_file(path)
        # With no folder in the path, onnx-ir would let external data be anywhere.
        model = ir.load(path.absolute(), format="protobuf")
        if not model.graph.outputs or not model.opset_imports:
            raise Error(f"{path}: not an ONNX model, or a cut-off one")
        # A model that ORT has optimised imports every domain that its process knew.
        has_our_ops = any(node.domain == DOMAIN for node in model.graph.all_nodes())
        if has_our_ops and (version := model.opset_imports.get(DOMAIN, VERSION)) > VERSION:
            raise Error(
                f"{path}: uses {DOMAIN} version {version}, and this kvfuse reads up to {VERSION}; "
                "upgrade kvfuse"
            )
        variants.drop_numbers(model)
        if defect := next(validity.defects(model), None):
            raise Error(f"{path}: the model is damaged: {defect}")
        for location, size in _data_sizes(model).items():
            _check_data(path, location, size)
    return model


@contextmanager
def blamed_on(path: Path, problem: str) -> Iterator[None]:
    """A damaged model can make protobuf, onnx-ir or numpy raise any kind of exception."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise Error(f"{error.filename or path}: {error.strerror or error}") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_CAUSE]
        raise Error(f"{path}: {problem} ({cause})") from error


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise Error(f"{path}: not a regular file")
    if (size := path.stat().st_size) == 0:
        raise Error(f"{path}: the file is empty")
    if size >= _LARGEST_PROTOBUF:
        raise Error(f"{path}: not an ONNX model, as those are under 2 GiB without external data")
    _refuse_lfs_pointer(path)


def _refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if _LFS_POINTER.match(file.read(64)):
            raise Error(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def _data_sizes(model: ir.Model) -> dict[str, int]:
    """The bytes that each file of external data must have."""
    sizes: dict[str, int] = {}
    for tensor in _external_tensors(model):
        location = os.fspath(tensor.location)
        sizes[location] = max(sizes.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    return sizes


def _check_data(path: Path, location: str, size: int) -> None:
    """In the Hugging Face cache, a model and its data are links into one other folder."""
    file = path.parent / location
    homes = path.parent.resolve(), path.resolve().parent
    if not any(file.resolve().is_relative_to(home) for home in homes):
        raise Error(f"{path}: its external data {location!r} is outside the model's folder")
    if not file.is_file():
        raise Error(f"{path}: its external data {file} is missing")
    _refuse_lfs_pointer(file)
    if (found := file.stat().st_size) < size:
        raise Error(f"{path}: its external data {file} is cut off, at {found} of {size} bytes")


def open_external_data(path: Path, model: ir.Model) -> None:
    """Makes a loaded model's weights readable: onnx-ir follows no link out of their folder."""
    files = {name: (path.parent / name).resolve() for name in _data_sizes(model)}

    def resolved(tensor: ir.ExternalTensor) -> ir.ExternalTensor:
        file, extent = files[os.fspath(tensor.location)], (tensor.offset, tensor.length)
        return ir.ExternalTensor(
            file.name,
            *extent,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            base_dir=file.parent,
        )

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = resolved(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    tensor: ir.TensorProtocol = resolved(attribute.value)
                    if node.op_type != "Constant":  # which becomes an initializer, and streams
                        (tensor,) = ir.external_data.convert_tensors_from_external([tensor])
                    node.attributes[name] = ir.AttrTensor(name, tensor)


def point_at_external_data(path: Path, model: ir.Model) -> Path:
    """The folder of a model's weights, for ORT to find them when it is given no path."""
    open_external_data(path, model)
    folders = {Path(tensor.base_dir) for tensor in _external_tensors(model)}
    if len(folders) > 1:
        raise Error(f"{path}: its external data is in several folders; rewrite it again")
    return folders.pop() if folders else path.parent


def source_files(path: Path, model: ir.Model) -> set[Path]:
    """The model's file and its external data."""
    return {path, *(Path(tensor.path) for tensor in _external_tensors(model))}


def save(model: ir.Model, path: Path) -> None:
    """Writes the model over whatever is there. In a user's folder, go through `outputs.Output`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data_path(path)
    with variants.numbered(model):
        ir.save(model, path, "protobuf", data.name, _SMALLEST_EXTERNAL_TENSOR)
    if data.exists() and not data.stat().st_size:
        data.unlink()


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in validity.tensors(model) if isinstance(tensor, ir.ExternalTensor))
