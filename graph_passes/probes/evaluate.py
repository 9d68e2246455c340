"""Runs one node on facts: to its values where the inputs' are known, else to its shapes."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ...format.graph import Array, attribute, is_op
from . import contrib
from .contrib_shapes import output_types

Shape = tuple[int, ...]

_LARGEST_IN_A_KEY = 64
_LARGEST_ARRAY = 4096  # elements of a constant; a larger one is read only on demand
_LARGEST_TABLE = 2**25


@dataclass(frozen=True, eq=False)
class Fact:
    """What is known of a value on one probe. Activations have no contents.

    A large constant has `load` instead of `array`: most are weights, and are never read.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    array: Array | None = None
    load: Callable[[], Array] | None = None

    @classmethod
    def of(cls, array: Array) -> "Fact":
        return cls(ir.DataType.from_numpy(array.dtype), array.shape, array)

    @property
    def is_known(self) -> bool:
        return self.array is not None or self.load is not None

    def contents(self) -> Array | None:
        return self.load() if self.load else self.array


def is_repeatable(node: ir.Node) -> bool:
    """Whether a node's outputs follow from its inputs alone."""
    if node.op_type in ("Bernoulli", "Dropout", "Multinomial") or node.op_type.startswith("Random"):
        return False
    return all(a.type != ir.AttributeType.GRAPH for a in node.attributes.values())


def operation(node: ir.Node) -> Hashable:
    """Equal for nodes that do the same to their inputs."""
    return node.op_identifier(), tuple(map(_setting, node.attributes.values()))


