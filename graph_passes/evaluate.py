"""Runs one node on facts: to its values where the inputs' are known, else to its shapes."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from .graph import Array, attribute, is_op
from .ops import CONTRIB

Shape = tuple[int, ...]

_LARGEST_IN_A_KEY = 64
_RANDOM = ("Bernoulli", "Dropout", "Multinomial")
_NORMS = ("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")


@dataclass(frozen=True, eq=False)
class Fact:
    """What is known of a value on one probe. Activations and weights have no array."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    array: Array | None = None

    @classmethod
    def of(cls, array: Array) -> "Fact":
        return cls(ir.DataType.from_numpy(array.dtype), array.shape, array)


class Evaluator:
    """Layers repeat, so each distinct node is loaded, and each distinct shape inferred, once."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._kinds: dict[ir.Node, Hashable] = {}
        self._kernels: dict[Hashable, ReferenceEvaluator] = {}
        self._inferred: dict[Hashable, list[Fact]] = {}

    def __call__(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        unknown = [Fact()] * len(node.outputs)
        given = [fact for fact in inputs if fact is not None]
        if node.domain == CONTRIB or node.op_type in _NORMS:
            return _contrib(node, given) or unknown
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if node.domain or has_subgraph or any(fact.dtype is None for fact in given):
            return unknown
        if is_op(node, "Shape") and (shape := given[0].shape) is not None:
            axes = slice(attribute(node, "start"), attribute(node, "end"))
            return [Fact.of(np.array(shape[axes], dtype=np.int64))]
        is_random = node.op_type in _RANDOM or node.op_type.startswith("Random")
        try:
            if all(fact.array is not None for fact in given) and not is_random:
                return self._run(node, inputs)
            return self._infer(node, inputs)
        except Exception:  # A node that cannot take a probe is unknown, so nothing fuses over it.
            return unknown

    def _kind(self, node: ir.Node) -> Hashable:
        if node not in self._kinds:
            settings = tuple(
                ir.serde.serialize_attribute(a).SerializeToString()
                for a in node.attributes.values()
            )
            present = tuple(value is not None for value in node.inputs)
            self._kinds[node] = (node.op_type, settings, present, len(node.outputs))
        return self._kinds[node]

    def _run(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        kind = self._kind(node)
        if kind not in self._kernels:
            self._kernels[kind] = ReferenceEvaluator(_anonymous(node), opsets={"": self._opset})
        feeds = {f"i{index}": fact.array for index, fact in enumerate(inputs) if fact is not None}
        with warnings.catch_warnings(action="ignore"):
            return [Fact.of(np.asarray(array)) for array in self._kernels[kind].run(None, feeds)]

    def _infer(self, node: ir.Node, inputs: Sequence[Fact | None]) -> list[Fact]:
        facts = {f"i{index}": fact for index, fact in enumerate(inputs) if fact is not None}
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
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opset),
                proto,
                {
                    name: onnx.helper.make_tensor_type_proto(fact.dtype or 0, fact.shape)
                    for name, fact in facts.items()
                },
                {name: onnx.numpy_helper.from_array(array) for name, array in data.items()},
                opset_imports=[onnx.helper.make_opsetid("", self._opset)],
            )
            self._inferred[key] = [_from_type(types.get(name)) for name in proto.output]
        return self._inferred[key]


def _anonymous(node: ir.Node) -> onnx.NodeProto:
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


def _contrib(node: ir.Node, inputs: list[Fact]) -> list[Fact] | None:
    """ORT's own ops have no schema in the onnx package."""
    dtype, shape = inputs[0].dtype, inputs[0].shape
    outputs = [Fact()] * len(node.outputs)
    if node.op_type in (*_NORMS, "RotaryEmbedding"):
        outputs[0] = Fact(dtype, shape)
        outputs[3:] = [outputs[0]] * len(outputs[3:])
    elif node.op_type == "MatMulNBits":
        outputs[0] = Fact(dtype, shape and (*shape[:-1], attribute(node, "N")))
    elif node.op_type == "GroupQueryAttention":
        if shape and node.inputs[1] is None:
            heads, kv_heads = attribute(node, "num_heads", 1), attribute(node, "kv_num_heads", 1)
            shape = (*shape[:-1], shape[-1] * heads // max(heads + 2 * kv_heads, 1))
        outputs[0] = Fact(dtype, shape)
    elif node.op_type == "GatherBlockQuantized":
        ids, scales = inputs[1:3]
        if dtype != ir.DataType.UINT8 or not shape or ids.shape is None:
            outputs[0] = Fact(scales.dtype)
        else:
            width = shape[-1] * 8 // attribute(node, "bits", 4)
            outputs[0] = Fact(scales.dtype, (*ids.shape, *shape[1:-1], width))
    else:
        return None
    return outputs
