"""Comparisons of linear values, and whether one goes the same way on every step.

A comparison's margin is its first operand less its second. One whose margin moves towards zero as
the step grows will go the other way on some step, which may be one that no probe is.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ....format.graph import Array, attribute, is_op

if TYPE_CHECKING:
    from ..probe import Probe

INEQUALITIES = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")

_OUT_OF_REACH = 2**30  # exporters write "no limit" as the largest int32, or more


def is_decision(node: ir.Node) -> bool:
    is_test = is_op(node, "Cast") and attribute(node, "to") == ir.DataType.BOOL
    return is_test or is_op(node, "Equal", *INEQUALITIES)


def difference(probe: "Probe", values: Sequence[ir.Value | None]) -> Array | None:
    """The first value, less the second if there is one."""
    arrays = [probe[value].contents() for value in values if value is not None]
    known = [np.nan_to_num(x.astype(np.float32)).astype(float) for x in arrays if x is not None]
    return np.asarray(known[0] - sum(known[1:])) if len(known) == len(arrays) else None


def margin(probe: "Probe", node: ir.Node) -> Array | None:
    """None if the node cannot take this probe."""
    return difference(probe, node.inputs) if probe[node.outputs[0]].is_known else None


def recede(margins: Sequence[Array | None]) -> bool:
    """Whether each element is no nearer to zero on any later probe than on the first."""
    known = [x for x in margins if x is not None]
    if len(known) < 2 or len({x.shape for x in known}) > 1:
        return False
    first, later = known[0], np.array(known[1:])
    rises, falls = (first >= 0) & (later >= first).all(0), (first <= 0) & (later <= first).all(0)
    return bool(np.all(rises | falls | (np.abs(first) >= _OUT_OF_REACH)))


def is_settled(node: ir.Node, probes: Sequence["Probe"]) -> bool:
    """Whether it goes one way on the smallest step, and larger ones take it no nearer the other."""
    margins = [x for probe in probes if (x := margin(probe, node)) is not None and x.size]
    results = [x for p in probes if (x := p[node.outputs[0]].contents()) is not None and x.size]
    if len({x.shape for x in margins}) > 1:
        margins = [x.flat[np.abs(x).argmin()] for x in margins[:1]] + [
            bound for x in margins[1:] for bound in (x.min(), x.max())
        ]
        results = [np.unique(x) for x in results]
        if len(results[0]) > 1:
            return False
    return recede(margins) and all(np.array_equal(x, results[0]) for x in results)
