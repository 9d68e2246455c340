"""SlotAttention, against float64 attention over the union of a row's lists."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.graphs import TOLERANCES, assert_close, typed
from tests.support.ops.sparse_models import OpModel, filled

# The query's type, the cache's, heads, KV heads, head size, and the soft cap.
FORMS = {
    "half": ("fp16", "fp16", 4, 2, 32, 0.0),
    "scaled": ("bf16", "fp8", 20, 1, 16, 2.0),
    "alone": ("fp32", "bf16", 2, 1, 8, 0.0),  # no window, and a page a request
}
LISTS = ("slots", "offsets", "window_slots", "window_offsets")
K_SCALE, V_SCALE = np.float32([0.5]), np.linspace(0.5, 2, 16, dtype=np.float32)
SINKS = np.linspace(-1, 3, 20, dtype=np.float32)


@OpModel
def MODEL():
    types = dict.fromkeys(LISTS, np.int32)
    for name, (query, cache, *_) in FORMS.items():
        types[f"{name}_q"] = typed(0, query).dtype
        types[f"{name}_k"] = types[f"{name}_v"] = typed(0, cache).dtype
    graph, extras = OpGraph(**types), {"sinks": SINKS, "k_scale": K_SCALE, "v_scale": V_SCALE}
    for name, array in extras.items():
        graph.constant(name, array)
    rest = {"half": LISTS, "scaled": [*LISTS, *extras], "alone": LISTS[:2]}
    for name, (_, _, heads, kv_heads, size, softcap) in FORMS.items():
        graph.add(
            ops.SLOT_ATTENTION,
            [f"{name}_q", f"{name}_k", f"{name}_v", *rest[name]],
            {name: types[f"{name}_q"]},
            **{"num_heads": heads, "kv_num_heads": kv_heads, "head_size": size},
            **{"scale": size**-0.5, "softcap": softcap},
        )
    return graph


def step(selected, windows, k, window, pages=3, page_size=4):
    """The feed, in which slots that no row lists are NaN, and the right outputs."""
    random, feed, expected = np.random.default_rng(k), {}, {}
    for prefix, rows, width in (("", selected, k), ("window_", windows, window)):
        flat = [slot for row in rows for slot in row]
        feed[f"{prefix}slots"] = filled([flat], len(rows) * width, -1, np.int32)[0]
        feed[f"{prefix}offsets"] = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    for name, (query, cache, heads, kv_heads, size, softcap) in FORMS.items():
        seen = [
            sorted({*row, *(() if name == "alone" else near)})
            for row, near in zip(selected, windows, strict=True)
        ]
        q = typed(2 * random.standard_normal((1, len(seen), heads * size)), query)
        caches = random.standard_normal((2, pages * page_size, kv_heads, size))
        caches[:, np.setdiff1d(range(pages * page_size), np.concatenate(seen))] = np.nan
        caches = typed(caches, cache)
        axes = (1, page_size) if name == "alone" else (page_size, kv_heads)
        feed[f"{name}_q"] = q
        feed[f"{name}_k"], feed[f"{name}_v"] = caches.reshape(2, pages, *axes, size)
        keys, values = caches.astype(np.float64).repeat(heads // kv_heads, axis=2)
        if name == "scaled":
            keys, values = keys * K_SCALE, values * V_SCALE
        rows = []
        for row, slots in zip(q.astype(np.float64).reshape(-1, heads, size), seen, strict=True):
            scores = np.einsum("hd,thd->ht", row, keys[slots]) * size**-0.5
            weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
            total = weights.sum(1) + (np.exp(SINKS) if name == "scaled" else 1e-300)
            rows.append(np.einsum("ht,thd->hd", weights / total[:, None], values[slots]))
        expected[name] = np.reshape(rows, q.shape)
    return feed, expected


def run(backend, feed):
    return MODEL.run(backend, feed, {name: feed[f"{name}_q"] for name in FORMS})


def check(backend, feed, expected):
    for name, actual in run(backend, feed).items():
        tolerance = max(TOLERANCES.get(dtype, 0) for dtype in FORMS[name][:2])
        assert_close(actual, expected[name], tolerance, name)


def small():
    return step([[11, 5, 2], [], [], [7, 6]], [[4, 5], [], [9], [6, 7]], 3, 2)


def test_overlapping_and_empty_lists(backend):
    check(backend, *small())


@pytest.mark.parametrize(("rows", "k", "window"), [(1, 512, 128), (6, 300, 270), (40, 5, 1)])
def test_drawn_lists_that_change_under_a_replay(backend, rows, k, window):
    random = np.random.default_rng(rows)
    for share in (1, 0.1, 0.7):
        selected, windows = (
            [random.permutation(700)[: random.binomial(width, share)].tolist() for _ in range(rows)]
            for width in (k, window)
        )
        check(backend, *step(selected, windows, k, window, 100, 7))


@pytest.mark.parametrize(
    ("name", "index", "value", "message", "in_body"),
    [
        ("slots", 0, 12, "slot 12 in row 0 is outside the cache's 12 slots", "slot_is_out"),
        ("slots", 4, -1, "slot -1 in row 3", "slot_is_out"),
        ("window_slots", 2, 2**31 - 1, "slot 2147483647 in row 2", "slot_is_out"),
        ("offsets", 0, -1, "offsets go from -1 to 3 in row 0", "offsets_is_out"),
        ("offsets", 4, 2, "offsets go from 3 to 2 in row 3", "offsets_is_out"),
        ("offsets", 4, 7, "from 3 to 7 in row 3: .* 0 to 3", "offsets_is_out"),
        ("window_offsets", 4, 2**31 - 1, "to 2147483647 in row 3", "offsets_is_out"),
        ("offsets", 4, None, "offsets has shape", "offsets_differs"),
    ],
)
def test_bad_lists(backend, name, index, value, message, in_body):
    feed, _ = small()
    feed[name] = np.delete(feed[name], index)
    if value is not None:
        feed[name] = np.insert(feed[name], index, value)
    with pytest.raises(Exception, match=in_body if backend == "bodies" else message):
        run(backend, feed)
    check(backend, *small())


def test_caches_of_other_shapes(device):
    feed, _ = small()
    for name in ("half_k", "half_v"):
        with pytest.raises(Exception, match="cache has shape"):
            run(device, feed | {name: feed[name].reshape(3, 2, 4, 32)})
