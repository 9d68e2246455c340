"""Runs the dense passes on a small graph, and holds the result to stock ORT on the original."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from kvfuse.format.ops import attach_functions
from kvfuse.graph_passes import Report
from kvfuse.graph_passes.cleanup import simplify
from kvfuse.graph_passes.editor import Editor
from kvfuse.graph_passes.pipeline import fuse_dense
from tests.support.graphs import TOLERANCES, Graph, assert_close, typed
from tests.support.ops.dense_models import Weights

WIDTH = 32


def run(model, x, optimised=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if optimised:
        options.optimized_model_filepath = str(optimised)
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, {"x": x})


def built(build, dtype="fp32", opset=21, width=WIDTH):
    """`build(weights, x)` gives one value or several."""
    graph = Graph()
    graph.graph.opset_imports[""] = opset
    results = build(Weights(graph, dtype), graph.input("x", dtype, ["batch", "tokens", width]))
    for index, value in enumerate([results] if isinstance(results, ir.Value) else results):
        value.name, value.dtype = f"y{index}", graph.type(dtype)
        graph.graph.outputs.append(value)
    return ir.Model(graph.graph, ir_version=10)


def rewrite(model):
    editor = Editor(model, Report())
    simplify(editor)
    fuse_dense(editor)
    attach_functions(model)
    return editor.report


def fused(build, dtype="fp32", opset=21, shape=(2, 5), width=WIDTH):
    model = built(build, dtype, opset, width)
    x = typed(np.random.default_rng(1).normal(0.5, 1.5, (*shape, width)), dtype)
    expected = run(model, x)
    rewrite(model)
    for actual, wanted in zip(run(model, x), expected, strict=True):
        assert_close(actual, wanted, TOLERANCES[dtype])
    return model


def ops(model):
    return [node.op_type for node in model.graph]


def f32(number):
    return np.float32(number)
