"""IndexerLogits against float64, and the layers that are made of it."""

from typing import NamedTuple

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.buffers import bits
from tests.support.ops.sparse_models import (
    BF16,
    FP8,
    OpModel,
    assert_equal,
    best_blocks,
    best_columns,
    filled,
)


class Form(NamedTuple):
    query: type
    keys: type
    heads: int
    size: int
    is_paged: bool
    scales: str = ""  # "key" or "one"


FORMS = {
    "v41": Form(np.float16, FP8, 32, 128, is_paged=True, scales="key"),
    "bfloat": Form(BF16, FP8, 17, 40, is_paged=False, scales="one"),
    "plain": Form(BF16, BF16, 3, 64, is_paged=True),
    "float": Form(np.float32, np.float16, 4, 8, is_paged=False, scales="key"),
}
BLOCK, REQUESTS, CANDIDATES = 6, 2, 7


@OpModel
def MODEL():
    types = dict.fromkeys(["ends", "table", "requests", "candidates"], np.int32)
    for name, form in FORMS.items():
        types |= {f"{name}_query": form.query, f"{name}_weights": form.query}
        types |= {f"{name}_keys": form.keys} | {f"{name}_scale": np.float32 for _ in form.scales}
    graph = OpGraph(**types)
    for name, form in FORMS.items():
        inputs = [f"{name}_query", f"{name}_weights", f"{name}_keys", "ends"]
        inputs += [form.scales and f"{name}_scale"]
        inputs += ["table", "requests"] if form.is_paged else ["", ""]
        sizes = {"num_heads": form.heads, "head_size": form.size}
        graph.add(ops.INDEXER_LOGITS, inputs, {name: np.float32}, **sizes)
        outputs = {f"{name}_some": np.float32, f"{name}_tokens": np.int32}
        graph.add(ops.CANDIDATE_LOGITS, [*inputs, "candidates"], outputs, **sizes, block_size=BLOCK)
    return graph


def exact_logits(query, weights, keys):
    """Of one row, and the size of their terms."""
    terms = np.maximum(query.reshape(len(weights), -1).astype(float) @ keys.T, 0)
    return weights.astype(float) @ terms, np.abs(weights.astype(float)) @ (terms + 1)


