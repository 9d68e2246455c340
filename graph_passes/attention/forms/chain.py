"""Chains of nodes that only move or scale a tensor, judged by what they do to a numbered one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import FLOAT_TYPES, Array, attribute, both_orders, is_op, operand, optional
from ...probes.dependence import MOVES
from ...probes.probe import Probe, Probes


@dataclass(frozen=True)
class Chain:
    source: ir.Value
    nodes: tuple[ir.Node, ...]  # from the source on
    factor: float


def keeps_values(node: ir.Node | None) -> bool:
    """Whether a node's output is its first input, perhaps in another floating-point type."""
    if node is not None and is_op(node, "Cast"):
        return attribute(node, "to") in FLOAT_TYPES
    if node is not None and is_op(node, "Dropout"):
        return optional(node, 2) is None
    return is_op(node, "Identity")


def moves(node: ir.Node | None) -> bool:
    """Whether a node at most rearranges its first input."""
    return keeps_values(node) or is_op(node, *MOVES)


def number(probes: Probes, value: ir.Value) -> float | None:
    """The one number that a value holds on every step."""
    fact = probes.short[0][value]
    is_single = fact.array is not None and fact.array.size == 1
    array = probes.fixed(value) if is_single else None
    return None if array is None else float(array.item())


def scaling(probes: Probes, node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The tensor that a node multiplies by a fixed number, and the number."""
    if node is None or not is_op(node, "Mul", "Div"):
        return None
    for value, other in both_orders(node)[: 2 if node.op_type == "Mul" else 1]:
        if factor := number(probes, other):
            return value, factor if node.op_type == "Mul" else 1 / factor
    return None


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a value's contents."""
    return [node for node in value.consumers() if not is_op(node, "Shape")]


def trace_back(probes: Probes, value: ir.Value) -> Chain:
    """The longest chain that ends in `value`."""
    nodes: list[ir.Node] = []
    factor = 1.0
    while (node := value.producer()) is not None:
        if moves(node):
            value = operand(node, 0)
        elif scaled := scaling(probes, node):
            value, factor = scaled[0], factor * scaled[1]
        else:
            break
        nodes.append(node)
    return Chain(value, tuple(reversed(nodes)), factor)


def check_regular(probes: Probes, value: ir.Value) -> None:
    if not probes.is_regular(value):
        cause = probes.dependence[value].cause
        raise Declined(cause, "it may give another shape on some other step")


def numbered(probe: Probe, value: ir.Value) -> Array:
    """1, 2, 3, ... in the value's shape."""
    shape = probe[value].shape
    if shape is None:
        raise Declined(value.producer(), "the shape of its output is not known")
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


def moved(probe: Probe, node: ir.Node, array: Array) -> Array:
    """Where a node of a chain puts the elements of `array`."""
    if not is_op(node, *MOVES):
        return array
    check_regular(probe.probes, node.outputs[0])
    result = probe.run(node.outputs[0], {operand(node, 0): array})
    if result is None:
        raise Declined(node, "it cannot be evaluated on a probe")
    return result


def rearranges_as(probes: Probes, chain: Chain, expected: Callable[[Array], Array]) -> bool:
    """Whether the chain puts every element where `expected` does, on every short probe."""
    for probe in probes.short:
        start = array = numbered(probe, chain.source)
        for node in chain.nodes:
            array = moved(probe, node, array)
        if not np.array_equal(array, expected(start)):
            return False
    return True
