"""Turns LinearAttention's gated delta rule, with the norms and gates around it, into GatedDelta."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import (
    Array,
    attribute,
    both_orders,
    is_op,
    operand,
    optional,
    producer,
    scalar,
)
from ...format.ops import CONTRIB, Setting
from ...format.ops.recurrent import GATED_DELTA
from ..attention.forms.chain import keeps_values, readers
from ..attention.forms.core import check_allow_list
from ..attention.forms.operands import RMS_NORMS
from ..dense.columns import Columns, emit_columns, token_width, trace_columns
from ..dense.norms import quotients, squared
from ..editor import Editor
from ..probes.probe import Probes
from .states import emit_stateful

_HONOURED = ("q_num_heads", "kv_num_heads", "v_num_heads", "scale", "chunk_size")
_SETTINGS = {"update_rule": ("gated_delta",), "state_window": (0,)}
_NO_EPSILON = 1e-30  # a head of zeros stays so, as in LpNormalization


class _Heads(NamedTuple):
    source: ir.Value
    columns: Array  # [heads, size]
    factor: float = 1.0
    epsilon: float | None = None  # if each is brought to unit length, before `factor`


def fuse_delta_rule(editor: Editor, node: ir.Node) -> None:
    check_allow_list(node, {}, _HONOURED, _SETTINGS)
    probes, (decay, beta) = editor.probes, (optional(node, index) for index in (4, 5))
    key_heads = attribute(node, "q_num_heads", 0)
    value_heads = attribute(node, "v_num_heads") or attribute(node, "kv_num_heads", 0)
    widths = [token_width(probes, operand(node, index)) or 0 for index in range(3)]
    if not all(widths) or widths[0] != widths[1] or not key_heads or value_heads % key_heads:
        raise Declined(node, "it has not one query for each key head, and whole groups of values")
    if not decay or not beta or {token_width(probes, v) for v in (decay, beta)} != {value_heads}:
        raise Declined(node, "it has not one decay and one beta for each head")
    key_size, value_size = widths[0] // key_heads, widths[2] // value_heads

    q, k = _queries_and_keys(probes, node, key_size)
    v = _as_given(operand(node, 2), widths[2], value_size)
    if found := trace_columns(probes, v.source):
        v = _Heads(found.source, found.taken)
    inputs = {"qkv": _side_by_side(editor, node, [q, k, v]), **_gates(editor, decay, beta)}
    settings: dict[str, Setting] = {
        "key_heads": len(q.columns),
        "value_heads": value_heads,
        "key_size": key_size,
        "value_size": value_size,
        "scale": (attribute(node, "scale") or key_size**-0.5) * q.factor,
        "unit_length": int(q.epsilon is not None),
        "length_epsilon": q.epsilon or 0.0,
    }
    result = node.outputs[0]
    if norm := _gated_norm(editor, result, value_size):
        result, weight, inputs["gate"], settings["epsilon"] = norm
        inputs["norm_weight"] = editor.initializer("weight", weight)
    y = emit_stateful(editor, node, GATED_DELTA, inputs, settings)
    editor.replace(result, y)
    node.outputs[0].replace_all_uses_with(y)  # for whatever reads only its shape


def _as_given(value: ir.Value, width: int, size: int) -> _Heads:
    return _Heads(value, np.arange(width).reshape(-1, size))


def _queries_and_keys(probes: Probes, node: ir.Node, size: int) -> tuple[_Heads, _Heads]:
    """Without the copies of each head that an exporter makes for the value heads that share it."""
    given = operand(node, 0), operand(node, 1)
    q, k = (_traced(probes, value, size) for value in given)
    if q is None or k is None or q.epsilon != k.epsilon or k.factor != 1:
        q, k = (_as_given(value, token_width(probes, value) or 0, size) for value in given)
    count = len(q.columns)
    copies = max(
        step
        for step in range(1, count + 1)
        if all(np.array_equal(x.columns[::step].repeat(step, 0), x.columns) for x in (q, k))
    )
    return q._replace(columns=q.columns[::copies]), k._replace(columns=k.columns[::copies])


def _traced(probes: Probes, value: ir.Value, size: int) -> _Heads | None:
    if (outer := trace_columns(probes, value, is_exact=False)) is None:
        return None
    heads = outer.taken.reshape(-1, size)
    are_whole = (heads == heads[:, :1] // size * size + np.arange(size)).all()
    if are_whole and probes.width(outer.source) == size:
        for x, epsilon in _unit_lengths(probes, outer.source):
            inner: Columns | None = trace_columns(probes, x, is_exact=False)
            if inner and inner.factor == 1:
                return _Heads(inner.source, inner.taken[heads], outer.factor, epsilon)
    return _Heads(outer.source, heads, outer.factor)


def _unit_lengths(probes: Probes, value: ir.Value) -> Iterator[tuple[ir.Value, float]]:
    """x and epsilon, if `value` is x / sqrt(sum(x²) + epsilon) over the last axis."""
    last = (-1, len(probes.short[0][value].shape or ()) - 1)
    if (node := value.producer()) is None:
        return
    is_euclidean = is_op(node, "LpNormalization") and attribute(node, "p", 2) == 2
    if is_euclidean and attribute(node, "axis", -1) in last:
        yield operand(node, 0), _NO_EPSILON
    for x, square in quotients(node):
        terms = both_orders(add) if (add := producer(square, "Add")) else [(square, None)]
        for total, number in terms:
            epsilon = _NO_EPSILON if number is None else scalar(number)
            summing = producer(total, "ReduceSum", "ReduceSumSquare")
            if summing is None or not epsilon or not attribute(summing, "keepdims", 1):
                continue
            summed = operand(summing, 0)
            axes = attribute(summing, "axes") or [scalar(optional(summing, 1))]
            is_of_x = (squared(summed) if summing.op_type == "ReduceSum" else summed) is x
            if is_of_x and len(axes) == 1 and axes[0] in last:
                yield x, epsilon


def _side_by_side(editor: Editor, node: ir.Node, parts: list[_Heads]) -> ir.Value:
    dtype = editor.dtype(operand(node, 0))
    assert dtype is not None
    if len({part.source for part in parts}) == 1:
        columns = np.concatenate([part.columns.ravel() for part in parts])
        return editor.cast(emit_columns(editor, parts[0].source, columns), dtype)
    rows = (emit_columns(editor, part.source, part.columns.ravel()) for part in parts)
    return editor.standard("Concat", dtype, *(editor.cast(x, dtype) for x in rows), axis=-1)


def _gates(editor: Editor, decay: ir.Value, beta: ir.Value) -> dict[str, ir.Value]:
    """Where they are spelled out, they end up in their projections' kernels."""
    node = producer(decay, "LinearAttentionGate", domain=CONTRIB)
    if node is None or list(node.outputs) != [decay, beta] or node.attributes:
        return {"decay": decay, "beta": beta}
    names = "decay", "decay_bias", "decay_rate", "beta"
    return {name: operand(node, index) for index, name in enumerate(names)}


