"""Folds each projection's neighbours into it, so that a layer is about four Projects."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from ...format.graph import (
    attribute,
    both_orders,
    is_constant,
    is_op,
    only_reader,
    operand,
    optional,
)
from ...format.ops import APPEND, NORM, POINTWISE, PROJECT
from ..editor import Editor
from .projections import ROW_WISE, changed_project, whole_project
from .weights import reshaped, shape_of, stacked


def fold_biases(editor: Editor) -> None:
    for add in [node for node in editor.graph if is_op(node, "Add")]:
        for y, bias in both_orders(add):
            node = whole_project(y) if only_reader(y) and is_constant(bias) else None
            if node is None or PROJECT.input(node, "bias"):
                continue
            *ones, width = shape_of(bias) or (0,)
            adds_no_axis = not ones or editor.probes.shapes(y) == editor.probes.shapes(*add.outputs)
            if width == attribute(node, "out_features") and set(ones) <= {1} and adds_no_axis:
                inputs = {"bias": reshaped(editor, bias, [width])}
                editor.replace(add.outputs[0], *changed_project(editor, node, inputs))
    editor.tidy()


def pack_siblings(editor: Editor) -> None:
    """Projects of one input become one: Q, K and V, or the two halves of a gated MLP."""
    for append in editor.nodes(APPEND):
        private = [value for value in append.inputs[:3] if value and only_reader(value)]
        projects = [node for node in map(whole_project, private) if node]
        if len(set(projects)) == 3 and len({_form(node) for node in projects}) == 1:
            rows = sum(attribute(node, "out_features") for node in projects)
            for index, value in enumerate((*_side_by_side(editor, projects, [rows]), None, None)):
                append.replace_input_with(index, value)
    editor.tidy()

    groups: dict[Hashable, list[ir.Node]] = {}
    for node in editor.nodes(PROJECT):
        if len(node.outputs) == 1:
            groups.setdefault((_form(node), _stage_fed(node.outputs[0])[0]), []).append(node)
    for group in groups.values():
        group.sort(key=lambda node: _stage_fed(node.outputs[0])[1])
        for start in range(0, len(group) - 1, len(PROJECT.outputs)):
            nodes = group[start : start + len(PROJECT.outputs)]
            results = _side_by_side(editor, nodes, [attribute(n, "out_features") for n in nodes])
            for node, result in zip(nodes, results, strict=True):
                editor.replace(node.outputs[0], result)
    editor.tidy()


def fold_norms(editor: Editor) -> None:
    """A Norm that only Projects read moves into them."""
    for norm in editor.nodes(NORM):
        readers = norm.outputs[0].consumers()
        can_take_it = all(PROJECT.matches(n) and not attribute(n, "norm") for n in readers)
        if norm.outputs[0].is_graph_output() or not can_take_it:
            continue
        inputs = {"x": operand(norm, 0), "norm_weight": norm.inputs[1]}
        inputs["norm_bias"] = optional(norm, 2)
        settings = {name: attribute(norm, name) for name in NORM.attributes}
        for node in readers:
            results = changed_project(editor, node, inputs, **settings)
            for old, new in zip(node.outputs, results, strict=True):
                editor.replace(old, new)
    editor.tidy()


def _stage_fed(value: ir.Value) -> tuple[ir.Node | None, int]:
    """The Append or Pointwise that could share a kernel with `value`'s Project, and which input."""
    reader = only_reader(value)
    if reader is not None and POINTWISE.matches(reader):
        append, index = _stage_fed(reader.outputs[0])
        if APPEND.matches(append):
            return append, index
    elif reader is None or not APPEND.matches(reader):
        return None, 0
    return reader, reader.inputs.index(value)


def _form(node: ir.Node) -> Hashable:
    """Equal for Projects that differ only in their rows."""
    parts = {name: PROJECT.input(node, name) for name in PROJECT.inputs if name != "bias"}
    own = ("out_features", "widths")
    return (
        *(part.dtype if part and name in ROW_WISE else part for name, part in parts.items()),
        *(attribute(node, name) for name in PROJECT.attributes if name not in own),
    )


def _side_by_side(
    editor: Editor, nodes: Sequence[ir.Node], widths: Sequence[int]
) -> Sequence[ir.Value]:
    inputs: dict[str, ir.Value | None] = {}
    for name in ROW_WISE:
        parts = [PROJECT.input(node, name) for node in nodes]
        if given := next(filter(None, parts), None):
            assert given.dtype is not None
            sizes = (attribute(node, "out_features") for node in nodes)
            filled = [  # only a bias can be missing from some
                part or editor.initializer("bias", np.zeros(size, given.dtype.numpy()))
                for part, size in zip(parts, sizes, strict=True)
            ]
            inputs[name] = stacked(editor, filled)
    return changed_project(editor, nodes[0], inputs, out_features=sum(widths), widths=tuple(widths))
