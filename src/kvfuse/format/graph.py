"""Small questions about a graph that every matcher asks."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def is_op(node: ir.Node | None, *op_types: str, domain: str = "") -> bool:
    return node is not None and node.domain == domain and node.op_type in op_types


def producer(value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node | None:
    """The node that makes `value`, if it is of one of these types."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types, domain=domain) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the op's schema requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def both_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """A commutative node's operands, each way round."""
    a, b = operand(node, 0), operand(node, 1)
    return [(a, b), (b, a)]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    """What an If runs if its condition holds, and if not."""
    return node.attributes["then_branch"].as_graph(), node.attributes["else_branch"].as_graph()


def is_constant(value: ir.Value | None) -> bool:
    """An initializer that is also a graph input can be overridden, so it is no constant."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value) -> Array:
    assert value.const_value is not None
    return np.asarray(value.const_value.numpy())


def scalar(value: ir.Value | None) -> float | None:
    if value is None or value.const_value is None or not is_constant(value):
        return None
    return float(constant(value).item()) if value.const_value.size == 1 else None


def is_unread(*values: ir.Value) -> bool:
    return not any(value.uses() or value.is_graph_output() for value in values)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else can see it."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def upstream(
    values: Iterable[ir.Value],
    stop: Callable[[ir.Value], bool] = lambda _: False,
    into_branches: bool = False,
) -> list[ir.Value]:
    """`values` and what they are computed from, inputs first, not looking past `stop`."""
    ordered: list[ir.Value] = []
    seen: set[ir.Value] = set()
    stack = [(value, False) for value in values]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            node = value.producer()
            if node is not None and not stop(value):
                stack.extend((source, False) for source in node.inputs if source is not None)
                if into_branches and is_op(node, "If"):
                    stack.extend((v, False) for graph in branches(node) for v in graph.outputs)
    return ordered
