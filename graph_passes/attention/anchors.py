"""Finds one node for each attention layer that has a cache, whether or not it can be fused."""

from dataclasses import dataclass

import onnx_ir as ir

from ...format.graph import FLOAT_TYPES, is_op, operand, optional, producer
from ...format.ops import CONTRIB
from ..probes.made_up_steps import is_past

_OWN_PAST = {
    (CONTRIB, "GroupQueryAttention"): 3,
    (CONTRIB, "PagedAttention"): 3,
    (CONTRIB, "MultiHeadAttention"): 6,
    (CONTRIB, "DecoderMaskedMultiHeadAttention"): 5,
    (CONTRIB, "Attention"): 4,
    ("", "Attention"): 4,
}
_UPDATES = ("Concat", "TensorScatter", "ScatterND", "ScatterElements")
_VIEWS = ("Transpose", "Slice", "Cast", "Identity", "Reshape")


@dataclass(frozen=True)
class Anchor:
    node: ir.Node
    past: ir.Value | None
    update: ir.Node | None = None  # stores the new tokens, unless `node` does


def find_anchors(graph: ir.Graph) -> list[Anchor]:
    """In the graph's order: each op with a past, and the Softmax or op that each update reaches."""
    anchors: dict[ir.Node, Anchor] = {}
    orphans = []
    for node in graph:
        index = _OWN_PAST.get((node.domain, node.op_type))
        if index is not None and (optional(node, index) or node.op_type == "GroupQueryAttention"):
            anchors[node] = Anchor(node, optional(node, index))
        elif past := _updated_past(node):
            if reader := _nearest_attention(node.outputs[0]):
                anchors.setdefault(reader, Anchor(reader, past, node))
            else:
                orphans.append((node, Anchor(node, past)))
    anchors.update(orphans[::2])  # keys and values make one layer
    return [anchors[node] for node in graph if node in anchors]


def _updated_past(node: ir.Node) -> ir.Value | None:
    """The graph input that a node extends or writes into, if the result is a graph output."""
    if not is_op(node, *_UPDATES) or len(node.inputs) < 2:
        return None
    parts = node.inputs if is_op(node, "Concat") else node.inputs[:1]
    past = next(filter(is_past, (_viewed(part) for part in parts if part)), None)
    if past is None or past.dtype not in FLOAT_TYPES:
        return None
    results = list(node.outputs)
    for value in results:
        results += [view.outputs[0] for view in value.consumers() if is_op(view, *_VIEWS)]
    return past if any(value.is_graph_output() for value in results) else None


def _viewed(value: ir.Value) -> ir.Value:
    while view := producer(value, *_VIEWS):
        value = operand(view, 0)
    return value


def _nearest_attention(present: ir.Value) -> ir.Node | None:
    frontier, seen = [present], set()
    for value in frontier:
        for node in value.consumers():
            if is_op(node, "Softmax") or (node.domain, node.op_type) in _OWN_PAST:
                return node
            if is_op(node, "MatMul") and (softmax := _softmax_behind(operand(node, 0))):
                return softmax
            if node not in seen and not is_op(node, "Shape") and node.graph is present.graph:
                seen.add(node)
                frontier.extend(node.outputs)
    return None


def _softmax_behind(value: ir.Value) -> ir.Node | None:
    while node := producer(value, "Where", "Dropout", "Mul", *_VIEWS):
        value = operand(node, 2 if node.op_type == "Where" else 0)
    return producer(value, "Softmax")
