"""Turns every spelling of RMS and layer normalisation into Norm."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...format.graph import (
    FLOAT_TYPES,
    attribute,
    both_orders,
    constant,
    is_constant,
    is_op,
    is_unread,
    operand,
    optional,
    producer,
    scalar,
)
from ...format.ops import CONTRIB, NORM
from ..editor import Editor
from .weights import reshaped, shape_of

_KINDS = {
    "LayerNormalization": "layer",
    "RMSNormalization": "rms",
    "SimplifiedLayerNormalization": "rms",
}
# The op that follows the sum, and the index of the bias that joins the sum.
_SKIP_NORMS = {
    "SkipLayerNormalization": ("LayerNormalization", 4),
    "SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 3),
}
_DEFAULT_EPSILON, _DEFAULT_SKIP_EPSILON = 1e-5, 1e-12
_MOST_ROWS = 3  # after the division: a gain of ones, the gain and the bias


@dataclass(frozen=True)
class _Norm:
    x: ir.Value
    kind: str
    epsilon: float
    weight: ir.Value | None = None
    bias: ir.Value | None = None


def fuse_norms(editor: Editor) -> None:
    for node in list(editor.graph):
        if is_op(node, *_SKIP_NORMS, domain=CONTRIB):
            _split_skip_norm(editor, node)
    editor.tidy()
    # Backwards, so that the longest match wins; the shorter ones inside it are never read.
    for node in reversed(list(editor.graph)):
        if norm := _match(editor, node.outputs[0]):
            _emit(editor, node.outputs[0], norm)
    editor.tidy()


def _emit(editor: Editor, result: ir.Value, norm: _Norm) -> None:
    dtype, width = editor.dtype(result), editor.probes.width(norm.x)
    x = uncast(norm.x) if editor.dtype(uncast(norm.x)) == dtype else norm.x
    if dtype not in FLOAT_TYPES or editor.dtype(x) != dtype or not width:
        return
    weight = norm.weight or editor.initializer("weight", np.ones(width, np.float32))
    gain, bias = (value and reshaped(editor, value, [width]) for value in (weight, norm.bias))
    inputs = {"x": x, "weight": gain, "bias": bias}
    (y,) = editor.fused(NORM, inputs, [dtype], norm=norm.kind, epsilon=norm.epsilon)
    editor.replace(result, y)


def _split_skip_norm(editor: Editor, node: ir.Node) -> None:
    """The sum becomes an Add, which the projection before it can then take in."""
    op_type, bias_index = _SKIP_NORMS[node.op_type]
    x, skip, bias = operand(node, 0), operand(node, 1), optional(node, bias_index)
    dtype, vectors = editor.dtype(x), [v for v in node.inputs[2:bias_index] if v is not None]
    fits = all(_is_row(editor, vector, x) for vector in vectors) and dtype in FLOAT_TYPES
    if not fits or not is_unread(*node.outputs[1:3]):
        return
    total = x
    for term in filter(None, (bias, skip)):
        total = editor.standard("Add", dtype, total, term)
        editor.probes.alias(total, x)
    epsilon = attribute(node, "epsilon", _DEFAULT_SKIP_EPSILON)
    y = editor.standard(op_type, dtype, total, *vectors, epsilon=epsilon)
    for old, new in zip((node.outputs[0], *node.outputs[3:]), (y, total), strict=False):
        if not is_unread(old):
            editor.replace(old, new)


def _match(editor: Editor, value: ir.Value, rows: int = _MOST_ROWS) -> _Norm | None:
    node = uncast(value).producer()
    if node is None or node.domain:
        return None
    if node.op_type in _KINDS:
        return _match_op(editor, node)
    for inner, vector in both_orders(node) if rows and is_op(node, "Add", "Mul") else []:
        norm = _match(editor, inner, rows - 1) if _is_row(editor, vector, inner) else None
        if norm is None or norm.bias is not None:
            continue
        if node.op_type == "Add":
            return replace(norm, bias=vector)
        if norm.weight is None or (constant(norm.weight) == 1).all():
            return replace(norm, weight=vector)
    return _match_division(editor, node)


def _match_op(editor: Editor, node: ir.Node) -> _Norm | None:
    x, weight, bias = operand(node, 0), optional(node, 1), optional(node, 2)
    if not _is_last_axis(editor, x, attribute(node, "axis", -1)) or not is_unread(
        *node.outputs[1:]
    ):
        return None
    if weight is not None and scalar(weight) == 1:
        weight = None
    if any(vector and not _is_row(editor, vector, x) for vector in (weight, bias)):
        return None
    epsilon = attribute(node, "epsilon", _DEFAULT_EPSILON)
    if source := _uncentred(editor, x):
        return _Norm(source, "layer", epsilon, weight, bias)
    return _Norm(x, _KINDS[node.op_type], epsilon, weight, bias)


def _is_row(editor: Editor, vector: ir.Value, x: ir.Value) -> bool:
    """Whether `vector` is a constant with one element for each channel of x, and adds no axis."""
    if not is_constant(vector) or editor.dtype(vector) not in FLOAT_TYPES:
        return False
    *ones, width = shape_of(vector) or (0,)
    if width != editor.probes.width(x) or any(size != 1 for size in ones):
        return False
    return not ones or len((editor.probes.shapes(x) or [()])[0]) > len(ones)


def _is_last_axis(editor: Editor, x: ir.Value, axis: int) -> bool:
    shapes = editor.probes.shapes(x)
    return axis == -1 or (shapes is not None and axis == len(shapes[0]) - 1)


def uncast(value: ir.Value) -> ir.Value:
    while (node := producer(value, "Cast")) and attribute(node, "to") in FLOAT_TYPES:
        if operand(node, 0).dtype not in (*FLOAT_TYPES, None):
            break
        value = operand(node, 0)
    return value


def _match_division(editor: Editor, node: ir.Node) -> _Norm | None:
    """x / sqrt(mean(x²) + epsilon), where x may be some input less its mean."""
    for x, variance in quotients(node):
        add = producer(variance, "Add")
        for mean, number in both_orders(add) if add else []:
            epsilon, base = scalar(number), squared(_averaged(editor, mean))
            if epsilon is None or base is None or len(shape_of(number)) > 1:
                continue
            source = _uncentred(editor, uncast(x))
            if source is not None and source is _uncentred(editor, uncast(base)):
                return _Norm(source, "layer", epsilon)
            if uncast(x) is uncast(base):
                return _Norm(x, "rms", epsilon)
    return None


def quotients(node: ir.Node) -> list[tuple[ir.Value, ir.Value | None]]:
    """Each x and v for which the node may give x / sqrt(v)."""
    if is_op(node, "Div"):
        return [(operand(node, 0), _square_of(operand(node, 1)))]
    return [(x, _inverse_square_of(y)) for x, y in both_orders(node)] if is_op(node, "Mul") else []


def _square_of(value: ir.Value | None) -> ir.Value | None:
    """v, if `value` is sqrt(v)."""
    node = producer(value and uncast(value), "Sqrt", "Pow")
    is_root = node and (node.op_type == "Sqrt" or scalar(node.inputs[1]) == 0.5)
    return node.inputs[0] if node and is_root else None


def _inverse_square_of(value: ir.Value) -> ir.Value | None:
    """v, if `value` is 1 / sqrt(v)."""
    node = producer(uncast(value), "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    if node.op_type == "Reciprocal":
        return _square_of(node.inputs[0])
    if node.op_type == "Div":
        return _square_of(node.inputs[1]) if scalar(node.inputs[0]) == 1 else None
    return node.inputs[0] if scalar(node.inputs[1]) == -0.5 else None


def squared(value: ir.Value | None) -> ir.Value | None:
    """x, if `value` is x²."""
    node = producer(value, "Pow", "Mul")
    if node is None:
        return None
    x, other = node.inputs
    return x if (scalar(other) == 2 if node.op_type == "Pow" else other is x) else None


def _averaged(editor: Editor, value: ir.Value) -> ir.Value | None:
    """x, if `value` is its mean over the last axis."""
    mean = producer(value, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1):
        return None
    x, axes = operand(mean, 0), attribute(mean, "axes") or [scalar(optional(mean, 1))]
    is_last = len(axes) == 1 and axes[0] is not None and _is_last_axis(editor, x, int(axes[0]))
    return x if is_last else None


def _uncentred(editor: Editor, value: ir.Value) -> ir.Value | None:
    """x, if `value` is x less its mean."""
    node = producer(value, "Sub")
    return (
        node.inputs[0] if node and _averaged(editor, operand(node, 1)) is node.inputs[0] else None
    )
