"""The forms that a value may take as the step changes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import onnx_ir as ir

if TYPE_CHECKING:
    from ..probe import Probes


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

    def after(self, inputs: list[Dependence]) -> Dependence:
        """With what its inputs leave to account for."""
        return Dependence(
            self.form,
            self.turns.union(*(x.turns for x in inputs)),
            self.tables.union(*(x.tables for x in inputs)),
            self.angles.union(*(x.angles for x in inputs)),
        )


STEADY = frozenset({Form.FIXED, Form.REPEATED})
SIZES = frozenset({Form.FIXED, Form.SIZES})
LINEAR = STEADY | SIZES | {Form.LINEAR}
FINITE = STEADY | {Form.FLAGS}
# A sum or a choice of values has the first form whose set holds theirs.
_SUMS = {
    Form.FIXED: frozenset({Form.FIXED}),
    Form.REPEATED: STEADY,
    Form.SIZES: SIZES,
    Form.LINEAR: LINEAR,
    Form.PRODUCTS: LINEAR | {Form.PRODUCTS},
    Form.ROWS: STEADY | {Form.ROWS},
    Form.FLAGS: FINITE,
}
INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def joint_form(forms: set[Form]) -> Form:
    return next((form for form, parts in _SUMS.items() if forms <= parts), Form.OPAQUE)


def forms_of(probes: Probes, values: Iterable[ir.Value | None]) -> set[Form]:
    return {probes.dependence[value].form for value in values if value is not None}
