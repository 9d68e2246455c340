"""Append and Attention against float64, along every path of the kernels."""

import numpy as np
import pytest

from fixtures.attention_feeds import BF16, FP8, heads, paged, random_feed
from fixtures.attention_layer import fused, run
from tests.support.cpu.checks import check
from tests.support.cpu.reference import reference

FLOATS = [np.float32, np.float16, BF16]
CACHES = [*FLOATS, FP8, np.int8]


def type_name(dtype):
    return np.dtype(dtype).name


@pytest.mark.parametrize("cache", CACHES, ids=type_name)
@pytest.mark.parametrize("dtype", FLOATS, ids=type_name)
def test_every_pair_of_types(back_end, dtype, cache):
    settings = heads(6, 2, 48, rotary_size=32)
    for tokens in (1, 9):
        extras = ["per_channel", "norms", "sinks", "bias"]
        feed = random_feed(settings, [70, 3], tokens, 96, dtype, cache, extras=extras)
        check(feed, settings, back_end)


@pytest.mark.parametrize("size", [8, 24, 80, 112, 256, 512])
@pytest.mark.parametrize("cache", [np.float32, FP8], ids=type_name)
def test_head_sizes(back_end, size, cache):
    settings = heads(3, 1, size)
    for tokens in (1, 8):
        check(random_feed(settings, [66], tokens, 80, cache=cache), settings, back_end)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("cache", CACHES, ids=type_name)
def test_the_unrolled_head_sizes(back_end, size, cache):
    for group in (1, 2, 3, 4):
        settings = heads(group, 1, size)
        check(random_feed(settings, [140], 1, 150, cache=cache), settings, back_end)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 11, 16, 21, 33, 49, 65])
def test_every_width_of_a_tile(back_end, group):
    settings = heads(group, 1, 32)
    check(random_feed(settings, [130], 1, 140), settings, back_end)


@pytest.mark.parametrize("window", [0, 70])
def test_a_prompt_long_enough_for_the_tallest_tiles(back_end, window):
    settings = heads(42, 14, 16, window=window)
    check(random_feed(settings, [30], 201, extras=["bias"]), settings, back_end)


@pytest.mark.parametrize("window", [0, 1100])
def test_keys_split_over_threads(back_end, window):
    settings = heads(window=window)
    feed = random_feed(settings, [2100, 0, 1030], 2, 2200, extras=["sinks", "bias"])
    alone, together = (check(feed, settings, back_end, threads=n)[0] for n in (1, 2))
    np.testing.assert_allclose(alone, together, atol=1e-6 if back_end == "plain" else 0)


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(back_end, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    kv, size, tokens = pick(1, 2), pick(16, 32, 40), pick(1, 2, 5, 37, 70)
    settings = heads(
        kv * pick(1, 2, 3, 7),
        kv,
        size,
        rotary_size=pick(0, 8, size),
        interleaved=pick(0, 1),
        window=pick(0, 0, 1, 5, 90),
        softcap=pick(0.0, 1.5),
        causal=pick(1, 1, 0),
        q_epsilon=0.5,
        k_epsilon=0.1,
    )
    layout = pick("seqlens", "mask", "pages")
    extras = [name for name in ("per_channel", "norms", "sinks", "bias") if pick(False, True)]
    pasts = [pick(1, 63, 64, 150)] * 2 if layout == "mask" else [pick(1, 64, 150), pick(0, 63)]
    feed = random_feed(
        settings, pasts, tokens, 230, pick(*FLOATS), pick(*CACHES), pick(0, 1), extras
    )
    if layout == "mask":
        del feed["seqlens_k"], feed["total_sequence_length"]
        feed["attention_mask"] = mask = (rng.random((2, pasts[0] + tokens)) < 0.8).astype(np.int64)
        for name in ("past_key", "past_value"):
            feed[name].transpose(0, 2, 1, 3)[np.nonzero(mask == 0)] = feed[name][0, 0, -1, 0]
    elif layout == "pages":
        feed.pop("bias", None)
        feed = paged(feed, [tokens, pick(0, 1, tokens)], pick(1, 5, 16, 256))
    check(feed, settings, back_end)


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 1)])
def test_bias_is_broadcast_and_may_be_wider(back_end, shape, tokens):
    settings = heads()
    feed = random_feed(settings, [70, 9], tokens, 90)
    feed["bias"] = np.random.default_rng(0).normal(size=(*shape, tokens, 99)).astype(np.float16)
    feed["bias"][..., 70 + tokens :] = np.nan
    check(feed, settings, back_end)


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_bias_as_a_mask(back_end, hidden, tokens):
    """Whole blocks are hidden in one row, and every key in the other."""
    settings = heads()
    feed = random_feed(settings, [140, 140], tokens, 160, extras=["bias"])
    feed["bias"][0, ..., :130] = feed["bias"][1] = hidden
    output = check(feed, settings, back_end)[0]
    assert output[1].any() == np.isfinite(hidden)


