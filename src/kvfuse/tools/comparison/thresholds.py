"""The lengths at which a graph may start to behave differently.

It shares nothing with the passes, so that what they overlook is still found here. Each position,
length or size is followed as a curve over the model's length, through arithmetic with constants.
A threshold is where two curves meet in a comparison, or where a table changes or ends. One too
many only costs a step.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from ...format.graph import Array, attribute, branches, is_op, optional

LONGEST = 2**20  # larger constants stand for infinity

_LENGTHS = np.unique(np.r_[0, np.geomspace(1, LONGEST, 512).round()])
_MOST_CURVES = 8  # of one value; a constant with more elements is a table
_MOST_CHANGES = 4  # from each end of a table
_POSITIONAL = ("mask", "position_ids", "cache_position", "seqlens_k", "seq_len", "length")
_MOVES = (
    *("Identity", "Cast", "CastLike", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Expand"),
    *("Transpose", "Tile", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin", "Floor", "Ceil"),
)
_LOOKUPS = ("Gather", "GatherElements", "GatherND", "Slice")
_TURNS = (
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    *("Min", "Max", "Clip", "Div", "Mod"),
)
_UNARY: dict[str, Callable[[Array], Array]] = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Reciprocal": np.reciprocal,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Min": np.minimum,
    "Max": np.maximum,
}

# Curves are [alternatives, lengths], or [elements, 1] for a constant; a list holds tables.
_Known = Array | list[ir.TensorProtocol]


def thresholds(model: ir.Model) -> list[int]:
    """In rising order."""
    search = _Search(model)
    with np.errstate(all="ignore"):
        search.visit(model.graph)
    return sorted(length for length in search.found if 1 < length < LONGEST)


def rotary_rows(model: ir.Model) -> int | None:
    """The positions that RotaryEmbedding's tables have: older ORTs read past them unchecked."""
    nodes = (node for node in model.graph if node.op_type == "RotaryEmbedding")
    tables = (node.inputs[2] for node in nodes)
    shapes = (table.const_value.shape for table in tables if table and table.const_value)
    return min((shape.numpy()[0] for shape in shapes if len(shape) == 2), default=None)


class _Search:
    def __init__(self, model: ir.Model) -> None:
        self.found: set[int] = set()
        self._tables: set[int] = set()
        self._known: dict[ir.Value | None, _Known] = {
            value: _LENGTHS[None]
            for value in model.graph.inputs
            if (value.name or "").endswith(_POSITIONAL)
        }

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._known[value] = _constant(value.const_value)
        for node in graph:
            if is_op(node, "If"):
                self._visit_if(node)
                continue
            self._note(node)
            if (result := self._result(node)) is not None:
                self._known[node.outputs[0]] = result

    def _visit_if(self, node: ir.Node) -> None:
        for branch in branches(node):
            self.visit(branch)
        for value, *choices in zip(node.outputs, *(b.outputs for b in branches(node)), strict=True):
            if (either := self._any_of(choices)) is not None:
                self._known[value] = either

    def _curves(self, values: Sequence[ir.Value | None]) -> list[Array]:
        known = map(self._known.get, values)
        return [each for each in known if isinstance(each, np.ndarray)]

    def _tables_in(self, values: Sequence[ir.Value | None]) -> list[ir.TensorProtocol]:
        known = map(self._known.get, values)
        return [table for each in known if isinstance(each, list) for table in each]

    def _any_of(self, values: Sequence[ir.Value | None]) -> _Known | None:
        curves = self._curves(values)
        return self._tables_in(values) or (_gathered(curves) if curves else None)

    def _note(self, node: ir.Node) -> None:
        for name, setting in node.attributes.items():
            if ("window" in name or name == "switch_above") and isinstance(setting.value, int):
                self.found.add(setting.value)
        first, rest = self._curves(node.inputs[:1]), self._curves(node.inputs[1:])
        if node.op_type in _TURNS and first:
            self.found.update(at for other in rest for at in _meetings(first[0], other))
        elif node.op_type in ("Slice", "Trilu") and rest and not _varies(rest[0]):
            # Keeping the last so many, or a band of a matrix.
            sizes = -rest[0] if node.op_type == "Slice" else np.abs(rest[0])
            self.found.update(map(int, sizes.ravel()))
        if node.op_type in _LOOKUPS and (indices := list(filter(_varies, rest))):
            for table in self._tables_in(node.inputs[:1]):
                self._note_table(table, indices)
        elif node.op_type in ("GroupQueryAttention", "RotaryEmbedding", "RotaryLookup"):
            for table in self._tables_in(node.inputs[1:9]):
                self._note_table(table, [_LENGTHS[None]])

    def _note_table(self, table: ir.TensorProtocol, indices: list[Array]) -> None:
        if id(table) not in self._tables:
            self._tables.add(id(table))
            rows = np.array(_changes(table), np.float64)[:, None]
            self.found.update(at for index in indices for at in _meetings(index, rows))

    def _result(self, node: ir.Node) -> _Known | None:
        kind, curves = node.op_type, self._curves(node.inputs)
        if kind == "Constant":
            (setting,) = node.attributes.values()
            is_number = setting.name.startswith(("value_int", "value_float"))
            tensor = ir.tensor(setting.value) if is_number else attribute(node, "value")
            return None if tensor is None else _constant(tensor)
        if kind in ("Shape", "Size", "Range"):
            # A Range keeps the constants that it starts from, such as the length less a window.
            return _gathered([_LENGTHS[None], *filter(_varies, curves[: 2 * (kind == "Range")])])
        if kind == "ConstantOfShape":
            return _constant(attribute(node, "value") or ir.tensor([0.0]))
        if kind in _LOOKUPS and self._tables_in(node.inputs[:1]):
            indices = self._curves(node.inputs[1:])
            is_fixed = len(indices) == len(node.inputs) - 1 and not any(map(_varies, indices))
            return self._known[node.inputs[0]] if is_fixed else None
        if kind in (*_MOVES, *_LOOKUPS, "Clip", "Round"):
            return self._known.get(optional(node, 0))
        if kind in ("Where", "Concat"):
            return self._any_of(node.inputs[kind == "Where" :])
        if not curves or len(curves) < len(node.inputs):
            return None
        if kind in _UNARY:
            return _UNARY[kind](curves[0])
        if kind in _BINARY:
            origin = int(kind in ("Mul", "Div", "Pow"))
            return reduce(lambda a, b: _gathered(_pairs(_BINARY[kind], a, b, origin)), curves)
        return None


