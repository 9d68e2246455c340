"""Finds the damage that onnx-ir loads without complaint.

onnx's checker will not do: it rejects the ops that ORT adds to the default domain.
"""

from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir

from .ops import CONTRIB

_Option = onnx.defs.OpSchema.FormalParameterOption
_QUANTISED_OPS = {
    "GatherBlockQuantized": (["data", "indices", "scales"], []),
    "MatMulNBits": (["A", "B", "scales"], ["K", "N", "block_size"]),
}


def defects(model: ir.Model) -> Iterator[str]:
    opset = model.opset_imports.get("", 0)
    for graph in model.graphs():
        for value in graph.outputs:
            if not _is_defined(value):
                yield f"nothing computes the output {value.name!r}"
        for node in graph:
            for defect in _node_defects(node, opset):
                yield f"{node.op_type} {node.name!r} {defect}"
    for tensor in tensors(model):
        stored = tensor.length if isinstance(tensor, ir.ExternalTensor) else None
        if min(tensor.shape.numpy(), default=0) < 0 or stored not in (None, tensor.nbytes):
            yield f"the data of {tensor.name!r} does not fit its shape, {tensor.shape}"
    try:
        model.graph.sort()
    except ValueError:
        yield "its graph has a cycle"


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The initializers, and the tensors that are attributes."""
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        attributes = (a for node in graph for a in node.attributes.values())
        yield from (a.as_tensor() for a in attributes if a.type == ir.AttributeType.TENSOR)


def _node_defects(node: ir.Node, opset: int) -> Iterator[str]:
    for value in node.inputs:
        if value is not None and not _is_defined(value):
            yield f"reads {value.name!r}, which nothing computes"
    if not node.outputs:
        yield "has no output"
    inputs, attributes = _required(node.domain, node.op_type, opset)
    for index, name in inputs:
        if index >= len(node.inputs) or node.inputs[index] is None:
            yield f"lacks its input {name}"
    yield from (f"lacks its attribute {name}" for name in attributes if name not in node.attributes)


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


@cache
def _required(domain: str, op_type: str, opset: int) -> tuple[list[tuple[int, str]], list[str]]:
    """An op's required inputs, with their places, and its required attributes."""
    if domain == CONTRIB and op_type in _QUANTISED_OPS:
        inputs, attributes = _QUANTISED_OPS[op_type]
        return list(enumerate(inputs)), attributes
    if domain or not onnx.defs.has(op_type, opset):
        return [], []
    schema = onnx.defs.get_schema(op_type, opset)
    return (
        [(index, i.name) for index, i in enumerate(schema.inputs) if i.option == _Option.Single],
        [name for name, attribute in schema.attributes.items() if attribute.required],
    )
