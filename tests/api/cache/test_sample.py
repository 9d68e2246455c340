"""KVCache.sample, which on a GPU runs many steps with no host between them."""

import numpy as np
import pytest

import kvfuse
from kvfuse.engine import scheduler
from tests.simulator.trace import tracing
from tests.support.api import stock
from tests.support.api.engines import DENSE, PAGED, Tried

PROMPTS = [[5, 17, 90, 33, 8], [7, 200]]


def with_prompts(session, capacity=32):
    """Rows of different lengths, each with its first token."""
    cache = kvfuse.KVCache(session, batch=2, capacity=capacity)
    first = [cache.sample([prompt], rows=[row]) for row, prompt in enumerate(PROMPTS)]
    return cache, np.concatenate(first)


@pytest.mark.parametrize("exporter", ["optimum", "genai-fp32"])
def test_greedy_tokens_are_the_originals(opened, exporter, device):
    cache, tokens = with_prompts(opened(exporter, device, samples=True))
    assert cache.runs_ahead == (device != "cpu")
    for count in (4, 4, 1, 4):
        tokens = np.hstack([tokens, cache.sample(tokens[:, -1:], count)])
    assert tokens.tolist() == [stock.greedy(prompt, 14, exporter) for prompt in PROMPTS]
    assert cache.lengths.tolist() == [18, 15]


def test_draws_depend_on_neither_the_device_nor_the_runs(opened, gpu):
    sampler = kvfuse.Sampler(temperature=1.5, top_k=40, top_p=0.9, seed=3)
    caches = [kvfuse.KVCache(opened(device=each, samples=True), 2, 16) for each in ("cpu", gpu)]
    on_cpu, on_gpu = (cache.sample([PROMPTS[0]] * 2, 10, sampler) for cache in caches)
    np.testing.assert_array_equal(on_gpu, on_cpu)
    assert on_cpu[0].tolist() != on_cpu[1].tolist()


def test_calls_of_one_step_share_nothing_but_the_cache(opened, device):
    """What a call has bound is kept, and must not count for the next."""
    session = opened(device=device, samples=True)
    samplers = [kvfuse.Sampler(), kvfuse.Sampler(3, seed=1), kvfuse.Sampler(3, 2, seed=1)] * 2
    cache, drawn = kvfuse.KVCache(session, 1, 16), []
    for sampler in samplers:
        cache.reset()
        drawn.append(cache.sample([PROMPTS[0]], 1, sampler))
    fresh = [kvfuse.KVCache(session, 1, 16).sample([PROMPTS[0]], 1, each) for each in samplers]
    np.testing.assert_array_equal(drawn, fresh)
    assert len(np.unique(drawn)) > 1


def test_a_row_that_steps_alone_draws_as_in_the_batch(opened):
    sampler = kvfuse.Sampler(temperature=1.5, seed=3)
    together, apart = (kvfuse.KVCache(opened(samples=True), 2, 16) for _ in range(2))
    alone = [apart.sample([PROMPTS[0]], 6, sampler, rows=[row]) for row in range(2)]
    np.testing.assert_array_equal(np.vstack(alone), together.sample([PROMPTS[0]] * 2, 6, sampler))


def test_a_run_that_is_refused_half_way_leaves_no_fault_behind(opened, gpu):
    session = opened(device=gpu, samples=True)
    cache = kvfuse.KVCache(session)
    feed = {
        each.past: np.zeros((1, each.heads, 4, each.head_size), np.float32)
        for each in cache.layout.caches
    }
    feed |= {"input_ids": [[cache.vocabulary]], "attention_mask": [[1]], "position_ids": [[0]]}
    feed |= {"kvfuse.seeds": [[1, 2]], "kvfuse.settings": kvfuse.Sampler().settings}
    with pytest.raises(Exception, match=r"outside the vocabulary|in one buffer"):
        session.run(None, feed)
    assert cache.sample([PROMPTS[0]], 2).tolist() == [stock.greedy(PROMPTS[0], 2)]


def test_a_full_cache_is_left_as_it_was(opened, device):
    cache, first = with_prompts(opened(device=device, samples=True), capacity=9)
    with pytest.raises(kvfuse.Error, match="the cache is full"):
        cache.sample(first, 5)
    assert cache.sample(first, 4).tolist() == [stock.greedy(prompt, 5)[1:] for prompt in PROMPTS]


@pytest.mark.parametrize("form", [DENSE, PAGED])
def test_an_answer_stops_at_an_end_token_inside_a_run(opened, gpu, monkeypatch, form):
    monkeypatch.setattr(scheduler, "_run_seconds", lambda *_: 1e9)
    expected = stock.greedy(PROMPTS[0], 12)
    end = max(range(2, 9), key=lambda index: expected.index(expected[index]))
    end = expected.index(expected[end])
    with Tried(opened(device=gpu, samples=form)) as engine:
        assert engine.answer(PROMPTS[0], 16, {expected[end]}) == expected[:end]
        prompt = [*PROMPTS[0], *expected[:end], *range(3, 15)]
        assert engine.answer(prompt, 3) == stock.greedy(prompt, 3)


@pytest.mark.simulator
def test_only_tokens_reach_the_host(opened):
    cache = kvfuse.KVCache(opened(device="gpu:0", samples=True), capacity=32)
    with tracing() as prompt:
        token = cache.sample([list(range(9))], 1)
    token = cache.sample(token, 3)[:, -1:]
    with tracing() as steps:
        cache.sample(token, 8)
    assert prompt.details("device_to_host") == ["8"]
    assert steps.details("device_to_host") == ["64"]
    assert (steps.kinds().count("graph_launch"), steps.kinds().count("synchronise")) == (8, 2)
    assert not [name for name in steps.details("replayed") if name.startswith("last_token")]


def test_each_kind_of_session_names_its_call(opened):
    with pytest.raises(kvfuse.Error, match="samples=True"):
        kvfuse.KVCache(opened()).sample([[1]])
    with pytest.raises(kvfuse.Error, match="call `sample`"):
        kvfuse.KVCache(opened(samples=True)).step([[1]])


def test_a_folder_of_links(rewritten, tmp_path):
    for file in rewritten().iterdir():
        (tmp_path / file.name).symlink_to(file)
    cache = kvfuse.KVCache(kvfuse.session(tmp_path, "cpu", samples=True))
    assert cache.sample([PROMPTS[0]], 3).tolist() == [stock.greedy(PROMPTS[0], 3)]
