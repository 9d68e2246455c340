"""Models and sessions for the tests of Program nodes."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import kvfuse
from kvfuse.format import files
from kvfuse.session import devices

from .decoders import Decoder

# Real exporters' models, with logits from a newer wheel: 1.22 cannot read every original.
RELEASED = Path(__file__).parents[2] / "released" / "11f114e"


def _insert(graph, value, op_type):
    readers, node = list(value.uses()), ir.node(op_type, [value])
    node.outputs[0].type = value.type
    graph.insert_after(value.producer(), node)
    for reader, index in readers:
        reader.replace_input_with(index, node.outputs[0])


def _bend(graph):
    _insert(graph, next(n for n in graph if n.op_type == "GroupQueryAttention").outputs[0], "Atan")


class _Interrupted(Decoder):
    """The ROCm provider has a kernel for Neg, and leaves Atan to the CPU."""

    def amend(self, path):
        """Negates twice, which the rewrite would have folded away."""
        model = files.load(path)
        attention = [node for node in model.graph if node.op_type == "Attention"][-1]
        for _ in range(2):
            _insert(model.graph, attention.outputs[0], "Neg")
        files.save(model, path := path.with_name("amended.onnx"))
        return path


INTERRUPTED = _Interrupted("fp32", _bend, left_on_cpu=["Neg", "Atan"])


def own_session(path, has_cpu_library, device):
    """On the CPU, or on kvfuse's provider."""
    options = ort.SessionOptions()
    if has_cpu_library:
        options.register_custom_ops_library(kvfuse.library_path())
    if device == "cpu":
        return ort.InferenceSession(path, options, [devices.CPU_PROVIDER])
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([devices.choose(device).ep_device], {})
    return ort.InferenceSession(path, options, enable_fallback=False)


def decode_by_copying(decoder, session):
    """With plain runs, each given the presents of the one before."""
    pasts = [value.name for value in session.get_inputs() if value.name.startswith("past")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    dtype = {"fp16": np.float16, "fp32": np.float32}[decoder.dtype]
    caches = [np.zeros((1, decoder.shape.kv_heads, 0, decoder.shape.head_size), dtype)] * len(pasts)
    ids = np.arange(40, 49)
    for start, end in [(0, 4), (4, 5), (5, 6), (6, 9)]:
        feeds = {"input_ids": ids[None, start:end], "attention_mask": np.ones((1, end), np.int64)}
        feeds |= dict(zip(pasts, caches, strict=True))
        logits, *caches = session.run(["logits", *presents], feeds)
        decoder.check(logits[0], ids[:end])
        assert {cache.shape[2] for cache in caches} == {end}
