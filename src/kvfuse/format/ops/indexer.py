"""IndexerLogits and CandidateLogits, which score cached tokens for sparse attention."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .checks import after, failure
from .definition import Kernels, Op, arange, dim, to_float, to_long
from .limits import LARGEST_HEAD_SIZE, LONGEST_CACHE, MOST_HEADS
from .rows import INFINITY, PageTable, checked_ends, per_row, with_last
from .signature import FLOAT32, FLOATS, INT32, Bounded, one_of, optional


def _table(op: OpBuilder, keys: ir.Value, block_table: ir.Value | None) -> PageTable:
    if block_table is not None:
        return PageTable.of(op, block_table, keys)
    requests = dim(op, keys, 0)
    return PageTable(op, op.Unsqueeze(arange(op, requests), [1]), requests, dim(op, keys, 2))


def _ends(op: OpBuilder, table: PageTable, ends: ir.Value | None, query: ir.Value) -> Any:
    if ends is None:
        return op.Expand(table.capacity, with_last(op, query, 1))
    return checked_ends(op, ends, query, table.capacity)


def _owners(op: OpBuilder, table: PageTable, requests: ir.Value | None, query: ir.Value) -> Any:
    if requests is not None:
        return table.checked(per_row(op, requests, query))
    shape = with_last(op, query, 1)
    rows = op.ReduceProd(shape, keepdims=0)
    left_over = op.Mod(rows, table.requests)
    even = failure(op, "rows_do_not_divide_among_requests", op.Greater(left_over, 0), left_over)
    each = op.Max(op.Div(after(op, [even], rows), table.requests), 1)
    return op.Reshape(op.Div(arange(op, rows), each), shape)


def _logits_at(
    op: OpBuilder,
    slots: ir.Value,
    query: ir.Value,
    weights: ir.Value,
    keys: ir.Value,
    key_scale: ir.Value | None,
    heads: int,
    size: int,
) -> Any:
    """Scores every slot of the cache, so that a logit cannot depend on which others are wanted."""
    rows = op.Reshape(to_float(op, query), with_last(op, query, heads, size))
    dots = op.MatMul(rows, op.Transpose(op.Reshape(to_float(op, keys), [-1, size]), perm=[1, 0]))
    if key_scale is not None:
        dots = op.Mul(dots, op.Reshape(key_scale, [-1]))
    factors = op.Reshape(to_float(op, weights), with_last(op, query, 1, heads))
    logits = op.Squeeze(op.MatMul(factors, op.Relu(dots)), [-2])
    return op.Where(op.Less(slots, 0), -INFINITY, op.GatherElements(logits, slots, axis=-1))


def _indexer_logits(
    op: OpBuilder,
    query: ir.Value,
    weights: ir.Value,
    keys: ir.Value,
    ends: ir.Value | None,
    key_scale: ir.Value | None,
    block_table: ir.Value | None,
    requests: ir.Value | None,
    num_heads: int,
    head_size: int,
) -> Any:
    """Each row's score of each token: the sum over heads of `weight * max(0, scale * query·key)`.

    `query` is [..., num_heads * head_size] and `weights` [..., num_heads]. `keys`, of a float type
    or fp8, is a cache with one head: [requests, 1, capacity, head_size], or with `block_table`
    [pages, page size, 1, head_size]. `key_scale` holds one float32 number, or one a slot.

    `ends` and `requests` (int32) hold a number a row. Without them, rows reach the capacity, and
    each request has as many, in order. `logits` [..., capacity] is float32, and -inf from the row's
    end on.
    """
    table = _table(op, keys, block_table)
    tokens = arange(op, table.capacity)
    is_live = op.Less(tokens, _ends(op, table, ends, query))
    slots = table.slots(_owners(op, table, requests, query), tokens, is_live)
    return _logits_at(op, slots, query, weights, keys, key_scale, num_heads, head_size)


def _candidate_logits(
    op: OpBuilder,
    query: ir.Value,
    weights: ir.Value,
    keys: ir.Value,
    ends: ir.Value | None,
    key_scale: ir.Value | None,
    block_table: ir.Value | None,
    requests: ir.Value | None,
    candidates: ir.Value,
    num_heads: int,
    head_size: int,
    block_size: int,
) -> Any:
    """IndexerLogits, bit for bit, of only the blocks `candidates` [..., count] (int32).

    Place i stands for the token `candidates[i / block_size] * block_size + i % block_size`.
    `logits` and `tokens` (int32) are [..., count * block_size]. They hold -inf and -1 for a
    negative id, and from the row's end on. SelectTop takes `tokens` as its labels.
    """
    table = _table(op, keys, block_table)
    firsts = op.Unsqueeze(op.Mul(to_long(op, candidates), block_size), [-1])
    tokens = op.Add(firsts, arange(op, op.Constant(value_int=block_size)))
    places = op.Mul(dim(op, candidates, -1), block_size)
    tokens = op.Reshape(tokens, with_last(op, query, places))
    ends = _ends(op, table, ends, query)
    is_live = op.And(op.GreaterOrEqual(tokens, 0), op.Less(tokens, ends))
    slots = table.slots(_owners(op, table, requests, query), tokens, is_live)
    logits = _logits_at(op, slots, query, weights, keys, key_scale, num_heads, head_size)
    return logits, op.Cast(op.Where(is_live, tokens, -1), to=ir.DataType.INT32)


INDEXER_LOGITS = Op(
    "IndexerLogits",
    inputs={
        "query": FLOATS,
        "weights": FLOATS,
        "keys": one_of(*FLOATS.types, ir.DataType.FLOAT8E4M3FN),
        "ends": optional(INT32),
        "key_scale": optional(FLOAT32),
        "block_table": optional(INT32),
        "requests": optional(INT32),
    },
    outputs={"logits": FLOAT32},
    attributes={
        "num_heads": Bounded(1, 1, MOST_HEADS),
        "head_size": Bounded(1, 1, LARGEST_HEAD_SIZE),
    },
    body=_indexer_logits,
    kernels=Kernels.CPU | Kernels.GPU,
)
CANDIDATE_LOGITS = Op(
    "CandidateLogits",
    inputs={**INDEXER_LOGITS.takes, "candidates": INT32},
    outputs={"logits": FLOAT32, "tokens": INT32},
    attributes={**INDEXER_LOGITS.bounds, "block_size": Bounded(1, 1, LONGEST_CACHE)},
    body=_candidate_logits,
    kernels=Kernels.CPU | Kernels.GPU,
)