class Evaluator:
    """Layers repeat, so equal facts are one object, and equal nodes take equal facts once."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._kinds: dict[ir.Node, Hashable] = {}
        self._kernels: dict[Hashable, ReferenceEvaluator] = {}
        self._inferred: dict[Hashable, list[Fact]] = {}
        self._results: dict[Hashable, list[Fact]] = {}
        self._facts: dict[Hashable, Fact] = {}

    def constant(self, tensor: ir.TensorProtocol) -> Fact:
        shape = tuple(tensor.shape.numpy())
        if tensor.dtype == ir.DataType.STRING or tensor.size > _LARGEST_TABLE:
            return Fact(tensor.dtype, shape)

        def read() -> Array:  # a copy: a view would keep an external file mapped
            return np.array(tensor.numpy())

        if tensor.size > _LARGEST_ARRAY:
            return Fact(tensor.dtype, shape, load=cache(read))
        return self._shared(Fact(tensor.dtype, shape, read()))

    def __call__(self, node: ir.Node, inputs: Sequence[Fact | None], is_static: bool) -> list[Fact]:
        """`is_static` says that no input depends on the step."""
        key = (self._kind(node), is_static, *inputs)
        if key not in self._results:
            self._results[key] = [self._shared(f) for f in self.apply(node, inputs, is_static)]
        return self._results[key]

    def apply(
        self, node: ir.Node, inputs: Sequence[Fact | None], is_static: bool = False
    ) -> list[Fact]:
        """The same, but keeps nothing."""
        given = [fact for fact in inputs if fact is not None]
        if is_op(node, "Shape") and (shape := given[0].shape) is not None:
            axes = slice(attribute(node, "start"), attribute(node, "end"))
            return [Fact.of(np.array(shape[axes], dtype=np.int64))]
        unknown = [Fact()] * len(node.outputs)
        if any(fact.dtype is None for fact in given[: 1 if contrib.is_ort_op(node) else None]):
            return unknown
        can_run = all(fact.is_known for fact in given) and is_repeatable(node)
        is_deferred = can_run and is_static and any(fact.load for fact in given)
        # A node that cannot take a probe has unknown contents, so nothing fuses over it.
        try:
            if can_run and not is_deferred:
                return [Fact.of(array) for array in self._run(node, inputs)]
        except Exception:
            pass
        try:
            facts = self._infer(node, inputs)
        except Exception:
            return unknown
        return self._deferred(node, inputs, facts) if is_deferred else facts

    def _deferred(
        self, node: ir.Node, inputs: Sequence[Fact | None], facts: list[Fact]
    ) -> list[Fact]:
        run = cache(lambda: self._run(node, inputs))
        return [
            Fact(fact.dtype, fact.shape, load=partial(lambda index: run()[index], index))
            if fact.shape is not None and math.prod(fact.shape) <= _LARGEST_TABLE
            else fact
            for index, fact in enumerate(facts)
        ]

    def _shared(self, fact: Fact) -> Fact:
        array = fact.array
        if fact.load or (array is not None and array.size > _LARGEST_IN_A_KEY):
            return fact
        key = (fact.dtype, fact.shape, None if array is None else array.tobytes())
        return self._facts.setdefault(key, fact)

    def _kind(self, node: ir.Node) -> Hashable:
        if node not in self._kinds:
            present = tuple(value is not None for value in node.inputs)
            self._kinds[node] = (operation(node), present, len(node.outputs))
        return self._kinds[node]

    def _run(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Array]:
        arrays = [None if fact is None else fact.contents() for fact in inputs]
        with warnings.catch_warnings(action="ignore"):
            if contrib.is_ort_op(node):
                return contrib.KERNELS[node.op_type](node, *arrays)
            if is_op(node, "GatherElements"):
                return [_gather_elements(node, *(a for a in arrays if a is not None))]
            kind = self._kind(node)
            if kind not in self._kernels:
                self._kernels[kind] = ReferenceEvaluator(_anonymous(node), opsets={"": self._opset})
            feeds = {f"i{index}": array for index, array in enumerate(arrays) if array is not None}
            return [np.asarray(array) for array in self._kernels[kind].run(None, feeds)]

    def _infer(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        facts = {f"i{index}": fact for index, fact in enumerate(inputs) if fact is not None}
        if contrib.is_ort_op(node):
            known = output_types(node, [(f.dtype, f.shape) if f else (None, None) for f in inputs])
            return [Fact(*known.get(index, (None, None))) for index in range(len(node.outputs))]
        data = {
            name: fact.array
            for name, fact in facts.items()
            if fact.array is not None and fact.array.size <= _LARGEST_IN_A_KEY
        }
        key = (
            self._kind(node),
            tuple((fact.dtype, fact.shape) for fact in facts.values()),
            tuple((name, array.tobytes()) for name, array in data.items()),
        )
        if key not in self._inferred:
            proto = _anonymous(node)
            # ORT had its own LayerNormalization before opset 17 did.
            opset = max(self._opset, 17) if is_op(node, "LayerNormalization") else self._opset
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                proto,
                {
                    name: onnx.helper.make_tensor_type_proto(fact.dtype or 0, fact.shape)
                    for name, fact in facts.items()
                },
                {name: onnx.numpy_helper.from_array(array) for name, array in data.items()},
                opset_imports=[onnx.helper.make_opsetid("", opset)],
            )
            self._inferred[key] = [_from_type(types.get(name)) for name in proto.output]
        return self._inferred[key]


def _setting(setting: ir.Attr) -> Hashable:
    if setting.type == ir.AttributeType.GRAPH:
        return id(setting.value)
    if setting.type in (ir.AttributeType.INT, ir.AttributeType.FLOAT):
        return setting.name, setting.value
    return bytes(ir.serde.serialize_attribute(setting).SerializeToString())


def _gather_elements(node: ir.Node, data: Array, indices: Array) -> Array:
    """Older releases of onnx take no more than 64 rows."""
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[attribute(node, "axis", 0)] = indices
    return np.asarray(data[tuple(places)])


def _anonymous(node: ir.Node) -> onnx.NodeProto:
    if node.domain or any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
        raise NotImplementedError(node.op_type)
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)],
        [f"o{index}" for index in range(len(node.outputs))],
    )
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    return proto


def _from_type(proto: onnx.TypeProto | None) -> Fact:
    if proto is None or not proto.tensor_type.elem_type:
        return Fact()
    tensor = proto.tensor_type
    known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
    shape = tuple(d.dim_value for d in tensor.shape.dim) if known else None
    return Fact(ir.DataType(tensor.elem_type), shape)
