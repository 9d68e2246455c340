"""Turns MoE, QMoE and a gated shared expert into Route, ProjectExperts and MixExperts."""

import math

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.graph import (
    FLOAT_TYPES,
    attribute,
    both_orders,
    is_op,
    only_reader,
    operand,
    optional,
    producer,
)
from ...format.ops import CONTRIB, POINTWISE, PROJECT, Setting
from ...format.ops.experts import MIX_EXPERTS, PROJECT_EXPERTS, ROUTE
from ...format.weights import Weight
from ..attention.forms.core import check_allow_list, inputs_from
from ..dense.formulas import formula, gated
from ..dense.projections import whole_project
from ..dense.weights import reshaped
from ..editor import Editor
from .weights import Experts, read_experts

_HONOURED = (
    *("k", "activation_alpha", "activation_beta", "swiglu_limit", "accuracy_level", "block_size"),
    *("expert_weight_bits", "fc1_expert_weight_bits", "fc2_expert_weight_bits"),
    "fc3_expert_weight_bits",
)
_SETTINGS = {
    "activation_type": ("swiglu", "geglu"),
    "swiglu_fusion": (0, 1, 2),
    "normalize_routing_weights": (0, 1),
    "use_sparse_mixer": (0,),
    "swiglu_limit_after_activation": (0,),
    "weights_prepacked": (-1, 0, 1),
    "quant_type": ("int", "fp4"),
}
_UNSUPPORTED_INPUTS = {"MoE": {6: "fc3"}, "QMoE": {8: "fc3", 14: "router_weights"}}


def fuse_experts(editor: Editor) -> None:
    """Follows `fuse_projections`, and comes before `fuse_pointwise`."""
    for node in [node for node in editor.graph if is_op(node, "GatedAdd", domain=CONTRIB)]:
        _lower_gated_add(editor, node)
    editor.tidy()
    for node in list(editor.graph):
        try:
            if is_op(node, *_UNSUPPORTED_INPUTS, domain=CONTRIB):
                _fuse_mixture(editor, node)
            elif is_op(node, "Mul"):
                _fuse_shared_expert(editor, node)
        except Declined as refusal:
            editor.decline(node, refusal)
    editor.tidy()


def _fuse_mixture(editor: Editor, node: ir.Node) -> None:
    refused = _UNSUPPORTED_INPUTS[node.op_type] | inputs_from(node, 17)
    check_allow_list(node, refused, _HONOURED, _SETTINGS)
    x, activation = operand(node, 0), attribute(node, "activation_type", "relu")
    dtype, width = editor.dtype(x), editor.probes.width(x)
    if activation == "relu" or dtype is None or dtype not in FLOAT_TYPES or not width:
        raise Declined(node, "its experts are not gated, or its input's type or width is not known")
    first, second = read_experts(node, width, dtype)
    routing: dict[str, Setting] = {"num_experts": first.count, "k": attribute(node, "k", 1)}
    routing["renormalise"] = attribute(node, "normalize_routing_weights", 0)
    if node.op_type == "QMoE" and not routing["renormalise"]:
        raise Declined(node, "without normalize_routing_weights, ORT's CPU and CUDA kernels differ")
    for fault in ROUTE.attribute_faults(routing):
        raise Declined(node, fault)

    logits = {"logits": _router_logits(editor, node, first.count)}
    chosen, shares = editor.fused(ROUTE, logits, [ir.DataType.INT32, ir.DataType.FLOAT], **routing)
    level = attribute(node, "accuracy_level", 0)
    halves = editor.fused(
        PROJECT_EXPERTS,
        {"x": x, "experts": chosen, **_inputs(editor, first)},
        [dtype, dtype],
        **_settings(first),
        accuracy_level=level,
    )
    limit = attribute(node, "swiglu_limit", math.inf)
    alpha, beta = attribute(node, "activation_alpha", 1.0), attribute(node, "activation_beta", 0.0)
    step = gated(halves[0], halves[1], activation, alpha, beta, limit)
    text = formula(step, lambda half: f"x{halves.index(half)}")
    (inner,) = editor.fused(POINTWISE, {"x": halves}, [dtype], formula=text, to=dtype)
    inputs = {"x": inner, "experts": chosen, "shares": shares, **_inputs(editor, second)}
    y = editor.fused(MIX_EXPERTS, inputs, [dtype], **_settings(second), accuracy_level=level)
    editor.replace(node.outputs[0], *y)


def _router_logits(editor: Editor, node: ir.Node, count: int) -> ir.Value:
    """With the axes of the node's input, which itself takes them flat."""
    probes, x, flat = editor.probes, operand(node, 0), operand(node, 1)
    wanted = [(*shape[:-1], count) for shape in probes.shapes(x) or [(-1, 0)]]
    logits = flat
    while probes.shapes(logits) != wanted and (view := producer(logits, "Reshape", "Flatten")):
        logits = operand(view, 0)
    if probes.shapes(logits) == wanted and probes.is_regular(logits):
        return logits
    int64 = ir.DataType.INT64
    first, last, experts = (editor.initializer("shape", np.array([n])) for n in (0, -1, count))
    leading = editor.standard("Slice", int64, editor.standard("Shape", int64, x), first, last)
    shape = editor.standard("Concat", int64, leading, experts, axis=0)
    return editor.standard("Reshape", editor.dtype(flat), flat, shape)


def _inputs(editor: Editor, experts: Experts) -> dict[str, ir.Value]:
    inputs = experts.weight.inputs(editor.initializer, experts.count)
    if experts.bias is not None:
        inputs["bias"] = editor.initializer("bias", experts.bias)
    return inputs


def _settings(experts: Experts) -> dict[str, Setting]:
    return experts.weight.settings | {"out_features": experts.weight.out_features // experts.count}


def _lower_gated_add(editor: Editor, node: ir.Node) -> None:
    if not optional(node, 3) and not node.attributes:
        x, y, gate = (operand(node, index) for index in range(3))
        scaled = editor.standard("Mul", editor.dtype(x), y, gate)
        editor.replace(node.outputs[0], editor.standard("Add", editor.dtype(x), x, scaled))


def _fuse_shared_expert(editor: Editor, times: ir.Node) -> None:
    """A projection times the sigmoid of one number a token is a mixture of one expert."""
    probes = editor.probes
    for y, share in both_orders(times):
        down, sigmoid = whole_project(y), producer(share, "Sigmoid")
        if down is None or sigmoid is None or only_reader(y) is None or attribute(down, "norm"):
            continue
        if probes.shapes(share) != [(*shape[:-1], 1) for shape in probes.shapes(y) or [()]]:
            continue
        types = [ir.DataType.INT32, ir.DataType.FLOAT]
        chosen, shares = editor.fused(ROUTE, {"logits": operand(sigmoid, 0)}, types, sigmoid=1)
        weight = Weight.of(down)
        inputs = {"x": operand(down, 0), "experts": chosen, "shares": shares}
        inputs |= weight.inputs(editor.initializer, experts=1)
        if bias := PROJECT.input(down, "bias"):
            inputs["bias"] = reshaped(editor, bias, [1, weight.out_features])
        settings = weight.settings | {"accuracy_level": attribute(down, "accuracy_level")}
        editor.replace(times.outputs[0], *editor.fused(MIX_EXPERTS, inputs, [y.dtype], **settings))
        return
