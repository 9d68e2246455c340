"""kvfuse's ops give what ORT's own GroupQueryAttention gives."""

import numpy as np
import onnxruntime as ort
import pytest

from fixtures.attention_feeds import heads, random_feed
from fixtures.attention_layer import fused, run, stock
from tests.support.cpu.checks import assert_close
from tests.support.cpu.reference import reference

pytestmark = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32),
    reason="these are the semantics of GroupQueryAttention in ORT 1.32",
)
STEPS = {"prompt": ([0, 0], 6), "decode": ([7, 2], 1), "second turn": ([5], 4)}


@pytest.fixture(params=STEPS)
def step(request):
    return STEPS[request.param]


def compare(feed, settings, back_end, ours=None, **attributes):
    """`ours` is added to kvfuse's feed only."""
    like, specified = reference(feed, settings)
    for name in ("past_key", "past_value"):
        feed[name] = np.nan_to_num(feed[name])  # ORT multiplies some unused slots by zero
    expected = run(stock(feed, settings, **attributes), feed, "plain", like)
    feed = {**feed, **(ours or {})}
    results = run(fused(feed, settings), feed, back_end, like)
    for got, wanted, where in zip(results, expected, specified, strict=True):
        assert_close(got, wanted, where)


def test_cap_then_bias_then_sinks(back_end, step):
    settings = heads(rotary_size=16, softcap=1.5, window=5)
    compare(random_feed(settings, *step, 12, extras=["bias", "sinks"]), settings, back_end)


def test_smooth_softmax_is_a_sink_of_zero(back_end, step):
    zeros = {"sinks": np.zeros(4, np.float32)}
    compare(random_feed(heads(), *step, 12), heads(), back_end, zeros, smooth_softmax=1)


def test_head_sink_overrides_smooth_softmax(back_end, step):
    compare(random_feed(heads(), *step, 12, extras=["sinks"]), heads(), back_end, smooth_softmax=1)


def test_not_causal(back_end, step):
    compare(random_feed(heads(), *step, 12), heads(causal=0), back_end)


@pytest.mark.parametrize("extras", [[], ["per_channel"]])
def test_int8_cache(back_end, step, extras):
    compare(random_feed(heads(), *step, 12, cache=np.int8, extras=extras), heads(), back_end)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("pasts", "tokens"), [*STEPS.values(), ([0, 0], 1)])
def test_position_ids(back_end, pasts, tokens, chunked):
    """On a first prompt ORT reads only the first, unless it has query_seqlens."""
    settings = heads(rotary_size=16, prompt_from_first=1)
    feed = random_feed(settings, pasts, tokens, 12)
    feed["position_ids"] = np.random.default_rng(1).integers(30, size=(len(pasts), tokens))
    if chunked:
        feed["query_seqlens"] = np.full(len(pasts), tokens, np.int32)
    compare(feed, settings, back_end)


@pytest.mark.parametrize("bound", [9, 12])
def test_padded_chunks(back_end, bound):
    """A full chunk, a short one, an idle row and a first chunk."""
    settings = heads(rotary_size=16, window=3)
    pasts, counts = [5, 8, 3, 0], np.array([4, 1, 0, 2], np.int32)
    feed = random_feed(settings, pasts, 4, 12)
    feed["seqlens_k"] += counts - 4
    feed["total_sequence_length"][:] = bound
    compare({**feed, "query_seqlens": counts}, settings, back_end)