def case(ends, page_size, columns, seed=0):
    """Each request has as many rows. Whatever no row may read is NaN, or no page."""
    random, rows, capacity = np.random.default_rng(seed), len(ends), page_size * columns
    owners = np.arange(rows) // (rows // REQUESTS)
    is_unused = np.arange(capacity) >= np.reshape(ends, (REQUESTS, -1)).max(1, keepdims=True)
    table = random.permutation(REQUESTS * columns).reshape(REQUESTS, columns)
    candidates = random.integers(-1, capacity // BLOCK + 2, (rows, CANDIDATES))
    candidates[:, 2], candidates[:, 4] = 2**31 - 1, -(2**31)
    tokens = (candidates[..., None] * BLOCK + np.arange(BLOCK)).reshape(rows, -1)
    tokens = np.where((tokens >= 0) & (tokens < np.reshape(ends, (-1, 1))), tokens, -1)
    feed = {"ends": ends, "table": np.where(is_unused[:, ::page_size], -1, table)}
    feed |= {"requests": owners, "candidates": candidates}
    feed, expected, sizes = {name: np.int32(x) for name, x in feed.items()}, {}, {}

    def stored(x, is_paged):
        if not is_paged:
            return x[:, None]
        return x.reshape(table.size, page_size, 1, -1)[table.ravel().argsort()]

    for name, form in FORMS.items():
        query = random.standard_normal((rows, form.heads * form.size)).astype(form.query)
        weights = random.normal(-0.5, 1, (rows, form.heads)).astype(form.query)
        keys = random.standard_normal((REQUESTS, capacity, form.size)).astype(form.keys)
        scale = random.uniform(-0.5, 2, (REQUESTS, capacity, 1)).astype(np.float32)
        keys[is_unused], scale[is_unused] = np.nan, np.nan
        scale = {"key": scale, "one": np.float32([0.3]), "": 1}[form.scales]
        feed |= {f"{name}_query": query, f"{name}_weights": weights}
        feed[f"{name}_keys"] = stored(keys, form.is_paged)
        if form.scales:
            feed[f"{name}_scale"] = stored(scale, form.is_paged) if form.scales == "key" else scale
        scaled = keys.astype(float) * scale
        found = [
            exact_logits(query[r], weights[r], scaled[owners[r], : ends[r]]) for r in range(rows)
        ]
        expected[name] = filled([logits for logits, _ in found], capacity, -np.inf, np.float32)
        sizes[name] = filled([size for _, size in found], capacity, 0, float)
        expected[f"{name}_some"] = np.empty(tokens.shape, np.float32)
        expected[f"{name}_tokens"] = np.int32(tokens)
    return feed, expected, sizes


def check(backend, feed, expected, sizes, config=()):
    result = MODEL.run(backend, feed, expected, config)
    for name in FORMS:
        logits, tokens = result[name], expected[f"{name}_tokens"]
        assert np.isclose(logits, expected[name], 0, 1e-5 * sizes[name]).all(), name
        assert_equal(result[f"{name}_tokens"], tokens, name)
        same = np.where(tokens < 0, -np.inf, np.take_along_axis(logits, tokens, 1))
        assert_equal(bits(result[f"{name}_some"]), bits(same), name)


def test_ends_change_under_replay(backend):
    for seed, ends in enumerate([[0, 1, 16, 17], [60, 59, 0, 0], [33, 5, 60, 48]]):
        check(backend, *case(ends, page_size=5, columns=12, seed=seed))


def test_long_rows(backend):
    check(backend, *case([1100, 131], page_size=64, columns=20))


def test_the_cpus_narrowest_vectors():
    check("cpu", *case([33, 5, 60, 48], 5, 12), config=(("kvfuse.cpu_isa", "portable"),))


@pytest.mark.parametrize(
    ("name", "index", "value", "message", "in_body"),
    [
        ("ends", 1, 21, "ends is 21 in row 1, outside 0 to 20", "ends_is_out"),
        ("ends", 0, -1, "ends is -1 in row 0", "ends_is_out"),
        ("requests", 1, 2, "requests is 2 in row 1: there are 2", "requests_is_out"),
        ("table", (1, 3), 8, "block_table is 8 in row 1, column 3", "block_table_is_out"),
        ("table", (0, 0), -1, "block_table is -1 in row 0, column 0", "block_table_is_out"),
    ],
)
def test_bad_input(backend, name, index, value, message, in_body):
    feed, expected, sizes = case([9, 16], page_size=5, columns=4)
    bad = feed[name].copy()
    bad[index] = value
    with pytest.raises(Exception, match=in_body if backend == "bodies" else message):
        MODEL.run(backend, feed | {name: bad}, expected)
    check(backend, feed, expected, sizes)


@OpModel
def LAYERS():
    """A source layer, and a consumer layer whose choice is packed."""
    graph = OpGraph(
        **dict.fromkeys(["source", "consumer", "weights", "keys"], np.float16),
        **dict.fromkeys(["ends", "table", "requests"], np.int32),
    )
    rest, sizes = ["weights", "keys", "ends", "", "table", "requests"], {"num_heads": 2}
    sizes["head_size"] = 16
    graph.add(ops.INDEXER_LOGITS, ["source", *rest], {"_dense": np.float32}, **sizes)
    graph.add(ops.SELECT_TOP, ["_dense", "ends"], {"_a": np.float32, "top": np.int64}, k=12)
    blocks = {"_blocks": np.int32}
    graph.add(ops.CANDIDATE_BLOCKS, ["_dense", "ends"], blocks, block_size=4, count=6)
    some = {"_some": np.float32, "_tokens": np.int32}
    graph.add(ops.CANDIDATE_LOGITS, ["consumer", *rest, "_blocks"], some, **sizes, block_size=4)
    chosen = {"_b": np.float32, "_chosen": np.int64}
    graph.add(ops.SELECT_TOP, ["_some", "", "_tokens"], chosen, k=12)
    lists = {"slots": np.int32, "_counts": np.int32, "_offsets": np.int32}
    graph.add(ops.PACK_SLOTS, ["_chosen", "requests", "table", "keys"], lists)
    return graph


def test_a_source_and_a_consumer_layer(backend):
    """Small integers make every sum exact, and ties many."""
    random = np.random.default_rng(0)
    for ends in [200, 7, 90], [13, 0, 199], [24, 25, 150]:
        shapes = {"source": (3, 32), "consumer": (3, 32), "weights": (3, 2), "keys": (50, 8, 1, 16)}
        feed = {name: np.float16(random.integers(-2, 3, shape)) for name, shape in shapes.items()}
        feed |= {"ends": np.int32(ends), "requests": np.int32([1, 0, 1])}
        feed["table"] = np.int32(random.permutation(50).reshape(2, 25))
        top, packed = [], []
        for row, end in enumerate(ends):
            slots = (feed["table"][feed["requests"][row], :, None] * 8 + np.arange(8)).ravel()[:end]
            keys = feed["keys"].reshape(-1, 16)[slots]
            source, consumer = (
                exact_logits(feed[name][row], feed["weights"][row], keys)[0]
                for name in ("source", "consumer")
            )
            top.append(best_columns(source, 12))
            is_candidate = np.isin(np.arange(end) // 4, best_blocks([source], [end], 4, 6))
            packed.extend(slots[is_candidate][best_columns(consumer[is_candidate], 12)])
        expected = {"top": filled(top, 12, -1, np.int64)}
        LAYERS.check(backend, feed, expected | {"slots": filled([packed], 36, -1, np.int32)[0]})


@OpModel
def PROJECTED():
    """On a GPU, a projection hands its float16 results on in float32."""
    graph = OpGraph(x=np.float16, keys=FP8)
    graph.constant("matrix", np.eye(32, dtype=np.float16))
    sizes = {"in_features": 32, "out_features": 32, "widths": (32,)}
    graph.add(ops.PROJECT, ["x", "matrix"], {"_query": np.float16}, **sizes)
    graph.add(ops.SELECT_TOP, ["_query"], {"values": np.float16, "_indices": np.int64}, k=3)
    graph.constant("weights", np.ones((1, 2, 4), np.float16))
    inputs = ["_query", "weights", "keys"]
    graph.add(ops.INDEXER_LOGITS, inputs, {"logits": np.float32}, num_heads=4, head_size=8)
    return graph


def test_after_a_projection(backend):
    random = np.random.default_rng(0)
    x, keys = np.float16(random.integers(-9, 9, (1, 2, 32))), random.integers(-9, 9, (1, 1, 21, 8))
    logits = [[exact_logits(row, np.ones(4), keys[0, 0])[0] for row in x[0]]]
    expected = {"values": -np.sort(-x)[..., :3], "logits": np.float32(logits)}
    PROJECTED.check(backend, {"x": x, "keys": keys.astype(FP8)}, expected)
