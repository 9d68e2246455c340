"""Nodes without a GPU kernel run on the CPU, give the right result, and are reported."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.dense_models import DenseModel, projection
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import Sequences
from tests.support.provider.decoders import Conversation, Decoder


def _interrupt(graph):
    """Puts Sin after the first attention, and LogSoftmax after the last norm."""
    attention = next(node for node in graph if node.op_type == "GroupQueryAttention")
    last_norm = [node for node in graph if node.op_type.startswith("Skip")][-1]
    for op_type, value in (("Sin", attention.outputs[0]), ("LogSoftmax", last_norm.outputs[0])):
        readers, node = list(value.uses()), ir.node(op_type, [value])
        graph.insert_after(value.producer(), node)
        for reader, index in readers:
            reader.replace_input_with(index, node.outputs[0])


INTERRUPTED = Decoder("fp32", _interrupt, left_on_cpu=["Sin", "LogSoftmax"])
ODD_WIDTH = DenseModel([projection("fp32", 20, 6), projection("fp32", 24, 6)])


class ComputedLengths(AttentionModel):
    """seqlens_k and total_sequence_length come from CPU nodes."""

    left_on_cpu = frozenset(["BitwiseAnd"])

    def build(self, graph):
        super().build(graph)
        attention = graph.graph.node(-1)
        for index in (5, 6):
            same = graph.op("BitwiseAnd", attention.inputs[index], np.int32(0xFFFF))
            attention.replace_input_with(index, same)
        graph.graph.sort()


COMPUTED_LENGTHS = ComputedLengths([Layer(size=16)])


def test_a_decoder_with_cpu_nodes_in_the_middle(gpu):
    session = INTERRUPTED.session(gpu)
    assert kvfuse.cpu_nodes(session) == {"Sin": 1, "LogSoftmax": 1}
    talk = Conversation(INTERRUPTED, kvfuse.KVCache(session, 2, 12))
    talk.step(5, real=[5, 3])
    for _ in range(4):
        talk.step(1)
    with pytest.raises(kvfuse.Error, match="the cache is full"):
        talk.cache.step([[1] * 4] * 2)
    talk.step(3)


def test_the_log_names_the_nodes_left_on_the_cpu(gpu, capfd):
    kvfuse.session(INTERRUPTED.rewritten, gpu)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "run on the CPU" in line]
    assert "1 LogSoftmax, 1 Sin" in line


def test_forbidding_the_cpu_fails_the_session(gpu):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(kvfuse.Error, match="fallback"):
        kvfuse.session(INTERRUPTED.rewritten, gpu, options)


def test_a_declined_op_runs_its_body_and_says_why(gpu, capfd):
    session = kvfuse.session(ODD_WIDTH.rewritten, gpu)
    assert "runs on the CPU: in_features is 20" in capfd.readouterr().err
    assert kvfuse.cpu_nodes(session).total() >= 1
    ODD_WIDTH.check(session, (2, 2), runs=3)


@pytest.mark.parametrize("capacity", [16, None], ids=["in_place", "copying"])
def test_lengths_that_cpu_nodes_compute(gpu, capacity):
    session = COMPUTED_LENGTHS.session(gpu)
    assert kvfuse.cpu_nodes(session) == {"BitwiseAnd": 2}
    rows = Sequences(COMPUTED_LENGTHS, session, [3, 6], capacity)
    for _ in range(3):
        rows.step(1)
    assert "seqlens_k is 99 in row 1" in rows.refuse(1, seqlens_k=[6, 99])
    rows.step(2)


def test_a_model_that_was_not_rewritten_runs_with_a_hint(gpu, tmp_path, capfd):
    model = AttentionModel([Layer("fp32", size=16)], extras=())
    session = kvfuse.session(model.write(tmp_path, widened=False), gpu)
    assert "kvfuse rewrite" in capfd.readouterr().err
    assert kvfuse.cpu_nodes(session) == {"GroupQueryAttention": 1}
    Sequences(model, session, [3], 16).step(1)
