"""A full GPU and a failed compile give a clear error, and the next try succeeds."""

import gc

import pytest

import kvfuse
from tests.simulator import faults
from tests.simulator.trace import usage
from tests.support.graphs import open_session
from tests.support.provider.decoders import DECODERS, Conversation

pytestmark = pytest.mark.simulator

FP16 = DECODERS["fp16"]
GPU = "gpu:0"


def attempts(action, stride):
    """Gives `action` more and more memory. Returns its result, and the errors before that."""
    gc.collect()
    errors, before = [], usage()
    with faults.memory_of(1), pytest.raises(kvfuse.Error):  # the pool gives its spare blocks back
        kvfuse.KVCache(FP16.session(GPU), 1, 1 << 20)
    for size in range(usage().bytes, before.bytes + 1000 * stride, stride):
        with faults.memory_of(size):
            try:
                return action(), errors
            except kvfuse.Error as error:
                errors.append(str(error))
    raise AssertionError(errors[-1])


def assert_out_of_memory(errors):
    assert errors
    for error in errors:
        assert "cannot allocate" in error
        assert "out of memory" in error


@pytest.fixture(autouse=True)
def _compiled():
    FP16.session(GPU)


def test_a_session_that_does_not_fit():
    def open_and_close():
        before = usage()
        try:
            open_session(FP16.rewritten, GPU)
        finally:
            assert usage() == before

    assert_out_of_memory(attempts(open_and_close, 100_000)[1])


def test_a_cache_that_does_not_fit():
    cache, errors = attempts(lambda: kvfuse.KVCache(FP16.session(GPU), 1, 1024), 100_000)
    assert_out_of_memory(errors)
    Conversation(FP16, cache).step(2)


def test_a_step_that_does_not_fit_leaves_the_cache_as_it_was():
    talk = Conversation(FP16, kvfuse.KVCache(open_session(FP16.rewritten, GPU), 1, 64))
    for _ in range(3):
        talk.step(1)
    assert_out_of_memory(attempts(lambda: talk.step(40), 10_000)[1])
    talk.step(1)
    assert talk.cache.lengths.tolist() == [44]


def test_spare_blocks_make_room():
    session = FP16.session(GPU)
    kvfuse.KVCache(session, 1, 1 << 15)
    with faults.memory_of(usage().bytes):
        Conversation(FP16, kvfuse.KVCache(session, 1, 1 << 14)).step(1)


def test_a_failed_compile_gives_the_log_and_the_source_and_caches_no_binary(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFUSE_CACHE", str(tmp_path))
    with faults.failing_compiles(), pytest.raises(kvfuse.Error) as error:
        open_session(FP16.rewritten, GPU)
    (source,) = tmp_path.glob("kernels/*")
    assert source.suffix == ".hip"
    for part in ("could not compile the kernels for gfx1100", "told to refuse", str(source)):
        assert part in str(error.value)
