"""The allow-list: the form of each op's output, given its inputs'."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ....format.graph import FLOAT_TYPES, Array, attribute, branches, is_op, operand, producer
from ...dense.formulas import is_elementwise
from . import decisions
from .forms import FINITE, INTEGERS, LINEAR, SIZES, STEADY, Dependence, Form, forms_of, joint_form
from .shapes import cut_axes, keeps_sign, varies

if TYPE_CHECKING:
    from ..probe import Probe, Probes

MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile")

_LOGIC = ("Not", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseNot", "IsInf", "IsNaN")
_COPIES = (*MOVES, "Identity", "Cast", "CastLike")


def contents_of(probes: Probes, node: ir.Node) -> Dependence:
    """The form of a node's output, and what the node itself adds to account for."""
    forms, first = forms_of(probes, node.inputs), probes.dependence[operand(node, 0)]
    if decisions.is_decision(node) and not forms <= FINITE:
        return _comparison(probes, node)
    if is_op(node, "Slice", "Gather", "GatherElements", "GatherND"):
        return _selection(probes, node)
    if is_op(node, "Cos", "Sin") and first.form is Form.LINEAR:
        return Dependence(Form.ROWS, angles=frozenset([operand(node, 0)]))
    if is_op(node, "Trilu") and first.form in FINITE and forms <= FINITE | SIZES:
        return Dependence(Form.FLAGS, turns=frozenset([node]))
    if not node.domain and (rule := _RULES.get(node.op_type)):
        return Dependence(rule(probes, node))
    is_pointwise = is_elementwise(node) or decisions.is_decision(node) or is_op(node, *_LOGIC)
    return Dependence(joint_form(forms) if is_pointwise and forms <= FINITE else Form.OPAQUE)


def _comparison(probes: Probes, node: ir.Node) -> Dependence:
    forms = forms_of(probes, node.inputs)
    if not forms <= LINEAR:
        return Dependence(Form.OPAQUE)
    is_exact = probes.short[0][operand(node, 0)].dtype in INTEGERS
    if is_exact and not any(probes.dependence[v].turns for v in node.inputs if v is not None):
        key = "settled", probes.node_spelling(node)
        if probes.once(
            key, lambda: decisions.is_settled(node, [*probes.spanning(), probes.ahead()])
        ):
            return Dependence(Form.REPEATED)
    return Dependence(Form.FLAGS, turns=frozenset([node]))


def _selection(probes: Probes, node: ir.Node) -> Dependence:
    data, indices = operand(node, 0), forms_of(probes, node.inputs[1:])
    form = probes.dependence[data].form
    if indices <= STEADY:
        return Dependence(form if indices == {Form.FIXED} else joint_form({form, Form.REPEATED}))
    if not indices <= LINEAR | ({Form.PRODUCTS} if form is Form.FLAGS else set()):
        return Dependence(Form.OPAQUE)
    if form in (Form.ROWS, Form.FLAGS):
        return Dependence(form)
    axes = None if is_op(node, "GatherND") else cut_axes(probes, node)
    grows = axes is not None and all(varies(probes, data, axis) for axis in axes)
    if form not in STEADY:
        return Dependence(form if grows else Form.OPAQUE)
    table = origin(probes, data)
    if (contents := probes.short[0][table].contents()) is None or not contents.size:
        return Dependence(Form.OPAQUE)
    if probes.dependence[table].turns:  # a choice between tables
        return Dependence(Form.ROWS, tables=frozenset([table]))
    if grows and np.all(contents == contents.flat[0]):
        return Dependence(Form.REPEATED)
    form = probes.once(("table", table), lambda: _table_form(contents))
    if form is Form.LINEAR:  # repeated along the axis, it would wrap
        return Dependence(Form.OPAQUE if grows else form)
    return Dependence(form, tables=frozenset([table]))


def origin(probes: Probes, value: ir.Value) -> ir.Value:
    """The value that this one is a cast, a view or a repetition of, up to a constant."""
    while not probes.is_static(value) and (node := producer(value, *_COPIES)):
        value = operand(node, 0)
    return value


def _move(probes: Probes, node: ir.Node) -> Form:
    form, sizes = probes.dependence[operand(node, 0)].form, forms_of(probes, node.inputs[1:])
    return form if sizes <= {Form.FIXED} else joint_form({form, Form.REPEATED})


