"""Runs a model that is not saved yet, on the CPU, with a piece of its weights in memory at a time.

Weights go to ONNX Runtime as inputs, so it neither widens nor repacks them, and no file is written.
The CPU library's kernels read them as they are stored.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...format import streamed
from ...format.errors import Error
from ...format.graph import Array
from ...format.ops import CPU_OPS, variants
from ...session import runtime
from ...session.libraries import library_path

PIECE_BYTES = 256 << 20
_LARGEST_EMBEDDED = 4096  # bytes; some ops need their shapes and axes to be constants

Watchers = Mapping[ir.Value, Callable[[ir.Value, Array], None]]


class RunError(Error):
    """ONNX Runtime refused the model, or its inputs."""


class Piecewise:
    """Computes `wanted`, which may be any values of the model. Declared shapes do not bind it.

    `watchers` are shown their values as these come, and so need not all fit in memory.
    """

    def __init__(
        self, model: ir.Model, wanted: Sequence[ir.Value], watchers: Watchers | None = None
    ) -> None:
        self._wanted, self._watchers = wanted, watchers or {}
        needed = {*wanted, *self._watchers}
        nodes = []
        for node in reversed(model.graph):
            if needed.intersection(node.outputs):
                nodes.append(node)
                needed.update(_reads(node))
        self.inputs = [v for v in needed if v.producer() is None and v.const_value is None]
        self._pieces: list[_Piece] = []
        later = set(wanted)
        most = max(variants.most(model, CPU_OPS), 1)
        with variants.numbered(model):
            for group in _groups(nodes):
                self._pieces.insert(0, _Piece(model, group[::-1], later, self._watchers, most))
                later = later | set(self._pieces[0].inputs)

    def run(self, feed: Mapping[ir.Value, Array]) -> dict[ir.Value, Array]:
        values = {value: _ort_value(array) for value, array in feed.items()}
        for value in filter(self._watchers.__contains__, feed):
            self._watchers[value](value, feed[value])
        for piece in self._pieces:
            values = piece.run(values)
        return {value: _array(values[value]) for value in self._wanted}


class _Piece:
    def __init__(
        self,
        model: ir.Model,
        nodes: list[ir.Node],
        later: set[ir.Value],
        watchers: Watchers,
        most_variants: int,
    ) -> None:
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in _reads(node))
        self.inputs = [value for value in read if value not in made and not _is_small(value)]
        self._outputs = [value for value in made if value in later or value in watchers]
        self._later, self._watchers = later, watchers
        graph = onnx.helper.make_graph(
            [_serialised(node) for node in nodes],
            "piece",
            [],
            [_declared(value) for value in self._outputs],
            [_embedded(value) for value in read if _is_small(value)],
            value_info=[_declared(value) for value in made if value not in self._outputs],
        )
        self._proto = onnx.helper.make_model(
            graph,
            ir_version=model.ir_version,
            opset_imports=[onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()],
            functions=[ir.serde.serialize_function(each) for each in model.functions.values()],
        )
        self._most_variants = most_variants
        self._session: Any = None

    def run(self, values: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        """Returns those of the given values and of its own that are needed later."""
        feed = {
            value.name: values[value] if value.const_value is None else _weight(value.const_value)
            for value in self.inputs
        }
        try:
            self._session = self._session or self._open(feed)
            results = self._session.run_with_ort_values(None, feed, runtime.run_options())
        except Exception as error:  # ORT's exceptions share no narrower base
            raise RunError(runtime.cause(error)) from error
        made = dict(zip(self._outputs, results, strict=True))
        for value in filter(self._watchers.__contains__, made):
            self._watchers[value](value, _array(made[value]))
        return {value: held for value, held in (values | made).items() if value in self._later}

    def _open(self, feed: Mapping[Any, Any]) -> Any:
        """The passes leave some values without a type; the first feed has them all."""
        self._proto.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, held.element_type(), None)
            for name, held in feed.items()
        )
        ort = runtime.onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level = runtime.FATAL_ONLY
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("kvfuse.variants", str(self._most_variants))
        options.register_custom_ops_library(library_path())
        return ort.InferenceSession(
            self._proto.SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            enable_fallback=False,
        )


def _groups(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    group: list[ir.Node] = []
    held = 0
    for node in nodes:
        size = sum(v.const_value.nbytes for v in _reads(node) if v.const_value is not None)
        if held and size and held + size > PIECE_BYTES:
            yield group
            group, held = [], 0
        group.append(node)
        held += size
    if group:
        yield group


def _reads(node: ir.Node) -> list[ir.Value]:
    """The values of the node's graph that it reads, or that its branches do."""
    inner = (each for graph in _subgraphs(node) for each in graph.all_nodes())
    values = (value for each in (node, *inner) for value in each.inputs)
    return [value for value in values if value is not None and value.graph in (node.graph, None)]


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def _serialised(node: ir.Node) -> onnx.NodeProto:
    """With the weights of its branches, which cannot be inputs."""
    for graph in (g for outer in _subgraphs(node) for g in (outer, *outer.subgraphs())):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                (value.const_value,) = ir.external_data.convert_tensors_from_external(
                    [value.const_value]
                )
    return ir.serde.serialize_node(node)


def _declared(value: ir.Value) -> onnx.ValueInfoProto:
    """The CPU library needs the types of some of its outputs."""
    if value.dtype is None or not isinstance(value.type, ir.TensorType):
        return onnx.ValueInfoProto(name=value.name)
    return onnx.helper.make_tensor_value_info(value.name or "", value.dtype, None)


def _is_small(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.nbytes <= _LARGEST_EMBEDDED


def _embedded(value: ir.Value) -> onnx.TensorProto:
    tensor = value.const_value
    assert tensor is not None
    return ir.serde.serialize_tensor(ir.Tensor(tensor.numpy(), tensor.dtype, name=value.name))


def _weight(tensor: ir.TensorProtocol) -> Any:
    shape = tensor.shape.numpy()
    if tensor.dtype.bitwidth >= 8:
        return _ort_value(streamed.reader(tensor)(0, shape[0]))
    packed = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type(shape, int(tensor.dtype))
    ctypes.memmove(packed.data_ptr(), tensor.tobytes(), tensor.nbytes)
    return packed


# ORT's own conversions know only NumPy's types: not bfloat16 or fp8.
def _ort_value(array: Array) -> Any:
    """It shares the array's memory."""
    bits = np.asarray(array, order="C").view(f"u{array.itemsize}")
    dtype = int(ir.DataType.from_numpy(array.dtype))
    return runtime.onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype)


def _array(value: Any) -> Array:
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
