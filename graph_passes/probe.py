"""Probes: small made-up steps on which a subgraph shows what it computes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .errors import Declined
from .evaluate import Evaluator, Fact, Shape
from .graph import Array, constant, is_constant, producer, upstream

MASK, POSITIONS = "attention_mask", "position_ids"

_LARGEST_CONSTANT = 4096  # elements; anything larger is a weight
_LONGEST_PROBE = 2**21
_UNREACHABLE_LENGTH = 2**31 - 1


class Sizes(NamedTuple):
    batch: int
    tokens: int
    past: int


_SHORT_STEPS = (Sizes(4, 3, 10), Sizes(5, 1, 7), Sizes(3, 6, 0))


class Probe:
    """One step. Masks, positions and shape arithmetic have values; activations only shapes."""

    def __init__(
        self, graph: ir.Graph, evaluator: Evaluator, sizes: Sizes, in_order: bool = False
    ) -> None:
        self._evaluator = evaluator
        self.sizes = sizes = _fit(sizes, graph)
        self.total = sizes.past + sizes.tokens
        random = np.random.default_rng(sizes)
        self.mask = _padded_mask(random, sizes.batch, self.total)
        self.slots = np.tile(np.arange(sizes.past, self.total), (sizes.batch, 1))
        self.positions = self.slots + random.integers(0, 1 if in_order else 5, self.slots.shape)
        self._facts = {value: self._input(value) for value in graph.inputs}

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._facts:
            self._evaluate(value, self._facts)
        return self._facts[value]

    def run(self, output: ir.Value, given: Mapping[ir.Value, Array]) -> Array | None:
        """`output`, computed from values supplied for some activations before it."""
        facts = {value: Fact.of(array) for value, array in given.items()}

        def is_boundary(value: ir.Value) -> bool:
            return value in given or self[value].array is not None

        for value in upstream([output], is_boundary):
            if value not in given and (is_boundary(value) or value.producer() is None):
                facts[value] = self[value]
        self._evaluate(output, facts)
        return facts[output].array

    def _evaluate(self, output: ir.Value, facts: dict[ir.Value, Fact]) -> None:
        for value in upstream([output], facts.__contains__):
            if value in facts:
                continue
            node = value.producer()
            if node is None:
                facts[value] = _initializer(value)
                continue
            inputs = [None if source is None else facts[source] for source in node.inputs]
            for result, fact in zip(node.outputs, self._evaluator(node, inputs), strict=True):
                facts[result] = fact if fact.dtype is not None else Fact(result.dtype)

    def _input(self, value: ir.Value) -> Fact:
        if value.dtype is None or value.shape is None:
            return Fact(value.dtype)
        if value.name in (MASK, POSITIONS) and len(value.shape) == 2:
            array = self.mask if value.name == MASK else self.positions
            return Fact.of(array.astype(value.dtype.numpy()))
        batch, tokens, past = self.sizes
        guesses = (batch, None, past, None) if len(value.shape) == 4 else (batch, tokens)
        dims = [
            size if isinstance(size, int) else guesses[axis] if axis < len(guesses) else None
            for axis, size in enumerate(value.shape)
        ]
        known = tuple(size for size in dims if size is not None)
        return Fact(value.dtype, known if len(known) == len(dims) else None)


class Probes:
    """The short probes, which every value is run on, and longer ones where constants call for them."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._evaluator = Evaluator(model.opset_imports.get("", 21))
        self.short = [Probe(self._graph, self._evaluator, sizes) for sizes in _SHORT_STEPS]
        self._long: dict[int, Probe] = {}
        self._in_order: dict[int, Probe] = {}

    def at_position(self, position: int) -> Probe:
        """One token whose position is its slot."""
        if position not in self._in_order:
            sizes = Sizes(1, 1, position)
            self._in_order[position] = Probe(self._graph, self._evaluator, sizes, in_order=True)
        return self._in_order[position]

    def shapes(self, value: ir.Value) -> list[Shape] | None:
        """A value's shape on each short probe."""
        shapes = [shape for probe in self.short if (shape := probe[value].shape) is not None]
        return shapes if len(shapes) == len(self.short) else None

    def width(self, value: ir.Value) -> int | None:
        """The size of the last axis, if it never changes."""
        if value.shape and isinstance(declared := value.shape[-1], int):
            return declared
        widths = {shape[-1] if shape else None for shape in self.shapes(value) or []}
        return widths.pop() if len(widths) == 1 else None

    def fixed(self, value: ir.Value) -> Array | None:
        """A value's contents, if they are the same on every short probe."""
        first, *others = (probe[value].array for probe in self.short)
        same = all(other is not None and np.array_equal(first, other) for other in others)  # type: ignore[arg-type]
        return first if same else None

    def is_activation(self, value: ir.Value) -> bool:
        return self.short[0][value].array is None and not is_constant(value)

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Records that a new value equals one that the probes know."""
        for probe in self.short:
            probe._facts[new] = probe[old]

    def covering(self, values: Iterable[ir.Value], also: Iterable[int] = ()) -> list[Probe]:
        """The short probes, and one past every constant that `values` could compare a length to."""
        thresholds = set(also)
        for value in upstream(values, lambda v: producer(v, "Shape") is not None):
            array = self.fixed(value)
            if array is None or array.dtype == np.bool_:
                continue
            largest = float(np.abs(array.astype(np.float64)).max(initial=0))
            if max(sizes.past for sizes in _SHORT_STEPS) < largest <= _LONGEST_PROBE:
                thresholds.add(int(largest))
            elif array.dtype.kind in "iu" and _LONGEST_PROBE < largest < _UNREACHABLE_LENGTH:
                reader = value.consumers()[0]
                raise Declined(reader, f"the constant {largest:.0f} is beyond the longest probe")
        for length in thresholds - self._long.keys():
            self._long[length] = Probe(self._graph, self._evaluator, Sizes(2, 3, length + 2))
        return [*self.short, *(self._long[length] for length in sorted(thresholds))]


def _fit(sizes: Sizes, graph: ir.Graph) -> Sizes:
    """Keeps to a batch or a token count that the export has fixed."""
    for value in graph.inputs:
        if value.name == "input_ids" and value.shape is not None and len(value.shape) == 2:
            batch, tokens = value.shape
            return Sizes(
                batch if isinstance(batch, int) else sizes.batch,
                tokens if isinstance(tokens, int) else sizes.tokens,
                sizes.past,
            )
    return sizes


def _padded_mask(random: np.random.Generator, batch: int, total: int) -> Array:
    """Rows with holes, left padding, right padding and none; a lone row gets the holes."""
    mask = np.ones((batch, total), dtype=np.int64)
    mask[0, 1:-1] = random.integers(0, 2, max(total - 2, 0))
    mask[0, min(2, total - 1)] = total < 4
    mask[1:2, :2] = 0
    mask[2:3, -2:] = 0
    return mask


def _initializer(value: ir.Value) -> Fact:
    tensor = value.const_value
    if tensor is None or not is_constant(value):
        return Fact(value.dtype)
    if tensor.size <= _LARGEST_CONSTANT and tensor.dtype != ir.DataType.STRING:
        return Fact(tensor.dtype, tensor.shape.numpy(), constant(value))
    return Fact(tensor.dtype, tensor.shape.numpy())