def _cast(probes: Probes, node: ir.Node) -> Form:
    form = probes.dependence[operand(node, 0)].form
    before, after = (probes.short[0][v].dtype for v in (operand(node, 0), *node.outputs))
    floats = (*FLOAT_TYPES, ir.DataType.DOUBLE)
    is_rounded = (before in floats or form is Form.ROWS) and after not in floats
    return Form.OPAQUE if is_rounded and form not in FINITE else form


def _add(probes: Probes, node: ir.Node) -> Form:
    return joint_form(forms_of(probes, node.inputs))


def _multiply(probes: Probes, node: ir.Node) -> Form:
    forms = forms_of(probes, node.inputs)
    if forms & STEADY or forms == {Form.FLAGS}:
        return joint_form(forms)
    return joint_form({*forms, Form.PRODUCTS})


def _outer_product(probes: Probes, node: ir.Node) -> Form:
    if node.op_type == "MatMul":
        sums_nothing = probes.width(operand(node, 0)) == 1
    else:
        given, arrow, result = attribute(node, "equation").partition("->")
        sums_nothing = arrow and set(filter(str.isalpha, given)) <= set(result)
    return _multiply(probes, node) if sums_nothing and len(node.inputs) == 2 else Form.OPAQUE


def _divide(probes: Probes, node: ir.Node) -> Form:
    """Also Mod. Integers are rounded down, in stairs, unless they divide exactly."""
    forms = forms_of(probes, node.inputs)
    dividend, divisor = operand(node, 0), operand(node, 1)
    by_number = probes.dependence[divisor].form in STEADY
    if forms <= FINITE:
        return joint_form(forms)
    if probes.short[0][dividend].dtype not in INTEGERS:
        return joint_form(forms) if by_number and node.op_type == "Div" else Form.OPAQUE

    def is_exact(probe: Probe) -> bool:
        a, b = probe[dividend].array, probe[divisor].array
        return a is None or b is None or (bool(b.all()) and not np.any(a % b))

    if forms <= SIZES | {Form.PRODUCTS} and all(map(is_exact, probes.spanning())):
        return joint_form(forms) if by_number else Form.PRODUCTS
    return Form.OPAQUE


def _bend(probes: Probes, node: ir.Node) -> Form:
    """Min and its kin are linear as long as they take the same side."""
    forms = forms_of(probes, node.inputs)
    if forms <= FINITE:
        return joint_form(forms)
    compared = [value for value in node.inputs if value is not None]
    if not forms <= SIZES or len(compared) > 2:
        return Form.OPAQUE
    is_straight = keeps_sign(probes, node, lambda probe: decisions.difference(probe, compared))
    return Form.SIZES if is_straight else Form.OPAQUE


def _choice(probes: Probes, condition: ir.Value, options: set[Form]) -> Form:
    test = probes.dependence[condition]
    if test.form in STEADY:
        return joint_form({*options, test.form})
    # A switch, for the whole step: the pass that drops it must account for its turns.
    is_switch = test.turns and _is_single(probes, condition)
    return joint_form({*options, Form.REPEATED if is_switch else test.form})


def _where(probes: Probes, node: ir.Node) -> Form:
    return _choice(probes, operand(node, 0), forms_of(probes, node.inputs[1:]))


def branch_of(probes: Probes, node: ir.Node, value: ir.Value) -> Dependence:
    condition = operand(node, 0)
    options = [graph.outputs[value.index() or 0] for graph in branches(node)]
    if (settled := probes.fixed(condition)) is not None:
        return probes.dependence[options[0 if settled.all() else 1]]
    forms = forms_of(probes, options)
    are_alike = probes.shapes(options[0]) == probes.shapes(options[1])
    are_tables = forms == {Form.FIXED} and None not in map(probes.width, options)
    if Form.IRREGULAR in forms or not (are_alike or are_tables):
        return Dependence(Form.IRREGULAR, cause=node)
    form = Form.OPAQUE if probes.is_activation(value) else _choice(probes, condition, forms)
    parts = [probes.dependence[v] for v in (condition, *options)]
    return Dependence(form).after(parts)


def _concat(probes: Probes, node: ir.Node) -> Form:
    parts, axis = list(filter(None, node.inputs)), attribute(node, "axis")
    if not any(varies(probes, part, axis) for part in parts):
        return joint_form(forms_of(probes, parts))
    shapes = (probes.at_position(0)[part].shape for part in parts)
    return _joined(probes, node, parts, np.array([s[axis] if s else np.inf for s in shapes]))


