"""Whether a node's output has a shape that is linear in the step's sizes, or a product of such."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ....format.graph import Array, attribute, is_op, operand, optional
from ..made_up_steps import Sizes
from . import decisions
from .forms import LINEAR, SIZES, Form, forms_of

if TYPE_CHECKING:
    from ..probe import Probe, Probes

# The inputs whose contents give the output's shape.
_SIZING = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Pad", "TopK", "OneHot"), slice(1, 2)),
    "ConstantOfShape": slice(0, 1),
    "Range": slice(0, 3),
    "Slice": slice(1, 5),
}
_UNEVEN_SHAPES = ("NonZero", "Compress", "Unique", "Resize", "MaxPool", "AveragePool", "LpPool")


def has_regular_shape(probes: Probes, node: ir.Node, value: ir.Value) -> bool:
    inputs = [v for v in node.inputs if v is not None]
    irregular = [v for v in inputs if probes.dependence[v].form is Form.IRREGULAR]
    if is_op(node, "Shape", "Size"):
        return True
    if is_op(node, *_SIZING):
        return not irregular and _has_regular_sizes(probes, node)
    if is_op(node, *_UNEVEN_SHAPES) or max(attribute(node, "strides", [1])) > 1:
        return False
    if not irregular or is_op(node, "Concat"):
        return not irregular
    if node.op_type.endswith("Attention") and value is node.outputs[0]:
        return inputs[0] not in irregular  # it has a row for each query
    shapes = probes.shapes(value)  # one that the others are broadcast to
    regular = (v for v in inputs if v not in irregular)
    return shapes is not None and shapes in map(probes.shapes, regular)


def _has_regular_sizes(probes: Probes, node: ir.Node) -> bool:
    sizes = [v for v in node.inputs[_SIZING[node.op_type]] if v is not None]
    forms = forms_of(probes, sizes)
    if any(probes.dependence[value].turns for value in sizes):
        return False
    if node.op_type == "Range":
        return forms <= LINEAR and _is_regular_range(probes, node)
    if node.op_type == "Slice":
        return forms <= LINEAR and _is_regular_slice(probes, node)
    if node.op_type == "Split" and not sizes:
        return not varies(probes, operand(node, 0), attribute(node, "axis", 0))
    return forms <= SIZES | {Form.PRODUCTS}


def _is_regular_range(probes: Probes, node: ir.Node) -> bool:
    if forms_of(probes, node.inputs) == {Form.FIXED}:
        return True
    stride = probes.fixed(operand(node, 2))
    if stride is None or abs(stride.item()) != 1:
        return False
    return keeps_sign(probes, node, lambda p: decisions.difference(p, node.inputs[:2]))


def cut_axes(probes: Probes, node: ir.Node) -> list[int] | None:
    """Of a Slice or a Gather."""
    if node.op_type != "Slice":
        return [attribute(node, "axis", 0)]
    if (axes := optional(node, 3)) is not None:
        return None if (given := probes.fixed(axes)) is None else given.ravel().tolist()
    starts = optional(node, 1)
    return None if starts is None else list(range(probes.width(starts) or 0))


def _is_regular_slice(probes: Probes, node: ir.Node) -> bool:
    """A Slice clamps its bounds, so it hides a Min and a Max."""
    data, axes = operand(node, 0), cut_axes(probes, node)
    if not axes or probes.shapes(data) is None:
        return False
    varying = [varies(probes, data, axis) for axis in axes]
    if not any(varying) and forms_of(probes, node.inputs[1:]) == {Form.FIXED}:
        return True
    strides = np.ones(1) if optional(node, 4) is None else probes.fixed(operand(node, 4))
    if strides is None or np.any(np.abs(strides) != 1):
        return False
    # The end of a table is the end of the steps that the model accepts.
    has_end = np.array(varying) | probes.is_activation(data)

    def margins(probe: Probe) -> Array | None:
        starts, ends = (probe[operand(node, index)].array for index in (1, 2))
        before, after = probe[data].shape, probe[node.outputs[0]].shape
        if starts is None or ends is None or before is None or after is None:
            return None
        bounds, sizes = np.array([starts, ends], float), np.take(before, axes)
        inside = (sizes - bounds) * has_end, (sizes + bounds) * has_end
        return np.concatenate([bounds, *inside, [np.take(after, axes)]])

    return keeps_sign(probes, node, margins)


def varies(probes: Probes, value: ir.Value, axis: int) -> bool:
    shapes = probes.shapes(value)
    return shapes is None or len({shape[axis:][:1] for shape in shapes}) > 1


def keeps_sign(probes: Probes, node: ir.Node, margins: Callable[[Probe], Array | None]) -> bool:
    """Whether linear numbers that a node compares with zero stay on their sides of it."""

    def holds() -> bool:
        if decisions.recede([margins(probe) for probe in probes.spanning()]):
            return True
        longest = probes.once("longest", lambda: _longest_step(probes))
        if longest is None:
            return False
        steps = Sizes(1, 1, 0), Sizes(2, 1, 0), Sizes(1, 1, longest - 1), Sizes(1, longest, 0)
        corners = [x for sizes in steps if (x := margins(probes.at(sizes, True))) is not None]
        if len(corners) < len(steps) or not decisions.recede(corners[:2]):
            return False
        return bool(np.all((np.min(corners, axis=0) >= 0) | (np.max(corners, axis=0) <= 0)))

    return probes.once(("keeps sign", probes.node_spelling(node)), holds)


def _longest_step(probes: Probes) -> int | None:
    """The side of a square mask that is cut to the length. Exporters clamp sizes to it."""

    def side(cut: ir.Node) -> int | None:
        if not probes.is_static(operand(cut, 0)) or (ends := optional(cut, 2)) is None:
            return None
        table = probes.short[0][operand(cut, 0)]
        rows, columns = (0, 0, *(table.shape or ()))[-2:]
        is_length = all(
            p.step.columns <= rows and np.all(p[ends].array == p.step.columns) for p in probes.short
        )
        return rows if is_length and table.is_known and rows == columns else None

    cuts = (node for node in probes.graph if is_op(node, "Slice"))
    return min(filter(None, map(side, cuts)), default=None)
