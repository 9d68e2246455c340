"""Reads attention that is spelled with MatMul and Softmax."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import (
    Array,
    attribute,
    both_orders,
    is_op,
    operand,
    optional,
    producer,
    scalar,
)
from ...probes.dependence import STEADY
from ...probes.probe import Probes
from ..layer import Heads, Term
from ..masks.patterns import HIDING_BIAS
from .chain import check_regular, keeps_values, number, readers, scaling
from .core import Core

_LOWEST_SCORE = -6e4  # no real score is below the lowest fp16
_ON_SCORES = ("Add", "Sub", "Mul", "Div", "Where", "Tanh", "Max", "Cast", "Reshape", "Concat")


@dataclass
class _Scores:
    """What has been found between Softmax and `value`, on the way back to the product."""

    value: ir.Value
    factor: float = 1.0
    softcap: float = 0.0
    terms: list[Term] = field(default_factory=list)


def softmax_core(probes: Probes, softmax: ir.Node) -> Core:
    rank = _rank(probes, softmax.outputs[0])
    if attribute(softmax, "axis", -1) not in (-1, rank - 1):
        raise Declined(softmax, "it is not over the keys")
    logits, sinks = _without_sinks(probes, _without_shift(probes, operand(softmax, 0)))
    scores = _Scores(logits)
    while not (product := producer(scores.value, "MatMul")):
        _step_back(probes, scores)
    mix = _weighted_sum(probes, softmax.outputs[0], has_sinks=sinks is not None)
    query, scale = operand(product, 0), scores.factor
    while scaled := scaling(probes, query.producer()):
        query, scale = scaled[0], scale * scaled[1]
    if _rank(probes, query) == 3 and (merge := producer(query, "Reshape")):
        _check_keeps_rows(probes, merge)
        query = operand(merge, 0)
    key, value = operand(product, 1), operand(mix, 1)
    if _rank(probes, key) != _rank(probes, operand(product, 0)):
        raise Declined(product, "its operands differ in their number of axes")
    if _rank(probes, value) != _rank(probes, operand(mix, 0)):
        raise Declined(mix, "its operands differ in their number of axes")
    return Core(
        Heads(query, True),
        Heads(key, True),
        Heads(value, True),
        Heads(mix.outputs[0], True),
        tuple(scores.terms),
        scale,
        scores.softcap,
        sinks,
        is_op=False,
    )


def _step_back(probes: Probes, scores: _Scores) -> None:
    node = scores.value.producer()
    if node is None:
        raise Declined(None, "the scores are not a product of queries and keys")
    if keeps_values(node):
        scores.value = operand(node, 0)
    elif is_op(node, "Reshape"):
        _check_keeps_rows(probes, node)
        scores.value = operand(node, 0)
    elif (scaled := scaling(probes, node)) and scaled[1] > 0:
        scores.value, scores.factor = scaled[0], scores.factor * scaled[1]
    elif scores.softcap:
        raise Declined(node, "only scaling may come before the soft cap")
    elif is_op(node, "Tanh"):  # cap * tanh(x) is cap * tanh(cap * x / cap)
        scores.value, scores.softcap = operand(node, 0), scores.factor
    elif is_op(node, "Max") and len(node.inputs) == 2:
        scores.value, floor = _scores_first(both_orders(node))
        if (number(probes, floor) or 0) > _LOWEST_SCORE:
            raise Declined(node, "it clips the scores")
    else:
        scores.value, term = _term(probes, node, scores.factor)
        is_merged = _rank(probes, node.outputs[0]) == 3
        scores.terms.append(replace(term, layout="merged") if is_merged else term)


def _term(probes: Probes, node: ir.Node, factor: float) -> tuple[ir.Value, Term]:
    if is_op(node, "Add"):
        scores, other = _scores_first(both_orders(node))
        return scores, Term(other, factor=factor)
    if is_op(node, "Sub"):
        return operand(node, 0), Term(operand(node, 1), factor=-factor)
    if is_op(node, "Where"):
        choices = operand(node, 1), operand(node, 2)
        scores, fill = _scores_first([choices, choices[::-1]])
        if (hidden := (number(probes, fill) or 0) * factor) > HIDING_BIAS:
            raise Declined(node, "it replaces scores by something that does not hide them")
        term = Term(operand(node, 0), "shows" if scores is choices[0] else "hides", fill=hidden)
        return scores, term
    raise Declined(node, "only scaling, a soft cap, masks and biases may come before Softmax")


def _scores_first(orders: list[tuple[ir.Value, ir.Value]]) -> tuple[ir.Value, ir.Value]:
    return max(orders, key=lambda pair: _comes_from_product(pair[0]))


def _comes_from_product(value: ir.Value) -> bool:
    frontier, seen = [value], {value}
    for value in frontier:
        if (product := producer(value, "MatMul")) and _reads_cache(operand(product, 1)):
            return True
        if node := producer(value, *_ON_SCORES):
            frontier += [v for v in node.inputs if v is not None and v not in seen]
            seen.update(frontier)
    return False


def _reads_cache(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and node.inputs and not value.is_graph_output():
        if is_op(node, "Concat", "TensorScatter"):
            return operand(node, 0).is_graph_input()
        is_swapped = is_op(node, "Mul") and operand(node, 0).const_value is not None
        value = operand(node, 1 if is_swapped else 0)
    return value.is_graph_output()


def _rank(probes: Probes, value: ir.Value) -> int:
    shapes = probes.shapes(value)
    if shapes is None:
        raise Declined(value.producer(), "the shape of its output is not known")
    return len(shapes[0])


def _check_keeps_rows(probes: Probes, reshape: ir.Node) -> None:
    """Only [B,H,rows,columns] and [B*H,rows,columns] may turn into each other."""
    check_regular(probes, reshape.outputs[0])
    for probe in probes.short:
        old, new = (probe[value].shape or () for value in (operand(reshape, 0), *reshape.outputs))
        is_heads = all(
            len(s) == 3 or (len(s) == 4 and s[0] == probe.sizes.batch) for s in (old, new)
        )
        if not is_heads or old[-2:] != new[-2:]:
            raise Declined(reshape, "it does more than merge or split the batch and the heads")


def _without_shift(probes: Probes, logits: ir.Value) -> ir.Value:
    """Softmax does not notice that each row's maximum has been subtracted."""
    while keeps_values(node := logits.producer()) and node:
        logits = operand(node, 0)
    if (shift := producer(logits, "Sub")) and (peak := producer(shift.inputs[1], "ReduceMax")):
        shapes = probes.shapes(peak.outputs[0]) or [()]
        if peak.inputs[0] is shift.inputs[0] and all(shape[-1:] == (1,) for shape in shapes):
            return operand(shift, 0)
    return logits


