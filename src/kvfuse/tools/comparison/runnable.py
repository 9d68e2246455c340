"""Edits without which stock ONNX Runtime's CPU provider cannot run an original as it is fed."""

from collections.abc import Callable

import onnx_ir as ir

from ...format.graph import attribute, optional

Edit = Callable[[ir.Model], None]

_EVICTS = "sliding_window_cache"


def needed_edits(model: ir.Model) -> list[Edit]:
    needs = {
        _spell_out_head_norms: _head_norm_nodes(model),
        _keep_every_token: any(attribute(node, _EVICTS) for node in model.graph),
    }
    return [edit for edit, is_needed in needs.items() if is_needed]


def _keep_every_token(model: ir.Model) -> None:
    """A cache that evicts is a buffer of the caller's, and cannot start empty. Its window stays."""
    for node in model.graph:
        node.attributes.pop(_EVICTS, None)


def _head_norm_nodes(model: ir.Model) -> list[ir.Node]:
    """The GroupQueryAttention nodes that normalise Q and K, which ORT's CPU kernel cannot."""
    nodes = (node for node in model.graph if node.op_type == "GroupQueryAttention")
    return [node for node in nodes if all(node.inputs[:2]) and any(node.inputs[14:16])]


def _spell_out_head_norms(model: ir.Model) -> None:
    for node in _head_norm_nodes(model):
        tape = ir.tape.Tape()
        for index, letter in enumerate("qk"):
            if (weight := optional(node, 14 + index)) is None:
                continue
            heads = attribute(node, "kv_num_heads" if index else "num_heads")
            by_head, by_row = (
                tape.op("Constant", [], {"value_ints": shape})
                for shape in ([0, 0, heads, -1], [0, 0, -1])
            )
            epsilon = attribute(
                node, f"{letter}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6)
            )
            x = tape.op("Reshape", [node.inputs[index], by_head])
            x = tape.op("SimplifiedLayerNormalization", [x, weight], {"epsilon": epsilon})
            node.replace_input_with(index, tape.op("Reshape", [x, by_row]))
            node.replace_input_with(14 + index, None)
        model.graph.insert_before(node, tape.nodes)
