"""Made-up inputs for one step of a decoder, fitted to what its graph declares."""

from dataclasses import dataclass
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format.graph import (
    FLOAT_TYPES,
    Array,
    attribute,
    is_op,
    optional,
    producer,
    scalar,
    upstream,
)
from ...format.names import CACHE_POSITION, MASK, POSITIONS, TOKENS, role
from .evaluate import Fact

# The inputs of each op that hold a past.
PAST_INPUTS = {
    "Concat": (0, 1),
    "TensorScatter": (0,),
    "GroupQueryAttention": (3, 4),
    "Attention": (4, 5),
    "MultiHeadAttention": (6, 7),
}
_SPARE_SLOTS = 2
_LEAST_FREE_SIZE = 19
_END = 2**31 - 1


class Sizes(NamedTuple):
    batch: int
    tokens: int
    past: int


def is_past(value: ir.Value | None) -> bool:
    return value is not None and value.is_graph_input() and _rank(value) == 4


def kept_tokens(node: ir.Node) -> int | None:
    """N, if the node is cache[:, :, -N:]."""
    if not is_op(node, "Slice") or (optional(node, 4) and scalar(optional(node, 4)) != 1):
        return None
    start, end, axis = (scalar(optional(node, index)) for index in (1, 2, 3))
    return -int(start) if start and start < 0 and (end or 0) >= _END and axis in (2, -2) else None


@dataclass(frozen=True)
class Interface:
    """A graph's inputs, by what they are for."""

    inputs: tuple[ir.Value, ...]
    pasts: dict[ir.Value, int | None]  # with the most tokens that each keeps, if it evicts
    write_indices: ir.Value | None  # of a cache that never grows
    counters: frozenset[ir.Value]  # the inputs that those are computed from
    present_lengths: frozenset[str]  # the symbols that the outputs declare for their third axis

    @classmethod
    def of(cls, graph: ir.Graph) -> "Interface":
        pasts: dict[ir.Value, int | None] = {}
        starts = None
        for value in filter(is_past, graph.inputs):
            for node, index in value.uses():
                if index not in PAST_INPUTS.get(node.op_type, ()):
                    continue
                if is_op(node, "Concat") and attribute(node, "axis") not in (2, -2):
                    continue
                cuts = [n for n in node.outputs[0].consumers() if n.outputs[0].is_graph_output()]
                pasts[value] = next(filter(None, map(kept_tokens, cuts)), None)
                if starts is None and is_op(node, "TensorScatter"):
                    starts = optional(node, 2)
        behind = upstream(filter(None, [starts]), lambda v: producer(v, "Shape") is not None)
        counters = frozenset(v for v in behind if v.is_graph_input() and _rank(v) in (0, 1))
        lengths = frozenset(filter(None, (_symbol(v, 2) for v in graph.outputs if _rank(v) == 4)))
        return cls(tuple(graph.inputs), pasts, starts, counters, lengths)

    def named(self, name: str, rank: int) -> ir.Value | None:
        return next((v for v in self.inputs if role(v) == name and _rank(v) == rank), None)

    @property
    def mask(self) -> ir.Value | None:
        return self.named(MASK, 2)

    @property
    def length_mask(self) -> ir.Value | None:
        """The mask, read or not, if the graph declares that it is as wide as a present is long."""
        mask = self.mask
        return mask if mask is not None and _symbol(mask, 1) in self.present_lengths else None

    @property
    def tokens(self) -> ir.Value | None:
        """The ids or the embeddings."""
        return self.named(TOKENS[0], 2) or self.named(TOKENS[1], 3)

    @property
    def declared_past(self) -> int | None:
        return next(filter(None, (fixed_size(past, 2) for past in self.pasts)), None)

    def fit(self, sizes: Sizes) -> Sizes:
        """Keeps to a batch, a token count or a cache length that the export has fixed."""
        others = (v for v in self.inputs if _rank(v) in (3, 4) and v not in self.pasts)
        batch, tokens, past = sizes
        if (first := self.tokens or next(others, None)) is not None:
            batch = fixed_size(first, 0) or batch
            tokens = fixed_size(first, 2 if _rank(first) == 4 else 1) or tokens
        if (length := self.declared_past) is None:
            return Sizes(batch, tokens, past)
        if self.write_indices is None:
            return Sizes(batch, tokens, length)
        return Sizes(batch, min(tokens, length), min(past, max(length - tokens, 0)))