def _pad(probes: Probes, node: ir.Node) -> Form:
    data, added = operand(node, 0), operand(node, 1)
    lengths = probes.at_position(0)[added].array
    if probes.dependence[data].form is Form.FIXED or lengths is None:
        return Form.OPAQUE
    return _joined(probes, node, [data, *filter(None, node.inputs[2:])], lengths)


def _joined(probes: Probes, node: ir.Node, parts: list[ir.Value], lengths: Array) -> Form:
    """A part that is long on the smallest step would put a seam at some far slot."""
    capacity = probes.interface.declared_past
    fills_cache = capacity is not None and probes.width(node.outputs[0]) == capacity
    is_short = fills_cache or np.all(np.abs(lengths) <= 1)
    is_plain = is_short and not any(probes.dependence[part].tables for part in parts)
    return joint_form({*forms_of(probes, parts), Form.FLAGS}) if is_plain else Form.OPAQUE


def _scatter(probes: Probes, node: ir.Node) -> Form:
    data, indices, updates = (probes.dependence[operand(node, index)].form for index in range(3))
    is_plain = indices in LINEAR and attribute(node, "reduction", "none") == "none"
    return joint_form({data, updates, Form.FLAGS}) if is_plain else Form.OPAQUE


def _count(probes: Probes, node: ir.Node) -> Form:
    data = probes.dependence[operand(node, 0)]
    if forms_of(probes, node.inputs[1:]) - {Form.FIXED}:
        return Form.OPAQUE
    if data.form is Form.SIZES:
        return Form.SIZES
    return Form.LINEAR if data.form in FINITE else Form.OPAQUE


def _extreme(probes: Probes, node: ir.Node) -> Form:
    """Of each query's row of a mask, or of the positions."""
    data = operand(node, 0)
    form = probes.dependence[data].form
    if forms_of(probes, node.inputs[1:]) - {Form.FIXED}:
        return Form.OPAQUE
    if node.op_type == "ReduceProd" and form is Form.SIZES:
        return Form.PRODUCTS
    if form in FINITE:
        return Form.FLAGS if reduces_rows(probes, node) else Form.OPAQUE
    return form if node.op_type != "ReduceProd" and _is_one_line(probes, data) else Form.OPAQUE


def _is_one_line(probes: Probes, value: ir.Value) -> bool:
    """Whether it is an input or a Range, shifted as a whole. The largest of two lines bends."""
    value = origin(probes, value)
    if shift := producer(value, "Add", "Sub"):
        wide = [v for v in filter(None, shift.inputs) if not _is_single(probes, v)]
        return len(wide) <= 1 and all(_is_one_line(probes, v) for v in wide)
    return value.is_graph_input() or producer(value, "Range") is not None


def _is_single(probes: Probes, value: ir.Value) -> bool:
    return all(np.prod(shape) == 1 for shape in probes.shapes(value) or [(0,)])


def reduces_rows(probes: Probes, node: ir.Node) -> bool:
    """Whether a node sums up each query's row of a mask."""
    if not is_op(node, "ReduceSum", "ReduceMin", "ReduceMax", "ReduceProd"):
        return False
    before, after = (probes.shapes(value) or [()] for value in (operand(node, 0), node.outputs[0]))
    return all(
        len(old) > 2 and old[-2] == probe.sizes.tokens and new in (old[:-1], (*old[:-1], 1))
        for probe, old, new in zip(probes.short, before, after, strict=False)
    )


def _table_form(table: Array) -> Form:
    """Reads all of it."""
    if np.all((table == table.min()) | (table == table.max())):
        return Form.FLAGS
    is_vector = table.size == max(table.shape)
    is_line = is_vector and not np.diff(table.ravel().astype(float), 2).any()
    return Form.LINEAR if is_line else Form.ROWS


_RULES: dict[str, Callable[[Probes, ir.Node], Form]] = {
    **dict.fromkeys((*MOVES, "Identity", "Split"), _move),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Add", "Sub", "Neg", "Sum"), _add),
    **dict.fromkeys(("MatMul", "Einsum"), _outer_product),
    **dict.fromkeys(("Min", "Max", "Clip", "Abs", "Relu"), _bend),
    **dict.fromkeys(("ReduceSum", "CumSum"), _count),
    **dict.fromkeys(("ReduceMin", "ReduceMax", "ReduceProd"), _extreme),
    **dict.fromkeys(("Div", "Mod"), _divide),
    "Mul": _multiply,
    "Where": _where,
    "Concat": _concat,
    "Pad": _pad,
    "ScatterND": _scatter,
    "Range": lambda *_: Form.LINEAR,
    "ConstantOfShape": lambda *_: Form.REPEATED,
}
