"""Matches com.microsoft GroupQueryAttention."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..errors import Declined
from ..graph import FLOAT_TYPES, attribute, operand, optional
from ..probe import MASK
from .layer import Layer, Lengths, Operand, Rotary, Tables

_UNSUPPORTED_INPUTS = {
    10: "attention_bias",
    11: "head_sink",
    12: "k_scale",
    13: "v_scale",
    14: "q_norm_weight",
    15: "k_norm_weight",
    16: "query_seqlens",
}
_HONOURED = {
    "num_heads",
    "kv_num_heads",
    "scale",
    "softcap",
    "local_window_size",
    "do_rotary",
    "rotary_interleaved",
}
_HARMLESS_VALUES = {
    "causal": (1,),
    "smooth_softmax": (0, -1),
    "qk_output": (0,),
    "sliding_window_cache": (0,),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
    "kv_cache_bit_width": (0,),
}


def match_gqa(editor: Editor, node: ir.Node) -> Layer:
    _check_allow_list(node)
    past_key, past_value = optional(node, 3), optional(node, 4)
    if past_key is None or past_value is None:
        raise Declined(node, "it has no past_key and past_value")
    if not (past_key.is_graph_input() and past_value.is_graph_input()):
        raise Declined(node, "its past is not a graph input")

    operands = [value for value in node.inputs[:3] if value is not None]
    heads, kv_heads = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
    if len(operands) == 2 or heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise Declined(node, "its operands or head counts are inconsistent")
    width = editor.probes.width(operands[0])
    packed_heads = heads if len(operands) == 3 else heads + 2 * kv_heads
    head_size = width // packed_heads if width else editor.probes.width(past_key)
    if head_size is None:
        raise Declined(node, "the head size is not fixed")
    window = attribute(node, "local_window_size", -1)
    if window == 0 or window < -1:
        raise Declined(node, f"local_window_size is {window}")

    rotary = _rotary(editor, node, head_size) if attribute(node, "do_rotary", 0) else None
    presents = [*node.outputs[1:3], None, None]
    return Layer(
        operands=tuple(Operand(value) for value in operands),
        pasts=(past_key, past_value),
        presents=(presents[0], presents[1]),
        output=node.outputs[0],
        dtype=editor.dtype(operands[0]),
        lengths=replace(_lengths(editor, node), position_ids=optional(node, 9) if rotary else None),
        rotary=rotary,
        num_heads=heads,
        kv_num_heads=kv_heads,
        head_size=head_size,
        scale=attribute(node, "scale", 0.0) or head_size**-0.5,
        window=max(window, 0),
        softcap=max(attribute(node, "softcap", 0.0), 0.0),
    )


def _check_allow_list(node: ir.Node) -> None:
    for index in range(min(_UNSUPPORTED_INPUTS), len(node.inputs)):
        if node.inputs[index] is not None:
            raise Declined(node, f"input {_UNSUPPORTED_INPUTS.get(index, index)} is not supported")
    for name, setting in node.attributes.items():
        if name not in _HONOURED and setting.value not in _HARMLESS_VALUES.get(name, ()):
            raise Declined(node, f"attribute {name}={setting.value!r} is not supported")
    if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
        raise Declined(node, "output output_qk is not supported")


def _rotary(editor: Editor, node: ir.Node, head_size: int) -> Rotary:
    cos, sin = optional(node, 7), optional(node, 8)
    if cos is None or sin is None:
        raise Declined(node, "do_rotary is set without cos_cache and sin_cache")
    pairs = editor.probes.width(cos)
    if not pairs or pairs != editor.probes.width(sin) or 2 * pairs > head_size:
        raise Declined(node, "the width of the rotary tables is not fixed, or exceeds the head")
    if editor.dtype(cos) not in FLOAT_TYPES or editor.dtype(cos) != editor.dtype(sin):
        raise Declined(node, "the type of the rotary tables is not known")
    return Rotary(Tables(cos, sin), 2 * pairs, bool(attribute(node, "rotary_interleaved", 0)))


def _lengths(editor: Editor, node: ir.Node) -> Lengths:
    """The mask itself, if the lengths are its row sums and its width; else the node's inputs."""
    seqlens_k, total = operand(node, 5), operand(node, 6)
    mask = editor.graph_input(MASK)
    if mask is not None and all(
        (lengths := probe[seqlens_k].array) is not None
        and (width := probe[total].array) is not None
        and np.array_equal(lengths.ravel(), probe.mask.sum(axis=1) - 1)
        and np.array_equal(width.ravel(), [probe.total])
        for probe in editor.probes.covering([seqlens_k, total])
    ):
        return Lengths(mask, mask_counts=True)
    for value in (seqlens_k, total):
        value.dtype = ir.DataType.INT32
    return Lengths(seqlens_k=seqlens_k, total_sequence_length=total)
