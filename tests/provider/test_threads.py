"""Threads that share a session or a GPU get exactly what each would alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvfuse

from .decoders import DECODERS, SHAPE

THREADS = 8


@pytest.mark.parametrize("names", [["fp16"], ["fp16", "int4"]], ids=["one_session", "two_sessions"])
def test_eight_threads_each_with_its_own_cache(device, names):
    sessions = [DECODERS[name].session(device) for name in names]

    def converse(seed, start=lambda: None):
        random = np.random.default_rng(seed)
        start()
        cache = kvfuse.KVCache(sessions[seed % len(sessions)], 1, 16)
        steps = [random.integers(SHAPE.vocabulary, size=(1, n)) for n in (1 + seed, 1, 1, 1)]
        return np.concatenate([cache.step(ids) for ids in steps], axis=1)

    together = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(converse, range(THREADS), [together.wait] * THREADS))
    for seed, logits in enumerate(results):
        np.testing.assert_array_equal(logits, converse(seed))
