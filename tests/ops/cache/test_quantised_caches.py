"""fp8 and int8 caches: rounding and saturation at the store, and every code at the load."""

import numpy as np
import pytest

from tests.support.graphs import TYPES, typed
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.catalogue import OFFSET, QUANTISED
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import KINDS, Sequences, both_ways, start

# A token's K or V has 256 channels: one for each code.
UNSCALED = {
    cache: AttentionModel([Layer(q, 2, 2, 128, cache=cache, scales="unit") for q in queries])
    for cache, queries in {"fp8": ["fp16", "fp32", "bf16"], "int8": ["fp16"]}.items()
}
LIMITS = {"fp8": (-448, 448), "int8": (-128, 127)}

both_types = pytest.mark.parametrize("cache", list(UNSCALED))


def every_code(cache):
    """In float64, with fp8's two NaNs as zeros."""
    codes = np.arange(256, dtype=np.uint8).view(TYPES[cache].numpy())
    return np.nan_to_num(codes.astype(np.float32)).astype(np.float64)


def test_the_reference_has_stock_onnxruntime_s_int8_cache():
    layers = [Layer("fp32", size=32, cache="int8", scales=s) for s in ("tensor", "channel")]
    twin = AttentionModel(layers)
    rows = Sequences(twin, twin.stock, [9], 16)
    for _ in range(3):
        rows.step(1)


@both_ways
def test_scaled_caches_with_every_feature(backend, in_place):
    rows = start(QUANTISED, backend, [0, 0], 50, in_place)
    rows.step(35, real=[35, 6])
    for tokens in (1, 1, 1, 5):
        rows.step(tokens)


def test_scaled_caches_over_a_long_past(backend):
    rows = start(QUANTISED, backend, [600, 129], 604)
    for tokens in (1, 3):
        rows.step(tokens)


def test_a_key_offset_is_taken_off_and_still_reaches_the_cap_and_the_sinks(backend):
    rows = start(OFFSET, backend, [0, 0], 150)
    rows.step(130, real=[130, 6])
    for tokens in (1, 1, 5):
        rows.step(tokens)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_fp8_s_nan_is_read_as_nan(backend, kind, code):
    nan = np.uint8(code).view(TYPES["fp8"].numpy())
    rows = start(UNSCALED["fp8"], backend, [1], 21)
    rows.fill(lambda filled, shape: np.full(shape, nan if filled == kind else 1, np.float32))
    assert all(np.isnan(output.astype(np.float32)).all() for output in rows.run(1))


def test_a_bad_length_leaves_a_quantised_cache_alone(backend):
    rows = start(QUANTISED, backend, [4, 15])
    assert "seqlens_k" in rows.refuse(1, seqlens_k=[4, 16])
    rows.step(1)


@both_types
def test_every_code_is_stored_with_ties_to_even_and_saturation(backend, cache):
    codes = every_code(cache)
    ordered = np.sort(codes)
    ties = (ordered + np.append(ordered[1:], ordered[-1])) / 2
    beyond = np.resize([500, -500, 464, -464, 480, 128, -129, 59904, -59904, 1e-4], 256)
    tokens = np.stack([codes, ties, beyond])
    expected = np.clip(np.rint(tokens) if cache == "int8" else tokens, *LIMITS[cache])
    expected = typed(expected, cache).astype(np.float64)
    assert expected[2, 0] == LIMITS[cache][1]

    rows = start(UNSCALED[cache], backend, [0])
    rows.step(3, sample=lambda name, shape: 0 if name == "q" else tokens)
    for stored in rows.caches.values():
        np.testing.assert_array_equal(
            stored[0, :, :3].swapaxes(0, 1).reshape(3, 256).astype(np.float64), expected
        )


@both_types
@pytest.mark.parametrize("tokens", [1, 20])
def test_every_code_is_read_as_a_value(backend, cache, tokens):
    """Over two slots of equal weight, one of them zero, the output is half of each code."""
    codes = every_code(cache)
    rows = start(UNSCALED[cache], backend, [1], 21)
    rows.fill(lambda kind, shape: codes.reshape(shape))
    for output in rows.step(tokens, sample=lambda name, shape: 0):
        np.testing.assert_array_equal(output[0, 0].astype(np.float64), codes / 2)


@both_types
@pytest.mark.parametrize("tokens", [1, 20])
def test_every_code_is_read_as_a_key(backend, cache, tokens):
    read_every_code_as_a_key(backend, cache, tokens)


def read_every_code_as_a_key(backend, cache, tokens):
    """Each query channel undoes its code's size, so that every code moves the score alike."""
    codes = every_code(cache)
    rows = start(UNSCALED[cache], backend, [1] * 3, 21)
    rows.fill(lambda kind, shape: codes.reshape(shape) if kind == KINDS[0] else np.ones(shape))
    signs = np.random.default_rng(0).choice([-1, 1], (3, tokens, 256))
    query = signs / np.where(codes == 0, 1, codes)
    rows.step(tokens, sample=lambda name, shape: query if name == "q" else 0)
