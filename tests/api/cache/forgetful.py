"""What the tests of states and of windows share: both must be fed again after a long crop."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest

import kvfuse
from kvfuse.cache.runner import Runner


@contextmanager
def counting_tokens():
    """Yields a list that gets each run's number of tokens."""
    run, counts = Runner.run, []

    def counted(runner, step, *rest):
        counts.append(step.input_ids.shape[1])
        run(runner, step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run", counted)
        yield counts


def interrupt(cache, call, failing_run=0):
    """Makes the call fail after that run, or else after its last."""
    run, runs = Runner.run, iter(range(10**6))

    def interrupted(*arguments):
        run(*arguments)
        if next(runs) == failing_run:
            raise KeyboardInterrupt

    def at_the_end(*_):
        raise KeyboardInterrupt

    lengths = cache.lengths.tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run", interrupted)
        patch.setattr(kvfuse.cache.arguments, "like", at_the_end)
        with pytest.raises(KeyboardInterrupt):
            call()
    assert cache.lengths.tolist() == lengths


def random_calls(server, seed, count, longest):
    """Rows stay within `longest` tokens, and often fill the cache."""
    random = np.random.default_rng(seed)
    for action in random.integers(12, size=count):
        cache, most = server.cache, random.choice([2, 2, 2, 5, 12, longest // 3])
        server.crop(longest - most)
        batch, lengths = cache.batch, cache.lengths
        named = random.permutation(batch)[: random.integers(batch) + 1]
        counts = random.integers(most, size=batch)
        cache.grow(int(max(*(lengths + counts), 1)))
        if action <= 3:
            server.step(counts)
        elif action == 4:
            server.step(counts[named], named)
        elif action == 5:
            server.crop(np.maximum(lengths - random.integers(4, size=batch), 0))
        elif action == 6:
            server.crop(random.integers(longest // 2) * random.integers(2), named[0])
        elif action == 7:
            server.cache = copy.copy(cache)
        elif action <= 9:
            size = random.integers(1, 5) if action == 8 else batch
            server.reorder(random.integers(batch, size=size))
        else:
            rows = named if action == 10 else None
            real = np.arange(most) < (counts if rows is None else counts[rows])[:, None]
            step = (3 * real, real, rows, bool(random.integers(2)))
            interrupt(cache, lambda c=cache, s=step: c.step(*s), random.integers(3))


def greedy(oracle, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle(tokens)[-1].argmax()))
    return tokens[len(prompt) :]
