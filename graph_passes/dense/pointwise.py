"""Groups each chain of elementwise nodes into one Pointwise."""

import numpy as np
import onnx_ir as ir

from ...format.graph import FLOAT_TYPES, is_constant, scalar
from ...format.ops import POINTWISE
from ...format.ops.limits import MOST_POINTWISE_INPUTS
from ..editor import Editor
from .formulas import Step, formula, spell
from .weights import reshaped, shape_of

_MOST_NODES = 32  # in one formula: its kernel is compiled from it
_HIGHEST_RANK = 3  # [B,S,W]; anything higher is inside an attention layer that did not fuse


def fuse_pointwise(editor: Editor) -> None:
    """A chain ends at each value that something else reads, so nothing is computed twice."""
    steps = {n: step for n in editor.graph if (step := spell(n)) and _fits(editor, n)}
    order = {node: index for index, node in enumerate(steps)}
    taken: set[ir.Node] = set()
    for last in reversed(steps):
        if last not in taken:
            group = _group(last, order)
            taken.update(group)
            _emit(editor, {node.outputs[0]: steps[node] for node in group}, _inputs(group))
    editor.tidy()


def _fits(editor: Editor, node: ir.Node) -> bool:
    """Whether it works on float activations of one shape, with numbers and constant rows."""
    result, probes = node.outputs[0], editor.probes
    shapes, width = probes.shapes(result), probes.width(result)
    if shapes is None or not width or not 0 < len(shapes[0]) <= _HIGHEST_RANK:
        return False
    inputs = [value for value in node.inputs if value is not None]
    activations = [value for value in inputs if not is_constant(value)]
    if not activations or not probes.is_activation(result):
        return False
    if any(probes.shapes(value) != shapes for value in activations):
        return False
    if any(editor.dtype(value) not in FLOAT_TYPES for value in (*activations, result)):
        return False
    for value in filter(is_constant, inputs):
        if (number := scalar(value)) is not None:
            is_open_limit = node.op_type == "Clip" and number == _no_limit(node, value)
            if not (np.isfinite(number) or is_open_limit):
                return False
        elif editor.dtype(value) not in FLOAT_TYPES or not _is_row(shape_of(value), width):
            return False
    return True


def _no_limit(clip: ir.Node, limit: ir.Value) -> float:
    return -np.inf if clip.inputs[1] is limit else np.inf


def _is_row(shape: tuple[int, ...], width: int) -> bool:
    return shape[-1] == width and all(size == 1 for size in shape[:-1])


def _group(last: ir.Node, order: dict[ir.Node, int]) -> list[ir.Node]:
    """`last`, then the nodes before it that only the group reads."""
    group, seen = [last], {last}
    while len(group) < _MOST_NODES:
        producers = (value.producer() for value in _inputs(group))
        candidates = [node for node in producers if node and node in order and node not in seen]
        if not candidates:
            break
        node = max(candidates, key=order.__getitem__)  # all its readers have been considered
        seen.add(node)
        value = node.outputs[0]
        is_private = set(value.consumers()) <= set(group) and not value.is_graph_output()
        if is_private and len(_inputs([*group, node])) <= MOST_POINTWISE_INPUTS:
            group.append(node)
    return group


def _inputs(group: list[ir.Node]) -> list[ir.Value]:
    """The tensors that a group reads, activations first."""
    inside = {node.outputs[0] for node in group}
    values = dict.fromkeys(value for node in reversed(group) for value in node.inputs)
    tensors = [v for v in values if v is not None and v not in inside and scalar(v) is None]
    return sorted(tensors, key=is_constant)


def _emit(editor: Editor, steps: dict[ir.Value, Step], inputs: list[ir.Value]) -> None:
    def definition(value: ir.Value) -> Step | str | float:
        if (number := scalar(value)) is not None:
            return number
        return steps.get(value) or f"x{inputs.index(value)}"

    result = next(iter(steps))
    dtype = editor.dtype(result)
    assert dtype is not None
    rows = [reshaped(editor, v, shape_of(v)[-1:]) if is_constant(v) else v for v in inputs]
    (y,) = editor.fused(
        POINTWISE, {"x": rows}, [dtype], formula=formula(result, definition), to=dtype
    )
    editor.replace(result, y)
