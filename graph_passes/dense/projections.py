"""Turns lookups in and products with constant weights into Embed and Project."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import (
    FLOAT_TYPES,
    attribute,
    both_orders,
    constant,
    is_constant,
    is_op,
    only_reader,
    operand,
    optional,
    producer,
    scalar,
)
from ...format.nodes import by_name
from ...format.ops import CONTRIB, EMBED, LOCATE, OPS, PROJECT, Setting
from ..editor import Editor
from .block_quantised import from_float_zero_points, repack
from .weights import Matrices, reshaped, shape_of

ROW_WISE = ("weight", "scales", "zero_points", "bias")  # one row for each output feature

_NBITS_ATTRIBUTES = {"K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"}
_GATHER_ATTRIBUTES = {"bits", "block_size", "gather_axis", "quantize_axis"}
_INT8_ACTIVATIONS = 4  # the accuracy level at which ORT runs DequantizeLinear and MatMul


def fuse_projections(editor: Editor) -> None:
    matrices = Matrices(editor)
    for node in list(editor.graph):
        try:
            if is_op(node, "Gather"):
                _embedding(editor, matrices, node)
            elif is_op(node, "MatMul"):
                _product(editor, matrices, node, operand(node, 0), operand(node, 1))
            elif is_op(node, "Einsum") and (factors := _einsum_factors(editor, node)):
                _product(editor, matrices, node, *factors)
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


def changed(
    editor: Editor, node: ir.Node, inputs: Mapping[str, ir.Value | None], **changes: Setting
) -> Sequence[ir.Value]:
    """A copy of a fused node, with some inputs and attributes changed."""
    op, types = OPS[node.op_type], [value.dtype for value in node.outputs]
    settings: dict[str, Any] = {
        name: changes.get(name, attribute(node, name, usual))
        for name, usual in op.attributes.items()
    }
    return editor.fused(
        op,
        {name: inputs.get(name) or op.input(node, name) for name in op.inputs},
        types[:1] * len(settings["widths"]) if op is PROJECT else types,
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
        inputs = {"ids": editor.cast(ids, ir.DataType.INT64), "weight": table}
        editor.replace(node.outputs[0], *editor.fused(EMBED, inputs, [dtype], **settings))


def _without_offset(ids: ir.Value) -> tuple[ir.Value, int]:
    """OPT's positions start at row 2."""
    add = producer(ids, "Add")
    for inner, number in both_orders(add) if add else []:
        if (offset := scalar(number)) is not None and not shape_of(number):
            return inner, int(offset)
    return ids, 0


def _einsum_factors(editor: Editor, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The operands of the MatMul by a matrix that an Einsum is, if it is one."""
    given, _, result = attribute(node, "equation").replace(" ", "").partition("->")
    terms = given.split(",")
    for order in (1, -1) if len(terms) == 2 and result else ():
        (rows, matrix), (x, weight) = terms[::order], both_orders(node)[order < 0]
        letters = rows.replace("...", "") + result[-1]
        if rows[:-1] != result[:-1] or len(set(letters)) < len(letters) or not matrix.isalpha():
            continue
        if matrix == result[-1] + rows[-1]:
            return x, editor.standard("Transpose", editor.dtype(weight), weight, perm=[1, 0])
        if matrix == rows[-1] + result[-1]:
            return x, weight
    return None


def _product(
    editor: Editor, matrices: Matrices, node: ir.Node, x: ir.Value, matrix: ir.Value
) -> None:
    dtype = editor.dtype(x)
    if dtype in FLOAT_TYPES and (found := _dequantiser(matrix)):
        _dequantised_product(editor, node, x, *found)
    elif dtype in FLOAT_TYPES and (weight := matrices.projection(matrix)):
        rows, width = shape_of(weight)
        sizes = {"in_features": width, "out_features": rows}
        y = editor.fused(PROJECT, {"x": x, "weight": weight}, [dtype], **sizes, widths=(rows,))
        editor.replace(node.outputs[0], *y)


def _dequantiser(weight: ir.Value) -> tuple[ir.Node, bool] | None:
    """The DequantizeLinear behind a weight, and whether it gives [in_features, out_features]."""
    flip = producer(weight, "Transpose")
    if flip is not None and tuple(attribute(flip, "perm", (1, 0))) != (1, 0):
        return None
    node = producer(operand(flip, 0) if flip else weight, "DequantizeLinear")
    return None if node is None else (node, flip is None)


def _dequantised_product(
    editor: Editor, node: ir.Node, x: ir.Value, source: ir.Node, is_transposed: bool
) -> None:
    block_size = attribute(source, "block_size", 0)
    parts = operand(source, 0), operand(source, 1), optional(source, 2)
    is_outer_axis = attribute(source, "axis", 1) % 2 == is_transposed
    if not block_size and producer(x, "DequantizeLinear"):
        raise Declined(node, "its activations are quantised too, so ORT multiplies integers")
    if is_outer_axis == bool(block_size) and scalar(parts[1]) is None:
        raise Declined(source, "it has not one scale for each output, or each block of its inputs")
    weights = repack(editor, source, parts, block_size, is_transposed)
    y = editor.fused(
        PROJECT,
        by_name(PROJECT, x, *weights.inputs),
        [editor.dtype(x)],
        **weights.settings,
        accuracy_level=_INT8_ACTIVATIONS if is_transposed and block_size else 0,
        widths=(weights.settings["out_features"],),
    )
    editor.replace(node.outputs[0], *y)


def _quantised_product(editor: Editor, node: ir.Node) -> None:
    if unknown := node.attributes.keys() - _NBITS_ATTRIBUTES:
        raise Declined(node, f"attribute {min(unknown)} is not supported")
    if attribute(node, "weight_prepacked", 0):
        raise Declined(node, "its weight is prepacked for one of ORT's own kernels")
    if groups := optional(node, 4):
        in_order = np.arange(attribute(node, "K")) // max(attribute(node, "block_size"), 1)
        if not is_constant(groups) or not np.array_equal(constant(groups), in_order):
            raise Declined(node, "its g_idx reorders the blocks")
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
    y = editor.fused(PROJECT, by_name(PROJECT, x, *weights, bias), [editor.dtype(x)], **settings)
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
    y = editor.fused(EMBED, by_name(EMBED, ids, *weights), [dtype], **settings, to=int(dtype))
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
    zeros = optional(node, 3)
    are_floats = (
        zeros is not None
        and zeros.dtype in FLOAT_TYPES
        and is_op(node, "MatMulNBits", domain=CONTRIB)
    )
    parts: list[ir.Value | None] = []
    for name, value, types, shape in (
        ("weight", weight, [ir.DataType.UINT8], (out_features, blocks, block_size * bits // 8)),
        ("scales", operand(node, 2), FLOAT_TYPES, (out_features, blocks)),
        ("zero_points", zeros, FLOAT_TYPES, (out_features, blocks))
        if are_floats
        else ("zero_points", zeros, [ir.DataType.UINT8], (out_features, -(-blocks * bits // 8))),
    ):
        tensor = value.const_value if value is not None and is_constant(value) else None
        if value and (
            tensor is None or tensor.dtype not in types or tensor.size != math.prod(shape)
        ):
            raise Declined(node, f"{name} is not a {types[0]} constant of {list(shape)}")
        parts.append(value and reshaped(editor, value, shape))
    if are_floats and parts[2] is not None:
        parts[2] = from_float_zero_points(editor, parts[2], bits)
    return parts
