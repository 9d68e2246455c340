"""LocateWhole, after a Locate, against the same worked out in Python."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.ops.sparse_models import OpModel

WINDOW, POSITIONS, MARK = 4, 700, 2**32


@OpModel
def model():
    graph = OpGraph(13, ids=np.int64, mask=np.int64, own=np.float16, whole=np.float16)
    graph.constant("limit", np.array([POSITIONS]))
    placed = {"_spans": np.int32, "_positions": np.int64, "_occupied": bool}
    graph.add(ops.LOCATE, ["ids", "mask", *[""] * 8, "own"], placed)
    inputs = ["ids", "mask", "_spans", "_occupied", "limit", "own", "whole"]
    outputs = dict(zip(ops.LOCATE_WHOLE.outputs, (np.int32, np.int32, np.int64, bool), strict=True))
    graph.add(ops.LOCATE_WHOLE, inputs, outputs, window=WINDOW)
    return graph


def step(mask, slid, tokens, own_length, whole_length):
    """The feed and the results. Rows with no `slid` have no mark."""
    mask, batch = np.array(mask, np.int64), len(mask)
    width, shifts = mask.shape[1], np.array([n or 0 for n in slid])
    capacity = max(whole_length, width) if own_length == whole_length else whole_length
    occupied = np.zeros((batch, capacity), bool)
    for row, n in enumerate(shifts):
        occupied[row, :n] = True
        occupied[row, n : n + width] = (mask[row] != 0)[: max(capacity - n, 0)]
        mask[row, 0] = mask[row, 0] if slid[row] is None else MARK + n
    own = np.tile([width - tokens, width], (batch, 1))
    feed = {
        "ids": np.zeros((batch, tokens), np.int64),
        "mask": mask,
        "own": np.zeros((batch, 1, own_length, 1), np.float16),
        "whole": np.zeros((batch, 1, whole_length, 1), np.float16),
    }
    return feed, {
        "checked_spans": own.astype(np.int32),
        "spans": (own + shifts[:, None]).astype(np.int32),
        "positions": shifts[:, None] + np.arange(width - tokens, width),
        "occupied": occupied,
    }


def test_seeded_steps(backend):
    random = np.random.default_rng(0)
    for _ in range(10):
        tokens, past = random.integers(1, 4), random.integers(WINDOW - 1, 300)
        mask = random.integers(2, size=(3, past + tokens))
        model.check(backend, *step(mask, [None] * 3, tokens, past, past))
        model.check(backend, *step(mask, [None] * 3, tokens, 310, 310))
        mask[:, 0] = 1
        slid = [0, random.integers(300), 620 - mask.shape[1]]
        model.check(backend, *step(mask, slid, tokens, 310, 620))


@pytest.mark.parametrize(
    ("width", "slid", "whole_length", "message"),
    [
        (8, None, 20, "holds 8 slots, and another 20|differs_in_length"),
        (9, 0, 20, "neither can grow to 9|differs_in_length|seqlens_k"),
        (WINDOW - 1, 1, 20, "slid by 1 in row 1, which leaves 2|slid_too_far"),
        (8, 2**62, 20, "slid by|slid_too_far|seqlens_k"),
        (8, 13, 20, "row 1: 21 tokens exceed the cache's capacity of 20|seqlens_k_is_out"),
        (8, POSITIONS - 7, 800, "row 1: position 700 is outside|outside_the_rotary_table"),
    ],
)
def test_a_step_that_does_not_fit_raises(backend, width, slid, whole_length, message):
    with pytest.raises(Exception, match=message):
        model.run(backend, *step(np.ones((2, width)), [0, slid], 1, 8, whole_length))
    model.check(backend, *step(np.ones((2, 8)), [0, 12], 1, 8, 20))
