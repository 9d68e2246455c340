"""Steps go on one stream of ours, and are launched where they are not to be replayed."""

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from tests.simulator import faults
from tests.simulator.rocm import simulates
from tests.simulator.trace import tracing
from tests.support.graphs import open_session
from tests.support.provider.decoders import DECODERS, Conversation

FP16 = DECODERS["fp16"]
GPU = "gpu:0"


def open_with(**options):
    return open_session(FP16.rewritten, GPU, {f"ep.kvfuse.{k}": v for k, v in options.items()})


def converse(session):
    """Shapes come back after others have used the workspace."""
    talk = Conversation(FP16, kvfuse.KVCache(session, 1, 100))
    for tokens in (1, 1, 1, 40, 1, 40, 1):
        talk.step(tokens)


@pytest.mark.simulator
def test_nothing_is_on_the_null_stream():
    with tracing() as trace:
        converse(open_with())
    assert {"graph_launch", "host_to_device", "device_to_host"} <= set(trace.kinds())
    assert "null_stream" not in trace.kinds()


@pytest.mark.simulator
@pytest.mark.parametrize("monokernel", ["off", "on"])
def test_graphs_can_be_off(monokernel):
    with tracing() as trace:
        converse(open_with(graphs="off", monokernel=monokernel))
    assert not {"graph_launch", "captured"} & set(trace.kinds())
    assert ("monokernel" in trace.functions()) == (monokernel == "on")


def test_several_tokens_a_run_are_the_same_without_graphs(gpu):
    def tokens(graphs):
        options = ort.SessionOptions()
        options.add_session_config_entry("ep.kvfuse.graphs", graphs)
        cache = kvfuse.KVCache(kvfuse.session(FP16.rewritten, gpu, options, samples=True), 1, 64)
        return cache.sample([[3]], 8 if simulates(gpu) else 64, kvfuse.Sampler(1, seed=0))

    np.testing.assert_array_equal(tokens("off"), tokens("on"))


@pytest.mark.simulator
def test_a_failed_capture_falls_back_to_launches_unless_graphs_are_required(capfd):
    with faults.failing_captures():
        with tracing() as trace:
            converse(kvfuse.session(FP16.rewritten, GPU))
        with pytest.raises(kvfuse.Error, match="hipGraphInstantiateWithFlags failed"):
            converse(open_with(graphs="on"))
    assert "graph_launch" not in trace.kinds()
    assert capfd.readouterr().err.count("a step could not be captured") == 1


def test_an_unknown_setting():
    with pytest.raises(kvfuse.Error, match="graphs is auto, on or off, not no"):
        open_with(graphs="no")


@pytest.mark.simulator
def test_a_variable_counts_where_the_option_is_not_set(monkeypatch):
    monkeypatch.setenv("KVFUSE_GRAPHS", "0")
    with pytest.raises(kvfuse.Error, match="KVFUSE_GRAPHS is auto, on or off, not 0"):
        open_with()
    open_with(graphs="auto")
