"""AppendLatent, LatentAttention and IndexTokens against float64. Unused slots hold NaN."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.simulator.trace import launching
from tests.support.buffers import Buffers
from tests.support.graphs import assert_close
from tests.support.ops.sparse_models import BF16, FP8, OpModel

PAGE_SIZE, SCALE, EPSILON = 8, 0.11, 1e-3
TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3, BF16: 3e-2, FP8: 4e-3}


class Form(NamedTuple):
    cache: object
    heads: int
    latent: int
    rotary: int
    is_paged: bool = False
    selects: int = 0

    @property
    def size(self):
        return self.latent + self.rotary

    def __str__(self):
        return "-".join(map(str, [np.dtype(self.cache).name, *self[1:]]))


REAL = Form(BF16, 16, 512, 64)
SMALL = Form(np.float32, 3, 40, 8)
PAGED = Form(FP8, 20, 64, 8, is_paged=True)
FORMS = [REAL, SMALL, PAGED, Form(np.float16, 40, 32, 16, selects=37), PAGED._replace(selects=5)]


class Step:
    """Rows that have `pasts` earlier tokens, with a few holes if dense, and `counts` new ones."""

    def __init__(self, form, pasts, counts):
        self.form, self.random = form, np.random.default_rng([*pasts, *counts])
        self.spans = np.array([pasts, np.add(pasts, counts)], np.int32).T.copy()
        self.places = [(row, slot) for row, span in enumerate(self.spans) for slot in range(*span)]
        self.shape = (1, sum(counts)) if form.is_paged else (len(counts), counts[0])
        capacity = -(-(self.spans.max() + 3) // PAGE_SIZE) * PAGE_SIZE
        self.occupied = np.arange(capacity) < self.spans[:, 1:]
        self.feed = {"spans": self.spans}
        if form.is_paged:
            pages = self.random.permutation(self.occupied.size // PAGE_SIZE).astype(np.int32)
            self.feed["pages"] = pages.reshape(len(pasts), -1)
            self.feed["offsets"] = np.cumsum([0, *counts], dtype=np.int32)
        else:
            self.occupied &= np.arange(capacity) % 11 != 1
            self.feed["occupied"] = self.occupied
        self.scales = np.ones(form.size)
        if form.cache == FP8:
            self.scales = self.feed["scales"] = self.random.uniform(0.5, 2, form.size).astype("f")
        codes = self.random.standard_normal((*self.occupied.shape, form.size))
        self.codes = np.where(self.occupied[..., None], codes, np.nan).astype(form.cache)

    def given(self, name, width):
        """[tokens, width]"""
        self.feed[name] = self.random.standard_normal((*self.shape, width), np.float32)
        return self.feed[name].reshape(-1, width).astype(np.float64)

    def turns(self):
        return self.given("cos", self.form.rotary // 2) + 1j * self.given(
            "sin", self.form.rotary // 2
        )

    def stored(self, codes):
        if not self.form.is_paged:
            return codes[:, None]
        return codes.reshape(-1, PAGE_SIZE, 1, self.form.size)[self.feed["pages"].ravel().argsort()]

    def seen(self):
        """For each token: its slots, and the keys of its whole row."""
        for row, slot in self.places:
            yield (
                np.flatnonzero(self.occupied[row, : slot + 1]),
                self.codes[row].astype(float) * self.scales,
            )


def graph_of(form, *floats, **others):
    """And the names of `occupied`, and of the three inputs from `k_scale` on."""
    places = ["scales" * (form.cache == FP8), *(n * form.is_paged for n in ("pages", "offsets"))]
    types = dict(zip(places, (np.float32, np.int32, np.int32), strict=True))
    types |= {(occupied := "occupied" * (not form.is_paged)): bool, "spans": np.int32}
    types = {name: dtype for name, dtype in (types | others).items() if name}
    return OpGraph(keys=form.cache, **dict.fromkeys(floats, np.float32), **types), occupied, places


@functools.cache
def attention(form):
    selected = "selected" * bool(form.selects)
    graph, occupied, places = graph_of(
        form, "query", "rotary", "cos", "sin", **{selected: np.int64}
    )
    inputs = ["query", "rotary", "keys", "spans", occupied, "cos", "sin", *places, selected]
    sizes = {"num_heads": form.heads, "latent_size": form.latent, "rotary_size": form.rotary}
    graph.add(ops.LATENT_ATTENTION, inputs, {"y": np.float32}, **sizes, scale=SCALE)
    return OpModel(lambda: graph)


def attending(form, pasts, counts):
    step = Step(form, pasts, counts)
    query = step.given("query", form.heads * form.latent).reshape(-1, form.heads, form.latent)
    rotary = step.given("rotary", form.heads * form.rotary).reshape(len(query), form.heads, -1)
    query = np.concatenate([query, (rotary.view(complex) * step.turns()[:, None]).view(float)], 2)
    numbers = np.arange(-3, step.occupied.shape[1] + form.selects)
    selected = np.array([step.random.permutation(numbers)[: form.selects] for _ in query])
    if form.selects:
        selected[-1, 0] = 2**32  # no slot, whatever its low bits say
        step.feed["selected"] = selected.reshape(*step.shape, -1)
    results = []
    for heads, listed, (slots, keys) in zip(query, selected, step.seen(), strict=True):
        keys = keys[np.intersect1d(slots, listed) if form.selects else slots]
        weights = np.exp(heads @ keys.T * SCALE)
        results.append(weights / weights.sum(1, keepdims=True) @ keys[:, : form.latent])
    return step.feed | {"keys": step.stored(step.codes)}, np.reshape(results, (*step.shape, -1))


def check_attention(backend, form, pasts, counts):
    feed, expected = attending(form, pasts, counts)
    results = attention(form).run(backend, feed, {"y": expected.astype(np.float32)})
    assert_close(results["y"], expected, TOLERANCES[form.cache], "y")


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_decoding_and_prompts(backend, form):
    check_attention(backend, form, [0, 150], [1, 1])
    check_attention(backend, form, [3, 0], [7, 19] if form.is_paged else [5, 5])


@pytest.mark.parametrize("form", [SMALL, PAGED], ids=str)
def test_a_block_that_walks_a_long_row_alone(device, form):
    with launching(device, latent_attention=1, merge_latent=0):
        check_attention(device, form, [600, *[2] * 139], [1] * 140)


def test_long_rows_that_decode_are_split_beside_many_others_and_beside_a_prompt(device):
    form = Form(np.float16, 2, 16, 8, is_paged=True)
    with launching(device, latent_attention=1, merge_latent=1):
        check_attention(device, form, [4200, *[2] * 15], [1] * 16)
    with launching(device, latent_attention=2):
        check_attention(device, form, [300, 5, 40], [1, 30, 1])


def test_a_span_outside_the_cache_raises(device):
    feed, expected = attending(SMALL, [4, 9], [1, 1])
    feed["spans"][1] += 100
    with pytest.raises(Exception, match=r"row 1.*do not fit the capacity"):
        attention(SMALL).run(device, feed, {"y": expected.astype(np.float32)})
    check_attention(device, SMALL, [4, 9], [1, 1])


@pytest.mark.parametrize(
    ("form", "norm"), [(REAL, "rms"), (PAGED, "rms"), (SMALL, "layer")], ids=str
)
def test_the_store(backend, form, norm):
    """As latent attention has it, or with a layer norm as an indexer does."""
    step = Step(form, [5, 0], [2, 9] if form.is_paged else [3, 3])
    normed, first = (form.size, 0) if norm == "layer" else (form.latent, form.latent)
    gain, shift = step.random.standard_normal((2, normed), np.float32)
    graph, occupied, places = graph_of(form, "x", "cos", "sin")
    graph.constant("gain", gain), graph.constant("shift", shift)
    graph.add(
        ops.APPEND_LATENT,
        ["x", "keys", "spans", occupied, "cos", "sin", "gain", "shift", *places],
        {"present": form.cache},
        **{"head_size": form.size, "norm": norm, "norm_size": normed, "epsilon": EPSILON},
        **{"rotary_start": first, "rotary_size": form.rotary},
    )
    keys = step.given("x", form.size)
    own = keys[:, :normed] - (norm == "layer") * keys.mean(1, keepdims=True)
    keys[:, :normed] = own / np.sqrt(np.square(own).mean(1, keepdims=True) + EPSILON) * gain + shift
    turned = keys[:, first : first + form.rotary]
    turned[:] = (turned.copy().view(complex) * step.turns()).view(float)
    expected = step.codes.astype(np.float64)
    expected[tuple(np.transpose(step.places))] = keys / step.scales
    past = step.stored(step.codes)
    present = OpModel(lambda: graph).run(backend, step.feed | {"keys": past}, {"present": past})
    precision = 2**-4 if form.cache == FP8 else TOLERANCES[form.cache] / 4
    actual = present["present"].astype(np.float64)
    np.testing.assert_allclose(actual, step.stored(expected), precision, precision / 4)


@pytest.mark.parametrize("form", [REAL, PAGED], ids=str)
def test_attention_sees_what_its_own_step_stores_in_place(gpu, form):
    """Where kernels overlap, it fetches the earlier slots before the store has run."""
    graph, occupied, places = graph_of(form, "x", "query", "rotary", "cos", "sin")
    graph.constant("gain", np.ones(form.latent, np.float32))
    graph.add(
        ops.APPEND_LATENT,
        ["x", "keys", "spans", occupied, "cos", "sin", "gain", "", *places],
        {"present": form.cache},
        **{"head_size": form.size, "norm_size": form.latent, "epsilon": EPSILON},
        **{"rotary_start": form.latent, "rotary_size": form.rotary},
    )
    inputs = ["query", "rotary", "present", "spans", occupied, "cos", "sin", *places]
    sizes = {"num_heads": form.heads, "latent_size": form.latent, "rotary_size": form.rotary}
    graph.add(ops.LATENT_ATTENTION, inputs, {"y": np.float32}, **sizes, scale=SCALE)
    model = OpModel(lambda: graph)
    buffers = Buffers(model.session(gpu))
    for pasts, counts in [*[([64, 95], [1, 1])] * 3, ([30, 0], [5, 5])]:
        feed, y = attending(form, pasts, counts)
        step = Step(form, pasts, counts)
        step.codes[tuple(np.transpose(step.places))] = np.nan
        step.given("x", form.size)
        for name, array in (feed | step.feed | {"keys": step.stored(step.codes)}).items():
            buffers.feed(name, array)
        buffers.share("present", "keys")
        buffers.expect("y", y.shape, np.float32)
        buffers.run()
        apart = attention(form).run(gpu, feed | {"keys": buffers["present"]}, {"y": np.float32(y)})
        assert np.isfinite(apart["y"]).all()
        np.testing.assert_array_equal(buffers["y"], apart["y"])


@pytest.mark.parametrize("form", [Form(np.float16, 5, 16, 8), PAGED], ids=str)
def test_index_tokens(backend, form):
    step = Step(form, [40, 0], [1, 4] if form.is_paged else [3, 3])
    if form.cache == FP8:
        step.scales = step.feed["scales"] = np.float32([0.75])
    graph, occupied, places = graph_of(form, "query", "weights")
    graph.add(
        ops.INDEX_TOKENS,
        ["query", "weights", "keys", "spans", occupied, *places],
        {"logits": np.float32, "ends": np.int32},
        num_heads=form.heads,
        head_size=form.size,
    )
    query = step.given("query", form.heads * form.size).reshape(-1, form.heads, form.size)
    logits = np.full((len(query), step.occupied.shape[1]), -np.inf, np.float32)
    tokens = zip(logits, query, step.given("weights", form.heads), step.seen(), strict=True)
    for row, heads, weights, (slots, keys) in tokens:
        row[slots] = weights @ np.maximum(heads @ keys[slots].T, 0)
    ends = np.int32([slot + 1 for _, slot in step.places]).reshape(step.shape)
    like = {"logits": logits.reshape(*step.shape, -1), "ends": ends}
    results = OpModel(lambda: graph).run(
        backend, step.feed | {"keys": step.stored(step.codes)}, like
    )
    np.testing.assert_array_equal(results["ends"], ends)
    np.testing.assert_allclose(results["logits"], like["logits"], atol=0.05)
