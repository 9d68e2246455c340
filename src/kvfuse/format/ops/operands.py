"""CheckOperands: refuses a layer's misshapen operand before any layer has stored its tokens."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .checks import after, failure, mismatch
from .definition import Kernels, Op, dim
from .signature import ANY, FLOAT32, FLOATS, HEADS, optional


def _body(
    op: OpBuilder,
    tokens: ir.Value,
    bias: ir.Value | None,
    located_bias: ir.Value | None,
    sinks: ir.Value | None,
    q_norm_weight: ir.Value | None,
    k_norm_weight: ir.Value | None,
    k_scale: ir.Value | None,
    v_scale: ir.Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    head_size: int,
) -> Any:
    """Raises unless the operands have the shapes that one layer's Append and Attention need.

    It reads only shapes. `bias` must be at least as wide as `located_bias`, whose width Locate
    checks. The result is an empty float tensor, with the first two axes of `tokens` and then one of
    size 0. Locate takes it as its `tokens`, so every store depends on the check.
    """
    failures = []

    def one_or(name: str, size: ir.Value, full: Any) -> None:
        bad = op.Not(op.Or(op.Equal(size, 1), op.Equal(size, full)))
        failures.append(failure(op, name, bad, size))

    if bias is not None:
        rows, heads, count, width = (dim(op, bias, axis) for axis in range(4))
        one_or("attention_bias_differs_in_batch", rows, dim(op, tokens, 0))
        one_or("attention_bias_differs_in_heads", heads, num_heads)
        failures.append(mismatch(op, "attention_bias_differs_in_tokens", count, dim(op, tokens, 1)))
        if located_bias is not None:
            is_narrower = op.Less(width, dim(op, located_bias, 3))
            failures.append(failure(op, "attention_bias_differs_in_width", is_narrower, width))
    for name, vector, size in (
        ("head_sink", sinks, num_heads),
        ("q_norm_weight", q_norm_weight, head_size),
        ("k_norm_weight", k_norm_weight, head_size),
    ):
        if vector is not None:
            expected = op.Constant(value_int=size)
            failures.append(mismatch(op, f"{name}_differs_in_shape", op.Size(vector), expected))
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None:
            one_or(f"{name}_differs_in_shape", op.Size(scale), kv_num_heads * head_size)
    axes = op.Concat(op.Slice(op.Shape(tokens), [0], [2]), op.Constant(value_ints=[0]), axis=0)
    return op.ConstantOfShape(after(op, failures, axes))


CHECK_OPERANDS = Op(
    "CheckOperands",
    inputs={
        "tokens": ANY,
        "bias": optional(ANY),
        "located_bias": optional(ANY),
        "sinks": optional(FLOATS),
        "q_norm_weight": optional(FLOATS),
        "k_norm_weight": optional(FLOATS),
        "k_scale": optional(FLOAT32),
        "v_scale": optional(FLOAT32),
    },
    outputs={"checked_tokens": FLOAT32},
    attributes=HEADS,
    body=_body,
    kernels=Kernels.CPU | Kernels.GPU,
)
