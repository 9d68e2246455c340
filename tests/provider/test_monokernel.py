"""A step as one launch gives what the separate kernels give."""

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from tests.simulator.trace import launching, tracing

from .decoders import DECODERS, MERGING

ON = (("ep.kvfuse.monokernel", "on"),)


def logits_of(session, batch=1):
    """The prompt is long enough for attention to be split among blocks."""
    ids = np.random.default_rng(0).integers(256, size=(batch, 134))
    cache = kvfuse.KVCache(session, batch, capacity=140)
    cache.step(ids[:, :130])
    return [cache.step(ids[:, [token]]) for token in range(130, 134)]


@pytest.mark.parametrize("name", ["fp16", "int4", "merging"])
def test_its_results_equal_the_separate_kernels(gpu, name):
    decoder = MERGING if name == "merging" else DECODERS[name]
    with launching(gpu, monokernel=4):
        together = logits_of(decoder.session(gpu, ON))
    with launching(gpu, monokernel=0):
        apart = logits_of(decoder.session(gpu))
    np.testing.assert_array_equal(together, apart)


def test_a_bad_length_raises_and_leaves_it_usable(gpu):
    decoder = DECODERS["fp16"]
    cache = kvfuse.KVCache(decoder.session(gpu, ON), capacity=3)
    for token in (1, 2, 3):
        cache.step([[token]])
    with pytest.raises(kvfuse.Error, match="seqlens_k"):
        cache.step([[4]])
    cache.crop(2)
    with launching(gpu, monokernel=1):
        decoder.check(cache.step([[5]])[0], [1, 2, 5])


@pytest.mark.simulator
@pytest.mark.parametrize("batch", [1, 2])
def test_it_takes_one_row_and_declines_more(batch, capfd):
    options = ort.SessionOptions()
    options.add_session_config_entry(*ON[0])
    cache = kvfuse.KVCache(kvfuse.session(DECODERS["fp16"].rewritten, "gpu:0", options), batch, 7)
    for _ in range(3):
        with tracing() as trace:
            cache.step([[1]] * batch)
    assert (trace.details("launch", "replayed") == ["monokernel_0"]) == (batch == 1)
    assert ("the monokernel declines a step" in capfd.readouterr().err) == (batch == 2)
