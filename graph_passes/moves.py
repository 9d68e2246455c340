"""Removes Reshapes and Slices that leave each token's row as it was."""

import math

import numpy as np
import onnx_ir as ir

from .editor import Editor
from .formulas import is_elementwise
from .graph import Array, attribute, is_constant, is_op, is_unread, operand, producer, upstream
from .ops import CONTRIB
from .weights import shape_of

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SIZE_ARITHMETIC = (
    *_RESHAPES,
    *("Shape", "Gather", "Slice", "Concat", "Cast", "Add", "Sub", "Mul", "Div"),
)
_OPEN_END = 2**31 - 1


def unflatten_tokens(editor: Editor) -> None:
    """Where [B,S,W] is flattened to [B*S,W], worked on and restored, does the work on [B,S,W]."""
    twins: dict[ir.Value, ir.Value] = {}
    for node in list(editor.graph):
        result = node.outputs[0]
        if is_op(node, *_RESHAPES):
            source = operand(node, 0)
            if source in twins and _same_shape(editor, twins[source], result):
                editor.substitute(result, twins[source])
            elif _flattens_tokens(editor, source, result):
                twins[result] = _as_token_rows(editor, source, result)
        elif any(value in twins for value in node.inputs) and _is_row_wise(editor, node, twins):
            twins[result] = editor.copy(node, [v and twins.get(v, v) for v in node.inputs])
    editor.tidy()


def drop_idle_moves(editor: Editor) -> None:
    for node in list(editor.graph):
        if not is_op(node, *_RESHAPES, "Expand", "Slice"):
            continue
        source, result = operand(node, 0), node.outputs[0]
        earlier = producer(source, *_RESHAPES) if is_op(node, *_RESHAPES) else None
        if earlier and _same_shape(editor, operand(earlier, 0), result):  # they undo each other
            editor.substitute(result, operand(earlier, 0))
        elif (
            all(value is None or follows_shapes(value) for value in node.inputs[1:])
            and _same_shape(editor, source, result)
            and (not is_op(node, "Slice") or _takes_everything(editor, node))
        ):
            editor.substitute(result, source)


def follows_shapes(value: ir.Value) -> bool:
    """Whether a value is plain arithmetic on sizes, with no case that short probes would miss."""
    return all(
        is_constant(source) or producer(source, *_SIZE_ARITHMETIC)
        for source in upstream([value], lambda v: producer(v, "Shape") is not None)
    )


def fixed_integers(editor: Editor, value: ir.Value | None) -> Array | None:
    """A value's contents, if they are the same on every step."""
    if value is None or not follows_shapes(value):
        return None
    # Every step on the way must be fixed too: tokens // 100 is 0 on all the short probes.
    for source in upstream([value], _is_size):
        arrays = [probe[source].contents() for probe in editor.probes.short]
        if any(a is None or not np.array_equal(a, np.asarray(arrays[0])) for a in arrays):
            return None
    return editor.probes.short[0][value].contents()


def _is_size(value: ir.Value) -> bool:
    """Whether it is a shape, or a constant choice of its axes."""
    if choice := producer(value, "Gather", "Slice"):
        is_plain = all(v is None or is_constant(v) for v in choice.inputs[1:])
        return is_plain and producer(choice.inputs[0], "Shape") is not None
    return producer(value, "Shape") is not None


def _same_shape(editor: Editor, a: ir.Value, b: ir.Value) -> bool:
    shapes = editor.probes.shapes(a)
    return shapes is not None and shapes == editor.probes.shapes(b)


def _takes_everything(editor: Editor, node: ir.Node) -> bool:
    """Whether a Slice that keeps the probes' shapes also keeps the order, and longer steps."""
    _, starts, ends, axes, steps = (*node.inputs, None, None)[:5]
    strides = fixed_integers(editor, steps)
    if steps is not None and (strides is None or (strides != 1).any()):
        return False
    firsts = fixed_integers(editor, starts)
    if firsts is None or firsts.any() or ends is None:
        return False
    cut = range(len(firsts)) if axes is None else fixed_integers(editor, axes)
    shapes = editor.probes.shapes(operand(node, 0)) or []
    for probe, shape in zip(editor.probes.short, shapes, strict=True):
        if cut is None or (lasts := probe[ends].array) is None:
            return False
        for axis, end in zip(cut, lasts, strict=True):
            is_fixed = all(other[axis] == shape[axis] for other in shapes)
            if not (is_fixed or end == shape[axis] or end >= _OPEN_END):
                return False
    return True


def _flattens_tokens(editor: Editor, source: ir.Value, result: ir.Value) -> bool:
    after = editor.probes.shapes(result)
    if after is None or len(after[0]) != 2 or not editor.probes.is_activation(source):
        return False
    before = editor.probes.shapes(source) or []
    flat = [(math.prod(shape[:2]), math.prod(shape[2:])) for shape in before if len(shape) > 2]
    return after == flat and editor.probes.width(result) is not None


def _as_token_rows(editor: Editor, source: ir.Value, flat: ir.Value) -> ir.Value:
    """[B,S,W] of `source`, which may also be [B,S,heads,size]."""
    if len(editor.probes.short[0][source].shape or ()) == 3:
        return source
    shape = editor.initializer("shape", np.array([0, 0, editor.probes.width(flat)], np.int64))
    return editor.standard("Reshape", editor.dtype(source), source, shape)


def _is_row_wise(editor: Editor, node: ir.Node, twins: dict[ir.Value, ir.Value]) -> bool:
    """Whether a node treats each row of its flattened inputs alone, and alike."""
    first, *others = [value for value in node.inputs if value is not None]
    if not is_unread(*node.outputs[1:]):
        return False
    if is_elementwise(node):
        flat = [value for value in (first, *others) if value in twins]
        return all(_same_shape(editor, twins[value], twins[flat[0]]) for value in flat) and all(
            value in twins or (is_constant(value) and len(shape_of(value)) <= 1)
            for value in (first, *others)
        )
    if first not in twins or any(value in twins for value in others):
        return False
    if is_op(node, "MatMul"):
        return [len(shape) for shape in (editor.probes.shapes(others[0]) or [])[:1]] == [2]
    if is_op(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        are_vectors = all(is_constant(v) and len(shape_of(v)) == 1 for v in others)
        return are_vectors and attribute(node, "axis", -1) == -1
    return is_op(node, "MatMulNBits", domain=CONTRIB)
