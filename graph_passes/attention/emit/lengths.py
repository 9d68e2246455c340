"""The shape of a Concat model's cache meant its length; in place it would give the capacity."""

import onnx_ir as ir

from ....format.graph import attribute, is_op
from ...editor import Editor
from ...probes.probe import Probes
from ..layer import Layer
from .rows import INT64, axis_size, integers

Axis = int | tuple[str, int]  # a fixed size, or a multiple of the "batch" or the "length"


def axes_of(probes: Probes, view: ir.Value, cache: ir.Value) -> list[Axis] | None:
    """The shape of a view of a cache, in terms of the cache's own."""
    shapes, whole = probes.shapes(view), probes.shapes(cache)
    if shapes is None or whole is None:
        return None
    units = {"length": [shape[2] for shape in whole], "batch": [shape[0] for shape in whole]}

    def axis(sizes: tuple[int, ...]) -> Axis | None:
        for name, counts in units.items() if len(set(sizes)) > 1 else ():
            factor = max(sizes) // max(*counts, 1)
            if sizes == tuple(factor * count for count in counts):
                return name, factor
        return sizes[0] if len(set(sizes)) == 1 else None

    axes = [found for sizes in zip(*shapes, strict=True) if (found := axis(sizes)) is not None]
    return axes if len(axes) == len(shapes[0]) else None


def rewire_shapes(editor: Editor, layer: Layer, mask: ir.Value, tokens: ir.Value) -> None:
    """Makes each Shape of the layer's caches, or of a view of one, read the mask's width."""
    kept = editor.probes.interface.pasts.get(layer.pasts[0])
    caches = {cache: cache for cache in filter(None, (*layer.pasts, *layer.presents))}
    for view, cache in (layer.views | caches).items():
        readers = [node for node in view.consumers() if is_op(node, "Shape")]
        axes = axes_of(editor.probes, view, cache) if readers else None
        if axes is None:
            continue
        count, length = axis_size(editor, tokens, 1), axis_size(editor, mask, 1)
        if cache not in layer.presents:
            length = editor.standard("Sub", INT64, length, count)
        if kept:
            length = editor.standard("Min", INT64, length, integers(editor, [kept]))
        if cache not in caches:
            length = editor.standard("Add", INT64, length, count)
        units = {"batch": axis_size(editor, tokens, 0), "length": length}
        sizes = [_size(editor, axis, units) for axis in axes]
        for node in readers:
            if wanted := sizes[attribute(node, "start") : attribute(node, "end")]:
                _replace(editor, node, editor.standard("Concat", INT64, *wanted, axis=0))


def _size(editor: Editor, axis: Axis, units: dict[str, ir.Value]) -> ir.Value:
    if isinstance(axis, int):
        return integers(editor, [axis])
    unit, factor = units[axis[0]], axis[1]
    return unit if factor == 1 else editor.standard("Mul", INT64, unit, integers(editor, [factor]))


def _replace(editor: Editor, node: ir.Node, shape: ir.Value) -> None:
    if node.graph is editor.graph:
        editor.replace(node.outputs[0], shape)
    else:  # a branch must make its outputs itself
        node.op_type = "Identity"
        node.attributes.clear()
        node.replace_input_with(0, shape)
