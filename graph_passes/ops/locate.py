"""Locate: where a step's tokens go in the cache, after checking that they fit."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Op, arange, dim, reduce, to_long


def _failure(op: OpBuilder, name: str, bad: ir.Value, value: ir.Value) -> Any:
    """Zero, or an error whose text holds `name`: ONNX has no assert, but Gather checks indices."""
    index = op.Where(bad, op.Where(op.Equal(value, 0), -2, value), 0)
    zero = op.Gather(
        op.Constant(value_ints=[0]), op.Where(op.Equal(index, -1), -2, index), _name=name
    )
    return op.ReduceSum(zero, keepdims=0)


def _body(
    op: OpBuilder,
    tokens: ir.Value,
    attention_mask: ir.Value | None,
    seqlens_k: ir.Value | None,
    total_sequence_length: ir.Value | None,
    position_ids: ir.Value | None,
    position_limit: ir.Value | None,
    *caches: ir.Value,
    mask_counts: int,
) -> Any:
    """Checks a step's lengths and says where its S tokens go. Every store depends on it.

    A row's total is `seqlens_k + 1`; or, given `attention_mask` instead, its number of ones
    (`mask_counts=1`) or its width. The width then stands for `total_sequence_length`.

    Outputs: `spans` [B,2], each row's first new slot and its total; `positions` [B,S], which are
    `position_ids` or else the slots; `occupied` [B,C], the slots that hold a real token after the
    step. C is the present's length: the larger of the past's and `total_sequence_length`.
    """
    batch, count, past_length = dim(op, tokens, 0), dim(op, tokens, 1), dim(op, caches[0], 2)
    column = op.Concat(op.Unsqueeze(batch, [0]), op.Constant(value_ints=[1]), axis=0)
    if attention_mask is None:
        assert seqlens_k is not None
        assert total_sequence_length is not None
        width = op.ReduceSum(to_long(op, total_sequence_length), keepdims=0)
        total = op.Add(op.Reshape(to_long(op, seqlens_k), column), 1)
    else:
        width = dim(op, attention_mask, 1)
        real = op.Cast(attention_mask, to=ir.DataType.BOOL)
        ones = op.ReduceSum(to_long(op, real), [1])
        total = op.Reshape(ones, column) if mask_counts else op.Expand(width, column)

    capacity = op.Max(past_length, width)
    is_prompt = op.Equal(count, width)
    start = op.Where(is_prompt, 0, op.Sub(total, count))
    bad = op.Or(op.Less(total, 1), op.Greater(total, op.Where(is_prompt, count, capacity)))
    bad = op.Or(bad, op.Or(op.Less(start, 0), op.Greater(start, past_length)))
    failures = [_failure(op, "seqlens_k_is_out_of_bounds", bad, op.Sub(total, 1))]

    slots = op.Add(start, arange(op, count))
    # As in GroupQueryAttention, a prompt's right padding is at position 1.
    positions = op.Where(op.Less(slots, total), slots, 1) if position_ids is None else position_ids
    if position_limit is not None:
        outside = op.Or(op.Less(positions, 0), op.GreaterOrEqual(positions, position_limit))
        name = "seqlens_k_gives_a_position_outside_the_rotary_table"
        failures.append(_failure(op, name, outside, positions))
    for index, cache in enumerate(caches[1:], 1):
        length = dim(op, cache, 2)
        differs = op.Not(op.Equal(length, past_length))
        failures.append(_failure(op, f"cache_{index}_differs_in_length", differs, length))

    occupied = op.Less(arange(op, capacity), total)
    if attention_mask is not None and mask_counts:
        end = reduce(op, "ReduceMax", op.Where(real, op.Add(arange(op, width), 1), 0), 1)
        left_padded = op.Equal(op.Gather(attention_mask, [0], axis=1), 0)
        gap = op.Or(left_padded, op.And(is_prompt, op.Greater(end, total)))
        failures.append(_failure(op, "attention_mask_must_be_right_padded", gap, total))
    elif attention_mask is not None:
        last = op.Sub(width, 1)
        occupied = op.And(occupied, op.Gather(real, op.Min(arange(op, capacity), last), axis=1))

    spans = op.Concat(start, total, axis=1)
    for zero in failures:
        spans = op.Add(spans, zero)
    checked = op.Mul(op.Gather(spans, [0], axis=1), 0)
    return op.Cast(spans, to=ir.DataType.INT32), op.Add(positions, checked), occupied


LOCATE = Op(
    "Locate",
    inputs=(
        "tokens",
        "attention_mask",
        "seqlens_k",
        "total_sequence_length",
        "position_ids",
        "position_limit",
        "caches",
    ),
    outputs=("spans", "positions", "occupied"),
    attributes={"mask_counts": 0},
    body=_body,
)
