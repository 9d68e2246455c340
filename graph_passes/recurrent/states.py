"""What both recurrent ops need of the graph around them."""

from collections.abc import Mapping

import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import FLOAT_TYPES, only_reader, optional, upstream
from ...format.nodes import listed
from ...format.ops import APPEND, LOCATE, Op, Setting
from ..editor import Editor


def emit_stateful(
    editor: Editor,
    node: ir.Node,
    op: Op,
    inputs: Mapping[str, ir.Value | None],
    settings: Mapping[str, Setting],
) -> ir.Value:
    """Adds `op`, with the state that is `node`'s input 3 and output 1. Returns its result."""
    past, dtype = optional(node, 3), editor.dtype(node.outputs[0])
    if past is None or not past.is_graph_input() or only_reader(past) is not node:
        raise Declined(node, "its past state is not a graph input of its own")
    if len(node.outputs) != 2 or not node.outputs[1].is_graph_output() or node.outputs[1].uses():
        raise Declined(node, "its present state is not just a graph output")
    if dtype not in FLOAT_TYPES or past.dtype not in FLOAT_TYPES:
        raise Declined(node, f"{dtype} with a state of {past.dtype} is not supported")
    for fault in op.attribute_faults(settings):
        raise Declined(node, fault)
    inputs = {**inputs, **_places(editor, node), "past": past}
    y, present = editor.fused(op, inputs, [dtype, past.dtype], **settings)
    editor.replace(node.outputs[1], present)
    return y


def _places(editor: Editor, node: ir.Node) -> dict[str, ir.Value | None]:
    tokens = editor.probes.interface.tokens
    for locate in editor.nodes(LOCATE):
        is_early = not any(v.producer() is node for v in upstream(filter(None, locate.inputs)))
        stores = any(map(APPEND.matches, locate.outputs[0].consumers()))
        if is_early and stores and tokens in upstream(filter(None, locate.inputs[:1])):
            spans, _, occupied = locate.outputs
            cache = listed(LOCATE.input(locate, "caches"))[0]
            return {"spans": spans, "occupied": occupied, "cache": cache}
    raise Declined(node, "no fused attention layer with a dense cache says where its tokens are")
