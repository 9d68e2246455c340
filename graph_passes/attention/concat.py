"""Matches attention over Concat(past, new), spelled with Softmax or with the Attention op."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..errors import Declined
from ..graph import attribute, both_orders, is_op, operand, optional, producer
from ..probe import MASK, Probes
from .chain import Chain, moves, rearranges_as, scaling, trace_back
from .layer import Layer, Lengths, Operand, Rotary
from .mask import match_mask
from .rotary import match_heads

_ATTENTION_ATTRIBUTES = {
    "scale",
    "softcap",
    "is_causal",
    "qk_matmul_output_mode",
    "softmax_precision",
}


@dataclass(frozen=True)
class _Core:
    """softmax(scale * query · key + masks) · value, with one key and value head a query head."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    output: ir.Value
    masks: tuple[ir.Value, ...]
    scale: float | None  # None is 1 / sqrt(head size)
    is_op: bool = False  # the Attention op transposes K and repeats heads itself
    is_causal: bool = False
    softcap: float = 0.0


def is_cache_concat(node: ir.Node) -> bool:
    """Concat(past, new) from a rank-4 graph input to a graph output."""
    if not is_op(node, "Concat") or len(node.inputs) != 2 or not node.outputs[0].is_graph_output():
        return False
    past = operand(node, 0)
    return past.is_graph_input() and past.shape is not None and len(past.shape) == 4


def find_anchors(graph: ir.Graph) -> list[ir.Node]:
    """One node for each cached layer: the first Softmax or Attention that its keys reach."""
    anchors: dict[ir.Node, None] = {}
    orphans = []
    for concat in filter(is_cache_concat, graph):
        anchor = _nearest_anchor(concat.outputs[0])
        if anchor is None:
            orphans.append(concat)
        else:
            anchors[anchor] = None
    return [*anchors, *orphans[::2]]


def _nearest_anchor(present: ir.Value) -> ir.Node | None:
    frontier, seen = [present], set()
    for value in frontier:
        for node in value.consumers():
            if is_op(node, "Softmax", "Attention"):
                return node
            if is_op(node, "MatMul") and (softmax := _softmax_behind(operand(node, 0))):
                return softmax
            if node not in seen and not is_op(node, "Shape"):
                seen.add(node)
                frontier.extend(node.outputs)
    return None


def _softmax_behind(value: ir.Value) -> ir.Node | None:
    while node := producer(value, "Cast", "Where", "Dropout", "Slice", "Reshape", "Mul"):
        value = operand(node, 2 if node.op_type == "Where" else 0)
    return producer(value, "Softmax")


