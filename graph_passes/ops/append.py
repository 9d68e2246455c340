"""Append: rotary embedding, and the store of K and V into the cache."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Op, arange, cast, dim, to_float, to_long


def _rotate(
    op: OpBuilder, x: ir.Value, cos: ir.Value, sin: ir.Value, size: int, span: int, interleaved: int
) -> Any:
    """Rotates the first `span` channels of x [B,S,heads,size]."""
    half = span // 2
    firsts = list(range(0, span, 2)) if interleaved else list(range(half))
    seconds = [channel + (1 if interleaved else half) for channel in firsts]
    a, b = op.Gather(x, firsts, axis=3), op.Gather(x, seconds, axis=3)
    cos, sin = op.Unsqueeze(cos, [2]), op.Unsqueeze(sin, [2])
    parts = [op.Sub(op.Mul(a, cos), op.Mul(b, sin)), op.Add(op.Mul(b, cos), op.Mul(a, sin))]
    if span < size:
        parts.append(op.Slice(x, [span], [size], [3]))
    order = [*firsts, *seconds, *range(span, size)]
    return op.Gather(op.Concat(*parts, axis=3), [order.index(c) for c in range(size)], axis=3)


def _store(op: OpBuilder, past: ir.Value, new: ir.Value, slots: ir.Value, length: ir.Value) -> Any:
    growth = op.Mul(op.Sub(length, dim(op, past, 2)), [0, 0, 0, 0, 0, 0, 1, 0])
    new = op.Transpose(new, perm=[0, 2, 1, 3])
    present = op.ScatterElements(
        op.Pad(to_float(op, past), growth), op.Expand(slots, op.Shape(new)), new, axis=2
    )
    return op.Cast(present, to=past.dtype)


def _body(
    op: OpBuilder,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_key: ir.Value,
    past_value: ir.Value,
    spans: ir.Value,
    occupied: ir.Value,
    cos: ir.Value | None,
    sin: ir.Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    head_size: int,
    rotary_size: int,
    interleaved: int,
) -> Any:
    """Rotates Q and K, and stores K and V from each row's first new slot on.

    `query` is [B,S,heads*size]; without `key` and `value` it holds Q, K and V side by side. The
    caches are [B,kv_heads,length,size], and each present is as long as `occupied` is wide. `cos`
    and `sin` [B,S,rotary_size/2] rotate the first `rotary_size` channels of each head.
    """
    if key is None or value is None:
        widths = [heads * head_size for heads in (num_heads, kv_num_heads, kv_num_heads)]
        parts = op.Split(to_float(op, query), widths, axis=2, _outputs=3)
    else:
        parts = [to_float(op, part) for part in (query, key, value)]
    q, k, v = (op.Reshape(part, [0, 0, -1, head_size]) for part in parts)
    if cos is not None and sin is not None:
        q, k = (_rotate(op, x, cos, sin, head_size, rotary_size, interleaved) for x in (q, k))

    start = op.Gather(to_long(op, spans), [0], axis=1)
    slots = op.Unsqueeze(op.Add(start, arange(op, dim(op, query, 1))), [1, 3])
    length = dim(op, occupied, 1)
    return (
        cast(op, op.Reshape(q, [0, 0, -1]), query.dtype),
        _store(op, past_key, k, slots, length),
        _store(op, past_value, v, slots, length),
    )


APPEND = Op(
    "Append",
    inputs=("query", "key", "value", "past_key", "past_value", "spans", "occupied", "cos", "sin"),
    outputs=("rotated_query", "present_key", "present_value"),
    attributes={
        "num_heads": 0,
        "kv_num_heads": 0,
        "head_size": 0,
        "rotary_size": 0,
        "interleaved": 0,
    },
    body=_body,
)
