"""The state that passes share, and the only code that adds nodes to the graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from ..format.errors import Declined
from ..format.graph import Array
from ..format.nodes import Inputs, listed, make_node
from ..format.ops import Op, Setting
from .probes.probe import Probes
from .report import Refusal, Report


class Editor:
    """Passes add nodes and redirect uses; `tidy` then drops whatever is no longer read."""

    def __init__(self, model: ir.Model, report: Report) -> None:
        self.model = model
        self.graph = model.graph
        self.report = report
        self.probes = Probes(model)
        self._counter = itertools.count()
        self._taken = set(ir.convenience.create_value_mapping(self.graph))

    def nodes(self, op: Op) -> Iterator[ir.Node]:
        return (node for node in list(self.graph) if op.matches(node))

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return value.dtype or self.probes.short[0][value].dtype

    def decline(self, subject: ir.Node, refusal: Declined) -> None:
        entry = Refusal.of(refusal.node or subject, refusal.reason)
        if entry not in self.report.declined:
            self.report.declined.append(entry)

    def initializer(self, hint: str, tensor: ir.TensorProtocol | Array) -> ir.Value:
        if not isinstance(tensor, ir.TensorProtocol):
            tensor = ir.Tensor(tensor)
        tensor.name = self._name(hint)
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def standard(
        self, op_type: str, dtype: ir.DataType | None, *inputs: ir.Value, **attributes: Any
    ) -> ir.Value:
        """Adds an ordinary ONNX node with one output."""
        return self._add(ir.node(op_type, inputs, attributes), [op_type], [dtype])[0]

    def copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], dtype: ir.DataType | None = None
    ) -> ir.Value:
        """Adds a node like `node`, but with other inputs and only its first output."""
        twin = ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()))
        return self._add(twin, [node.op_type], [dtype or self.dtype(node.outputs[0])])[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self.dtype(value) == dtype:
            return value
        return self.standard("Cast", dtype, value, to=dtype)

    def fused(
        self, op: Op, inputs: Inputs, types: Sequence[ir.DataType | None], **settings: Setting
    ) -> Sequence[ir.Value]:
        """Adds a kvfuse node, whose outputs have the given types."""
        for given in inputs.values():
            for value in listed(given):
                if value is not None and (dtype := self.dtype(value)) is not None:
                    value.dtype = dtype
        node = make_node(op, inputs, [ir.val(None, dtype) for dtype in types], **settings)
        return self._add(node, op.outputs[: len(types)], types)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Makes `new`, which equals `old`, take its place and its name."""
        self.probes.alias(new, old)
        new.shape = old.shape or new.shape
        old.name, new.name = new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def substitute(self, old: ir.Value, equal: ir.Value) -> None:
        """Makes the readers of `old` read an existing value, unless both have names to keep."""
        if equal.dtype is None and old.dtype is not None:
            equal.dtype = old.dtype
        if not old.is_graph_output():
            old.replace_all_uses_with(equal)
        elif equal.producer() is not None and not equal.is_graph_output():
            self.replace(old, equal)

    def tidy(self) -> None:
        self.graph.sort()
        common.RemoveUnusedNodesPass()(self.model)

    def _add(
        self, node: ir.Node, hints: Sequence[str], types: Sequence[ir.DataType | None]
    ) -> Sequence[ir.Value]:
        node.name = self._name(node.op_type)
        for output, hint, dtype in zip(node.outputs, hints, types, strict=True):
            output.name = self._name(hint)
            if dtype is not None:
                output.dtype = dtype
        self.graph.append(node)
        return node.outputs

    def _name(self, hint: str) -> str:
        names = (f"kvfuse/{hint}_{index}" for index in self._counter)
        return next(name for name in names if name not in self._taken)