@pytest.mark.parametrize("sink", [-np.inf, -200, 200])
def test_extreme_sinks(back_end, sink):
    settings = heads()
    feed = random_feed(settings, [5], 1, 8)
    check({**feed, "sinks": np.full(4, sink, np.float32)}, settings, back_end)


@pytest.mark.parametrize(("kv", "group", "size"), [(3, 1, 16), (7, 3, 64), (19, 5, 8), (5, 9, 128)])
def test_several_heads_of_a_page_share_a_task(back_end, kv, group, size):
    settings = heads(kv * group, kv, size, window=600)
    feed = random_feed(settings, [650, 3, 70], 2, cache=np.int8, extras=["per_channel", "sinks"])
    check(paged(feed, [1, 0, 2], 16), settings, back_end)


@pytest.mark.parametrize("cache", [np.float32, np.float16], ids=type_name)
def test_long_runs_between_holes(back_end, cache):
    settings = heads(window=700)
    feed = random_feed(settings, [800], 2, 810, cache=cache, extras=["bias"])
    del feed["seqlens_k"], feed["total_sequence_length"]
    holes = [*range(300, 400), 528, 785]
    feed["attention_mask"] = np.isin(np.arange(802), holes, invert=True)[None].astype(np.int64)
    feed["past_key"][:, :, holes] = feed["past_value"][:, :, holes] = np.nan
    check(feed, settings, back_end)


def test_paged_tokens_need_no_batch_axis(back_end):
    settings = heads(rotary_size=16)
    feed = paged(random_feed(settings, [0, 9, 4], 5, packed=True), [5, 0, 2], 4)
    with_axis = check(feed, settings, back_end)[0]
    feed["query"] = feed["query"][0]
    without = check(feed, {**settings, "token_axis": 0}, back_end)[0]
    np.testing.assert_array_equal(without, with_axis[0])


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_only_the_new_slots_change(back_end, layout):
    settings = heads()
    feed = random_feed(settings, [5, 2], 3, 16, cache=np.int8)
    feed = paged(feed, [3, 1], 4) if layout == "paged" else feed
    like, _ = reference(feed, settings)
    run(fused(feed, settings), feed, back_end, like, in_place=True)
    np.testing.assert_array_equal(feed["past_key"], like[1])
    np.testing.assert_array_equal(feed["past_value"], like[2])


def test_bodies_hold_in_the_oldest_opset():
    settings = heads(rotary_size=8, window=4, softcap=2.0)
    feed = random_feed(settings, [5, 2], 3, cache=np.int8, extras=["norms", "sinks", "bias"])
    check(feed, settings, "plain", fused(feed, settings, opset=13))
    del feed["bias"]
    feed = paged(feed, [3, 1], 4)
    check(feed, settings, "plain", fused(feed, settings, opset=13))
