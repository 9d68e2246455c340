"""Rewrites a decoder, runs it in KVCache, and holds each row to stock ORT on that row alone."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.transformers.float16 import convert_float_to_float16

import kvfuse
from tests.support.graphs import assert_close, open_session

# Each row's real tokens: a ragged prompt, decode steps, and a ragged second turn.
_STEPS = ((7, 3), (1, 1), (1, 1), (2, 5), (1, 1))
_LOWEST_VOCABULARY = 24


def to_float16(source, path, **settings):
    """By ORT's own converter, which leaves the nodes out of order."""
    model = ir.from_proto(
        convert_float_to_float16(onnx.load(source), keep_io_types=True, **settings)
    )
    model.graph.sort()
    ir.save(model, path)
    return path


def saved_by_ort(source, path, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.graph_optimization_level = str(path), level
    options.log_severity_level = 3
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{path.stem}.data"
    )
    ort.InferenceSession(source, options)
    return path


def edited(source, path, edit):
    model = ir.from_proto(onnx.load(source))
    edit(model.graph)
    model.graph.sort()
    ir.save(model, path)
    return path


def adder(graph):
    """Gives `op(name, *inputs, **attributes)`, which adds a node. Arrays become constants."""

    def value(given):
        if given is None or isinstance(given, ir.Value):
            return given
        name = f"added_{len(graph.initializers)}"
        graph.register_initializer(
            ir.val(name, const_value=ir.tensor(np.asarray(given), name=name))
        )
        return graph.initializers[name]

    def op(name, *inputs, **attributes):
        domain, _, op_type = name.rpartition(":")
        graph.opset_imports.setdefault(domain, 1)
        graph.append(node := ir.node(op_type, [*map(value, inputs)], attributes, domain=domain))
        return node.outputs[0]

    return op


def _interface(graph):
    return [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]


class Fused:
    """`reference` computes the same as `source`, if stock ORT cannot run that."""

    def __init__(self, source, reference=None):
        self.path = source.with_name("fused") / "model.onnx"
        self.report = kvfuse.rewrite(source, self.path)
        assert self.report.fused_layers == self.report.layers > 0, str(self.report)
        self.graph = ir.load(self.path).graph
        assert _interface(self.graph) == _interface(ir.load(source).graph)
        self.stock = open_session(reference or source, "bodies")

    @property
    def leftovers(self):
        """The types of the nodes that are not kvfuse's."""
        return {node.op_type for node in self.graph.all_nodes() if node.domain != "ai.kvfuse"}

    def check(self, device="cpu", tolerance=2e-4, steps=_STEPS, inputs=None):
        session = open_session(self.path, device)
        if device != "cpu" and not self.leftovers:
            assert kvfuse.cpu_nodes(session) == {}
        extra = {"inputs": inputs} if inputs else {}
        cache = kvfuse.KVCache(session, batch=len(steps[0]), capacity=64, **extra)
        random, rows = np.random.default_rng(0), [[] for _ in steps[0]]
        for counts in steps:
            ids = random.integers(_LOWEST_VOCABULARY, size=(len(rows), max(counts)))
            real = np.arange(max(counts))[::-1] < np.array(counts)[:, None]
            for row, found, new, kept in zip(rows, cache.step(ids, real), ids, real, strict=True):
                row.extend(new[kept])
                expected = self._logits(row, inputs or {}, cache.layout)[-kept.sum() :]
                assert_close(found[kept], expected, tolerance, f"{counts} tokens")
        return self

    def _logits(self, ids, inputs, layout):
        known = inputs | {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "use_cache_branch": np.array([False]),
        }
        feeds, first = dict(inputs), layout.caches[0]
        for value in self.stock.get_inputs():
            dtype = ir.DataType[value.type[7:-1].upper()].numpy()
            empty = np.zeros((1, first.heads, 0, first.head_size))
            feeds[value.name] = known.get(value.name, empty).astype(dtype)
        return self.stock.run(["logits"], feeds)[0][0]
