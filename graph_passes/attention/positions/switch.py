"""Recognises a choice that depends only on whether the step is longer than some constant."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....format.graph import FLOAT_TYPES, Array, branches, is_op, operand, producer
from ...probes.dependence import MOVES, Form
from ...probes.dependence.decisions import INEQUALITIES
from ...probes.made_up_steps import Sizes
from ...probes.probe import Probe, Probes
from ..layer import Switch


@dataclass(frozen=True)
class Alternatives:
    condition: ir.Value
    values: tuple[ir.Value, ir.Value]  # if it holds, and if not


def alternatives(value: ir.Value) -> Alternatives | None:
    """What an If or a Where chooses between."""
    node, index = value.producer(), value.index()
    if node is not None and index is not None and is_op(node, "If"):
        then, other = branches(node)
        return Alternatives(operand(node, 0), (then.outputs[index], other.outputs[index]))
    if node is not None and is_op(node, "Where") and operand(node, 1).dtype in (*FLOAT_TYPES, None):
        return Alternatives(operand(node, 0), (operand(node, 1), operand(node, 2)))
    return None


def holds(switch: Switch, probe: Probe, positions: Array) -> bool:
    by_position = switch.attention_mask is None and switch.total is None
    return (int(positions.max()) + 1 if by_position else probe.step.columns) > switch.above


def match_switch(
    probes: Probes, condition: ir.Value, positions: ir.Value | None, total: ir.Value | None = None
) -> tuple[Switch, bool] | None:
    """The switch, and whether `condition` is true for the long steps.

    `total` is the total_sequence_length of an op whose rows may differ in length.
    """
    by_total = total is not None and probes.is_activation(condition)
    if not (
        _tests_total(probes, condition, total) if by_total else _is_one_test(probes, condition)
    ):
        return None
    constants = _constants(probes, condition) if by_total else probes.thresholds([condition])
    lengths: list[tuple[ir.Value | None, ir.Value | None]] = [(None, total)] if by_total else []
    if not by_total and probes.interface.mask is not None:
        lengths.append((probes.interface.mask, None))
    if not by_total and (positions is not None or total is None):
        lengths.append((None, None))
    for constant in sorted(constant for constant in constants if constant > 2):
        near = [
            *(probes.at_position(constant + shift) for shift in range(-3, 3)),
            *(probes.at(Sizes(2, 3, constant + shift)) for shift in range(-3, 1)),
            *probes.past_each([*constants, 2 * constant]),
        ]
        outcomes = [_outcome(probe, condition, total if by_total else None) for probe in near]
        if None in outcomes or len(set(outcomes)) == 1:
            continue
        for above in (constant, constant - 1, constant + 1):
            for switch in (Switch(above, *length, condition) for length in lengths):
                longs = [holds(switch, probe, positions_on(probe, positions)) for probe in near]
                if len(senses := {a == b for a, b in zip(longs, outcomes, strict=True)}) == 1:
                    return switch, senses.pop()
    return None


def _is_one_test(probes: Probes, condition: ir.Value) -> bool:
    """Whether it is one inequality of linear values, which turns once as the step grows."""
    turns = probes.dependence[condition].turns
    return len(turns) == 1 and is_op(next(iter(turns)), *INEQUALITIES)


def _tests_total(probes: Probes, condition: ir.Value, total: ir.Value | None) -> bool:
    """The same for an input that no probe knows: it must be compared as it is."""

    def is_total(value: ir.Value) -> bool:
        while value is not total and (node := producer(value, *MOVES, "Identity", "Cast")):
            if probes.short[0][value].dtype not in (ir.DataType.INT32, ir.DataType.INT64):
                return False
            value = operand(node, 0)
        return value is total

    test = producer(condition, *INEQUALITIES)
    return test is not None and all(
        probes.dependence[v].form is Form.FIXED or is_total(v) for v in filter(None, test.inputs)
    )


def _constants(probes: Probes, condition: ir.Value) -> set[int]:
    node = condition.producer()
    return probes.thresholds(filter(None, node.inputs)) if node is not None else set()


def _outcome(probe: Probe, condition: ir.Value, total: ir.Value | None) -> bool | None:
    given = {total: np.array([probe.step.columns], np.int32)} if total is not None else {}
    array = probe.run(condition, given)
    return bool(array.item()) if array is not None and array.size == 1 else None


def positions_on(probe: Probe, positions: ir.Value | None) -> Array:
    """[B or 1, S]: the input's values, or without one the slots."""
    array = None if positions is None else probe[positions].array
    return probe.step.slots if array is None else np.atleast_2d(array)
