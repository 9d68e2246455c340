"""Shows that a decoder, given an empty past, computes what one with no past does.

Both were traced from the same code, so their nodes pair up; only their sizes are spelled apart.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from ..format.errors import Declined
from ..format.graph import attribute, is_constant, is_op, operand, producer
from ..format.streamed import are_equal
from .dense.weights import tensor_of
from .probes.evaluate import is_repeatable, operation
from .probes.probe import Probes

Pair = tuple[ir.Value | None, ir.Value | None]

_LONGEST_PROMPT = 1100


def check_equal_on_prompts(model: ir.Model, pairs: Sequence[Pair]) -> None:
    """Raises Declined, naming a value, unless the two of each pair are equal on every prompt."""
    probes = Probes(model, only_prompts=True)

    @cache
    def are_same(a: ir.Value | None, b: ir.Value | None) -> bool:
        """For values that probes know, whose subgraphs are shallow."""
        if a is b or a is None or b is None:
            return a is b
        a, b = _source(probes, a), _source(probes, b)
        inputs = None if producer(a, "Shape") else _paired_inputs(probes, a, b)
        is_alike = inputs is not None and all(are_same(*pair) for pair in inputs)
        return a is b or is_alike or _have_same_contents(probes, a, b)

    queue, seen = list(pairs), set(pairs)
    for first, second in queue:
        a, b = (value and _source(probes, value) for value in (first, second))
        if a is b:
            continue
        inputs: list[Pair] | None
        if a and b and probes.is_activation(a):
            inputs = _paired_inputs(probes, a, b)
        else:
            inputs = [] if are_same(a, b) else None
        if inputs is None:
            name = next(value.name for value in (a, b) if value)
            raise Declined(None, f"its branches differ at {name!r}")
        queue += [pair for pair in inputs if pair not in seen]
        seen.update(inputs)


def _source(probes: Probes, value: ir.Value) -> ir.Value:
    """The value that this one is a copy of."""
    while (node := value.producer()) is not None:
        if is_op(node, "Concat") and len(parts := _inputs(probes, node)) == 1 and parts[0]:
            value = parts[0]
        elif is_op(node, "Identity"):
            value = operand(node, 0)
        else:
            break
    return value


def _inputs(probes: Probes, node: ir.Node) -> list[ir.Value | None]:
    """Without the parts of a Concat that are as long as the past."""
    if not is_op(node, "Concat"):
        return list(node.inputs)

    def is_empty(value: ir.Value) -> bool:
        shapes = probes.shapes(value)
        if shapes is None or not probes.is_regular(value):
            return False
        return not any(shape[attribute(node, "axis")] for shape in shapes)

    return [value for value in node.inputs if value is not None and not is_empty(value)]


def _paired_inputs(probes: Probes, a: ir.Value, b: ir.Value) -> list[Pair] | None:
    """If the same op makes both."""
    first, second = a.producer(), b.producer()
    if first is None or second is None or a.index() != b.index() or not is_repeatable(first):
        return None
    if is_op(first, "Transpose") and is_op(second, "Transpose"):
        (a, order), (b, other_order) = _untransposed(probes, a), _untransposed(probes, b)
        return [(a, b)] if order and order == other_order else None
    ours, theirs = _inputs(probes, first), _inputs(probes, second)
    if len(ours) != len(theirs) or operation(first) != operation(second):
        return None
    return list(zip(ours, theirs, strict=True))


def _untransposed(probes: Probes, value: ir.Value) -> tuple[ir.Value, list[int]]:
    """With no Concat between two Transposes, an exporter makes them one."""
    order: list[int] = []
    while (node := producer(value, "Transpose")) and (perm := attribute(node, "perm")):
        order = [perm[axis] for axis in order or range(len(perm))]
        value = _source(probes, operand(node, 0))
    return value, order


def _have_same_contents(probes: Probes, a: ir.Value, b: ir.Value) -> bool:
    if is_constant(a) and is_constant(b) and len(a.shape or ()) > 1:
        return are_equal(tensor_of(a), tensor_of(b))
    try:
        if (
            max(probes.thresholds(v for v in (a, b) if not probes.is_static(v)), default=0)
            > _LONGEST_PROMPT
        ):
            return False
        covering = probes.covering([a, b])
    except Declined:
        return False
    for probe in covering:
        ours, theirs = probe[a].contents(), probe[b].contents()
        if ours is None or theirs is None or ours.dtype != theirs.dtype:
            return False
        if not np.array_equal(ours, theirs):
            return False
    return True
