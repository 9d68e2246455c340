"""Lets the layers that have a sliding window hold fewer slots than a model's others."""

import onnx_ir as ir

from .graph import attribute
from .layout import Layout
from .nodes import make_node
from .ops import APPEND, ATTENTION, LOCATE, LOCATE_WHOLE, attach_functions
from .survey import layout_of

_PASTS = ("past_key", "past_value")


def finished_layout(model: ir.Model, unfused_layers: int, positions: int | None) -> Layout:
    """Gives a decoder its LocateWhole, if it can use one, and its ops their bodies."""
    layout = layout_of(model, unfused_layers, positions)
    locates = list(filter(LOCATE.matches, model.graph))
    if len(locates) == 1 and _can_slide(locates[0], layout):
        windows = {node: _window(node, layout) for node in filter(APPEND.matches, model.graph)}
        if any(windows.values()):
            _add_locate_whole(model.graph, locates[0], windows)
            layout = layout_of(model, unfused_layers, positions)
    attach_functions(model)
    return layout


def _can_slide(locate: ir.Node, layout: Layout) -> bool:
    """Whether nothing but attention would notice that slots have moved."""
    mask = LOCATE.input(locate, "attention_mask")
    if mask is None or not mask.is_graph_input() or set(mask.consumers()) != {locate}:
        return False
    spans, _, occupied = locate.outputs
    readers = (*spans.consumers(), *occupied.consumers())
    return (
        all(APPEND.matches(reader) or ATTENTION.matches(reader) for reader in readers)
        and not any(value.is_graph_output() for value in (spans, occupied))
        and not any(LOCATE.input(locate, name) for name in ("query_seqlens", "bias"))
        and (layout.takes_marks and layout.in_place and layout.causal)
        and not (layout.unfused_layers or layout.states)
        and not (layout.rotary_switch or layout.steady_length)
    )


def _window(append: ir.Node, layout: Layout) -> int:
    """The most slots that a reader of its caches sees, or 0 for all."""
    readers = {reader for present in append.outputs[1:] for reader in present.consumers()}
    if not all(ATTENTION.matches(node) and not ATTENTION.input(node, "bias") for node in readers):
        return 0
    windows = [attribute(node, "window") for node in readers] or [0]
    is_reached = layout.positions is None or max(windows) < layout.positions
    return int(max(windows)) if all(windows) and is_reached else 0


def _add_locate_whole(graph: ir.Graph, locate: ir.Node, windows: dict[ir.Node, int]) -> None:
    sliding = [node for node, window in windows.items() if window]
    own = [APPEND.input(node, name) for node in sliding for name in _PASTS]
    others = [APPEND.input(n, name) for n in windows if not windows[n] for name in _PASTS]
    sliding += [reader for node in sliding for reader in node.outputs[1].consumers()]
    spans, positions, occupied = locate.outputs
    counts_positions = LOCATE.input(locate, "position_ids") is None
    checked, *wholes = outputs = [
        ir.val(f"{locate.name or 'kvfuse'}/whole_{name}", like.dtype)
        for name, like in zip(LOCATE_WHOLE.outputs, (spans, *locate.outputs), strict=True)
    ]
    for value, whole in zip(locate.outputs, wholes, strict=True):
        for reader, index in value.uses():
            if value is positions:
                reader.replace_input_with(index, whole if counts_positions else value)
            elif reader not in sliding:
                reader.replace_input_with(index, whole)
            elif value is spans:
                reader.replace_input_with(index, checked)

    first = LOCATE.inputs.index("caches")
    locate.resize_inputs(first + len(own))
    for index, past in enumerate(own, first):
        locate.replace_input_with(index, past)
    inputs = {name: LOCATE.input(locate, name) for name in ("tokens", "attention_mask")}
    inputs |= {"window_spans": spans, "window_occupied": occupied}
    if counts_positions:
        inputs["position_limit"] = LOCATE.input(locate, "position_limit")
    given = {**inputs, "caches": [own[0], *others]}
    graph.insert_after(
        locate, make_node(LOCATE_WHOLE, given, outputs, window=max(windows.values()))
    )
