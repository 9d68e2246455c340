"""PackSlots and WindowSlots, against their rules written out token by token."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.simulator.trace import tracing
from tests.support.ops.sparse_models import FP8, OpModel, filled

LISTS = ("slots", "counts", "offsets")
WINDOWS = {"causal": (4, 0), "replayed": (300, 0), "draft": (4, 2)}  # window, draft tokens
TYPES = {
    **dict.fromkeys(["requests", "table", "replay_starts", "spans"], np.int32),
    **{"indices": np.int64, "positions": np.int64, "valid": bool, "cache": FP8},
}


@OpModel
def MODEL():
    graph, common = OpGraph(**TYPES), ["requests", "table", "cache", "valid"]
    graph.add(ops.PACK_SLOTS, ["indices", *common], {f"pack_{n}": np.int32 for n in LISTS})
    rest = [["positions"], ["positions", "replay_starts"], ["", "", "spans"]]
    for (name, (window, drafts)), inputs in zip(WINDOWS.items(), rest, strict=True):
        outputs = {f"{name}_{n}": np.int32 for n in (*LISTS, "dense")}
        graph.add(ops.WINDOW_SLOTS, common + inputs, outputs, window=window, draft_tokens=drafts)
    return graph


def expected_of(feed):
    page_size, expected = feed["cache"].shape[1], {}

    def tokens(name, row, request):
        position, (prefix, length) = feed["positions"][row], feed["spans"][request]
        return {
            "pack": [token for token in feed["indices"][row] if token >= 0],
            "causal": range(max(position - 3, 0), position + 1),
            "replayed": range(max(position - 299, 0, feed["replay_starts"][request]), position + 1),
            "draft": range(max(prefix - 4, 0), length),
        }[name]

    widths = {"pack": feed["indices"].shape[1]} | {n: sum(sizes) for n, sizes in WINDOWS.items()}
    for name, width in widths.items():
        rows = [
            [
                feed["table"][b, t // page_size] * page_size + t % page_size
                for t in tokens(name, r, b)
            ]
            if feed["valid"][r]
            else []
            for r, b in enumerate(feed["requests"])
        ]
        flat = [slot for row in rows for slot in row]
        expected[f"{name}_slots"] = filled([flat], len(rows) * width, -1, np.int32)[0]
        expected[f"{name}_counts"] = np.int32([len(row) for row in rows])
        expected[f"{name}_offsets"] = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        if name in WINDOWS:
            expected[f"{name}_dense"] = filled(rows, width, -1, np.int32)
    return expected


def small(**changes):
    feed = {
        "indices": [[5, -1, 0], [-7, 2, 3]],
        "requests": [0, 0],
        "table": [[7, 3, 9, -1]],
        "cache": np.zeros((10, 2, 1, 8)),
        "valid": [True, True],
        "positions": [4, 5],
        "replay_starts": [3],
        "spans": [[4, 6]],
    }
    return {name: np.asarray(x).astype(TYPES[name]) for name, x in (feed | changes).items()}


def drawn(random, rows, k, page_size, columns):
    capacity, valid = page_size * columns, random.random(rows) < 0.8
    starts = random.integers(0, capacity - 1, 3)
    is_kept = random.random((rows, k)) < random.choice([0, 0.5, 1], (rows, 1), p=[0.1, 0.6, 0.3])
    return small(
        indices=np.where(is_kept, random.integers(capacity, size=(rows, k)), -1)
        + 2**40 * ~valid[:, None],
        requests=np.where(valid, random.integers(3, size=rows), 99),
        table=random.permutation(3 * columns).reshape(3, columns),
        cache=np.zeros((3 * columns, page_size, 1, 1)),
        valid=valid,
        positions=np.where(valid, random.integers(capacity, size=rows), -5),
        replay_starts=random.integers(-9, capacity, 3),
        spans=np.stack([starts, starts + random.integers(3, size=3)], 1),
    )


def test_a_worked_example(backend):
    result = MODEL.run(backend, small(), expected_of(small()))
    assert result["causal_dense"].tolist() == [[15, 6, 7, 18], [6, 7, 18, 19]]
    assert result["draft_dense"].tolist() == [[14, 15, 6, 7, 18, 19]] * 2
    assert result["replayed_slots"][:6].tolist() == [7, 18, 7, 18, 19, -1]
    assert result["pack_slots"].tolist() == [19, 14, 6, 7, -1, -1]


@pytest.mark.parametrize(("rows", "k", "page_size"), [(1, 1, 1), (6, 512, 64), (11, 1100, 7)])
def test_drawn_steps_while_the_table_grows(backend, rows, k, page_size):
    random = np.random.default_rng(rows)
    for columns in (90, 60, 75):
        feed = drawn(random, rows, k, page_size, columns)
        feed["cache"] = np.zeros((270, page_size, 1, 1), FP8)  # one shape, so that it replays
        MODEL.check(backend, feed, expected_of(feed))


def test_as_many_rows_as_a_prompt_has(backend):
    feed = drawn(np.random.default_rng(0), 260, 512, 16, 4)
    MODEL.check(backend, feed, expected_of(feed))


@pytest.mark.simulator
def test_each_is_one_launch(gpu):
    feed = drawn(np.random.default_rng(0), 48, 512, 64, 4)
    with tracing() as trace:
        MODEL.check(gpu, feed, expected_of(feed))
    assert len(trace.details("launch", "replayed")) == 1 + len(WINDOWS)


@pytest.mark.parametrize(
    ("changes", "message", "in_body"),
    [
        ({"requests": [0, 1]}, "requests is 1 in row 1: there are 1", "requests_is_out"),
        ({"requests": [0, -1]}, "requests is -1 in row 1", "requests_is_out"),
        ({"indices": [[0, 0, 0], [0, 8, 0]]}, "token 8 in row 1 .* capacity of 8", "token_is_out"),
        ({"indices": [[0, 0, 2**32], [0, 0, 0]]}, "token 4294967296 in row 0", "token_is_out"),
        ({"indices": [[0, 0, 6], [0, 0, 0]]}, "is -1 in row 0, column 3", "block_table_is_out"),
        ({"table": [[7, 10, 9, 0]]}, "is 10 in row 0, column 1: .* 10 pages", "block_table_is_out"),
        ({"positions": [4, 8]}, "token 8 in row 1", "position_is_out"),
        ({"positions": [-1, 5]}, "token -1 in row 0", "position_is_out"),
        ({"positions": [4, 2**63 - 1]}, "token 9223372036854775807 in row 1", "position_is_out"),
        ({"spans": [[3, 6]]}, "spans goes from 3 to 6 in row 0", "spans_is_out"),
        ({"spans": [[-1, 1]]}, "spans goes from -1 to 1", "spans_is_out"),
        ({"spans": [[4, 3]]}, "spans goes from 4 to 3", "spans_is_out"),
        ({"spans": [[8, 9]]}, "token 8 in row", "spans_is_out"),
        ({"valid": [True]}, "valid has shape", "cannot be reshaped"),
        ({"replay_starts": [0, 0]}, "replay_starts has shape", "replay_starts_differs"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_bad_input(backend, changes, message, in_body):
    expected = expected_of(small())
    with pytest.raises(Exception, match=in_body if backend == "bodies" else message):
        MODEL.run(backend, small(**changes), expected)
    MODEL.check(backend, small(), expected)
