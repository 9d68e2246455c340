"""Turns every spelling of RMS normalisation into RmsNorm."""

import onnx_ir as ir

from .editor import Editor
from .graph import (
    FLOAT_TYPES,
    attribute,
    both_orders,
    constant,
    is_constant,
    is_op,
    operand,
    optional,
    producer,
    scalar,
)
from .ops import CONTRIB, RMS_NORM

_DEFAULT_EPSILON, _DEFAULT_SKIP_EPSILON = 1e-5, 1e-12


def fuse_norms(editor: Editor) -> None:
    for node in list(editor.graph):
        if is_op(node, "SkipSimplifiedLayerNormalization", domain=CONTRIB):
            _split_skip_norm(editor, node)
        elif is_op(node, "RMSNormalization", "SimplifiedLayerNormalization"):
            x, weight = operand(node, 0), operand(node, 1)
            is_last_axis = _is_last_axis(editor, x, attribute(node, "axis", -1))
            if is_last_axis and _fits(editor, x, weight, node) and _unread(*node.outputs[1:]):
                _emit(editor, node, x, weight, attribute(node, "epsilon", _DEFAULT_EPSILON))
        elif is_op(node, "Mul"):
            for weight, scaled in both_orders(node):
                found = _match_division(editor, scaled) if is_constant(weight) else None
                if found and _fits(editor, found[0], weight, node):
                    _emit(editor, node, found[0], weight, found[1])
    editor.tidy()


def _emit(editor: Editor, node: ir.Node, x: ir.Value, weight: ir.Value, epsilon: float) -> None:
    (y,) = editor.fused(RMS_NORM, [x, weight], [editor.dtype(x)], epsilon=epsilon)
    editor.replace(node.outputs[0], y)


def _split_skip_norm(editor: Editor, node: ir.Node) -> None:
    """The sum becomes an Add, which the projection before it can then take in."""
    x, skip, weight = (operand(node, index) for index in range(3))
    if optional(node, 3) or not _unread(*node.outputs[1:3]) or not _fits(editor, x, weight, node):
        return
    total = editor.standard("Add", editor.dtype(x), x, skip)
    editor.probes.alias(total, x)
    for old in node.outputs[3:]:
        editor.replace(old, total)
    _emit(editor, node, total, weight, attribute(node, "epsilon", _DEFAULT_SKIP_EPSILON))


def _unread(*values: ir.Value) -> bool:
    return not any(value.uses() or value.is_graph_output() for value in values)


def _fits(editor: Editor, x: ir.Value, weight: ir.Value, node: ir.Node) -> bool:
    dtype = editor.dtype(x)
    return (
        dtype in FLOAT_TYPES
        and editor.dtype(node.outputs[0]) == dtype
        and is_constant(weight)
        and constant(weight).shape == (editor.probes.width(x),)
    )


def _is_last_axis(editor: Editor, x: ir.Value, axis: int) -> bool:
    shapes = editor.probes.shapes(x)
    return axis == -1 or (shapes is not None and axis == len(shapes[0]) - 1)


def _uncast(value: ir.Value) -> ir.Value:
    while (node := producer(value, "Cast")) and attribute(node, "to") in FLOAT_TYPES:
        value = operand(node, 0)
    return value


def _match_division(editor: Editor, value: ir.Value) -> tuple[ir.Value, float] | None:
    """x and epsilon, if `value` is x / sqrt(mean(x²) + epsilon)."""
    value = _uncast(value)
    pairs: list[tuple[ir.Value, ir.Value | None]] = []
    if node := producer(value, "Div"):
        pairs = [(operand(node, 0), operand(node, 1))]
    elif node := producer(value, "Mul"):
        pairs = [(x, _denominator(inverse)) for x, inverse in both_orders(node)]
    for x, root in pairs:
        sqrt = producer(root, "Sqrt")
        add = sqrt and producer(sqrt.inputs[0], "Add")
        for mean, number in both_orders(add) if add else []:
            epsilon = scalar(number)
            if epsilon is not None and _is_mean_square(editor, mean, x):
                return _uncast(x), epsilon
    return None


def _denominator(value: ir.Value) -> ir.Value | None:
    if node := producer(value, "Reciprocal"):
        return node.inputs[0]
    node = producer(value, "Div")
    return node.inputs[1] if node and scalar(node.inputs[0]) == 1 else None


def _is_mean_square(editor: Editor, value: ir.Value, x: ir.Value) -> bool:
    mean = producer(value, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1):
        return False
    axes = attribute(mean, "axes") or [scalar(optional(mean, 1))]
    if len(axes) != 1 or axes[0] is None or not _is_last_axis(editor, x, int(axes[0])):
        return False
    square = producer(mean.inputs[0], "Pow", "Mul")
    if square is None or square.inputs[0] is not x:
        return False
    return scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is x
