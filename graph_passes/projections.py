"""Turns lookups in and products with constant weights into Embed and Project."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from .blocks import repack
from .editor import Editor
from .errors import Declined
from .graph import (
    FLOAT_TYPES,
    attribute,
    both_orders,
    is_constant,
    is_op,
    only_reader,
    operand,
    optional,
    producer,
    scalar,
)
from .ops import CONTRIB, EMBED, LOCATE, PROJECT, Setting
from .weights import Matrices, reshaped, shape_of

ROW_WISE = ("weight", "scales", "zero_points", "bias")  # one row for each output feature

_NBITS_ATTRIBUTES = {"K", "N", "bits", "block_size", "accuracy_level"}
_GATHER_ATTRIBUTES = {"bits", "block_size", "gather_axis", "quantize_axis"}
_INT8_ACTIVATIONS = 4  # the accuracy level at which ORT runs DequantizeLinear and MatMul


def fuse_projections(editor: Editor) -> None:
    matrices = Matrices(editor)
    for node in list(editor.graph):
        try:
            if is_op(node, "Gather"):
                _embedding(editor, matrices, node)
            elif is_op(node, "MatMul"):
                _product(editor, matrices, node)
            elif is_op(node, "GatherBlockQuantized", domain=CONTRIB):
                _quantised_embedding(editor, node)
            elif is_op(node, "MatMulNBits", domain=CONTRIB):
                _quantised_product(editor, node)
        except Declined as refusal:
            editor.decline(node, refusal)
    editor.tidy()


def whole_project(value: ir.Value) -> ir.Node | None:
    """The Project whose only output is `value`."""
    node = value.producer()
    return node if node and PROJECT.matches(node) and len(node.outputs) == 1 else None


def changed_project(
    editor: Editor, node: ir.Node, inputs: Mapping[str, ir.Value | None], **changes: Setting
) -> Sequence[ir.Value]:
    """A copy of a Project with some inputs and attributes changed."""
    settings: dict[str, Any] = {
        name: changes.get(name, attribute(node, name)) for name in PROJECT.attributes
    }
    return editor.fused(
        PROJECT,
        [inputs.get(name) or PROJECT.input(node, name) for name in PROJECT.inputs],
        [node.outputs[0].dtype] * len(settings["widths"]),
        **settings,
    )


def _embedding(editor: Editor, matrices: Matrices, node: ir.Node) -> None:
    (ids, offset), dtype = _without_offset(operand(node, 1)), editor.dtype(node.outputs[0])
    source = operand(cast, 0) if (cast := producer(ids, "Cast")) else ids
    are_tokens = source.is_graph_input() or LOCATE.matches(source.producer())
    if attribute(node, "axis", 0) or not are_tokens or dtype is None:
        return
    if dtype in FLOAT_TYPES and (table := matrices.embedding(operand(node, 0))):
        rows, width = shape_of(table)
        settings = {"in_features": width, "out_features": rows, "offset": offset, "to": int(dtype)}
        inputs = [editor.cast(ids, ir.DataType.INT64), table]
        editor.replace(node.outputs[0], *editor.fused(EMBED, inputs, [dtype], **settings))


def _without_offset(ids: ir.Value) -> tuple[ir.Value, int]:
    """OPT's positions start at row 2."""
    add = producer(ids, "Add")
    for inner, number in both_orders(add) if add else []:
        if (offset := scalar(number)) is not None and not shape_of(number):
            return inner, int(offset)
    return ids, 0


def _product(editor: Editor, matrices: Matrices, node: ir.Node) -> None:
    x = operand(node, 0)
    dtype = editor.dtype(x)
    if dtype in FLOAT_TYPES and (found := _dequantiser(operand(node, 1))):
        _dequantised_product(editor, node, *found)
    elif dtype in FLOAT_TYPES and (weight := matrices.projection(operand(node, 1))):
        rows, width = shape_of(weight)
        sizes = {"in_features": width, "out_features": rows}
        y = editor.fused(PROJECT, [x, weight], [dtype], **sizes, widths=(rows,))
        editor.replace(node.outputs[0], *y)


def _dequantiser(weight: ir.Value) -> tuple[ir.Node, bool] | None:
    """The DequantizeLinear behind a weight, and whether it gives [in_features, out_features]."""
    flip = producer(weight, "Transpose")
    if flip is not None and tuple(attribute(flip, "perm", (1, 0))) != (1, 0):
        return None
    node = producer(operand(flip, 0) if flip else weight, "DequantizeLinear")
    return None if node is None else (node, flip is None)


