"""SelectTop and CandidateBlocks, which choose a row's best columns."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import Kernels, Op, arange, dim, reduce, to_float, to_long
from .limits import LONGEST_CACHE, WIDEST_SPARSE_ROW
from .rows import INFINITY, checked_ends, extended, nan_highest, with_last
from .signature import FLOAT32, FLOATS, INT32, INT64, Bounded, like, optional


def _ascending(op: OpBuilder, x: ir.Value, count: int) -> Any:
    return op.TopK(x, [count], largest=0, _outputs=2)[0]


def _select_top(
    op: OpBuilder,
    scores: ir.Value,
    ends: ir.Value | None,
    labels: ir.Value | None,
    k: int,
    sorted: int,
) -> Any:
    """The `k` highest of each row of `scores` [..., columns], as ONNX's TopK chooses them.

    Of equal scores the first wins; -inf is eligible, and NaN ranks as +inf. They come by falling
    score, or with `sorted=0` by rising column. `indices` [..., k] is int64.

    `ends` (int32) holds a number a row: columns from there on may hold anything. A shorter row
    than `k` is filled with -inf and -1; without `ends` it is an error. With `labels` (int32, shaped
    like `scores`), a column's label stands in for its index.
    """
    x, width = to_float(op, scores), dim(op, scores, -1)
    ranked, labels = nan_highest(op, x), labels and to_long(op, labels)
    if ends is not None:
        ends, lowest = checked_ends(op, ends, x, width), op.Constant(value_float=-INFINITY)
        ranked = op.Where(op.Less(arange(op, width), ends), ranked, lowest)
        ranked, x = extended(op, ranked, lowest, k), extended(op, x, lowest, 1)
        labels = labels and extended(op, labels, op.Constant(value_int=-1), 1)
    columns = op.TopK(ranked, [k], _outputs=2)[1]
    if not sorted:
        columns = _ascending(op, columns, k)
    if ends is not None:
        columns = op.Where(op.Less(columns, ends), columns, -1)  # which gathers the fillers
    values = op.Cast(op.GatherElements(x, columns, axis=-1), to=scores.dtype)
    return values, columns if labels is None else op.GatherElements(labels, columns, axis=-1)


def _candidate_blocks(
    op: OpBuilder, logits: ir.Value, ends: ir.Value, block_size: int, count: int
) -> Any:
    """The ids [..., count] (int32) of each row's best blocks of `block_size` columns.

    A block scores its highest of the float32 `logits` below the row's end, and the block that holds
    the last of them scores +inf. They are chosen as by SelectTop, but for those that score -inf.
    The ids rise, and -1 fills the rest.
    """
    width = dim(op, logits, -1)
    ends, columns = checked_ends(op, ends, logits, width), arange(op, width)
    x = op.Where(op.Less(columns, ends), nan_highest(op, logits), -INFINITY)
    x = op.Where(op.Equal(op.Add(columns, 1), ends), INFINITY, x)
    blocks = op.Add(op.Div(width, block_size), count + 1)
    padding = op.Sub(op.Mul(blocks, block_size), width)
    x = extended(op, x, op.Constant(value_float=-INFINITY), padding)
    scores = reduce(op, "ReduceMax", op.Reshape(x, with_last(op, x, blocks, block_size)), -1, 0)
    best, ids = op.TopK(scores, [count], _outputs=2)
    ids = _ascending(op, op.Where(op.Greater(best, -INFINITY), ids, blocks), count)
    return op.Cast(op.Where(op.Less(ids, blocks), ids, -1), to=ir.DataType.INT32)


SELECT_TOP = Op(
    "SelectTop",
    inputs={"scores": FLOATS, "ends": optional(INT32), "labels": optional(INT32)},
    outputs={"values": like("scores"), "indices": INT64},
    attributes={"k": Bounded(1, 1, WIDEST_SPARSE_ROW), "sorted": 1},
    body=_select_top,
    kernels=Kernels.CPU | Kernels.GPU,
)
CANDIDATE_BLOCKS = Op(
    "CandidateBlocks",
    inputs={"logits": FLOAT32, "ends": INT32},
    outputs={"candidates": INT32},
    attributes={
        "block_size": Bounded(1, 1, LONGEST_CACHE),
        "count": Bounded(1, 1, WIDEST_SPARSE_ROW),
    },
    body=_candidate_blocks,
    kernels=Kernels.CPU | Kernels.GPU,
)
