"""A step as one launch gives what the separate kernels give."""

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from tests.simulator.trace import launching, tracing
from tests.support.buffers import Buffers
from tests.support.provider.decoders import DECODERS, MERGING, SHAPE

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
    with launching(gpu, monokernel=3):  # from the second step of a shape on
        together = logits_of(decoder.session(gpu, ON))
    with launching(gpu, monokernel=0):
        apart = logits_of(decoder.session(gpu))
    np.testing.assert_array_equal(together, apart)


def test_a_bad_length_raises_and_leaves_it_usable(gpu):
    """KVCache would refuse it first, so the buffers are bound here."""
    decoder = DECODERS["fp16"]
    session = decoder.session(gpu, ON)
    buffers = Buffers(session)
    for past, present in zip(session.get_inputs()[2:], session.get_outputs()[1:], strict=True):
        buffers.feed(past.name, np.zeros((1, SHAPE.kv_heads, 3, SHAPE.head_size), np.float16))
        buffers.share(present.name, past.name)
    buffers.expect("logits", (1, 1, SHAPE.vocabulary), np.float16)

    def step(token, length):
        buffers.feed("input_ids", np.array([[token]]))
        buffers.feed("attention_mask", (np.arange(3) < length).astype(np.int64)[None])
        buffers.run()

    step(1, 1)
    step(2, 2)
    with launching(gpu, monokernel=2):
        with pytest.raises(RuntimeError, match="seqlens_k"):
            step(4, 0)
        step(5, 3)
    decoder.check(buffers["logits"][0], [1, 2, 5])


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
