"""How a value depends on the step, read off the ops that compute it.

Probes show a value on a few steps. Its form says whether those stand for every step: two points fix
a line, but no number of them fixes a Min. An op with no rule here gives an opaque value.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ....format.graph import is_op, upstream
from ....format.names import CACHE_POSITION, POSITIONS, role
from ..evaluate import is_repeatable
from .contents import MOVES, branch_of, contents_of, origin, reduces_rows
from .forms import INTEGERS, STEADY, Dependence, Form
from .shapes import has_regular_shape

if TYPE_CHECKING:
    from ..probe import Probes

__all__ = ["MOVES", "STEADY", "Dependence", "Dependences", "Form", "origin", "reduces_rows"]

_HOLD_POSITIONS = (*INTEGERS, ir.DataType.FLOAT, ir.DataType.DOUBLE)  # others round or wrap


class Dependences:
    def __init__(self, probes: Probes) -> None:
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
            return self._narrowed(value, branch_of(probes, node, value))
        inputs = [self[v] for v in node.inputs if v is not None]
        if all(x.form is Form.FIXED for x in inputs) and is_repeatable(node):
            return Dependence(Form.FIXED)
        causes = (x.cause for x in inputs if not x.is_understood)
        if not has_regular_shape(probes, node, value):
            return Dependence(Form.IRREGULAR, cause=next(causes, None) or node)
        if probes.is_activation(value):
            return Dependence(Form.OPAQUE, cause=node)
        if is_op(node, "Shape", "Size") and inputs[0].form is not Form.IRREGULAR:
            found = Dependence(Form.SIZES)
        elif not all(x.is_understood for x in inputs):
            return Dependence(Form.OPAQUE, cause=next(causes) or node)
        else:
            found = contents_of(probes, node).after(inputs)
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
        allowed = INTEGERS if form is Form.PRODUCTS else _HOLD_POSITIONS
        if form is Form.OPAQUE or (is_number and dtype not in allowed):
            return Dependence(Form.OPAQUE, cause=found.cause or value.producer())
        if form is Form.SIZES and dtype not in INTEGERS:  # rounding could hide its slope
            return replace(found, form=Form.LINEAR)
        is_steady = form in (Form.SIZES, Form.REPEATED) and not found.turns
        return Dependence(Form.FIXED) if is_steady and probes.agree_on(value) else found
