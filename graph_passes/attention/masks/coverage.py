"""Chooses probes that show all that a mask can do.

That is possible if the mask can depend only on each key's padding and its distance from the query:
it is made of flags, and every comparison in it is settled, or tests one of those, or asks whether a
query sees anything.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import Array, is_op, operand, optional
from ...probes.dependence import STEADY, Form, reduces_rows
from ...probes.dependence.decisions import margin
from ...probes.made_up_steps import Sizes
from ...probes.probe import Probe, Probes

_SMALLEST_TABLE = 17  # columns; a narrower constant is a shape or the like
_LONGEST_PROMPT = 600
_FAR_LENGTH = 2100  # shows a margin's slope to more digits than the short probes do


def mask_probes(probes: Probes, value: ir.Value, beside: Sequence[ir.Value] = ()) -> list[Probe]:
    """Raises Declined if there are none. The layer cannot run past a table of a mask `beside`."""
    if probes.is_activation(value):
        raise Declined(value.producer(), "its values are not known")
    found = probes.understood(value)
    if found.form not in (*STEADY, Form.FLAGS):
        raise Declined(value.producer(), "it may depend on more than padding and distance")
    limits = _limits(probes, [value, *beside])
    lengths = probes.thresholds([value])
    reaches = [0]
    for node in found.turns:
        if is_op(node, "Trilu"):
            reaches.append(_diagonal(probes, node))
        elif not _tests_rows(probes, node):
            reaches.append(_reach(probes, node, lengths))
    if min(reaches) < -_LONGEST_PROMPT:
        raise Declined(value.producer(), "it may look further ahead than the longest prompt")
    prompts = {n + 2 for n in (*lengths, *map(abs, reaches)) if 4 < n < _LONGEST_PROMPT}
    covering = [
        *probes.past_each([*lengths, *reaches, _FAR_LENGTH]),
        *(probes.at(Sizes(2, length, 0)) for length in sorted(prompts)),
        *(probes.at(Sizes(2, 3, limit - 3)) for limit in limits),
    ]
    return [p for p in covering if all(p.step.columns <= limit for limit in limits)]


def _limits(probes: Probes, masks: Sequence[ir.Value]) -> list[int]:
    """The lengths at which the masks' tables end, and with them the steps that the model takes."""

    def ends_at(length: int, mask: ir.Value) -> bool:
        last, beyond = (probes.at(Sizes(2, 3, past))[mask].shape for past in (length - 3, length))
        return not last or not beyond or beyond[-1] <= last[-1]

    looked_up = {table for mask in masks for table in probes.dependence[mask].tables}
    constants = filter(probes.is_static, probes.behind(masks))
    widths = {_table_width(probes, v, v in looked_up) for v in [*constants, *looked_up]}
    return [width for width in widths if width and any(ends_at(width, mask) for mask in masks)]


def _table_width(probes: Probes, constant: ir.Value, is_looked_up: bool) -> int | None:
    """A table must look the same from every query, so that its last rows stand for the others."""
    fact = probes.short[0][constant]
    shape = fact.shape or (1,)
    if not is_looked_up and max(shape) < _SMALLEST_TABLE and sum(size > 1 for size in shape) < 2:
        return None
    table = fact.contents()
    if table is None or not _is_regular(table):
        raise Declined(next(iter(constant.consumers())), "its table is irregular")
    return max(shape) if max(shape) >= _SMALLEST_TABLE else None


def _is_regular(table: Array) -> bool:
    if sum(size > 1 for size in table.shape) == 1:
        return not np.diff(table.ravel().astype(float), 2).any()
    is_even_ahead = np.all(table[..., :1, 1:] == table[..., :1, 1:2])  # no prompt is that long
    return bool(is_even_ahead) and np.array_equal(table[..., 1:, 1:], table[..., :-1, :-1])


def _diagonal(probes: Probes, triangle: ir.Node) -> int:
    """The distance at which a Trilu turns. A fixed diagonal is among the mask's constants."""
    diagonal = optional(triangle, 1)
    if diagonal is None or probes.fixed(diagonal) is not None:
        return 0
    distances = {
        shape[-1] - shape[-2] - int(array.item())
        for probe in probes.spanning()
        if (shape := probe[triangle.outputs[0]].shape)
        and (array := probe[diagonal].array) is not None
    }
    if len(distances) != 1:
        raise Declined(triangle, "it tests more than padding and distance")
    return distances.pop()


def _tests_rows(probes: Probes, node: ir.Node) -> bool:
    """Whether a comparison tells the rows that are all alike from the others."""
    sources = (value.producer() for value in probes.behind(node.outputs))
    reduction = next((n for n in sources if n and reduces_rows(probes, n)), None)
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
        if (found := margin(probe, node)) is None:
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
