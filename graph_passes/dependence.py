"""How a value depends on the step, read off the ops that compute it.

Probes show a value on a few steps. Its form says whether those stand for every step: two points fix
a line, but no number of them fixes a Min. An op with no rule here gives an opaque value.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from . import decisions
from .evaluate import is_repeatable
from .formulas import is_elementwise
from .graph import (
    FLOAT_TYPES,
    Array,
    attribute,
    branches,
    is_op,
    operand,
    optional,
    producer,
    upstream,
)
from .steps import CACHE_POSITION, POSITIONS, role

if TYPE_CHECKING:
    from .probe import Probe, Probes


class Form(Enum):
    FIXED = auto()  # the same on every step
    REPEATED = auto()  # fixed numbers, repeated along the step's axes
    SIZES = auto()  # a few integers, linear in the batch, the tokens and the past
    LINEAR = auto()  # linear in those, and in positions, slots and counts of padding
    PRODUCTS = auto()  # integer products of linear values, as in a flattened size or index
    ROWS = auto()  # cosines or sines of linear angles, or a table's rows; times fixed numbers
    FLAGS = auto()  # one of a few numbers, chosen by padding, a comparison or a table
    OPAQUE = auto()  # anything, but in a shape that follows the step's sizes
    IRREGULAR = auto()  # anything, in any shape


@dataclass(frozen=True)
class Dependence:
    """A form, and what a pass must still account for before it drops the value."""

    form: Form
    turns: frozenset[ir.Node] = frozenset()  # comparisons and triangles that go both ways
    tables: frozenset[ir.Value] = frozenset()  # of which the step chooses rows
    angles: frozenset[ir.Value] = frozenset()
    cause: ir.Node | None = None  # the first node that has no rule

    @property
    def is_understood(self) -> bool:
        return self.form not in (Form.OPAQUE, Form.IRREGULAR)


MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile")
STEADY = frozenset({Form.FIXED, Form.REPEATED})

_SIZES = frozenset({Form.FIXED, Form.SIZES})
_LINEAR = STEADY | _SIZES | {Form.LINEAR}
_FINITE = STEADY | {Form.FLAGS}
# A sum or a choice of values has the first form whose set holds theirs.
_SUMS = {
    Form.FIXED: frozenset({Form.FIXED}),
    Form.REPEATED: STEADY,
    Form.SIZES: _SIZES,
    Form.LINEAR: _LINEAR,
    Form.PRODUCTS: _LINEAR | {Form.PRODUCTS},
    Form.ROWS: STEADY | {Form.ROWS},
    Form.FLAGS: _FINITE,
}
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_HOLD_POSITIONS = (*_INTEGERS, ir.DataType.FLOAT, ir.DataType.DOUBLE)  # others round or wrap
_LOGIC = ("Not", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseNot", "IsInf", "IsNaN")
_COPIES = (*MOVES, "Identity", "Cast", "CastLike")
# The inputs whose contents give the output's shape.
_SIZING = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Pad", "TopK", "OneHot"), slice(1, 2)),
    "ConstantOfShape": slice(0, 1),
    "Range": slice(0, 3),
    "Slice": slice(1, 5),
}
_UNEVEN_SHAPES = ("NonZero", "Compress", "Unique", "Resize", "MaxPool", "AveragePool", "LpPool")


class Dependences:
    def __init__(self, probes: "Probes") -> None:
        self._probes = probes
        self._found: dict[ir.Value, Dependence] = {}

    def __getitem__(self, value: ir.Value) -> Dependence:
        def is_end(v: ir.Value) -> bool:
            return v in self._found or self._probes.is_static(v)

        if value not in self._found:
            for needed in upstream([value], is_end, into_branches=True):
                if needed not in self._found:
                    self._found[needed] = self._find(needed)
        return self._found[value]

    def _find(self, value: ir.Value) -> Dependence:
        probes, node = self._probes, value.producer()
        if probes.is_static(value):
            return Dependence(Form.FIXED)
        if node is None:
            return Dependence(self._input_form(value))
        if is_op(node, "If"):
            return self._branch(node, value)
        inputs = [self[v] for v in node.inputs if v is not None]
        if all(x.form is Form.FIXED for x in inputs) and is_repeatable(node):
            return Dependence(Form.FIXED)
        causes = (x.cause for x in inputs if not x.is_understood)
        if not self._has_regular_shape(node, value):
            return Dependence(Form.IRREGULAR, cause=next(causes, None) or node)
        if probes.is_activation(value):
            return Dependence(Form.OPAQUE, cause=node)
        if is_op(node, "Shape", "Size") and inputs[0].form is not Form.IRREGULAR:
            found = Dependence(Form.SIZES)
        elif not all(x.is_understood for x in inputs):
            return Dependence(Form.OPAQUE, cause=next(causes) or node)
        else:
            found = _merged(self._apply(node), inputs)
        return self._narrowed(value, found)

    def _input_form(self, value: ir.Value) -> Form:
        interface = self._probes.interface
        if self._probes.is_activation(value):
            return Form.OPAQUE
        if value in interface.counters or role(value) in (POSITIONS, CACHE_POSITION):
            return Form.LINEAR
        return Form.FLAGS if value is interface.mask else Form.OPAQUE

    def _narrowed(self, value: ir.Value, found: Dependence) -> Dependence:
        """Allows for the value's type, and notices sizes that no step changes."""
        probes, form = self._probes, found.form
        dtype = probes.short[0][value].dtype
        is_number = form in (Form.SIZES, Form.LINEAR, Form.PRODUCTS)
        allowed = _INTEGERS if form is Form.PRODUCTS else _HOLD_POSITIONS
        if form is Form.OPAQUE or (is_number and dtype not in allowed):
            return Dependence(Form.OPAQUE, cause=value.producer())
        if form is Form.SIZES and dtype not in _INTEGERS:  # rounding could hide its slope
            return replace(found, form=Form.LINEAR)
        is_steady = form in (Form.SIZES, Form.REPEATED) and not found.turns
        return Dependence(Form.FIXED) if is_steady and probes.agree_on(value) else found

    def _forms(self, values: Iterable[ir.Value | None]) -> set[Form]:
        return {self[value].form for value in values if value is not None}

    def _varies(self, value: ir.Value, axis: int) -> bool:
        shapes = self._probes.shapes(value)
        return shapes is None or len({shape[axis] for shape in shapes}) > 1

    def _keeps_sign(self, node: ir.Node, margins: Callable[["Probe"], Array | None]) -> bool:
        """Whether numbers that a node compares with zero stay on their sides of it."""
        probes = self._probes
        key = "keeps sign", probes.node_spelling(node)
        return probes.once(key, lambda: decisions.recede([margins(p) for p in probes.spanning()]))

    # Shapes

    def _has_regular_shape(self, node: ir.Node, value: ir.Value) -> bool:
        inputs = [v for v in node.inputs if v is not None]
        irregular = [v for v in inputs if self[v].form is Form.IRREGULAR]
        if is_op(node, "Shape", "Size"):
            return True
        if is_op(node, *_SIZING):
            return not irregular and self._has_regular_sizes(node)
        if is_op(node, *_UNEVEN_SHAPES) or max(attribute(node, "strides", [1])) > 1:
            return False
        if not irregular or is_op(node, "Concat"):
            return not irregular
        if node.op_type.endswith("Attention") and value is node.outputs[0]:
            return inputs[0] not in irregular  # it has a row for each query
        shapes = self._probes.shapes(value)  # one that the others are broadcast to
        regular = (v for v in inputs if v not in irregular)
        return shapes is not None and shapes in map(self._probes.shapes, regular)

    def _has_regular_sizes(self, node: ir.Node) -> bool:
        sizes = [v for v in node.inputs[_SIZING[node.op_type]] if v is not None]
        forms = self._forms(sizes)
        if any(self[value].turns for value in sizes):
            return False
        if node.op_type == "Range":
            return forms <= _LINEAR and self._is_regular_range(node)
        if node.op_type == "Slice":
            return forms <= _LINEAR and self._is_regular_slice(node)
        if node.op_type == "Split" and not sizes:
            return not self._varies(operand(node, 0), attribute(node, "axis", 0))
        return forms <= _SIZES | {Form.PRODUCTS}

    def _is_regular_range(self, node: ir.Node) -> bool:
        if self._forms(node.inputs) == {Form.FIXED}:
            return True
        stride = self._probes.fixed(operand(node, 2))
        if stride is None or abs(stride.item()) != 1:
            return False
        return self._keeps_sign(node, lambda p: decisions.difference(p, node.inputs[:2]))

    def _cut_axes(self, node: ir.Node) -> list[int] | None:
        """Of a Slice or a Gather."""
        if node.op_type != "Slice":
            return [attribute(node, "axis", 0)]
        if (axes := optional(node, 3)) is not None:
            return None if (given := self._probes.fixed(axes)) is None else given.ravel().tolist()
        starts = optional(node, 1)
        return starts and list(range(self._probes.width(starts) or 0))

    def _is_regular_slice(self, node: ir.Node) -> bool:
        """A Slice clamps its bounds, so it hides a Min and a Max."""
        probes, data, axes = self._probes, operand(node, 0), self._cut_axes(node)
        if not axes or probes.shapes(data) is None:
            return False
        varying = [self._varies(data, axis) for axis in axes]
        if not any(varying) and self._forms(node.inputs[1:]) == {Form.FIXED}:
            return True
        strides = np.ones(1) if optional(node, 4) is None else probes.fixed(operand(node, 4))
        if strides is None or np.any(np.abs(strides) != 1):
            return False
        # The end of a table is the end of the steps that the model accepts.
        has_end = np.array(varying) | probes.is_activation(data)

        def margins(probe: "Probe") -> Array | None:
            starts, ends = (probe[operand(node, index)].array for index in (1, 2))
            before, after = probe[data].shape, probe[node.outputs[0]].shape
            if starts is None or ends is None or before is None or after is None:
                return None
            bounds, sizes = np.array([starts, ends], float), np.take(before, axes)
            inside = (sizes - bounds) * has_end, (sizes + bounds) * has_end
            return np.concatenate([bounds, *inside, [np.take(after, axes)]])

        return self._keeps_sign(node, margins)

    # Contents

    def _apply(self, node: ir.Node) -> Dependence:
        """The form of a node's output, and what the node itself adds to account for."""
        forms, first = self._forms(node.inputs), self[operand(node, 0)]
        if decisions.is_decision(node) and not forms <= _FINITE:
            return self._comparison(node)
        if is_op(node, "Slice", "Gather", "GatherElements", "GatherND"):
            return self._selection(node)
        if is_op(node, "Cos", "Sin") and first.form is Form.LINEAR:
            return Dependence(Form.ROWS, angles=frozenset([operand(node, 0)]))
        if is_op(node, "Trilu") and first.form in _FINITE and forms <= _FINITE | _SIZES:
            return Dependence(Form.FLAGS, turns=frozenset([node]))
        if not node.domain and (rule := _RULES.get(node.op_type)):
            return Dependence(rule(self, node))
        is_pointwise = is_elementwise(node) or decisions.is_decision(node) or is_op(node, *_LOGIC)
        return Dependence(_sum(forms) if is_pointwise and forms <= _FINITE else Form.OPAQUE)

    def _comparison(self, node: ir.Node) -> Dependence:
        probes, forms = self._probes, self._forms(node.inputs)
        if not forms <= _LINEAR:
            return Dependence(Form.OPAQUE)
        is_exact = probes.short[0][operand(node, 0)].dtype in _INTEGERS
        if is_exact and not any(self[v].turns for v in node.inputs if v is not None):
            key = "settled", probes.node_spelling(node)
            if probes.once(key, lambda: decisions.is_settled(node, probes.spanning())):
                return Dependence(Form.REPEATED)
        return Dependence(Form.FLAGS, turns=frozenset([node]))

    def _selection(self, node: ir.Node) -> Dependence:
        data, indices = operand(node, 0), self._forms(node.inputs[1:])
        form = self[data].form
        if indices <= STEADY:
            return Dependence(form if indices == {Form.FIXED} else _sum({form, Form.REPEATED}))
        if not indices <= _LINEAR | ({Form.PRODUCTS} if form is Form.FLAGS else set()):
            return Dependence(Form.OPAQUE)
        if form in (Form.ROWS, Form.FLAGS):
            return Dependence(form)
        axes = None if is_op(node, "GatherND") else self._cut_axes(node)
        grows = axes is not None and all(self._varies(data, axis) for axis in axes)
        if form not in STEADY:
            return Dependence(form if grows else Form.OPAQUE)
        table = self.origin(data)
        if (contents := self._probes.short[0][table].contents()) is None or not contents.size:
            return Dependence(Form.OPAQUE)
        if self[table].turns:  # a choice between tables
            return Dependence(Form.ROWS, tables=frozenset([table]))
        if grows and np.all(contents == contents.flat[0]):
            return Dependence(Form.REPEATED)
        form = self._probes.once(("table", table), lambda: _table_form(contents))
        return Dependence(form, tables=frozenset([] if form is Form.LINEAR else [table]))

    def origin(self, value: ir.Value) -> ir.Value:
        """The value that this one is a cast, a view or a repetition of, up to a constant."""
        while not self._probes.is_static(value) and (node := producer(value, *_COPIES)):
            value = operand(node, 0)
        return value

    def _move(self, node: ir.Node) -> Form:
        form, sizes = self[operand(node, 0)].form, self._forms(node.inputs[1:])
        return form if sizes <= {Form.FIXED} else _sum({form, Form.REPEATED})

    def _cast(self, node: ir.Node) -> Form:
        form = self[operand(node, 0)].form
        before, after = (self._probes.short[0][v].dtype for v in (operand(node, 0), *node.outputs))
        floats = (*FLOAT_TYPES, ir.DataType.DOUBLE)
        is_rounded = (before in floats or form is Form.ROWS) and after not in floats
        return Form.OPAQUE if is_rounded and form not in _FINITE else form

    def _add(self, node: ir.Node) -> Form:
        return _sum(self._forms(node.inputs))

    def _multiply(self, node: ir.Node) -> Form:
        forms = self._forms(node.inputs)
        if forms & STEADY or forms == {Form.FLAGS}:
            return _sum(forms)
        return _sum({*forms, Form.PRODUCTS})

    def _outer_product(self, node: ir.Node) -> Form:
        if node.op_type == "MatMul":
            sums_nothing = self._probes.width(operand(node, 0)) == 1
        else:
            given, arrow, result = attribute(node, "equation").partition("->")
            sums_nothing = arrow and set(filter(str.isalpha, given)) <= set(result)
        return self._multiply(node) if sums_nothing and len(node.inputs) == 2 else Form.OPAQUE

    def _divide(self, node: ir.Node) -> Form:
        """Also Mod. Integers are rounded down, in stairs, unless they divide exactly."""
        probes, forms = self._probes, self._forms(node.inputs)
        dividend, divisor = operand(node, 0), operand(node, 1)
        by_number = self[divisor].form in STEADY
        if forms <= _FINITE:
            return _sum(forms)
        if probes.short[0][dividend].dtype not in _INTEGERS:
            return _sum(forms) if by_number and node.op_type == "Div" else Form.OPAQUE

        def is_exact(probe: "Probe") -> bool:
            a, b = probe[dividend].array, probe[divisor].array
            return a is None or b is None or (bool(b.all()) and not np.any(a % b))

        if forms <= _SIZES | {Form.PRODUCTS} and all(map(is_exact, probes.spanning())):
            return _sum(forms) if by_number else Form.PRODUCTS
        return Form.OPAQUE

    def _bend(self, node: ir.Node) -> Form:
        """Min and its kin are linear as long as they take the same side."""
        forms = self._forms(node.inputs)
        if forms <= _FINITE:
            return _sum(forms)
        compared = [value for value in node.inputs if value is not None]
        if not forms <= _SIZES or len(compared) > 2:
            return Form.OPAQUE
        is_straight = self._keeps_sign(node, lambda probe: decisions.difference(probe, compared))
        return Form.SIZES if is_straight else Form.OPAQUE

    def _choice(self, condition: ir.Value, options: set[Form]) -> Form:
        test = self[condition]
        if test.form in STEADY:
            return _sum({*options, test.form})
        # A switch, for the whole step: the pass that drops it must account for its turns.
        is_switch = test.turns and self._is_single(condition)
        return _sum({*options, Form.REPEATED if is_switch else test.form})

    def _where(self, node: ir.Node) -> Form:
        return self._choice(operand(node, 0), self._forms(node.inputs[1:]))

    def _branch(self, node: ir.Node, value: ir.Value) -> Dependence:
        probes, condition = self._probes, operand(node, 0)
        options = [graph.outputs[value.index() or 0] for graph in branches(node)]
        if (settled := probes.fixed(condition)) is not None:
            return self[options[0 if settled.all() else 1]]
        forms = self._forms(options)
        are_alike = probes.shapes(options[0]) == probes.shapes(options[1])
        are_tables = forms == {Form.FIXED} and None not in map(probes.width, options)
        if Form.IRREGULAR in forms or not (are_alike or are_tables):
            return Dependence(Form.IRREGULAR, cause=node)
        form = Form.OPAQUE if probes.is_activation(value) else self._choice(condition, forms)
        parts = [self[v] for v in (condition, *options)]
        return self._narrowed(value, _merged(Dependence(form), parts))

    def _concat(self, node: ir.Node) -> Form:
        parts, axis = list(filter(None, node.inputs)), attribute(node, "axis")
        if not any(self._varies(part, axis) for part in parts):
            return _sum(self._forms(parts))
        shapes = (self._probes.at_position(0)[part].shape for part in parts)
        return self._joined(node, parts, np.array([s[axis] if s else np.inf for s in shapes]))

    def _pad(self, node: ir.Node) -> Form:
        data, added = operand(node, 0), operand(node, 1)
        lengths = self._probes.at_position(0)[added].array
        if self[data].form is Form.FIXED or lengths is None:
            return Form.OPAQUE
        return self._joined(node, [data, *filter(None, node.inputs[2:])], lengths)

    def _joined(self, node: ir.Node, parts: list[ir.Value], lengths: Array) -> Form:
        """A part that is long on the smallest step would put a seam at some far slot."""
        capacity = self._probes.interface.declared_past
        fills_cache = capacity is not None and self._probes.width(node.outputs[0]) == capacity
        is_short = fills_cache or np.all(np.abs(lengths) <= 1)
        is_plain = is_short and not any(self[part].tables for part in parts)
        return _sum({*self._forms(parts), Form.FLAGS}) if is_plain else Form.OPAQUE

    def _scatter(self, node: ir.Node) -> Form:
        data, indices, updates = (self[operand(node, index)].form for index in range(3))
        is_plain = indices in _LINEAR and attribute(node, "reduction", "none") == "none"
        return _sum({data, updates, Form.FLAGS}) if is_plain else Form.OPAQUE

    def _count(self, node: ir.Node) -> Form:
        data = self[operand(node, 0)]
        if self._forms(node.inputs[1:]) - {Form.FIXED}:
            return Form.OPAQUE
        if data.form is Form.SIZES:
            return Form.SIZES
        return Form.LINEAR if data.form in _FINITE else Form.OPAQUE

    def _extreme(self, node: ir.Node) -> Form:
        """Of each query's row of a mask, or of the positions."""
        data = operand(node, 0)
        form = self[data].form
        if self._forms(node.inputs[1:]) - {Form.FIXED}:
            return Form.OPAQUE
        if node.op_type == "ReduceProd" and form is Form.SIZES:
            return Form.PRODUCTS
        if form in _FINITE:
            return Form.FLAGS if reduces_rows(self._probes, node) else Form.OPAQUE
        return form if node.op_type != "ReduceProd" and self._is_one_line(data) else Form.OPAQUE

    def _is_one_line(self, value: ir.Value) -> bool:
        """Whether it is an input or a Range, shifted as a whole. The largest of two lines bends."""
        value = self.origin(value)
        if shift := producer(value, "Add", "Sub"):
            wide = [v for v in filter(None, shift.inputs) if not self._is_single(v)]
            return len(wide) <= 1 and all(map(self._is_one_line, wide))
        return value.is_graph_input() or producer(value, "Range") is not None

    def _is_single(self, value: ir.Value) -> bool:
        return all(np.prod(shape) == 1 for shape in self._probes.shapes(value) or [0])