def _dequantised_product(
    editor: Editor, node: ir.Node, source: ir.Node, is_transposed: bool
) -> None:
    block_size, x = attribute(source, "block_size", 0), operand(node, 0)
    if not block_size or attribute(source, "axis", 1) % 2 == is_transposed:
        raise Declined(source, "only blocks along the product's inner axis are supported")
    parts = operand(source, 0), operand(source, 1), optional(source, 2)
    weights = repack(editor, source, parts, block_size, is_transposed)
    y = editor.fused(
        PROJECT,
        [x, *weights.inputs],
        [editor.dtype(x)],
        **weights.settings,
        accuracy_level=_INT8_ACTIVATIONS if is_transposed else 0,
        widths=(weights.settings["out_features"],),
    )
    editor.replace(node.outputs[0], *y)


def _quantised_product(editor: Editor, node: ir.Node) -> None:
    if unknown := node.attributes.keys() - _NBITS_ATTRIBUTES:
        raise Declined(node, f"attribute {min(unknown)} is not supported")
    if optional(node, 4):
        raise Declined(node, "input g_idx is not supported")
    x, bias = operand(node, 0), optional(node, 5)
    settings = {
        "in_features": attribute(node, "K"),
        "out_features": attribute(node, "N"),
        "bits": attribute(node, "bits", 4),
        "block_size": attribute(node, "block_size"),
    }
    weights = _blocks(editor, node, operand(node, 1), **settings)
    if editor.dtype(x) not in FLOAT_TYPES or (bias and not is_constant(bias)):
        raise Declined(node, "its input's type is not known, or its bias is not constant")
    settings["accuracy_level"] = attribute(node, "accuracy_level", 0)
    settings["widths"] = (settings["out_features"],)
    y = editor.fused(PROJECT, [x, *weights, bias], [editor.dtype(x)], **settings)
    editor.replace(node.outputs[0], *y)


def _quantised_embedding(editor: Editor, node: ir.Node) -> None:
    table, result = operand(node, 0), node.outputs[0]
    shapes, dtype = editor.probes.shapes(table), editor.dtype(result)
    axes = attribute(node, "gather_axis", 0), attribute(node, "quantize_axis", 1)
    if node.attributes.keys() - _GATHER_ATTRIBUTES or axes not in ((0, 1), (0, -1)):
        raise Declined(node, "only rows quantised along their length are supported")
    if shapes is None or len(shapes[0]) != 2 or dtype is None:
        raise Declined(node, "its table is not a matrix")
    bits, block_size = attribute(node, "bits", 4), attribute(node, "block_size", 128)
    if editor.dtype(table) == ir.DataType.UINT8:  # packed already
        if reshape := producer(table, "Reshape"):  # a view of the tied head's blocks
            table = operand(reshape, 0)
        rows, width = shapes[0][0], shapes[0][1] * 8 // bits
        if trimmed := _trimmed_width(result, width, block_size):
            result, width = trimmed
        settings = {
            "in_features": width,
            "out_features": rows,
            "bits": bits,
            "block_size": block_size,
        }
        weights = _blocks(editor, node, table, **settings)
    else:
        parts = table, operand(node, 2), optional(node, 3)
        weights, settings = repack(editor, node, parts, block_size, is_transposed=False)
    ids = editor.cast(operand(node, 1), ir.DataType.INT64)
    y = editor.fused(EMBED, [ids, *weights], [dtype], **settings, to=int(dtype))
    editor.replace(result, *y)


def _trimmed_width(rows: ir.Value, width: int, block_size: int) -> tuple[ir.Value, int] | None:
    """The Slice that cuts the last block's padding off each row, and the width that it leaves."""
    node = only_reader(rows)
    if node is None or not is_op(node, "Slice") or optional(node, 4):
        return None
    start, end, axis = (scalar(optional(node, index)) for index in (1, 2, 3))
    if start == 0 and axis == -1 and end is not None and width - block_size < end <= width:
        return node.outputs[0], int(end)
    return None


def _blocks(
    editor: Editor,
    node: ir.Node,
    weight: ir.Value,
    in_features: int,
    out_features: int,
    bits: int,
    block_size: int,
) -> list[ir.Value | None]:
    """The weight, scales and zero points, each with one row an output feature."""
    if bits not in (4, 8):
        raise Declined(node, f"{bits}-bit weights are not supported")
    blocks = -(-in_features // block_size)
    parts: list[ir.Value | None] = []
    for name, value, types, shape in (
        ("weight", weight, [ir.DataType.UINT8], (out_features, blocks, block_size * bits // 8)),
        ("scales", operand(node, 2), FLOAT_TYPES, (out_features, blocks)),
        (
            "zero_points",
            optional(node, 3),
            [ir.DataType.UINT8],
            (out_features, -(-blocks * bits // 8)),
        ),
    ):
        tensor = value.const_value if value is not None and is_constant(value) else None
        if value and (
            tensor is None or tensor.dtype not in types or tensor.size != math.prod(shape)
        ):
            raise Declined(node, f"{name} is not a {types[0]} constant of {list(shape)}")
        parts.append(value and reshaped(editor, value, shape))
    return parts
