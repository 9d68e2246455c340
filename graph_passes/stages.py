"""Folds each projection's neighbours into it, so that a layer is four Projects and attention."""

from collections.abc import Sequence

import onnx_ir as ir

from .editor import Editor
from .graph import attribute, both_orders, is_constant, is_op, only_reader, operand, producer
from .ops import APPEND, PROJECT, RMS_NORM, Setting
from .weights import shape_of, stacked

_ROW_WISE = ("weight", "scales", "zero_points", "bias")


def fuse_stages(editor: Editor) -> None:
    """Needs `fuse_norms` and `fuse_projections`. The order is the order of Project's own parts."""
    for fold in (_fold_biases, _pack_qkv, _fold_gates, _fold_residuals, _fold_norms):
        fold(editor)
        editor.tidy()


def _private_project(value: ir.Value | None, *without: str) -> ir.Node | None:
    """The Project that makes `value` for one reader, and has none of these parts yet."""
    node = value.producer() if value is not None and only_reader(value) else None
    if node is None or not PROJECT.matches(node):
        return None
    taken = (
        PROJECT.input(node, part) if part in PROJECT.inputs else attribute(node, part)
        for part in without
    )
    return None if any(taken) else node


def _extended(
    editor: Editor, node: ir.Node, inputs: dict[str, ir.Value], **settings: Setting
) -> ir.Value:
    """A copy of a Project with some inputs and attributes changed."""
    (y,) = editor.fused(
        PROJECT,
        [inputs.get(name) or PROJECT.input(node, name) for name in PROJECT.inputs],
        [node.outputs[0].dtype],
        **{name: attribute(node, name) for name in PROJECT.attributes} | settings,
    )
    return y


def _side_by_side(
    editor: Editor, nodes: Sequence[ir.Node | None], **settings: Setting
) -> ir.Value | None:
    """One Project whose outputs are those of `nodes` in turn, if they differ only in their rows."""

    def form(node: ir.Node) -> object:
        parts = [PROJECT.input(node, name) for name in PROJECT.inputs]
        return (
            [
                p and (p.dtype if n in _ROW_WISE else p)
                for n, p in zip(PROJECT.inputs, parts, strict=True)
            ],
            [attribute(node, name) for name in PROJECT.attributes if name != "out_features"],
        )

    projects = [node for node in nodes if node is not None]
    if len(projects) < len(nodes) or any(form(node) != form(projects[0]) for node in projects):
        return None
    inputs = {
        name: stacked(editor, parts)
        for name in _ROW_WISE
        if (parts := [part for node in projects if (part := PROJECT.input(node, name))])
    }
    rows = sum(attribute(node, "out_features") for node in projects)
    return _extended(editor, projects[0], inputs, out_features=rows, **settings)


def _fold_biases(editor: Editor) -> None:
    for add in [node for node in editor.graph if is_op(node, "Add")]:
        for y, bias in both_orders(add):
            node = _private_project(y, "bias", "gate", "residual")
            if node and is_constant(bias) and shape_of(bias) == (attribute(node, "out_features"),):
                editor.replace(add.outputs[0], _extended(editor, node, {"bias": bias}))


def _pack_qkv(editor: Editor) -> None:
    for append in editor.nodes(APPEND):
        projects = [_private_project(value, "gate", "residual") for value in append.inputs[:3]]
        if packed := _side_by_side(editor, projects):
            for index, value in enumerate((packed, None, None)):
                append.replace_input_with(index, value)


def _silu_input(value: ir.Value) -> ir.Value | None:
    """x, if `value` is x * sigmoid(x) and nothing else reads any of it."""
    mul = producer(value, "Mul") if only_reader(value) else None
    for x, gate in both_orders(mul) if mul else []:
        sigmoid = producer(gate, "Sigmoid") if only_reader(gate) else None
        if sigmoid and sigmoid.inputs[0] is x and len(x.uses()) == 2 and not x.is_graph_output():
            return x
    return None


def _fold_gates(editor: Editor) -> None:
    for mul in [node for node in editor.graph if is_op(node, "Mul")]:
        for activated, up in both_orders(mul):
            gates = _silu_input(activated)
            first, second = gates and gates.producer(), _private_project(up, "gate", "residual")
            if not (first and second and PROJECT.matches(first)):
                continue
            same_width = attribute(first, "out_features") == attribute(second, "out_features")
            if same_width and (y := _side_by_side(editor, [first, second], gate="silu")):
                editor.replace(mul.outputs[0], y)


def _fold_residuals(editor: Editor) -> None:
    for add in [node for node in editor.graph if is_op(node, "Add")]:
        for y, residual in both_orders(add):
            node, shapes = _private_project(y, "residual"), editor.probes.shapes(y)
            if node and y is not residual and shapes and shapes == editor.probes.shapes(residual):
                editor.replace(add.outputs[0], _extended(editor, node, {"residual": residual}))
                break


def _fold_norms(editor: Editor) -> None:
    for node in editor.nodes(PROJECT):
        norm = operand(node, 0).producer()
        if norm and RMS_NORM.matches(norm) and not PROJECT.input(node, "norm_weight"):
            inputs = {"x": operand(norm, 0), "norm_weight": operand(norm, 1)}
            y = _extended(editor, node, inputs, epsilon=attribute(norm, "epsilon"))
            editor.replace(node.outputs[0], y)
