"""Reading and writing model files."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from . import programs, validity
from .errors import Error
from .ops import DOMAIN, VERSION, variants
from .paths import blamed_on, check_data, check_file

_SMALLEST_EXTERNAL_TENSOR = 4096  # bytes; ORT's shape inference cannot read external ones


def load(path: Path) -> ir.Model:
    """Loads the graph. External weights stay on disk."""
    with blamed_on(path, "not a readable ONNX model; is it cut off?"):
        check_file(path)
        # With no folder in the path, onnx-ir would let external data be anywhere.
        model = ir.load(path.absolute(), format="protobuf")
        if not model.graph.outputs or not model.opset_imports:
            raise Error(f"{path}: not an ONNX model, or a cut-off one")
        programs.dissolve(model)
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
        for location, size in data_sizes(model).items():
            check_data(path, location, size)
    return model


def data_sizes(model: ir.Model) -> dict[str, int]:
    """The bytes that each file of external data must have."""
    sizes: dict[str, int] = {}
    for tensor in _external_tensors(model):
        location = os.fspath(tensor.location)
        sizes[location] = max(sizes.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    return sizes


def open_external_data(path: Path, model: ir.Model) -> None:
    """Makes a loaded model's weights readable: onnx-ir follows no link out of their folder."""
    files = {name: (path.parent / name).resolve() for name in data_sizes(model)}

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


def save(model: ir.Model, path: Path, progress: Callable[[int, int], object] | None = None) -> None:
    """Writes the model over whatever is there. In a user's folder, go through `outputs.Output`.

    `progress(done, total)` counts bytes.
    """
    total, done = sum(tensor.nbytes for tensor in validity.tensors(model)) if progress else 0, 0

    def before_writing(tensor: ir.TensorProtocol, _: object) -> None:
        nonlocal done
        if progress:
            progress(done, total)
        done += tensor.nbytes

    path.parent.mkdir(parents=True, exist_ok=True)
    data = data_path(path)
    with variants.numbered(model):
        ir.save(
            model, path, "protobuf", data.name, _SMALLEST_EXTERNAL_TENSOR, callback=before_writing
        )
    if progress:
        progress(total, total)
    if data.exists() and not data.stat().st_size:
        data.unlink()


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    return (tensor for tensor in validity.tensors(model) if isinstance(tensor, ir.ExternalTensor))
