"""Probes: small made-up steps on which a subgraph shows what it computes."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import Array, branches, is_constant, is_op, operand, producer, upstream
from .dependence import Dependence, Dependences, Form
from .evaluate import Evaluator, Fact, Shape, is_repeatable, operation
from .made_up_steps import Interface, Sizes, Step

Found = TypeVar("Found")

_LONGEST_PROBE = 2**21
_UNREACHABLE_LENGTH = 2**31 - 1
_SHORT_STEPS = (Sizes(4, 3, 10), Sizes(5, 1, 7), Sizes(3, 6, 0))
_SMALLEST_STEPS = (Sizes(1, 1, 0), Sizes(2, 1, 0), Sizes(1, 2, 0), Sizes(1, 1, 1))
_PAST_A_CONSTANT = 6  # far enough for the positions, which lag behind the slots, to pass it too


class Probe:
    """One step. Masks, positions and shape arithmetic have values; activations only shapes."""

    def __init__(self, probes: "Probes", sizes: Sizes, in_order: bool, lead: int = 0) -> None:
        self.probes = probes
        self.step = step = Step(probes.interface, sizes, in_order, lead)
        self.sizes = step.sizes
        self._facts = step.inputs()
        if (starts := probes.interface.write_indices) is not None:
            # The graph may derive them from an input that counts something else, such as totals.
            if (found := self[starts].array) is not None and found.size == self.sizes.batch:
                self._facts = step.inputs(shift=int(step.slots[0, 0] - found.flat[0]))
            if (found := self[starts].array) is not None and found.size == self.sizes.batch:
                step.slots = found.reshape(-1, 1) + np.arange(self.sizes.tokens)

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._facts:
            for needed in upstream([value], self._facts.__contains__):
                if needed not in self._facts:
                    self._learn(needed)
        return self._facts[value]

    def run(self, output: ir.Value, given: Mapping[ir.Value, Array]) -> Array | None:
        """`output`, computed from values supplied for some activations before it."""
        facts = {value: Fact.of(array) for value, array in given.items()}

        def is_boundary(value: ir.Value) -> bool:
            return value in given or self[value].is_known or value.producer() is None

        for value in upstream([output], is_boundary):
            node = value.producer()
            if value not in facts and (node is None or is_boundary(value)):
                facts[value] = self[value]
            elif value not in facts and node is not None:
                inputs = [None if v is None else facts[v] for v in node.inputs]
                facts.update(zip(node.outputs, self.probes.apply(node, inputs), strict=True))
        return facts[output].array

    def _learn(self, value: ir.Value) -> None:
        node = value.producer()
        if node is None:
            self._facts[value] = self.probes.initializer(value)
            return
        inputs = self.step.fitted(
            node, [None if v is None else self._facts[v] for v in node.inputs]
        )
        if is_op(node, "If") and (condition := self[operand(node, 0)].array) is not None:
            branch = branches(node)[0 if condition.all() else 1]
            facts = [self[output] for output in branch.outputs]
        else:
            has_table = any(fact and fact.load for fact in inputs)
            facts = self.probes.evaluate(node, inputs, has_table and self.probes.is_static(value))
        for result, fact in zip(node.outputs, facts, strict=True):
            self._facts[result] = self.step.declared(result) if fact.dtype is None else fact


class Probes:
    """The short probes, which every value is run on, and longer ones that constants call for."""

    def __init__(self, model: ir.Model, only_prompts: bool = False) -> None:
        self.graph, self._only_prompts = model.graph, only_prompts
        self.evaluate = Evaluator(model.opset_imports.get("", 21))
        self.apply = self.evaluate.apply
        self._initializers: dict[ir.Value, Fact] = {}
        self._static: dict[ir.Value, bool] = {}
        self._start(Interface.of(self.graph))

    def _start(self, interface: Interface) -> None:
        self.interface = interface
        self._made: dict[tuple[Sizes, bool], Probe] = {}
        self.dependence = Dependences(self)
        self._spellings: dict[ir.Value, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._found: dict[Hashable, object] = {}
        self.short = [self.at(sizes) for sizes in _SHORT_STEPS]

    def notice_inputs(self) -> None:
        """Starts afresh if simplifying the graph has shown more of what its inputs are for."""
        if (interface := Interface.of(self.graph)) != self.interface:
            self._start(interface)

    def at(self, sizes: Sizes, in_order: bool = False) -> Probe:
        """A probe as near these sizes as the export allows. `in_order`: positions are slots."""
        if self._only_prompts:
            sizes = Sizes(sizes.batch, sizes.tokens + sizes.past, 0)
        key = self.interface.fit(sizes), in_order
        if key not in self._made:
            self._made[key] = Probe(self, *key)
        return self._made[key]

    def at_position(self, position: int, batch: int = 1) -> Probe:
        """One token a row, whose position is its slot."""
        return self.at(Sizes(batch, 1, position), in_order=True)

    def initializer(self, value: ir.Value) -> Fact:
        if value.const_value is None or not is_constant(value):
            return Fact(value.dtype)
        if value not in self._initializers:
            self._initializers[value] = self.evaluate.constant(value.const_value)
        return self._initializers[value]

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
        """A value's contents, if no step changes them."""
        is_fixed = self.dependence[value].form is Form.FIXED
        return self.short[0][value].contents() if is_fixed else None

    def is_regular(self, value: ir.Value) -> bool:
        """Whether a value's shapes on the probes stand for its shape on every step."""
        return self.dependence[value].form is not Form.IRREGULAR

    def spanning(self) -> list[Probe]:
        """The smallest step, then enough others to fix anything that is linear in the sizes."""
        smallest = (self.at(sizes, in_order=True) for sizes in _SMALLEST_STEPS)
        return list(dict.fromkeys([*smallest, *self._past_evictions()]))

    def ahead(self) -> Probe:
        """The smallest step with a later position, as after a caller has dropped tokens."""
        return self.once("ahead", lambda: Probe(self, self.at_position(0).sizes, True, lead=1))

    def agree_on(self, value: ir.Value) -> bool:
        """Whether a value is the same on all the spanning probes that it is known on."""

        def on_all() -> bool:
            return _common((p for p in self.spanning() if p[value].is_known), value) is not None

        is_same = _common(self.short, value) is not None
        return is_same and self.once(("agree", self.spelling(value)), on_all)

    def _past_evictions(self) -> list[Probe]:
        return self.once(
            "evictions", lambda: self.past_each(filter(None, set(self.interface.pasts.values())))
        )

    def is_static(self, value: ir.Value) -> bool:
        """Whether a value is computed from constants alone."""
        known = self._static
        for needed in upstream([value], known.__contains__):
            node = needed.producer()
            if needed not in known:
                known[needed] = (
                    is_constant(needed)
                    if node is None
                    else is_repeatable(node) and all(known[v] for v in node.inputs if v is not None)
                )
        return known[value]

    def is_activation(self, value: ir.Value) -> bool:
        return not self.short[0][value].is_known and not is_constant(value)

    def spelling(self, value: ir.Value) -> int:
        """Equal for values that are computed in the same way from the same values and shapes."""
        known = self._spellings

        def is_end(v: ir.Value) -> bool:
            return v in known or self._is_shape_of_activation(v) or self.is_activation(v)

        for needed in upstream([value], is_end):
            if needed in known:
                continue
            node, key = needed.producer(), cast(Hashable, needed)
            if is_constant(needed) and self.initializer(needed).array is not None:
                key = self.initializer(needed)
            elif node is not None and self._is_shape_of_activation(needed):
                key = operation(node), self._shape_spelling(operand(node, 0))
            elif node is not None and not self.is_activation(needed) and is_repeatable(node):
                key = operation(node), needed.index(), *(v and known[v] for v in node.inputs)
            known[needed] = self._numbers.setdefault(key, len(self._numbers))
        return known[value]

    def node_spelling(self, node: ir.Node) -> Hashable:
        """The same for a node, of whose activations only the shapes matter."""
        return operation(node), *(
            v and (self._shape_spelling(v) if self.is_activation(v) else self.spelling(v))
            for v in node.inputs
        )

    def _shape_spelling(self, value: ir.Value) -> Hashable:
        shapes = tuple(probe[value].shape for probe in self._past_evictions())
        return shapes if None not in shapes and self.is_regular(value) else value

    def once(self, key: Hashable, find: Callable[[], Found]) -> Found:
        """Layers repeat, so what has been found of one spelling holds for the next."""
        if key not in self._found:
            self._found[key] = find()
        return cast(Found, self._found[key])

    def _is_shape_of_activation(self, value: ir.Value) -> bool:
        node = producer(value, "Shape")
        return node is not None and self.is_activation(operand(node, 0))

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Records that a new value equals one that the probes know."""
        for probe in self.short:
            probe._facts[new] = probe[old]

    def behind(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """`values` and what they are computed from, up to constants and activations' shapes."""

        def is_end(value: ir.Value) -> bool:
            is_given = self.is_static(value) or self.is_activation(value)
            return is_given or self._is_shape_of_activation(value)

        return upstream(values, is_end, into_branches=True)

    def mask_behind(self, values: Iterable[ir.Value]) -> ir.Value | None:
        """attention_mask, if `values` read it. Only then is its width known to be the length."""
        return self.interface.mask if self.interface.mask in self.behind(values) else None

    def thresholds(self, values: Iterable[ir.Value]) -> set[int]:
        """Every constant that `values` could compare a length or a position to."""
        found = set()
        for value in self.behind(values):
            if producer(value, "Shape") or (array := _common(self.short, value)) is None:
                continue
            if array.dtype.kind not in "iu" and (array.size > 1 or array.dtype == np.bool_):
                continue
            largest = float(np.abs(array.astype(np.float64)).max(initial=0))
            if largest <= _LONGEST_PROBE:
                found.add(int(largest))
            elif array.dtype.kind in "iu" and largest < _UNREACHABLE_LENGTH:
                reader = next(iter(value.consumers()), None)
                raise Declined(reader, f"the constant {largest:.0f} is beyond the longest probe")
        return found

    def past_each(self, lengths: Iterable[int]) -> list[Probe]:
        """The short probes, and one just past each of these lengths."""
        pasts = {length + _PAST_A_CONSTANT for length in lengths}
        if max(pasts, default=0) > _LONGEST_PROBE + _PAST_A_CONSTANT:
            raise Declined(None, f"it changes at length {max(pasts)}, beyond the longest probe")
        longest = max(sizes.past for sizes in _SHORT_STEPS)
        longer = (self.at(Sizes(2, 3, past)) for past in sorted(pasts) if past > longest)
        return list(dict.fromkeys([*self.short, *longer]))

    def understood(self, value: ir.Value) -> Dependence:
        """Raises Declined if probes cannot show what a value is on other steps."""
        found = self.dependence[value]
        if not found.is_understood:
            raise Declined(found.cause, "it may compute something else on some other step")
        return found

    def covering(
        self,
        values: Sequence[ir.Value],
        also: Iterable[int] = (),
        switch: ir.Value | None = None,
        tables: Collection[ir.Value] = (),
    ) -> list[Probe]:
        """Probes that show all that `values` can do, or Declined.

        The caller keeps the condition `switch` and every row of `tables`, so those may differ.
        It finds no contents for an activation on any probe, so those are passed over.
        """
        kept = self.dependence[switch].turns if switch else frozenset()
        values = [value for value in values if not self.is_activation(value)]
        for value in values:
            found = self.understood(value)
            if turns := found.turns - kept:
                node = min(turns, key=lambda node: node.name or "")
                raise Declined(node, "it may go another way on some other step")
            if not found.tables.issubset(tables):
                raise Declined(value.producer(), "it reads a table, whose far rows may differ")
            dtype = self.short[0][value].dtype
            if found.form is Form.LINEAR and dtype is not None and dtype.is_floating_point():
                raise Declined(value.producer(), "it may grow too slowly for a probe to show")
        varying = (value for value in values if self.dependence[value].form is not Form.FIXED)
        return self.past_each([*self.thresholds(varying), *also])


def _common(probes: Iterable[Probe], value: ir.Value) -> Array | None:
    first, *others = facts = [probe[value] for probe in probes]
    if any(fact.array is None for fact in facts):
        return None
    same = all(f is first or np.array_equal(f.array, first.array) for f in others)  # type: ignore[arg-type]
    return first.array if same else None