def match_concat(editor: Editor, anchor: ir.Node) -> Layer:
    probes = editor.probes
    if not is_op(anchor, "Softmax", "Attention"):
        raise Declined(anchor, "this cache reaches no Softmax or Attention")
    core = _softmax_core(probes, anchor) if anchor.op_type == "Softmax" else _op_core(anchor)
    mask = editor.graph_input(MASK)
    if mask is None:
        raise Declined(anchor, f"the model has no {MASK} input to take the length from")

    keys, values = trace_back(probes, core.key), trace_back(probes, core.value)
    concats = [_cache_concat(keys), _cache_concat(values)]
    query, scale = core.query, keys.factor
    while scaled := scaling(probes, query.producer()):
        query, scale = scaled[0], scale * scaled[1]
    heads, head_size = _heads(probes, query)
    kv_heads, key_size = _heads(probes, operand(concats[0], 1))
    if key_size != head_size or _heads(probes, operand(concats[1], 1)) != (kv_heads, head_size):
        raise Declined(anchor, "queries, keys and values differ in head size")
    if heads % kv_heads or values.factor != 1:
        raise Declined(anchor, "the values are scaled, or the heads do not form groups")
    _check_repeat(probes, keys, heads // kv_heads, core.is_op, transposed=not core.is_op)
    _check_repeat(probes, values, heads // kv_heads, core.is_op, transposed=False)
    output = _merged_heads(probes, core.output)
    for concat in concats:
        _check_contained(concat, output)
    window = match_mask(probes, core.masks, core.is_causal)

    (q, k), rotary = _operands(editor, anchor, query, operand(concats[0], 1))
    (v,), _ = _operands(editor, anchor, operand(concats[1], 1), may_rotate=False)
    return Layer(
        operands=(q, k, v),
        pasts=(operand(concats[0], 0), operand(concats[1], 0)),
        presents=(concats[0].outputs[0], concats[1].outputs[0]),
        output=output,
        dtype=_common_type(editor, anchor, q.value, k.value, v.value, output),
        lengths=Lengths(mask),
        rotary=rotary,
        num_heads=heads,
        kv_num_heads=kv_heads,
        head_size=head_size,
        scale=scale * (head_size**-0.5 if core.scale is None else core.scale),
        window=window,
        softcap=core.softcap,
    )


def _op_core(node: ir.Node) -> _Core:
    if any(value is not None for value in node.inputs[4:]):
        raise Declined(node, "Attention with a past or lengths of its own is not supported")
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        raise Declined(node, "only Attention's first output is supported")
    if unknown := node.attributes.keys() - _ATTENTION_ATTRIBUTES:
        raise Declined(node, f"attribute {min(unknown)} is not supported")
    mask = optional(node, 3)
    return _Core(
        *(operand(node, index) for index in range(3)),  # type: ignore[misc]
        output=node.outputs[0],
        masks=() if mask is None else (mask,),
        scale=attribute(node, "scale"),
        is_op=True,
        is_causal=bool(attribute(node, "is_causal", 0)),
        softcap=max(attribute(node, "softcap", 0.0), 0.0),
    )


def _softmax_core(probes: Probes, softmax: ir.Node) -> _Core:
    if attribute(softmax, "axis", -1) not in (-1, 3):
        raise Declined(softmax, "it is not over the keys")
    scores, scale = operand(softmax, 0), 1.0
    masks: list[ir.Value] = []
    while not (product := producer(scores, "MatMul")):
        node = scores.producer()
        if node is not None and is_op(node, "Cast") and moves(node):
            scores = operand(node, 0)
        elif scaled := scaling(probes, node):
            scores, scale = scaled[0], scale * scaled[1]
        elif node is not None and is_op(node, "Add") and scale == 1:
            scores, mask = max(both_orders(node), key=lambda pair: probes.is_activation(pair[0]))
            masks.append(mask)
        else:
            raise Declined(node, "only scaling and an added mask may come before Softmax")
    mix = _weighted_sum(probes, softmax.outputs[0])
    query, key = operand(product, 0), operand(product, 1)
    return _Core(query, key, operand(mix, 1), mix.outputs[0], tuple(masks), scale)


def _weighted_sum(probes: Probes, weights: ir.Value) -> ir.Node:
    """The MatMul with the values, past casts and the guard that turns NaN into zero."""
    while True:
        readers = [node for node in weights.consumers() if not is_op(node, "IsNaN", "Shape")]
        if len(readers) != 1:
            raise Declined(weights.producer(), "the attention weights have other readers")
        (node,) = readers
        if is_op(node, "MatMul") and node.inputs[0] is weights:
            return node
        is_cast = is_op(node, "Cast") and moves(node)
        if not is_cast and not _is_nan_guard(probes, node, weights):
            raise Declined(node, "it changes the attention weights")
        weights = node.outputs[0]


def _is_nan_guard(probes: Probes, node: ir.Node, weights: ir.Value) -> bool:
    if not is_op(node, "Where") or node.inputs[2] is not weights:
        return False
    test, fill = producer(node.inputs[0], "IsNaN"), probes.fixed(operand(node, 1))
    return test is not None and test.inputs[0] is weights and fill is not None and not fill.any()


def _cache_concat(chain: Chain) -> ir.Node:
    node = chain.source.producer()
    if node is None or not is_cache_concat(node) or attribute(node, "axis") not in (2, -2):
        raise Declined(node, "the keys or values do not come straight from Concat(past, new)")
    return node


def _heads(probes: Probes, value: ir.Value) -> tuple[int, int]:
    """The head count and size of a [B,heads,S,size] value."""
    found = {
        shape[1::2] if (shape := probe[value].shape) and shape[::2] == probe.sizes[:2] else ()
        for probe in probes.short
    }
    if len(found) != 1 or len(shape := found.pop()) != 2:
        raise Declined(value.producer(), "its output is not [batch, heads, tokens, head size]")
    return shape[0], shape[1]


def _check_repeat(
    probes: Probes, chain: Chain, group: int, optional: bool, transposed: bool
) -> None:
    for count in (group, 1) if optional else (group,):
        axes = (0, 1, 3, 2) if transposed else (0, 1, 2, 3)
        if rearranges_as(probes, chain, lambda x: np.repeat(x, count, axis=1).transpose(axes)):  # noqa: B023
            return
    culprit = chain.nodes[-1] if chain.nodes else None
    raise Declined(culprit, "each KV head is not repeated for adjacent query heads")


def _merged_heads(probes: Probes, heads: ir.Value) -> ir.Value:
    """The value after `heads` [B,heads,S,size] that is [B,S,heads*size]."""
    nodes: list[ir.Node] = []
    value = heads
    while len(readers := [n for n in value.consumers() if not is_op(n, "Shape")]) == 1:
        if not moves(readers[0]):
            break
        nodes.append(readers[0])
        value = readers[0].outputs[0]
        if rearranges_as(
            probes,
            Chain(heads, tuple(nodes), 1.0),
            lambda x: x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1),
        ):
            return value
    raise Declined(value.producer(), "the heads are not merged to [batch, tokens, width] after it")


def _check_contained(concat: ir.Node, output: ir.Value) -> None:
    """In place, past and present hold spare slots, so only the fused op may read their contents."""
    past, present = operand(concat, 0), concat.outputs[0]
    for cache in (past, present):
        for reader in cache.consumers():
            if reader is concat or is_op(reader, "Shape"):
                continue
            frontier, seen = [reader], {reader}
            for node in frontier:
                for value in node.outputs:
                    if value is output:
                        continue
                    if value.is_graph_output() or node.graph is not concat.graph:
                        raise Declined(
                            reader, f"it reads the cache {cache.name!r} outside attention"
                        )
                    frontier.extend(n for n in value.consumers() if n not in seen)
                    seen.update(value.consumers())


def _operands(
    editor: Editor, anchor: ir.Node, *heads: ir.Value, may_rotate: bool = True
) -> tuple[list[Operand], Rotary | None]:
    """The projections behind `heads` and their shared rotation; failing that, the heads as they are."""
    try:
        sources, rotaries = zip(*(match_heads(editor, value) for value in heads), strict=True)
        if len(set(rotaries)) > 1 or (rotaries[0] and not may_rotate):
            raise Declined(heads[0].producer(), "this rotation stays outside the fused op")
    except Declined as refusal:
        editor.decline(anchor, refusal)
        return [Operand(value, heads_first=True) for value in heads], None
    return [Operand(source) for source in sources], rotaries[0]


def _common_type(editor: Editor, anchor: ir.Node, *values: ir.Value) -> ir.DataType | None:
    types = {editor.dtype(value) for value in values}
    if len(types) > 1:
        raise Declined(anchor, "queries, keys, values and the output differ in type")
    return types.pop()
