"""Chains of nodes that only move or scale a tensor, judged by what they do to a numbered one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..errors import Declined
from ..graph import FLOAT_TYPES, Array, attribute, both_orders, is_op, operand
from ..probe import Probes

_MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile")


@dataclass(frozen=True)
class Chain:
    source: ir.Value
    nodes: tuple[ir.Node, ...]  # from the source on
    factor: float


def moves(node: ir.Node | None) -> bool:
    """Whether a node only rearranges its first input, or changes its floating-point type."""
    if node is not None and is_op(node, "Cast"):
        return attribute(node, "to") in FLOAT_TYPES
    return is_op(node, *_MOVES)


def scaling(probes: Probes, node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """The tensor that a node multiplies by a fixed number, and the number."""
    if node is None or not is_op(node, "Mul", "Div"):
        return None
    for value, other in both_orders(node)[: 2 if node.op_type == "Mul" else 1]:
        number = None if probes.is_activation(other) else probes.fixed(other)
        if number is not None and number.size == 1 and (factor := float(number.item())):
            return value, factor if node.op_type == "Mul" else 1 / factor
    return None


def trace_back(probes: Probes, value: ir.Value) -> Chain:
    """The longest chain that ends in `value`."""
    nodes: list[ir.Node] = []
    factor = 1.0
    while (node := value.producer()) is not None:
        if moves(node):
            nodes.append(node)
            value = operand(node, 0)
        elif scaled := scaling(probes, node):
            nodes.append(node)
            value, factor = scaled[0], factor * scaled[1]
        else:
            break
    return Chain(value, tuple(reversed(nodes)), factor)


def rearranges_as(probes: Probes, chain: Chain, expected: Callable[[Array], Array]) -> bool:
    """Whether the chain puts every element where `expected` does, on every short probe."""
    for probe in probes.short:
        shape = probe[chain.source].shape
        if shape is None:
            raise Declined(chain.source.producer(), "the shape of its output is not known")
        numbered = array = np.arange(np.prod(shape)).reshape(shape)
        for node in chain.nodes:
            if is_op(node, *_MOVES):
                moved = probe.run(node.outputs[0], {operand(node, 0): array})
                if moved is None:
                    raise Declined(node, "it cannot be evaluated on a probe")
                array = moved
        if not np.array_equal(array, expected(numbered)):
            return False
    return True
