"""Chooses probes that show all that a mask can do.

That is possible if the mask can depend only on each key's padding and its distance from the query:
every comparison in it is settled, or tests one of those, or asks whether a query sees anything.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..decisions import margin
from ..errors import Declined
from ..graph import Array, is_op, operand
from ..probe import Probe, Probes
from ..steps import Sizes
from .chain import MOVES, readers

_REDUCTIONS = ("ReduceSum", "ReduceMin", "ReduceMax", "ReduceProd")
_ALLOWED = (
    *MOVES,
    *("Shape", "Size", "Range", "ConstantOfShape", "Trilu", "Pad", "Concat", "Slice", "Split"),
    *("Gather", "GatherND", "GatherElements", "ScatterND", "Identity", "Cast", "CastLike", "If"),
    *("Add", "Sub", "Mul", "Neg", "Not", "And", "Or", "Xor", "Where", "BitwiseAnd", "BitwiseOr"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_SMALLEST_TABLE = 17  # columns; a narrower constant is a shape or the like
_LONGEST_PROMPT = 600
_FAR_LENGTH = 2100  # past the integers of fp16


def mask_probes(probes: Probes, value: ir.Value, beside: Sequence[ir.Value] = ()) -> list[Probe]:
    """Raises Declined if there are none. The layer cannot run past a table of a mask `beside`."""
    if probes.is_activation(value):
        raise Declined(value.producer(), "its values are not known")
    behind = probes.behind([value])
    tables = filter(probes.is_static, probes.behind([value, *beside]))
    limits = [width for table in tables if (width := _table_width(probes, table))]
    lengths = probes.thresholds([value])
    tested = probes.open_decisions([value], also=[_FAR_LENGTH])
    reaches = [0]
    for node in dict.fromkeys(filter(None, (v.producer() for v in behind))):
        if probes.is_static(node.outputs[0]) or _reduces_rows(probes, node):
            continue
        if node in tested and not _tests_rows(probes, node):
            reaches.append(_reach(probes, node, lengths))
        elif not is_op(node, *_ALLOWED) and not _works_on_sizes(probes, node):
            raise Declined(node, "it may depend on more than padding and distance")
    if min(reaches) < -_LONGEST_PROMPT:
        raise Declined(value.producer(), "it may look further ahead than the longest prompt")
    prompts = {n + 2 for n in (*lengths, *map(abs, reaches)) if 4 < n < _LONGEST_PROMPT}
    covering = [
        *probes.past_each([*lengths, *reaches, _FAR_LENGTH]),
        *(probes.at(Sizes(2, length, 0)) for length in sorted(prompts)),
        *(probes.at(Sizes(2, 3, limit - 3)) for limit in limits),
    ]
    return [p for p in covering if all(p.step.columns <= limit for limit in limits)]


def _table_width(probes: Probes, constant: ir.Value) -> int | None:
    """A table must look the same from every query, so that its last rows stand for the others."""
    fact = probes.short[0][constant]
    shape = fact.shape or (1,)
    if shape[-1] < _SMALLEST_TABLE and sum(size > 1 for size in shape) < 2:
        return None
    table = fact.contents()
    if table is None or not _is_regular(table):
        raise Declined(next(iter(constant.consumers())), "its table is irregular")
    return shape[-1] if shape[-1] >= _SMALLEST_TABLE else None


def _is_regular(table: Array) -> bool:
    if sum(size > 1 for size in table.shape) == 1:
        return not np.diff(table.ravel().astype(float), 2).any()
    return np.array_equal(table[..., 1:, 1:], table[..., :-1, :-1])


def _works_on_sizes(probes: Probes, node: ir.Node) -> bool:
    """The probes past each constant show what such a node does."""
    if not is_op(node, "Min", "Max", "Clip", "Abs", "Div"):
        return False
    only_broadcasts = not readers(node.outputs[0])
    return only_broadcasts or len(set(probes.shapes(node.outputs[0]) or [])) == 1


def _reduces_rows(probes: Probes, node: ir.Node) -> bool:
    """Whether a node sums up each query's row of a mask."""
    if not is_op(node, *_REDUCTIONS):
        return False
    before, after = (probes.shapes(value) or [()] for value in (operand(node, 0), node.outputs[0]))
    return all(
        len(old) > 2 and old[-2] == probe.sizes.tokens and new in (old[:-1], (*old[:-1], 1))
        for probe, old, new in zip(probes.short, before, after, strict=False)
    )


def _tests_rows(probes: Probes, node: ir.Node) -> bool:
    """Whether a comparison tells the rows that are all alike from the others."""
    sources = (value.producer() for value in probes.behind(node.outputs))
    reduction = next((n for n in sources if n and _reduces_rows(probes, n)), None)
    if reduction is None:
        return False
    senses = set()
    for probe in probes.short:
        rows, outcome = probe[operand(reduction, 0)].array, probe[node.outputs[0]].array
        if rows is None or outcome is None or outcome.size != rows[..., 0].size:
            return False
        kinds = rows.any(axis=-1).ravel(), rows.all(axis=-1).ravel()
        senses |= set(zip(*kinds, outcome.ravel(), strict=True))
    follows_kind = len({sense[:2] for sense in senses}) == len(senses)
    return follows_kind and len({sense[2] for sense in senses}) == 2


def _reach(probes: Probes, node: ir.Node, lengths: set[int]) -> int:
    """The distance at which a comparison turns, if its margin is a line in the distance."""
    line = None
    for probe in probes.past_each([*lengths, _FAR_LENGTH]):
        if (found := margin(probe.__getitem__, node)) is None:
            continue
        found, tokens = np.atleast_2d(found), probe.sizes.tokens
        distance = np.arange(-tokens, 0)[:, None] - np.arange(-found.shape[-1], 0)
        if probes.interface.write_indices is not None:
            distance = probe.step.slots[:, :, None] - np.arange(probe.step.columns)
            distance = distance[: math.prod(found.shape[:-2])]
        if found.shape[-2:] != distance.shape[-2:] or found.size % distance.size:
            break
        found = found.reshape(len(distance) if distance.ndim > 2 else 1, -1, *found.shape[-2:])
        distance = np.broadcast_to(distance.reshape(len(found), 1, *found.shape[-2:]), found.shape)
        if line is None:
            line = np.polyfit(distance.ravel(), found.ravel(), 1) if np.ptp(distance) else (0, 0)
        if not line[0] or not np.allclose(np.polyval(line, distance), found, 1e-6, 1e-6):
            break
    else:
        if line is not None and abs(line[0]) > 1e-12:
            return round(-line[1] / line[0])
    raise Declined(node, "it tests more than padding and distance")
