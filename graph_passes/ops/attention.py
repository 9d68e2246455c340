"""Attention: causal grouped-query attention over the cache."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Op, arange, cast, dim, reduce, to_float, to_long


def _body(
    op: OpBuilder,
    query: ir.Value,
    key_cache: ir.Value,
    value_cache: ir.Value,
    spans: ir.Value,
    occupied: ir.Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    head_size: int,
    scale: float,
    window: int,
    softcap: float,
) -> Any:
    """Each query of [B,S,heads*size] attends to the slots up to its own, below its row's total.

    With `occupied`, only to the slots marked there. A `window` of W keeps W slots, its own
    included. A query that sees nothing gives zeros. Other slots never reach the result.
    """
    start, total = (op.Gather(to_long(op, spans), [i], axis=1) for i in (0, 1))
    longest = reduce(op, "ReduceMax", total, 0, keepdims=0)
    slots = arange(op, op.Squeeze(longest))
    held = op.Less(slots, total)
    if occupied is not None:
        held = op.And(held, op.Slice(occupied, [0], longest, [1]))
    own = op.Unsqueeze(op.Add(start, arange(op, dim(op, query, 1))), [2])
    visible = op.And(op.Unsqueeze(held, [1]), op.LessOrEqual(slots, own))
    if window:
        visible = op.And(visible, op.Greater(slots, op.Sub(own, window)))
        held = op.And(held, op.Greater(slots, op.Sub(start, window)))
    visible = op.Unsqueeze(visible, [1, 2])

    def live(cache: ir.Value) -> Any:
        rows = to_float(op, op.Slice(cache, [0], longest, [2]))
        return op.Unsqueeze(op.Where(op.Unsqueeze(held, [1, 3]), rows, 0.0), [2])

    grouped = [0, 0, kv_num_heads, num_heads // kv_num_heads, head_size]
    q = op.Transpose(op.Reshape(to_float(op, query), grouped), perm=[0, 2, 3, 1, 4])
    scores = op.Mul(op.MatMul(q, op.Transpose(live(key_cache), perm=[0, 1, 2, 4, 3])), scale)
    if softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    lowest = op.Constant(value_float=float(np.finfo(np.float32).min))
    weights = op.Where(visible, op.Softmax(op.Where(visible, scores, lowest), axis=-1), 0.0)
    mixed = op.Transpose(op.MatMul(weights, live(value_cache)), perm=[0, 3, 1, 2, 4])
    return cast(op, op.Reshape(mixed, [0, 0, -1]), query.dtype)


ATTENTION = Op(
    "Attention",
    inputs=("query", "key_cache", "value_cache", "spans", "occupied"),
    outputs=("output",),
    attributes={
        "num_heads": 0,
        "kv_num_heads": 0,
        "head_size": 0,
        "scale": 1.0,
        "window": 0,
        "softcap": 0.0,
    },
    body=_body,
)
