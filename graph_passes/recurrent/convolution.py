"""Turns CausalConvWithState, and a product on either side of it, into ShortConv."""

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import attribute, both_orders, is_op, only_reader, operand, optional, producer
from ...format.ops.recurrent import SHORT_CONV
from ..attention.forms.core import check_allow_list
from ..dense.columns import token_width
from ..editor import Editor
from .states import emit_stateful

_SETTINGS = {
    "activation": ("none", "silu", "swish"),
    "ndim": (1,),
    "dilation": (1,),
    "state_channels_last": (-1, 0),
    **dict.fromkeys(("channels_last", "state_window", "state_update_capacity"), (0,)),
    **dict.fromkeys(("state_length", "input_channel_offset", "input_channels"), (0,)),
}


def fuse_convolution(editor: Editor, node: ir.Node) -> None:
    check_allow_list(node, {}, (), _SETTINGS)
    probes, given, result = editor.probes, operand(node, 0), node.outputs[0]
    weight, shift = probes.fixed(operand(node, 1)), optional(node, 2)
    bias = None if shift is None else probes.fixed(shift)
    if weight is None or weight.ndim != 3 or (shift and bias is None):
        raise Declined(node, "its weight or its bias is not constant")
    channels, _, kernel_size = weight.shape

    def rows(value: ir.Value) -> ir.Value:
        return editor.standard("Transpose", editor.dtype(given), value, perm=[0, 2, 1])

    def is_alike(value: ir.Value) -> bool:
        return probes.is_activation(value) and probes.shapes(value) == probes.shapes(given)

    factors = [given]
    if (before := producer(given, "Mul")) and all(map(is_alike, both_orders(before)[0])):
        factors = list(both_orders(before)[0])
    inputs = dict(zip(("x", "in_gate"), map(rows, factors), strict=False))
    if token_width(probes, inputs["x"]) != channels:
        raise Declined(node, "its input is not [batch, channels, tokens]")
    if (after := only_reader(result)) and is_op(after, "Mul"):
        gate = next(other for own, other in both_orders(after) if own is result)
        if gate is not result and is_alike(gate):
            inputs["out_gate"], result = rows(gate), after.outputs[0]
    inputs["weight"] = editor.initializer("weight", weight.reshape(channels, kernel_size))
    if bias is not None and bias.astype(np.float32).any():
        inputs["bias"] = editor.initializer("bias", bias)
    silu = int(attribute(node, "activation", "none") != "none")
    settings = {"channels": channels, "kernel_size": kernel_size, "silu": silu}
    y = emit_stateful(editor, node, SHORT_CONV, inputs, settings)
    probes.alias(y, inputs["x"])
    editor.replace(result, rows(y))
