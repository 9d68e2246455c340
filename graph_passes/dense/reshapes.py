"""Removes Reshapes and Slices that leave each token's row as it was."""

import math

import numpy as np
import onnx_ir as ir

from ...format.graph import attribute, is_constant, is_op, is_unread, operand, optional, producer
from ...format.ops import CONTRIB
from ..editor import Editor
from .formulas import is_elementwise
from .weights import shape_of

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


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
        elif _same_shape(editor, source, result) and _keeps_order(editor, node):
            editor.substitute(result, source)


def _same_shape(editor: Editor, a: ir.Value, b: ir.Value) -> bool:
    probes = editor.probes
    shapes = probes.shapes(a)
    is_same = shapes is not None and shapes == probes.shapes(b)
    return is_same and probes.is_regular(a) and probes.is_regular(b)


def _keeps_order(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Slice") or (steps := optional(node, 4)) is None:
        return True
    strides = editor.probes.fixed(steps)
    return strides is not None and bool((strides == 1).all())


def _flattens_tokens(editor: Editor, source: ir.Value, result: ir.Value) -> bool:
    after = editor.probes.shapes(result)
    if after is None or len(after[0]) != 2 or not editor.probes.is_activation(source):
        return False
    before = editor.probes.shapes(source) or []
    flat = [(math.prod(shape[:2]), math.prod(shape[2:])) for shape in before if len(shape) > 2]
    is_regular = editor.probes.is_regular(result)
    return after == flat and is_regular and editor.probes.width(result) is not None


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
