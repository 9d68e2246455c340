"""Threads that share a session or a GPU get exactly what each would alone."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from tests.support.provider.decoders import DECODERS, SHAPE

THREADS = 8

_USE_GPU_WHILE_LOGGING = """
import sys, threading, kvfuse, onnxruntime as ort
options = ort.SessionOptions()
options.add_session_config_entry("ep.kvfuse.monokernel", "on")
session = kvfuse.session(sys.argv[1], "gpu:0", options)

def log(*record):
    other = threading.Thread(target=kvfuse.KVCache, args=(session, 1, 4))
    other.start()
    other.join()
    print(record[-1])

ort.set_default_logger_callback(log)
cache = kvfuse.KVCache(session, 2, 4)
for token in range(4):
    cache.step([[token]] * 2)
"""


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


@pytest.mark.skipif(
    not hasattr(ort, "set_default_logger_callback"), reason="this ORT cannot log to Python"
)
def test_another_thread_can_use_the_gpu_while_a_run_logs():
    """A Python logger needs the GIL, which a thread that waits for the GPU may hold."""
    command = [sys.executable, "-c", _USE_GPU_WHILE_LOGGING, DECODERS["fp16"].rewritten]
    assert "the monokernel declines" in subprocess.check_output(command, text=True, timeout=120)
