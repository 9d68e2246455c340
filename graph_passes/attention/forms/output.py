"""Finds the value that a layer's fused output can stand for."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import Array, is_op, operand
from ...editor import Editor
from ...probes.probe import Probe, Probes
from ..layer import Heads
from ..masks.coverage import mask_probes
from .chain import moved, moves, number, numbered, readers


def match_output(
    editor: Editor, start: Heads, dtype: ir.DataType | None, blind: Callable[[Probe], Array]
) -> Heads:
    """The last value after `start` that holds its heads side by side; failing that, `start`.

    On the way there, tokens that are `blind` may be set to zero, as the fused op does.
    """
    probes = editor.probes
    nodes: list[ir.Node] = []
    value, best, covering = start.value, start, list(probes.short)
    while not value.is_graph_output() and len(following := readers(value)) == 1:
        (node,) = following
        if not _zeroes(probes, node, value) and not (moves(node) and node.inputs[0] is value):
            break
        if not probes.is_regular(node.outputs[0]):
            break
        nodes.append(node)
        value = node.outputs[0]
        # optimum's 16-bit exports leave attention in float32.
        has_type = editor.dtype(value) in (dtype, editor.dtype(start.value))
        is_rows = len(probes.short[0][value].shape or ()) == 3 and has_type
        if is_op(node, "Where"):
            try:
                covering += mask_probes(probes, operand(node, 0))
            except Declined:
                break
        if is_rows and all(_keeps(p, start, nodes, blind) for p in dict.fromkeys(covering)):
            best = Heads(value)
    return best


def _zeroes(probes: Probes, node: ir.Node, value: ir.Value) -> bool:
    is_guard = is_op(node, "Where") and node.inputs[2] is value
    return is_guard and number(probes, operand(node, 1)) == 0


def _keeps(
    probe: Probe, start: Heads, nodes: list[ir.Node], blind: Callable[[Probe], Array]
) -> bool:
    batch, tokens, _ = probe.sizes
    if probe[start.value].shape is None:
        return False
    expected = array = numbered(probe, start.value)
    if start.heads_first:
        expected = expected.reshape(batch, -1, tokens, expected.shape[-1]).transpose(0, 2, 1, 3)
    expected = expected.reshape(batch, tokens, -1)
    for node in nodes:
        if not is_op(node, "Where"):
            array = moved(probe, node, array)
        elif (condition := probe[operand(node, 0)].array) is not None:
            array = np.where(condition, 0, array)
        else:
            return False
    if array.shape != expected.shape:
        return False
    return bool(np.all((array == expected) | ((array == 0) & blind(probe)[..., None])))
