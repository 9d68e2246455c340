"""Every code of the 8-bit types, read and written, against ml_dtypes and NumPy."""

import numpy as np
import pytest

from fixtures.attention_feeds import FP8, encode, heads, random_feed
from fixtures.attention_layer import fused, run
from tests.support.cpu.reference import reference

CODES = np.arange(256, dtype=np.uint8)
EIGHT_BITS = pytest.mark.parametrize("cache", [FP8, np.int8], ids=["fp8", "int8"])


def unscaled(settings, pasts, tokens, cache):
    feed = random_feed(settings, pasts, tokens, max(pasts) + tokens, cache=cache)
    feed["k_scale"][:] = feed["v_scale"][:] = 1
    return feed


def step(feed, settings, back_end):
    with np.errstate(invalid="ignore", over="ignore"):
        like, _ = reference(feed, settings)
    return run(fused(feed, settings), feed, back_end, like)


@EIGHT_BITS
def test_stores_round_to_even_and_saturate(back_end, cache):
    """Each value, each midpoint, the floats on either side of those, and what is out of range."""
    exact = np.unique(CODES.view(cache).astype(np.float32))
    marks = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2])
    beyond = np.float32([0, 1e-40, 127.5, 128.5, 464, 480, 500, 1e9, 3e38, np.inf, np.nan])
    near = [np.nextafter(marks, np.float32(towards)) for towards in (-np.inf, np.inf)]
    values = np.resize(np.concatenate([marks, *near, beyond, -beyond]), (1, 7, 256))
    settings = heads(1, 1, 256)
    feed = {**unscaled(settings, [0], 7, cache), "key": values, "value": values}
    for present in step(feed, settings, back_end)[1:]:
        expected = encode(values, cache).astype(float)
        np.testing.assert_array_equal(present[0].astype(float), expected)


@EIGHT_BITS
@pytest.mark.parametrize("group", [1, 32])
def test_values_are_read_exactly(back_end, cache, group):
    """The bias leaves one key, so the output is its value: NaN too."""
    settings = heads(group, 1, 256)
    feed = unscaled(settings, [1], 1, cache)
    feed["past_value"][0, 0, 0] = CODES.view(cache)
    feed["bias"] = np.float32([[[[0, -np.inf]]]])
    output = step(feed, settings, back_end)[0]
    np.testing.assert_array_equal(output[0, 0], np.tile(CODES.view(cache).astype(float), group))


@EIGHT_BITS
@pytest.mark.parametrize("group", [1, 32])
def test_keys_are_read_exactly(back_end, cache, group):
    """Head h holds code h in a key. Its query scales that to a score of 1, against a score of 0."""
    settings = heads(128 * group, 128, 16, scale=1.0)
    for codes in CODES.view(cache).reshape(2, 128):
        keys = codes.astype(np.float32)
        feed = unscaled(settings, [1], 1, cache)
        for name in ("query", "key", "value", "past_key"):
            feed[name][...] = 0
        channels = np.arange(128) % 16
        feed["past_key"][0, np.arange(128), 0, channels] = codes
        gains = 1 / np.where((keys == 0) | np.isnan(keys), 1, keys)
        feed["query"].reshape(128, group, 16)[np.arange(128), :, channels] = gains[:, None]
        feed["past_value"][...] = 1
        output = step(feed, settings, back_end)[0].reshape(128, -1)
        expected = 1 / (1 + np.exp(-keys * gains))
        np.testing.assert_allclose(output, expected[:, None].repeat(group * 16, 1), rtol=1e-6)
