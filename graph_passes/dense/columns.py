"""Finds the columns that a chain of Reshapes, Transposes, Splits and Slices takes of each token."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format.graph import Array, is_op, operand
from ..attention.forms.chain import keeps_values, scaling
from ..editor import Editor
from ..probes.dependence import MOVES
from ..probes.probe import Probe, Probes


class Columns(NamedTuple):
    """Elements of each token of `source` [B,S,...], times `factor`."""

    source: ir.Value
    taken: Array
    factor: float = 1.0


def token_width(probes: Probes, value: ir.Value) -> int | None:
    """The elements of each token, if `value` is [B,S,...] on every step."""
    shapes = probes.shapes(value) or []
    if [shape[:2] for shape in shapes] != [probe.sizes[:2] for probe in probes.short]:
        return None
    widths = {math.prod(shape[2:]) if shape[2:] else None for shape in shapes}
    return widths.pop() if len(widths) == 1 and probes.is_regular(value) else None


def trace_columns(probes: Probes, value: ir.Value, is_exact: bool = True) -> Columns | None:
    """Goes back as far as it can. Unless `is_exact`, also through Casts and fixed factors."""
    chain, factors = [value], [1.0]
    while (node := chain[-1].producer()) and probes.is_regular(chain[-1]):
        if not is_exact and (scaled := scaling(probes, node)):
            source, factor = scaled
        elif _chooses(probes, node) or (not is_exact and keeps_values(node)):
            source, factor = operand(node, 0), 1.0
        else:
            break
        chain.append(source)
        factors.append(factors[-1] * factor)
    for depth in reversed(range(len(chain)) if token_width(probes, value) else ()):
        if width := token_width(probes, chain[depth]):
            first, *others = (_taken(probe, chain[depth::-1], width) for probe in probes.short)
            if first is not None and all(np.array_equal(first, each) for each in others):  # type: ignore[arg-type]
                return Columns(chain[depth], first, factors[depth])
    return None


def emit_columns(editor: Editor, source: ir.Value, taken: Array) -> ir.Value:
    """As [B,S,width]."""
    probes, dtype = editor.probes, editor.dtype(source)
    is_whole = np.array_equal(taken, np.arange(token_width(probes, source) or 0))
    if len(probes.short[0][source].shape or ()) > 3:
        shape = editor.initializer("shape", np.array([0, 0, -1], np.int64))
        source = editor.standard("Reshape", dtype, source, shape)
    if is_whole:
        return source
    indices = editor.initializer("columns", taken.astype(np.int64))
    return editor.standard("Gather", dtype, source, indices, axis=-1)


def _chooses(probes: Probes, node: ir.Node | None) -> bool:
    if node is None or not is_op(node, *MOVES, "Split", "Slice"):
        return False
    return not any(value and probes.is_activation(value) for value in node.inputs[1:])


def _taken(probe: Probe, chain: list[ir.Value], width: int) -> Array | None:
    """None unless every token takes the same of its own elements."""
    tokens = probe.sizes.batch * probe.sizes.tokens
    numbers: Array | None = np.arange(tokens * width).reshape(probe[chain[0]].shape or ())
    for before, after in pairwise(chain):
        if numbers is not None and _chooses(probe.probes, after.producer()):
            numbers = probe.run(after, {before: numbers})
        if numbers is None or numbers.shape != probe[after].shape:
            return None
    assert numbers is not None
    taken = numbers.reshape(tokens, -1) - width * np.arange(tokens)[:, None]
    is_alike = taken.size and (taken == taken[0]).all() and 0 <= taken.min() <= taken.max() < width
    return np.asarray(taken[0]) if is_alike else None