def _gated_norm(
    editor: Editor, y: ir.Value, size: int
) -> tuple[ir.Value, Array, ir.Value, float] | None:
    """The result, weight, gate and epsilon, if y's heads are normalised and multiplied by SiLU."""
    probes = editor.probes
    *_, heads = _views_after(y)
    node = _only_reader(heads)
    if node is None or node.inputs[0] is not heads:
        return None
    if is_op(node, "GatedRMSNorm", domain=CONTRIB):
        if node.attributes.keys() - {"epsilon", "activation"}:
            return None
        if attribute(node, "activation", "silu") == "sigmoid":
            return None
        product, gate = node.outputs[0], optional(node, 2)
    elif is_op(node, *RMS_NORMS) and attribute(node, "axis", -1) == -1:
        *_, normed = _views_after(node.outputs[0])
        times = _only_reader(normed)
        if times is None or not is_op(times, "Mul") or probes.width(heads) != size:
            return None
        other = next(other for own, other in both_orders(times) if own is normed)
        product = times.outputs[0]
        gate = _before_silu(other) if probes.shapes(other) == probes.shapes(normed) else None
    else:
        return None

    def like_y(values: Iterator[ir.Value]) -> ir.Value | None:
        alike = (v for v in values if probes.shapes(v) == probes.shapes(y) and probes.is_regular(v))
        return next((value for value in alike if editor.dtype(value) == editor.dtype(y)), None)

    result, gate = like_y(_views_after(product)), gate and like_y(_views_before(gate))
    weight = probes.fixed(operand(node, 1))
    if result is None or gate is None or weight is None or weight.shape != (size,):
        return None
    return result, weight, gate, attribute(node, "epsilon", 1e-5)


def _before_silu(value: ir.Value) -> ir.Value | None:
    *_, value = _views_before(value)
    if (swish := producer(value, "Swish")) and attribute(swish, "alpha", 1.0) == 1:
        return operand(swish, 0)
    for x, other in both_orders(times) if (times := producer(value, "Mul")) else ():
        if (sigmoid := producer(other, "Sigmoid")) and sigmoid.inputs[0] is x:
            return x
    return None


def _only_reader(value: ir.Value) -> ir.Node | None:
    found = readers(value)
    return found[0] if len(found) == 1 and not value.is_graph_output() else None


def _is_view(node: ir.Node | None) -> bool:
    return keeps_values(node) or is_op(node, "Reshape")


def _views_after(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, and each that holds its elements in their order and alone reads the one before."""
    yield value
    while (node := _only_reader(value)) and _is_view(node):
        yield (value := node.outputs[0])


def _views_before(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    while (node := value.producer()) and _is_view(node):
        yield (value := operand(node, 0))
