"""SelectTop and CandidateBlocks choose what stock ORT's TopK does."""

import numpy as np
import pytest

import kvfuse
from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.graphs import open_session
from tests.support.ops.sparse_models import BF16, OpModel, best_blocks, best_columns, filled

# name: scores, k, sorted, has labels
SELECTIONS = {
    "top": ("scores", 512, 1, False),
    "most": ("scores", 4096, 0, True),
    "half": ("halves", 100, 1, True),
    "one": ("bfloats", 1, 0, False),
}
BLOCKS = {"eights": (8, 300), "threes": (3, 5), "columns": (1, 2048)}  # size, count
TYPES = {"scores": np.float32, "halves": np.float16, "bfloats": BF16}


@OpModel
def MODEL():
    graph = OpGraph(13, **TYPES, ends=np.int32, labels=np.int32)
    for name, (scores, k, is_sorted, has_labels) in SELECTIONS.items():
        outputs = {f"{name}_values": TYPES[scores], name: np.int64}
        inputs = [scores, "ends", "labels" * has_labels]
        graph.add(ops.SELECT_TOP, inputs, outputs, k=k, sorted=is_sorted)
    for name, (size, count) in BLOCKS.items():
        inputs = ["scores", "ends"]
        graph.add(ops.CANDIDATE_BLOCKS, inputs, {name: np.int32}, block_size=size, count=count)
    return graph


def case(scores, ends):
    scores, ends = np.array(scores, np.float32), np.array(ends, np.int32)
    for row, end in zip(scores, ends, strict=True):
        row[end::2], row[end + 1 :: 2] = np.nan, np.inf
    labels = np.random.default_rng(0).integers(-1, 2**31, scores.shape, np.int32)
    with np.errstate(over="ignore"):
        feed = {name: scores.astype(dtype) for name, dtype in TYPES.items()}
    expected = {name: best_blocks(scores, ends, *sizes) for name, sizes in BLOCKS.items()}
    for name, (source, k, is_sorted, has_labels) in SELECTIONS.items():
        rows = feed[source].astype(np.float32)
        best = [best_columns(row[:end], k) for row, end in zip(rows, ends, strict=True)]
        best = best if is_sorted else [np.sort(columns) for columns in best]
        ids = [*map(np.take, labels, best)] if has_labels else best
        expected[name] = filled(ids, k, -1, np.int64)
        expected[f"{name}_values"] = filled([*map(np.take, rows, best)], k, -np.inf, TYPES[source])
    return feed | {"ends": ends, "labels": labels}, expected


def awkward_rows(random, width):
    normal = random.standard_normal(width)
    specials = [0.0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, np.nan, -np.nan, 3e38, -3e38]
    return [
        normal,
        -np.abs(normal) - 5,
        np.round(normal * 2),
        np.full(width, -np.inf),
        np.where(random.random(width) < 0.99, -np.inf, normal),
        np.where(np.arange(width) < width - 40, -np.inf, normal),
        1 + random.integers(0, 3000, width) * 2.0**-23,  # they differ only in the last digits
        np.arange(width),
        random.choice(specials, width),
        random.choice(specials[:2], width),
    ]


@pytest.mark.parametrize("width", [1, 7, 512, 513, 8192, 8193, 17001])
def test_awkward_rows(backend, width):
    rows = awkward_rows(np.random.default_rng(width), width)
    MODEL.check(backend, *case(rows, [width] * len(rows)))


def test_ends_change_under_replay(backend):
    random = np.random.default_rng(0)
    for ends in [0, 1, 511, 16500], [512, 8192, 8193, 3], [16384, 0, 4097, 8704]:
        MODEL.check(backend, *case(random.permutation(awkward_rows(random, 16500))[:4], ends))


def test_a_row_of_many_rounds(backend):
    width = 2**17 + 5
    MODEL.check(backend, *case([np.random.default_rng(0).normal(size=width)], [width - 2]))


def test_leading_axes(backend):
    feed, expected = case(np.random.default_rng(0).normal(size=(6, 40)), [40, 3, 0, 17, 8, 9])
    MODEL.check(
        backend,
        *({n: x.reshape(2, 3, *x.shape[1:]) for n, x in each.items()} for each in (feed, expected)),
    )


@pytest.mark.parametrize("end", [-1, 21, 2**31 - 1, -(2**31)])
def test_an_end_outside_the_row(backend, end):
    feed, expected = case(np.ones((2, 20)), [20, 20])
    message = (
        "ends_is_out_of" if backend == "bodies" else f"ends is {end} in row 1, outside 0 to 20"
    )
    with pytest.raises(Exception, match=message):
        MODEL.run(backend, feed | {"ends": np.int32([20, end])}, expected)
    MODEL.check(backend, feed, expected)


@pytest.mark.parametrize("name", ["ends", "labels"])
def test_a_wrong_shape(device, name):
    feed, expected = case(np.ones((2, 20)), [20, 20])
    with pytest.raises(Exception, match=f"{name} has shape"):
        MODEL.run(device, feed | {name: feed[name][:1]}, expected)


def test_more_than_the_gpu_selects_runs_on_the_cpu(gpu, tmp_path):
    graph = OpGraph(scores=np.float32)
    graph.add(ops.SELECT_TOP, ["scores"], {"_values": np.float32, "top": np.int64}, k=5000)
    session = open_session(graph.save(tmp_path / "model.onnx"), gpu)
    scores = np.random.default_rng(0).standard_normal(6000, np.float32)
    assert kvfuse.cpu_nodes(session) == {"SelectTop": 1}
    assert (session.run(None, {"scores": scores})[0] == best_columns(scores, 5000)).all()