class Step:
    """`mask` [B,columns] is the padding; `slots` and `positions` [B,S] are the new tokens'."""

    def __init__(self, interface: Interface, sizes: Sizes, in_order: bool, lead: int = 0) -> None:
        self._interface = interface
        self.sizes = batch, tokens, past = sizes
        self.columns = past + tokens
        starts = np.full(batch, past)
        if interface.write_indices is not None:
            self.columns = interface.declared_past or self.columns + _SPARE_SLOTS
            if not in_order and any(_is_per_row(v, batch) for v in interface.counters):
                starts = np.maximum(starts - np.arange(batch), 0)
        random = np.random.default_rng(sizes)
        self.mask = np.ones((batch, self.columns), dtype=np.int64)
        if interface.mask is not None and not in_order:
            _pad(self.mask, random)
        self.slots = starts[:, None] + np.arange(tokens)
        # Only a `lead` puts positions past the slots: some exports cut their tables to the length.
        lag = 0 if in_order else random.integers(1, 5, self.slots.shape)
        self.positions = np.maximum(self.slots - lag, 0) + lead
        if (given := interface.named(POSITIONS, 2)) is not None and fixed_size(given, 0) == 1:
            self.positions = self.positions[:1]
        # A LoRA's rank. It differs between probes, so that nothing takes it for fixed.
        self._free = _LEAST_FREE_SIZE + sum(sizes) % 7
        self._symbols: dict[str, int] = {}
        if (ids := interface.tokens) is not None and ids.shape is not None:
            for size, count in zip(ids.shape, (batch, tokens), strict=False):
                if not isinstance(size, int) and size.value:
                    self._symbols[size.value] = count

    def inputs(self, shift: int = 0) -> dict[ir.Value, Fact]:
        return {value: self._input(value, shift) for value in self._interface.inputs}

    def declared(self, value: ir.Value, guesses: tuple[int | None, ...] = ()) -> Fact:
        """The type and the shape that the graph states for a value."""
        if value.shape is None:
            return Fact(value.dtype)
        dims = [
            fixed_size(value, axis) or (self._symbols.get(str(size)) if guess is None else guess)
            for (axis, size), guess in zip(
                enumerate(value.shape), chain(guesses, repeat(None)), strict=False
            )
        ]
        known = tuple(size for size in dims if size is not None)
        return Fact(value.dtype, known if len(known) == len(dims) else None)

    def fitted(self, node: ir.Node, inputs: list[Fact | None]) -> list[Fact | None]:
        """A free size that meets another in a product or a sum can only be that one."""
        if not is_op(node, "MatMul", "Add"):
            return inputs
        axes = (-1, -2 if node.op_type == "MatMul" else -1)
        shapes = [list(fact.shape or ()) if fact else [] for fact in inputs]
        if len(shapes) != len(axes) or min(map(len, shapes)) < 2:
            return inputs
        sizes = [shape[axis] for shape, axis in zip(shapes, axes, strict=True)]
        if sizes.count(self._free) != 1 or 1 in sizes:
            return inputs
        side, fitted = sizes.index(self._free), list(inputs)
        shapes[side][axes[side]] = sizes[1 - side]
        if (fact := inputs[side]) and not fact.is_known:
            fitted[side] = Fact(fact.dtype, tuple(shapes[side]))
        return fitted

    def _input(self, value: ir.Value, shift: int) -> Fact:
        batch, tokens, past = self.sizes
        interface = self._interface
        array = {
            (MASK, 2): self.mask,
            (POSITIONS, 2): self.positions,
            (CACHE_POSITION, 1): self.slots[0],
        }.get((role(value), _rank(value)))
        if array is None and value in interface.counters:
            starts = self.slots[:, 0] + shift
            array = starts if _is_per_row(value, batch) else starts[:1].reshape([1] * _rank(value))
        if array is not None and value.dtype is not None:
            return Fact.of(array.astype(value.dtype.numpy()))
        if interface.tokens not in (None, value) and is_weight(value):
            symbols = (_symbol(value, axis) for axis in range(_rank(value)))
            return self.declared(value, tuple(self._symbols.get(s, self._free) for s in symbols))
        if value is interface.named(POSITIONS, 3):
            return self.declared(value, (None, batch, tokens))
        if value not in interface.pasts:
            sizes = (batch, None, tokens, self.columns) if _rank(value) == 4 else (batch, tokens)
            return self.declared(value, sizes)
        length = past if interface.write_indices is None else self.columns
        return self.declared(value, (batch, None, min(length, interface.pasts[value] or length)))


def _rank(value: ir.Value) -> int:
    return -1 if value.shape is None else len(value.shape)


def fixed_size(value: ir.Value, axis: int) -> int | None:
    """An axis's fixed size. Some exporters write it as a symbol that is all digits."""
    size = str(value.shape[axis]) if value.shape else ""
    return int(size) if size.isdecimal() else None


def _symbol(value: ir.Value, axis: int) -> str:
    """The name of an axis whose size is not fixed, if it has one."""
    size = value.shape[axis] if value.shape else 0
    return "" if isinstance(size, int) or str(size).isdecimal() else size.value or ""


def is_weight(value: ir.Value) -> bool:
    """Whether an input is a matrix of floats, or is what some product multiplies by."""
    is_factor = any(index and "MatMul" in node.op_type for node, index in value.uses())
    return (is_factor and _rank(value) < 4) or (_rank(value) == 2 and value.dtype in FLOAT_TYPES)


def _is_per_row(value: ir.Value, batch: int) -> bool:
    is_vector = _rank(value) == 1 and role(value) != CACHE_POSITION
    return is_vector and fixed_size(value, 0) in (None, batch)


def _pad(mask: Array, random: np.random.Generator) -> None:
    """Rows with holes, left padding, right padding and none; a lone row gets the holes."""
    total = mask.shape[1]
    mask[0, 1:-1] = random.integers(0, 2, max(total - 2, 0))
    mask[0, min(2, total - 1)] = total < 4
    mask[1:2, :2] = 0
    mask[2:3, -2:] = 0
