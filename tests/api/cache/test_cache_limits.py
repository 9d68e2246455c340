"""KVCache at the ends of what it takes: positions, memory, rows, bad numbers and bad arguments."""

import copy
import pickle
import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from kvfuse.cache import logits as logit_moves
from kvfuse.cache.ancestry import Ancestry
from kvfuse.cache.slots import empty_slots
from kvfuse.tools import timing
from tests.support.api import stock
from tests.support.passes.decoders import Decoder

from .test_rows import Server

PROMPT = [5, 17, 90, 33, 8]
POSITIONS = 128  # of the families' configs; optimum's Llama has no table that would end there


def _saved(decoder, folder, dtype=None):
    ir.save(ir.Model(decoder().graph, ir_version=10), folder / "original.onnx")
    kvfuse.rewrite(folder / "original.onnx", folder / "fused.onnx", dtype)
    return folder / "fused.onnx"


def _peak(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_call_passes_the_configs_positions(opened, device):
    message = f"the model has {POSITIONS} positions, and {POSITIONS + 1} are needed"
    text = (PROMPT * 30)[: POSITIONS - 3]
    plain, sampling = (
        kvfuse.KVCache(opened("optimum", device, "llama3", samples), capacity=200)
        for samples in (False, True)
    )
    plain.step([text])
    sampling.sample([text[:-1]])
    sampling.sample([text[-1:]])
    for call in [
        lambda: plain.step([[1] * 4]),
        lambda: plain.step([[1] * 4], rows=[0]),
        lambda: plain.step([[1] * 4], last_only=True),
        lambda: sampling.sample([[1]], 4),
        lambda: sampling.sample([[1]], 4, rows=[0]),
        lambda: sampling.sample_each([[1] * 4]),
    ]:
        with pytest.raises(kvfuse.Error, match=message):
            call()
    assert sampling.sample([[1]], 3)[0].tolist() == stock.greedy([*text, 1], 3, family="llama3")


@pytest.mark.parametrize("model", [("optimum", "gpt2"), ("genai-fp32", "mistral")], ids="-".join)
@pytest.mark.parametrize("capacity", [POSITIONS, 200])
def test_padding_takes_neither_a_position_nor_a_slot(opened, model, capacity):
    server = Server(opened(model[0], family=model[1]), 2, capacity, *model)
    server.step([POSITIONS - 2, 3])
    server.step([1, 20])
    server.step([1, 4])
    server.step([0, 1])


def test_bench_keeps_to_the_configs_positions(rewritten):
    folder = rewritten(family="llama3")
    (timed,) = timing.bench(None, folder, "cpu", None, 1).timings
    assert timed.context + timing.steps_of(1) == POSITIONS
    for contexts, turns in (([POSITIONS], 1), (None, 40)):
        with pytest.raises(kvfuse.Error, match="positions"):
            timing.bench(None, folder, "cpu", contexts, turns)


def test_a_sampler_repeats_itself_only_with_a_seed(opened):
    cache = kvfuse.KVCache(opened(samples=True), capacity=32)

    def draws(sampler):
        cache.reset()
        return cache.sample([PROMPT], 20, sampler).tolist()

    unseeded, seeded = kvfuse.Sampler(temperature=50), kvfuse.Sampler(temperature=50, seed=1)
    assert draws(unseeded) != draws(unseeded)
    assert draws(seeded) == draws(seeded.seeded())
    pinned = unseeded.seeded()
    assert draws(pinned) == draws(pinned) != draws(unseeded.seeded())


def test_an_overflow_of_fp16_is_an_error(tmp_path, device):
    """Token 1's keys pass 65504."""

    def attention(d, q, k, *others):
        gain = d.op("Where", d.op("Equal", d.ids, 1), 60000.0, 1.0)
        return Decoder.attention(d, q, d.op("Mul", k, d.op("Unsqueeze", gain, [2])), *others)

    session = kvfuse.session(_saved(Decoder.but(attention=attention), tmp_path, "fp16"), device)
    cache, untouched = (kvfuse.KVCache(session, 2, 8) for _ in range(2))
    for each in (cache, untouched):
        each.step([[2, 3], [1, 4]], [[1, 1], [0, 1]])
    for ids in ([[5], [1]], [[5, 6], [7, 1]]):
        with pytest.raises(kvfuse.Error, match=r"not finite.*bf16"):
            cache.step(ids)
    np.testing.assert_array_equal(cache.step([[5], [6]]), untouched.step([[5], [6]]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_which_logits_are_sound(dtype):
    logits = np.array([[[0, x] for x in (65504, -65504, -np.inf, np.inf, np.nan, -np.nan)]], dtype)
    assert list(map(logit_moves.are_sound, logits[0])) == [True] * 3 + [False] * 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_shares_no_buffer(opened, duplicate):
    cache = kvfuse.KVCache(opened(), capacity=8)
    cache.step([PROMPT[:3]])
    twin = duplicate(cache)
    cache.step([PROMPT[3:4]])
    twin.step([[200]])
    stock.assert_close(cache.step([PROMPT[4:]])[0], stock.logits_of(PROMPT)[4:])
    stock.assert_close(twin.step([[9]])[0], stock.logits_of([*PROMPT[:3], 200, 9])[4:])
    with pytest.raises(kvfuse.Error, match="cannot be pickled"):
        pickle.dumps(cache)


def test_a_model_of_which_nothing_fused_says_why(tmp_path):
    path = _saved(Decoder.but(size=12), tmp_path)
    for samples in (False, True):
        with pytest.raises(kvfuse.Error, match=r"none of .* fused.*head size 12") as error:
            kvfuse.KVCache(kvfuse.session(path, "cpu", samples=samples))
        assert "kvfuse rewrite" not in str(error.value)


@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_logits_are_held_once(rewritten, monkeypatch, dtype):
    monkeypatch.setattr(logit_moves, "_BLOCK", 2**12)
    session = kvfuse.session(rewritten(dtype=dtype), "cpu")
    ids, mask = np.random.default_rng(0).integers([[[256]], [[2]]], size=(2, 4, 300))
    cache = kvfuse.KVCache(session, 4, 300)
    logits, peak = _peak(lambda: cache.step(ids, mask))
    assert peak < 1.2 * logits.nbytes
    alone = kvfuse.KVCache(session, 1, 300).step(ids[None, 3, mask[3] == 1])[0]
    np.testing.assert_allclose(logits[3, mask[3] == 1], alone, atol=0.1 if dtype else 1e-4)


@pytest.mark.parametrize("padding", ["anywhere", "right"])
@pytest.mark.parametrize("seed", range(10))
def test_logits_move_to_their_tokens_in_place(monkeypatch, padding, seed):
    monkeypatch.setattr(logit_moves, "_BLOCK", 2)
    random = np.random.default_rng(seed)
    ids, real = np.arange(1, 22).reshape(3, 7), random.random((3, 7)) < random.random((3, 1))
    step = empty_slots(padding, 3).plan(ids, real)
    values = np.resize(step.input_ids, (3, 7, 1))
    logit_moves.spread(values, step, real)
    np.testing.assert_array_equal(values[..., 0], ids * real)


def test_logits_that_cannot_be_allocated(opened, monkeypatch):
    cache = kvfuse.KVCache(opened(), capacity=100)
    monkeypatch.setattr(cache._runner, "vocabulary", 2**40)
    with pytest.raises(kvfuse.Error, match=r"cannot allocate 439804\.7 GB for the logits"):
        cache.step([[1] * 100])
    assert cache.lengths.tolist() == [0]


def test_reorder_at_the_most_rows(tmp_path):
    session = kvfuse.session(_saved(Decoder, tmp_path), "cpu")
    cache, random = kvfuse.KVCache(session, 4, 4), np.random.default_rng(0)
    cache.step([[1, 2], [3, 4], [5, 6], [7, 8]])
    expected = cache.copy().step([[9]] * 4)
    origins = np.arange(4)
    for _ in range(3):
        rows = random.integers(cache.batch, size=2**16)
        assert _peak(lambda: cache.reorder(rows))[1] < 40e6  # noqa: B023
        origins = origins[rows]
    some = random.choice(2**16, 50, replace=False)
    stock.assert_close(cache.step([[9]] * 50, rows=some), expected[origins[some]])


@pytest.mark.parametrize("seed", range(5))
def test_ancestry_knows_what_rows_share(seed):
    """Every slot that is written gets a new number."""
    random, batch = np.random.default_rng(seed), 9
    slots, ancestry = np.zeros((batch, 0)), Ancestry.unrelated(batch)
    first, second = np.indices((batch, batch)).reshape(2, -1)
    for _ in range(12):
        slots = np.hstack([slots, random.random((batch, 2))])
        extents, rows = np.full(batch, slots.shape[1]), random.integers(batch, size=batch)
        slots, ancestry = slots[rows], ancestry.of_rows(rows, extents)
        alike = (slots[first] == slots[second]).cumprod(axis=1).sum(axis=1)
        np.testing.assert_array_equal(ancestry.alike(first, second, extents), alike)


@pytest.mark.parametrize("wrong", [None, 0.7, "greedy", {"temperature": 1}, kvfuse.Sampler])
def test_what_is_no_sampler(opened, wrong):
    cache = kvfuse.KVCache(opened(samples=True), capacity=4)
    for call in (lambda: cache.sample([[1]], 1, wrong), lambda: cache.sample_each([[1]], wrong)):
        with pytest.raises(kvfuse.Error, match=r"sampler must be a kvfuse\.Sampler"):
            call()


@pytest.mark.parametrize("wrong", ["1", 1.5, {}, object(), [None], [[]], -(10**30), np.nan, b"1"])
def test_arguments_of_a_wrong_type(opened, wrong):
    plain, sampling = (kvfuse.KVCache(opened(samples=s), capacity=4) for s in (False, True))
    for call in [
        plain.step,
        lambda x: plain.step([[1]], x),
        lambda x: plain.step([[1]], rows=x),
        lambda x: plain.step([[1]], last_only=x),
        sampling.sample,
        sampling.sample_each,
        lambda x: sampling.sample([[1]], x),
        lambda x: sampling.sample([[1]], rows=x),
        plain.crop,
        plain.reset,
        plain.reorder,
        plain.grow,
        kvfuse.KVCache,
        lambda x: kvfuse.Sampler(top_k=x),
        lambda x: kvfuse.Sampler(top_p=x),
        lambda x: kvfuse.Sampler(seed=x),
    ]:
        with pytest.raises(kvfuse.Error):
            call(wrong)
