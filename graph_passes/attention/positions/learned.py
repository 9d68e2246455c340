"""Recognises learned positions: rows of a table that are added to the tokens' embeddings."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import FLOAT_TYPES, both_orders, is_constant, is_op
from ....format.names import CACHE_POSITION, POSITIONS, role
from ...editor import Editor
from ...probes.probe import Probes
from .switch import positions_on

_LARGEST_OFFSET = 2


@dataclass(frozen=True)
class LearnedPositions:
    """`add` reads, as `rows`, the table's rows from `offset` on, at the input or else the slots."""

    add: ir.Node
    rows: ir.Value
    table: ir.Value
    offset: int
    positions: ir.Value | None


def find_learned_positions(editor: Editor) -> list[LearnedPositions]:
    probes = editor.probes
    found = []
    for add in (node for node in editor.graph if is_op(node, "Add")):
        for tokens, rows in both_orders(add):
            if probes.is_activation(rows) or not probes.is_activation(tokens):
                continue
            if probes.is_static(rows) or probes.short[0][rows].dtype not in FLOAT_TYPES:
                continue
            steps = [(*probe.sizes[:2], probes.width(rows)) for probe in probes.short]
            if probes.shapes(tokens) == steps and (match := _match(probes, add, rows)):
                found.append(match)
    return found


def _match(probes: Probes, add: ir.Node, rows: ir.Value) -> LearnedPositions | None:
    behind = probes.behind([rows])
    given = [v for v in behind if v.is_graph_input() and role(v) in (POSITIONS, CACHE_POSITION)]
    positions = given[0] if given else None
    for table in filter(is_constant, behind):
        fact = probes.short[0][table]
        if fact.shape is None or fact.shape[1:] != (probes.width(rows),) or not fact.is_known:
            continue
        # With an offset, an input's negative positions would name other rows than they did.
        for offset in range(_LARGEST_OFFSET + 1) if positions is None else [0]:
            match = LearnedPositions(add, rows, table, offset, positions)
            if _agrees(probes, match, fact.shape[0] - offset):
                return match
    return None


def _agrees(probes: Probes, match: LearnedPositions, limit: int) -> bool:
    try:
        longer = probes.covering([match.rows], tables=[match.table])
    except Declined:
        return False
    if probes.dependence[match.rows].angles:
        return False
    longer.append(probes.at_position(max(limit - 1, 0)))
    for probe in [*probes.short, *(probe for probe in longer if probe.step.columns <= limit)]:
        table, rows = probe[match.table].contents(), probe[match.rows].array
        if table is None or rows is None or rows.dtype != table.dtype or rows.ndim > 3:
            return False
        if probe.step.columns > limit:
            return False
        expected = table[positions_on(probe, match.positions) + match.offset]
        if rows.shape[-2:] != expected.shape[-2:] or np.any(rows != expected):
            return False
    return True
