"""Turns a choice of a projection's columns (Split, Slice, Gather) into one of its weight's rows."""

import numpy as np
import onnx_ir as ir

from ...format.graph import Array, attribute, is_constant, is_op, is_unread, operand
from ...format.ops import POINTWISE, PROJECT
from ..editor import Editor
from .columns import emit_columns, trace_columns
from .projections import ROW_WISE, changed, whole_project
from .weights import taken


def straighten_selections(editor: Editor) -> None:
    """Makes a Gather of each detour by which columns are chosen, such as through heads."""
    probes = editor.probes
    for node in reversed(list(editor.graph)):
        rows = node.outputs[0]
        is_rows = (
            is_op(node, "Reshape", "Transpose") and len(probes.short[0][rows].shape or ()) == 3
        )
        if is_rows and not is_unread(rows) and (found := trace_columns(probes, rows)):
            is_whole = np.array_equal(found.taken, np.arange(probes.width(found.source) or 0))
            if found.source is not rows and (is_whole or whole_project(found.source)):
                editor.substitute(rows, emit_columns(editor, found.source, found.taken))
    editor.tidy()


def fold_selections(editor: Editor) -> None:
    """Only where nothing reads the whole, which would then be computed twice."""
    for node in list(editor.graph):
        if is_op(node, "Split", "Slice", "Gather") and _is_only_selected(editor, operand(node, 0)):
            for result, columns in zip(node.outputs, _columns(editor, node) or (), strict=True):
                if not is_unread(result):
                    editor.replace(result, _selected(editor, operand(node, 0), columns))
    editor.tidy()


def _is_only_selected(editor: Editor, value: ir.Value) -> bool:
    return (
        _is_projected(value)
        and not value.is_graph_output()
        and all(
            index == 0 and (is_op(node, "Shape") or _columns(editor, node))
            for node, index in value.uses()
        )
    )


def _is_projected(value: ir.Value) -> bool:
    """Whether it comes from a Project, directly or through a Pointwise that alone reads it."""
    node = value.producer()
    if node is None or not POINTWISE.matches(node):
        return whole_project(value) is not None
    return all(
        is_constant(x)
        or (x.consumers() == (node,) and not x.is_graph_output() and _is_projected(x))
        for x in filter(None, node.inputs)
    )


def _columns(editor: Editor, node: ir.Node) -> list[Array] | None:
    """The columns that each output takes, if the node only chooses along the last axis."""
    if not is_op(node, "Split", "Slice", "Gather"):
        return None
    source = operand(node, 0)
    shapes, width = editor.probes.shapes(source), editor.probes.width(source)
    if shapes is None or width is None or not all(map(editor.probes.is_regular, node.outputs)):
        return None
    axis, every = attribute(node, "axis", 0), np.arange(width)
    given = [editor.probes.fixed(value) for value in node.inputs[1:] if value is not None]
    settings = [array for array in given if array is not None]
    if len(settings) < len(node.inputs) - 1:
        return None
    if node.op_type == "Split":
        widths = [editor.probes.width(value) or 0 for value in node.outputs]
        parts = np.split(every, np.cumsum(widths)[:-1]) if sum(widths) == width else []
    elif node.op_type == "Gather":
        (indices,) = settings
        is_valid = indices.ndim == 1 and ((-width <= indices) & (indices < width)).all()
        parts = [every[indices]] if is_valid else []
    elif len(settings) >= 3 and all(array.size == 1 for array in settings):
        start, end, axis, step = (*(int(array.item()) for array in settings), 1)[:4]
        parts = [every[start:end:step]] if step > 0 else []
    else:
        return None
    is_last_axis = axis in (-1, len(shapes[0]) - 1)
    return parts if parts and is_last_axis and all(part.size for part in parts) else None


def _selected(editor: Editor, value: ir.Value, columns: Array) -> ir.Value:
    node = value.producer()
    if node is None:
        return taken(editor, value, columns)
    if POINTWISE.matches(node):
        return editor.copy(node, [x and _selected(editor, x, columns) for x in node.inputs])
    parts = {name: PROJECT.input(node, name) for name in ROW_WISE}
    inputs = {name: part and taken(editor, part, columns) for name, part in parts.items()}
    width = len(columns)
    return changed(editor, node, inputs, out_features=width, widths=(width,))[0]