def _constant(tensor: ir.TensorProtocol) -> _Known:
    if tensor.size > _MOST_CURVES:
        return [tensor]
    if tensor.dtype == ir.DataType.STRING or not tensor.size:
        return []
    return np.asarray(tensor.numpy()).astype(np.float64).reshape(-1, 1)


def _varies(curves: Array) -> bool:
    return bool(curves.shape[1] > 1)


def _gathered(curves: Sequence[Array]) -> Array:
    """Those that vary go first, as only so many are kept."""
    width = max(each.shape[1] for each in curves)
    rows = (np.resize(row, width) for each in sorted(curves, key=_varies)[::-1] for row in each)
    distinct = list({row.tobytes(): row for row in rows}.values())
    return np.array(distinct[:_MOST_CURVES])


def _pairs(function: Callable[[Any, Any], Array], a: Array, b: Array, origin: int) -> list[Array]:
    """Two operands that vary may do so apart, as keys and queries do: each is held in turn."""
    held = [(a, b)]
    if _varies(a) and _varies(b):
        held = [(a, b[:, origin, None]), (a[:, origin, None], b)]
    results = (function(x[:, None], y[None]) for x, y in held)
    return [result.reshape(-1, result.shape[-1]) for result in results]


def _meetings(a: Array, b: Array) -> Iterator[int]:
    """The lengths at which a curve of `a` first passes one of `b`."""
    for margins in _pairs(np.subtract, a, b, 0):
        for margin in margins if _varies(margins) else ():
            passes = (margin[:-1] * margin[1:] <= 0) & (margin[:-1] != 0)
            for index in np.flatnonzero(passes & np.isfinite(np.diff(margin)))[:1]:
                share = margin[index] / (margin[index] - margin[index + 1])
                yield round(_LENGTHS[index] + share * (_LENGTHS[index + 1] - _LENGTHS[index]))


def _changes(table: ir.TensorProtocol) -> list[int]:
    """A table's number of rows, and where they start or stop changing."""
    array = np.asarray(table.numpy()).squeeze()
    rows = array.reshape(len(array), -1)
    is_changing = np.r_[False, (rows[1:] != rows[:-1]).any(axis=1)]
    turns = np.flatnonzero(is_changing[1:] != is_changing[:-1]) + 1
    return [len(rows), max(array.shape), *turns[:_MOST_CHANGES], *turns[-_MOST_CHANGES:]]