def _without_sinks(probes: Probes, logits: ir.Value) -> tuple[ir.Value, Array | None]:
    """The scores and the [H] logits, if one fixed logit a head is appended to every row."""
    concat = producer(logits, "Concat")
    if concat is None:
        return logits, None
    extra = operand(concat, len(concat.inputs) - 1)
    arrays = [probe[extra].array for probe in probes.covering([extra])]
    first = arrays[0]
    if (
        len(concat.inputs) != 2
        or attribute(concat, "axis") not in (-1, 3)
        or probes.dependence[extra].form not in STEADY
        or first is None
        or first.shape[3:] != (1,)
        or any(array is None or np.any(array != first[:1, :, :1]) for array in arrays)
    ):
        raise Declined(concat, "it appends something other than one fixed sink a head")
    return operand(concat, 0), first[0, :, 0, 0]


def _weighted_sum(probes: Probes, weights: ir.Value, has_sinks: bool) -> ir.Node:
    """The MatMul with the values, past casts and the guard that turns NaN into zero."""
    while True:
        others = [node for node in readers(weights) if not is_op(node, "IsNaN")]
        if len(others) != 1 or weights.is_graph_output():
            raise Declined(weights.producer(), "the attention weights have other readers")
        (node,) = others
        if is_op(node, "MatMul") and node.inputs[0] is weights and not has_sinks:
            return node
        if has_sinks and _drops_last_column(node):
            has_sinks = False
        elif is_op(node, "Reshape"):
            _check_keeps_rows(probes, node)
        elif not keeps_values(node) and not _is_nan_guard(probes, node, weights):
            raise Declined(node, "it changes the attention weights")
        weights = node.outputs[0]


def _drops_last_column(node: ir.Node) -> bool:
    bounds = [scalar(optional(node, index)) for index in (1, 2, 3)]
    is_dense = optional(node, 4) is None or scalar(optional(node, 4)) == 1
    return is_op(node, "Slice") and bounds in ([0, -1, 3], [0, -1, -1]) and is_dense


def _is_nan_guard(probes: Probes, node: ir.Node, weights: ir.Value) -> bool:
    if not is_op(node, "Where") or node.inputs[2] is not weights:
        return False
    test = producer(node.inputs[0], "IsNaN")
    return test is not None and test.inputs[0] is weights and number(probes, operand(node, 1)) == 0
