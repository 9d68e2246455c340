"""LocateWhole: where a step lies in the whole text, once sliding windows have left its start."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..sizes import LONGEST_CACHE, SLID_MARK
from .checks import after, caches_differ, failure, mismatch, outside, position_failure
from .definition import Kernels, Op, arange, dim, to_long
from .signature import ANY, BOOL, INT32, INT64, UNLIMITED, Bounded, optional, repeated


def _body(
    op: OpBuilder,
    tokens: ir.Value,
    attention_mask: ir.Value,
    window_spans: ir.Value,
    window_occupied: ir.Value,
    position_limit: ir.Value | None,
    *caches: ir.Value,
    window: int,
) -> Any:
    """Follows a Locate whose layers see at most `window` slots, and serves the model's others.

    A row whose mask starts with 2^32 + n has slid: the mask, and the caches of Locate, lack its
    first n tokens. No exporter's mask is that large; it lets `KVCache` hold about a window of slots
    for those layers. A row that has slid must still hold all that its new tokens see.

    The first of `caches` is one of Locate's, and the rest hold whole texts. The two may differ in
    length only if every row has the mark, and then neither grows.

    Outputs: `window_spans` again, so that every store depends on these checks; and `spans`,
    `positions` and `occupied` as Locate would give them for the whole text, with no `position_ids`.
    With only one cache, `occupied` is empty.
    """
    count, window_length = dim(op, tokens, 1), dim(op, caches[0], 2)
    first = op.Gather(attention_mask, [0], axis=1)
    is_marked = op.GreaterOrEqual(first, SLID_MARK)
    slid = op.Where(is_marked, op.Sub(first, SLID_MARK), 0)
    own_start, own_total = (op.Gather(to_long(op, window_spans), [i], axis=1) for i in (0, 1))
    is_short = op.And(op.Greater(slid, 0), op.Less(own_start, window - 1))
    bad = op.Or(is_short, op.Greater(slid, LONGEST_CACHE))
    failures = [failure(op, "attention_mask_has_slid_too_far", bad, slid)]
    start, total = op.Add(own_start, slid), op.Add(own_total, slid)

    capacity = op.Constant(value_int=0)
    if wholes := caches[1:]:
        past_length, own_width = dim(op, wholes[0], 2), dim(op, window_occupied, 1)
        is_same = op.Equal(past_length, window_length)
        capacity = op.Where(is_same, own_width, past_length)
        keeps_length = op.And(is_marked, op.Equal(own_width, window_length))
        bad = op.Not(op.Or(is_same, keeps_length))
        last_start = op.Min(past_length, op.Sub(capacity, count))
        failures += [
            failure(op, "a_cache_differs_in_length", bad, past_length),
            caches_differ(op, "a_whole_cache_differs_in_length", wholes, [0, 2]),
            mismatch(op, "a_cache_differs_in_batch", dim(op, wholes[0], 0), dim(op, tokens, 0)),
            failure(
                op,
                "seqlens_k_is_out_of_bounds",
                outside(op, start, 0, last_start),
                op.Sub(total, 1),
            ),
        ]
    slots = op.Add(start, arange(op, count))
    positions = op.Where(op.Less(slots, total), slots, 1)
    if position_limit is not None:
        failures.append(position_failure(op, positions, position_limit))

    checked = after(op, failures, op.Constant(value_int=0))
    own_slots = op.Sub(arange(op, op.Add(capacity, checked)), slid)
    within = op.Max(op.Min(own_slots, op.Sub(dim(op, window_occupied, 1), 1)), 0)
    is_held = op.And(
        op.GatherElements(window_occupied, within, axis=1), op.Less(own_slots, own_total)
    )
    own, whole = (
        op.Cast(op.Add(op.Concat(*pair, axis=1), checked), to=ir.DataType.INT32)
        for pair in ((own_start, own_total), (start, total))
    )
    return own, whole, op.Add(positions, checked), op.Or(op.Less(own_slots, 0), is_held)


LOCATE_WHOLE = Op(
    "LocateWhole",
    inputs={
        "tokens": ANY,
        "attention_mask": INT64,
        "window_spans": INT32,
        "window_occupied": BOOL,
        "position_limit": optional(INT64),
        "caches": repeated(ANY),
    },
    outputs={"checked_spans": INT32, "spans": INT32, "positions": INT64, "occupied": BOOL},
    attributes={"window": Bounded(0, 1, UNLIMITED)},
    body=_body,
    kernels=Kernels.CPU | Kernels.GPU,
)
