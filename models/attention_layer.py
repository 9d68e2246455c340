"""One attention layer as kvfuse's ops and as stock GroupQueryAttention, and a way to run either.

A layer is described by its feed, which uses the input names of GroupQueryAttention and
PagedAttention, and by the attributes of kvfuse's ops.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray

import kvfuse
from kvfuse.graph_passes import ops

Array = NDArray[Any]
Feed = Mapping[str, Array]
Settings = Mapping[str, ops.Setting]
Types = Iterable[tuple[str, ir.DataType]]

FLOAT, INT32, INT64, BOOL = (ir.DataType[name] for name in ("FLOAT", "INT32", "INT64", "BOOL"))
OUTPUTS = ("output", "present_key", "present_value")
_GQA_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_table", "sin_table", "position_ids", "bias", "sinks", "k_scale", "v_scale"),
    *("q_norm_weight", "k_norm_weight", "query_seqlens"),
)


def types_of(feed: Feed) -> Types:
    return [(name, ir.DataType.from_numpy(array.dtype)) for name, array in feed.items()]


class Graph:
    """Nodes take their inputs from `values` by name, and add their outputs to it."""

    def __init__(self, inputs: Types) -> None:
        self.inputs = [ir.val(name, dtype) for name, dtype in inputs]
        self.values = {value.name: value for value in self.inputs}
        self.nodes: list[ir.Node] = []

    def add(
        self, op: ops.Op, types: Sequence[ir.DataType], settings: Settings, **renamed: str
    ) -> None:
        names = [renamed.get(name, name) for name in op.inputs]
        if names[-1] == "caches":
            names[-1:] = ["past_key", "past_value"]
        attributes = {name: settings.get(name, value) for name, value in op.attributes.items()}
        attributes["version"] = ops.VERSION
        self.add_node(ops.DOMAIN, op.name, names, attributes, zip(op.outputs, types, strict=True))

    def add_node(
        self, domain: str, op_type: str, names: Sequence[str], attributes: Settings, outputs: Types
    ) -> None:
        inputs = [self.values.get(name) for name in names]
        made = [ir.val(name, dtype) for name, dtype in outputs]
        self.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=made))
        self.values.update((value.name, value) for value in made)

    def add_locate(self, settings: Settings) -> None:
        if "pages" in self.values:
            self.add(ops.LOCATE_PAGES, [INT32, INT64], settings, tokens="query")
        else:
            self.add(ops.LOCATE, [INT32, INT64, BOOL], settings, tokens="query")

    def serialise(self, outputs: Sequence[str], opset: int = 21) -> bytes:
        graph = ir.Graph(
            self.inputs,
            [self.values[name] for name in outputs],
            nodes=self.nodes,
            name="layer",
            opset_imports={"": opset, ops.CONTRIB: 1},
        )
        model = ir.Model(graph, ir_version=10)
        if any(node.domain == ops.DOMAIN for node in self.nodes):
            ops.attach_functions(model)
        return bytes(ir.to_proto(model).SerializeToString())


def fused(feed: Feed, settings: Settings, opset: int = 21) -> bytes:
    return _fused(tuple(types_of(feed)), tuple(settings.items()), opset)


@cache
def _fused(inputs: Types, attributes: Iterable[tuple[str, ops.Setting]], opset: int) -> bytes:
    graph, types, settings = Graph(inputs), dict(inputs), dict(attributes)
    graph.add_locate(settings)
    if "cos_table" in types:
        graph.add(ops.ROTARY_LOOKUP, [FLOAT, FLOAT], settings)
    graph.add(ops.APPEND, [types[name] for name in ("query", "past_key", "past_value")], settings)
    graph.add(
        ops.ATTENTION,
        [types["query"]],
        settings,
        query="rotated_query",
        key_cache="present_key",
        value_cache="present_value",
        occupied="occupied" if "attention_mask" in types else "",
    )
    return graph.serialise(OUTPUTS, opset)


def stock(feed: Feed, settings: Settings, **extra: ops.Setting) -> bytes:
    attributes = {
        "num_heads": settings["num_heads"],
        "kv_num_heads": settings["kv_num_heads"],
        "scale": settings["scale"],
        "softcap": settings.get("softcap", 0.0),
        "local_window_size": settings.get("window") or -1,
        "do_rotary": int("cos_table" in feed),
        "rotary_interleaved": settings.get("interleaved", 0),
        **extra,
    }
    if not settings.get("causal", 1):
        attributes["causal"] = 0
    if "k_scale" in feed:
        kind = "PER_TENSOR" if feed["k_scale"].size == 1 else "PER_CHANNEL"
        attributes.update(k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=8)
    names = list(_GQA_INPUTS)
    while names[-1] not in feed:
        names.pop()
    graph, types = Graph(types_of(feed)), dict(types_of(feed))
    outputs = zip(
        OUTPUTS, (types[name] for name in ("query", "past_key", "past_value")), strict=True
    )
    graph.add_node(ops.CONTRIB, "GroupQueryAttention", names, attributes, outputs)
    return graph.serialise(OUTPUTS)


@lru_cache(maxsize=16)
def session(model: bytes, back_end: str, threads: int = 1) -> ort.InferenceSession:
    """`back_end` is an instruction set, "best", or "plain" for ORT without the library."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Or an idle session's threads would take the cores from the next one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if back_end != "plain":
        if back_end != "best":
            options.add_session_config_entry("kvfuse.cpu_isa", back_end)
        options.register_custom_ops_library(kvfuse.library_path())
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def bind(opened: ort.InferenceSession, feed: Feed, outputs: Feed) -> ort.IOBinding:
    """Binds arrays by address, which also serves bfloat16 and fp8. The caller keeps them alive."""
    binding = opened.io_binding()
    for method, arrays in ((binding.bind_input, feed), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            assert array.flags.c_contiguous
            method(
                name,
                "cpu",
                0,
                int(ir.DataType.from_numpy(array.dtype)),
                array.shape,
                array.ctypes.data,
            )
    return binding


def poisoned(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """All bits set: NaN in every float type."""
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = 0xFF
    return array


def run(
    model: bytes,
    feed: Feed,
    back_end: str,
    like: Sequence[Array],
    in_place: bool = False,
    threads: int = 1,
) -> list[Array]:
    """The output and the presents, shaped as `like` is. In place, the feed's caches change."""
    outputs = [poisoned(like[0].shape, feed["query"].dtype)]
    for index, name in enumerate(("past_key", "past_value"), 1):
        outputs.append(feed[name] if in_place else poisoned(like[index].shape, feed[name].dtype))
    opened = session(model, back_end, threads)
    opened.run_with_iobinding(bind(opened, feed, dict(zip(OUTPUTS, outputs, strict=True))))
    return outputs
