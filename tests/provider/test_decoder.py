"""A whole decoder runs as one fused node, and a decode step is one replay."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvfuse
from tests.simulator.trace import tracing
from tests.support.provider.decoders import DECODERS, SHAPE, Conversation

FP16 = DECODERS["fp16"]
every_type = pytest.mark.parametrize("decoder", DECODERS.values(), ids=list(DECODERS))


def converse(decoder, backend, batch=1, capacity=64, seed=0):
    return Conversation(decoder, kvfuse.KVCache(decoder.session(backend), batch, capacity), seed)


@every_type
def test_logits_through_a_prompt_decoding_and_a_second_turn(backend, decoder):
    talk = converse(decoder, backend, batch=3)
    talk.step(6, real=[6, 2, 4])
    for _ in range(3):
        talk.step(1)
    talk.step(2, real=[1, 2, 2])
    talk.step(1)


def test_a_plain_run_returns_the_grown_present(backend):
    session, ids = FP16.session(backend), np.arange(40, 49)
    pasts = [value.name for value in session.get_inputs() if value.name.startswith("past")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    caches = [np.zeros((1, SHAPE.kv_heads, 0, SHAPE.head_size), np.float16)] * len(pasts)
    for start, end in [(0, 4), (4, 5), (5, 6), (6, 9)]:
        feeds = {"input_ids": ids[None, start:end], "attention_mask": np.ones((1, end), np.int64)}
        feeds |= dict(zip(pasts, caches, strict=True))
        logits, *caches = session.run(["logits", *presents], feeds)
        FP16.check(logits[0], ids[:end])
        assert {cache.shape[2] for cache in caches} == {end}


def test_shapes_that_were_refused_are_refused_again(gpu):
    session = FP16.session(gpu)
    past = np.zeros((1, SHAPE.kv_heads, 0, SHAPE.head_size), np.float16)
    feeds = {value.name: past for value in session.get_inputs()}
    feeds |= {"input_ids": np.array([[3, 4]]), "attention_mask": np.ones((1, 2), np.int64)}
    wrong = feeds | {"past_key_values.1.value": np.concatenate([past, past])}
    for _ in range(2):
        FP16.check(session.run(["logits"], feeds)[0][0], [3, 4])
        for _ in range(2):
            with pytest.raises(Exception, match=r"kvfuse: .*shape"):
                session.run(["logits"], wrong)


@every_type
def test_the_whole_decoder_is_one_fused_node(gpu, decoder):
    parts = decoder.session(gpu).get_provider_graph_assignment_info()
    assert [part.ep_name for part in parts] == ["kvfuse"]


@pytest.mark.simulator
@pytest.mark.parametrize("batch", [1, 3, 8, 12])
def test_a_decode_step_is_one_replay_with_no_copy_and_no_host_read(gpu, batch):
    talk = converse(FP16, gpu, batch)
    talk.step(3, real=1 + np.arange(batch) % 3)
    for _ in range(4):  # until the pool holds two blocks of the mask's size
        talk.step(1)
    with tracing() as trace:
        talk.step(1)

    # The ids, the mask and a table of their addresses go in before it; the logits come out after.
    outside = [kind for kind in trace.kinds() if kind not in ("replayed", "host_to_device")]
    assert outside == ["graph_launch", "synchronise", "device_to_host", "synchronise"]
    assert "host_to_device" not in trace.kinds()[trace.kinds().index("graph_launch") :]
    ids, mask, table = map(int, trace.details("host_to_device"))
    assert (ids, mask) == (8 * batch, 8 * batch * (8 if batch > 1 else 6))
    assert table <= 256
    assert trace.details("device_to_host") == [str(2 * batch * SHAPE.vocabulary)]

    kernels = trace.details("replayed")
    assert not [name for name in kernels if name.startswith(("grow", "append"))]
    # Five a layer; Locate, the rotary lookup, the embedding and the logits. With several rows, a
    # kernel arranges each product's input.
    arranging = 0 if batch == 1 else 4 * SHAPE.layers + 1
    assert len(kernels) <= 5 * SHAPE.layers + 4 + arranging, kernels


@pytest.mark.simulator
def test_a_growing_mask_does_not_stop_the_replay():
    cache = kvfuse.KVCache(FP16.session("gpu:0"), 1, 64)
    with tracing() as trace:
        for token in range(40):
            cache.step([[token]])
    assert trace.kinds().count("graph_launch") >= 38


@pytest.mark.simulator
def test_with_all_compiled_no_batch_length_or_capacity_causes_a_compile(gpu, monkeypatch):
    monkeypatch.setenv("KVFUSE_COMPILE", "all")
    session = kvfuse.session(FP16.rewritten, gpu)
    with tracing() as trace:
        for batch, tokens, capacity in [(1, 1, 2), (2, 2, 300), (5, 1, 7), (1, 33, 4096)]:
            talk = Conversation(FP16, kvfuse.KVCache(session, batch, capacity))
            talk.step(tokens)
            talk.step(1)
    assert "launch" in trace.kinds()
    assert "compile" not in trace.kinds()


def test_two_caches_in_turn_on_one_session(device):
    talks = [converse(FP16, device, seed=seed) for seed in (1, 2)]
    for talk, tokens in zip(talks, (5, 2), strict=True):
        talk.step(tokens)
    for _ in range(4):
        for talk in talks:
            talk.step(1)


def test_two_caches_at_once_on_one_session(device):
    def run(talk):
        for tokens in (3, 1, 1, 1, 1):
            talk.step(tokens)
        return talk.cache.lengths.tolist()

    talks = [converse(FP16, device, seed=seed) for seed in (1, 2)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, talks)) == [[7], [7]]


def test_a_replay_survives_a_prompt_that_moves_the_workspace(gpu):
    session = kvfuse.session(FP16.rewritten, gpu)
    decoding, prompting = (Conversation(FP16, kvfuse.KVCache(session, 1, 64)) for _ in range(2))
    for tokens in (12, 40):
        for _ in range(3):
            decoding.step(1)
        prompting.step(tokens)
    decoding.step(1)


def test_a_full_cache_and_a_bad_token_fail_only_their_own_step(device):
    talk = converse(FP16, device, batch=2, capacity=6)
    for _ in range(4):
        talk.step(1)
    with pytest.raises(kvfuse.Error, match=str(SHAPE.vocabulary)):
        talk.cache.step([[0], [SHAPE.vocabulary]])
    with pytest.raises(kvfuse.Error, match="the cache is full"):
        talk.cache.step([[1, 2, 3]] * 2)
    talk.step(2)