_RULES: dict[str, Callable[[Dependences, ir.Node], Form]] = {
    **dict.fromkeys((*MOVES, "Identity", "Split"), Dependences._move),
    **dict.fromkeys(("Cast", "CastLike"), Dependences._cast),
    **dict.fromkeys(("Add", "Sub", "Neg", "Sum"), Dependences._add),
    **dict.fromkeys(("MatMul", "Einsum"), Dependences._outer_product),
    **dict.fromkeys(("Min", "Max", "Clip", "Abs", "Relu"), Dependences._bend),
    **dict.fromkeys(("ReduceSum", "CumSum"), Dependences._count),
    **dict.fromkeys(("ReduceMin", "ReduceMax", "ReduceProd"), Dependences._extreme),
    **dict.fromkeys(("Div", "Mod"), Dependences._divide),
    "Mul": Dependences._multiply,
    "Where": Dependences._where,
    "Concat": Dependences._concat,
    "Pad": Dependences._pad,
    "ScatterND": Dependences._scatter,
    "Range": lambda *_: Form.LINEAR,
    "ConstantOfShape": lambda *_: Form.REPEATED,
}


def reduces_rows(probes: "Probes", node: ir.Node) -> bool:
    """Whether a node sums up each query's row of a mask."""
    if not is_op(node, "ReduceSum", "ReduceMin", "ReduceMax", "ReduceProd"):
        return False
    before, after = (probes.shapes(value) or [()] for value in (operand(node, 0), node.outputs[0]))
    return all(
        len(old) > 2 and old[-2] == probe.sizes.tokens and new in (old[:-1], (*old[:-1], 1))
        for probe, old, new in zip(probes.short, before, after, strict=False)
    )


def _sum(forms: set[Form]) -> Form:
    return next((form for form, parts in _SUMS.items() if forms <= parts), Form.OPAQUE)


def _merged(own: Dependence, inputs: list[Dependence]) -> Dependence:
    return Dependence(
        own.form,
        own.turns.union(*(x.turns for x in inputs)),
        own.tables.union(*(x.tables for x in inputs)),
        own.angles.union(*(x.angles for x in inputs)),
    )


def _table_form(table: Array) -> Form:
    """Reads all of it."""
    if np.all((table == table.min()) | (table == table.max())):
        return Form.FLAGS
    is_vector = table.size == max(table.shape)
    is_line = is_vector and not np.diff(table.ravel().astype(float), 2).any()
    return Form.LINEAR if is_line else Form.ROWS
