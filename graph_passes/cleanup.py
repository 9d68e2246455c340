"""Removes the spellings that differ between exporters and change no value."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ..format.graph import attribute, is_constant, is_op, is_unread, operand, optional
from ..format.ops import CONTRIB, DOMAIN
from .dense.reshapes import drop_idle_moves, unflatten_tokens
from .dense.weights import load_small_tensors, shape_of
from .editor import Editor
from .recurrent import RECURRENT_OPS

_LONGEST_FOLDED_VECTOR = 2**16
_FOLDED = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Exp"),
    *("Cast", "CastLike"),
    *("Reshape", "Squeeze", "Unsqueeze", "Concat", "Slice", "Gather", "Expand", "ConstantOfShape"),
)


def inline_functions(model: ir.Model) -> None:
    """Some exporters write each module as a function."""

    def is_unknown(function: ir.Function) -> bool:
        return function.domain != DOMAIN and (function.domain, function.name) not in RECURRENT_OPS

    if any(map(is_unknown, model.functions.values())):
        common.InlinePass(is_unknown)(model)


def simplify(editor: Editor) -> None:
    """Leaves constants as initializers, products as MatMul, and no idle Identity or Cast."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editor.model)
    load_small_tensors(editor.model)
    editor.tidy()
    products = [node for node in editor.graph if _is_plain_gemm(node)]
    _drop_idle_casts(editor)
    for node in products:
        _lower_gemm(editor, node)
    if products:
        editor.tidy()
        unflatten_tokens(editor)
    if scaled := [node for node in editor.graph if is_op(node, "FusedMatMul", domain=CONTRIB)]:
        for node in scaled:
            _lower_fused_product(editor, node)
        editor.tidy()


def simplify_the_rest(editor: Editor) -> None:
    """What is worth doing only to the few nodes that attention leaves."""
    _fold_vectors(editor)
    _drop_idle_casts(editor)
    drop_idle_moves(editor)
    editor.tidy()


def _drop_idle_casts(editor: Editor) -> None:
    for node in list(editor.graph):
        if is_op(node, "Identity") or (
            is_op(node, "Cast") and attribute(node, "to") == editor.dtype(operand(node, 0))
        ):
            editor.substitute(node.outputs[0], operand(node, 0))
            if is_unread(*node.outputs):
                editor.graph.remove(node, safe=True)


def _is_plain_gemm(node: ir.Node) -> bool:
    return (
        is_op(node, "Gemm")
        and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        and not attribute(node, "transA")
    )


def _lower_gemm(editor: Editor, node: ir.Node) -> None:
    dtype, weight = editor.dtype(node.outputs[0]), operand(node, 1)
    if attribute(node, "transB"):
        weight = editor.standard("Transpose", dtype, weight, perm=[1, 0])
    y = editor.standard("MatMul", dtype, operand(node, 0), weight)
    if bias := optional(node, 2):
        y = editor.standard("Add", dtype, y, bias)
    editor.replace(node.outputs[0], y)


def _lower_fused_product(editor: Editor, node: ir.Node) -> None:
    """ORT's optimiser folds Transposes and a factor into FusedMatMul."""
    dtype, factors = editor.dtype(operand(node, 0)), []
    if dtype is None:
        return
    for index, side in enumerate("AB"):
        value = operand(node, index)
        shapes = editor.probes.shapes(value)
        if shapes is None or len(shapes[0]) < 2:
            return
        axes = list(range(len(shapes[0])))
        if attribute(node, f"transBatch{side}"):
            axes = [*axes[1:-1], 0, axes[-1]]
        if attribute(node, f"trans{side}"):
            axes = [*axes[:-2], axes[-1], axes[-2]]
        is_plain = axes == sorted(axes)
        factors.append(value if is_plain else editor.standard("Transpose", dtype, value, perm=axes))
    y = editor.standard("MatMul", dtype, *factors)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        factor = editor.initializer("alpha", np.array(alpha, dtype.numpy()))
        y = editor.standard("Mul", dtype, y, factor)
    editor.substitute(node.outputs[0], y)


def _fold_vectors(editor: Editor) -> None:
    """Gemma's gain of 1 + w, say. Matrices are left to the passes that can stream them."""
    for node in list(editor.graph):
        result = node.outputs[0]
        if not is_op(node, *_FOLDED) or result.is_graph_output():
            continue
        if not all(v is None or (is_constant(v) and _is_vector(shape_of(v))) for v in node.inputs):
            continue
        fact = editor.probes.short[0][result]
        if (
            fact.shape is not None
            and _is_vector(fact.shape)
            and (array := fact.contents()) is not None
        ):
            result.replace_all_uses_with(editor.initializer("constant", array))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) == max(shape, default=1) <= _LONGEST_FOLDED_VECTOR
