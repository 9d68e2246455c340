"""Recognises a rotation whose pairs of channels turn by different axes of position_ids [A,B,S]."""

import numpy as np
import onnx_ir as ir

from ....format.graph import Array, attribute, is_op, operand, optional, producer
from ....format.ops import CONTRIB
from ...probes.dependence import MOVES
from ...probes.probe import Probes
from ..layer import Rotary, Table, Tables, Waves

_AXES = 3  # time, height and width
_HONOURED = {"interleaved", "rotary_embedding_dim", "num_heads", "mrope_section", "mrope_layout"}
_HARMLESS = {("is_packed_batching", 0), ("scale", 1.0)}

_Lookup = tuple[ir.Value, ir.Value, Array]  # a table, the positions, and each pair's axis


def multi_axis_rotary(probes: Probes, rows: ir.Value, head_size: int) -> Rotary | None:
    """That of the node which makes `rows` [B,S,heads*size] from its first input."""
    node, width = rows.producer(), probes.width(rows)
    if node is not None and is_op(node, "MRotaryEmbedding", domain=CONTRIB):
        cos, sin = (_stated(node, index) for index in (2, 3))
    elif node is not None and is_op(node, "RotaryEmbedding") and not optional(node, 3):
        cos, sin = (_spelled(probes, operand(node, index)) for index in (1, 2))
    else:
        return None
    others = {(name, a.value) for name, a in node.attributes.items() if name not in _HONOURED}
    if cos is None or sin is None or others - _HARMLESS:
        return None
    (_, positions, axes), size = cos, attribute(node, "rotary_embedding_dim") or head_size
    heads = attribute(node, "num_heads") or (width or 0) // (2 * len(axes))
    tables = cos[0], sin[0]
    if (
        sin[1] is not positions
        or not np.array_equal(sin[2], axes)
        or not positions.is_graph_input()
        or len(positions.shape or ()) != 3
        or width != heads * head_size
        or not 2 * len(axes) == size <= head_size
        or not all(probes.is_static(table) and probes.width(table) == len(axes) for table in tables)
    ):
        return None
    waves = Waves(Tables(*map(Table, tables)), positions, axes=tuple(axes.tolist()))
    return Rotary(waves, size, bool(attribute(node, "interleaved", 0)))


def _stated(node: ir.Node, table: int) -> _Lookup | None:
    sections = np.array(attribute(node, "mrope_section", ()), int)
    layout = attribute(node, "mrope_layout", 0)
    if len(sections) != _AXES or sections.min() < 0 or not sections.any() or layout not in (0, 1):
        return None
    turns, axes = np.divmod(np.arange(sections.sum()), _AXES)
    axes = axes * (turns < sections[axes]) if layout else np.arange(_AXES).repeat(sections)
    return operand(node, table), operand(node, 1), axes


def _spelled(probes: Probes, waves: ir.Value) -> _Lookup | None:
    """A table's rows at one axis's positions, or a fixed choice by column between such."""
    pairs = probes.width(waves)
    if (gather := producer(waves, "Gather")) and not attribute(gather, "axis") and pairs:
        found = _one_axis(probes, operand(gather, 1))
        return found and (operand(gather, 0), found[0], np.full(pairs, found[1]))
    if (choice := producer(waves, "Where")) is None:
        return None
    mask = probes.fixed(operand(choice, 0))
    first, second = (_spelled(probes, operand(choice, index)) for index in (1, 2))
    if not first or not second or first[:2] != second[:2]:
        return None
    if mask is None or not mask.shape[-1:] == (mask.size,) == (pairs,):
        return None
    return *first[:2], np.where(mask.ravel(), first[2], second[2])


def _one_axis(probes: Probes, indices: ir.Value) -> tuple[ir.Value, int] | None:
    """x and n, if `indices` is x[n]."""
    source = indices
    while node := producer(source, *MOVES, "Gather", "Slice", "Split"):
        source = operand(node, 0)
    if not probes.is_regular(indices):
        return None
    found = set()
    for probe in probes.short:
        shape = probe[source].shape or ()
        numbered = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        taken = probe.run(indices, {source: numbered}) if len(shape) == 3 else None
        if taken is None:
            return None
        found.add(next((n for n, x in enumerate(numbered) if np.array_equal(x, taken)), -1))
    return (source, found.pop()) if len(found) == 1 and -1 not in found else None
