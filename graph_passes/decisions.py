"""Comparisons, and whether a few probes show all that one can do.

A comparison's margin is its first operand less its second. One whose margin moves towards zero as
the step grows will go the other way on some step, which may be one that no probe is.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .evaluate import Fact
from .graph import Array, attribute, is_op

Facts = Callable[[ir.Value], Fact]  # of one probe

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MOST_FLAGS = 4  # padded or not, and earlier or not


def is_decision(node: ir.Node) -> bool:
    is_test = is_op(node, "Cast") and attribute(node, "to") == ir.DataType.BOOL
    return is_test or is_op(node, *_COMPARISONS)


def margin(facts: Facts, node: ir.Node) -> Array | None:
    """None if the node cannot take this probe."""
    arrays = [facts(value).contents() for value in node.inputs if value is not None]
    known = [np.nan_to_num(x.astype(np.float32)).astype(float) for x in arrays if x is not None]
    if len(known) < len(arrays) or not facts(node.outputs[0]).is_known:
        return None
    return np.asarray(known[0] - sum(known[1:]))


def is_settled(node: ir.Node, smallest: Facts, larger: Sequence[Facts]) -> bool:
    """Whether it goes one way on the smallest step, and larger ones take it no nearer the other."""
    first, outcome = margin(smallest, node), smallest(node.outputs[0]).contents()
    if first is None or outcome is None:
        return False
    for facts in larger:
        later, result = margin(facts, node), facts(node.outputs[0]).contents()
        if later is None or result is None:
            continue
        start, expected = first, outcome
        if later.shape != first.shape:
            if len(np.unique(outcome)) != 1:
                return False
            start, expected = first.flat[np.abs(first).argmin()], outcome.flat[0]
        recedes = ((start >= 0) & (later >= start)) | ((start <= 0) & (later <= start))
        if not np.all(recedes & (result == expected)):
            return False
    return True


def reads_flags(node: ir.Node, short: Sequence[Facts], longer: Sequence[Facts]) -> bool:
    """Whether it tests each key for one of a few values, all of which the short probes show."""
    known, later = (
        [array for facts in probes if (array := margin(facts, node)) is not None]
        for probes in (short, longer)
    )
    if len({array.shape[-1] for array in known if array.ndim > 1}) < 2:
        return False
    seen = np.unique(np.concatenate([array.ravel() for array in known]))
    return len(seen) <= _MOST_FLAGS and all(np.isin(array, seen).all() for array in later)
