"""Merged decoders: If(use_cache_branch) between a decoder with a past, and one for prompts.

The passes see the first as the whole graph. The If goes if that one does the other's work too.
"""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from ..format.errors import Declined
from ..format.graph import attribute, branches, is_op, operand, upstream
from ..format.ops import LOCATE
from .editor import Editor
from .probes.made_up_steps import is_past
from .prompts import check_equal_on_prompts


@dataclass(frozen=True)
class Merged:
    """What was taken out of the graph."""

    choice: ir.Node
    branch: ir.Graph  # the one with a past, now empty
    other: ir.Graph
    outputs: tuple[ir.Value, ...]
    difference: Declined | None


def open_merged(model: ir.Model) -> Merged | None:
    """If the model is a merged decoder, makes its branch with a past the graph."""
    graph = model.graph
    choice = graph.outputs[0].producer()
    if choice is None or not is_op(choice, "If") or not operand(choice, 0).is_graph_input():
        return None
    other, branch = sorted(branches(choice), key=_reads_past)
    if _reads_past(other) or not _reads_past(branch):
        return None
    if set(graph.outputs) != set(choice.outputs) or any(v.uses() for v in choice.outputs):
        return None
    outputs, results = tuple(graph.outputs), dict(zip(choice.outputs, branch.outputs, strict=True))
    branch.outputs.clear()
    graph.remove(choice)
    _move(branch, graph)
    graph.outputs[:] = [results[output] for output in outputs]
    for output, result in results.items():
        result.name, result.type = output.name, output.type
    try:
        check_equal_on_prompts(model, list(zip(results.values(), other.outputs, strict=True)))
    except Declined as difference:
        return Merged(choice, branch, other, outputs, difference)
    return Merged(choice, branch, other, outputs, None)


def drop_choice(editor: Editor, merged: Merged) -> bool:
    """After the attention pass. False, with the reason in the report, if the If must stay."""
    report, difference = editor.report, merged.difference
    if difference is None and (report.fused_layers < report.layers or not _ignores_past(editor)):
        difference = Declined(None, "nothing says that the past given with a prompt is not real")
    if difference is not None:
        reason = f"only its branch with a past is fused: {difference.reason}"
        if report.fused_layers:
            editor.decline(merged.choice, Declined(None, reason))
        return False
    for node in (merged.choice, *merged.other.all_nodes()):
        node.resize_inputs(0)
    for output, result in zip(merged.outputs, editor.graph.outputs, strict=True):
        result.shape = output.shape
    editor.tidy()
    return True


def restore_choice(graph: ir.Graph, merged: Merged) -> None:
    """Puts the graph, as the passes have left it, back into its branch."""
    results = dict(zip(merged.outputs, graph.outputs, strict=True))
    graph.outputs.clear()
    read = (value for node in merged.other.all_nodes() for value in node.inputs if value)
    _move(graph, merged.branch, {*graph.inputs, *upstream(read, into_branches=True)})
    merged.branch.outputs.extend(results[output] for output in merged.choice.outputs)
    graph.append(merged.choice)
    graph.outputs.extend(merged.outputs)


def _reads_past(branch: ir.Graph) -> bool:
    return any(is_past(value) for node in branch for value in node.inputs)


def _ignores_past(editor: Editor) -> bool:
    """Whether the mask's width gives the length: with a prompt, callers pass a dummy past."""
    nodes = list(editor.nodes(LOCATE))
    return bool(nodes) and all(
        LOCATE.input(node, "attention_mask") and not attribute(node, "mask_counts")
        for node in nodes
    )


def _move(source: ir.Graph, target: ir.Graph, staying: Collection[ir.Value] = ()) -> None:
    """Moves the nodes and the initializers, but for those of `staying`."""
    nodes = [node for node in source if not any(v in staying for v in node.outputs)]
    source.remove(nodes)
    target.extend(nodes)
    for name, value in list(source.initializers.items()):
        if value not in staying:
            target.register_initializer(source.initializers.pop(name))
