"""Small models of stock ops, and their rewritten form on each back end."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import kvfuse

from .buffers import IS_SANITIZED

TYPES = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "fp8": ir.DataType.FLOAT8E4M3FN,
    "int8": ir.DataType.INT8,
    "int32": ir.DataType.INT32,
    "uint8": ir.DataType.UINT8,
    "int64": ir.DataType.INT64,
}
# Errors, as a share of a token's largest value.
TOLERANCES = {"fp32": 1e-4, "fp16": 4e-3, "bf16": 3e-2}

_FATAL_ONLY = 4


def typed(values, dtype):
    return np.asarray(values).astype(TYPES[dtype].numpy())


def assert_close(actual, expected, tolerance, what=""):
    """Each vector along the last axis is held to its own size, so that a small one counts too."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, what
    size = np.maximum(np.abs(expected).max(-1, keepdims=True), 1e-30)
    wrong = ~(np.abs(actual - expected) <= tolerance * size)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} values are wrong; "
            f"at {first} it is {actual[first]}, not {expected[first]}"
        )


class Graph:
    """`widened` builds the float32 twin: the same rounded constants, for stock ORT to run."""

    def __init__(self, widened=False):
        self.widened = widened
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, "com.microsoft": 1})
        self.graph.name = "test"

    def type(self, dtype):
        return TYPES["fp32" if self.widened and dtype in TOLERANCES else dtype]

    def input(self, name, dtype, shape):
        self.graph.inputs.append(ir.val(name, self.type(dtype), shape))
        return self.graph.inputs[-1]

    def output(self, value, name, dtype, shape):
        value.name, value.dtype, value.shape = name, self.type(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def constant(self, values, dtype=None):
        array = np.asarray(values)
        if dtype:
            array = typed(array, dtype).astype(self.type(dtype).numpy())
        tensor = ir.tensor(array)
        name = f"constant_{len(self.graph.initializers)}"
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(self, name, *inputs, outputs=1, **attributes):
        """Operands that are no values become constants. "com.microsoft:Op" names a domain."""
        domain, _, op_type = name.rpartition(":")
        inputs = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        while inputs[-1] is None:
            inputs.pop()
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def save(self, path):
        ir.save(ir.Model(self.graph, ir_version=10), path)
        return path


def open_session(path, backend, config=()):
    """`backend` is a device, or "bodies" for ORT with nothing of kvfuse loaded."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 2
    options.enable_cpu_mem_arena = options.enable_mem_pattern = not IS_SANITIZED
    for key, value in {"session.intra_op.allow_spinning": "0", **dict(config)}.items():
        options.add_session_config_entry(key, value)
    if backend == "bodies":
        return ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    return kvfuse.session(path, backend, options)


class Model:
    """Builds, rewrites and compiles on first use, once a process."""

    left_on_cpu = frozenset()  # the op types that a GPU session may leave to the CPU

    def __init__(self):
        self._sessions = {}

    def build(self, graph):
        raise NotImplementedError

    def write(self, folder, widened):
        graph = Graph(widened)
        self.build(graph)
        return graph.save(folder / "model.onnx")

    @functools.cached_property
    def _scratch(self):
        return tempfile.TemporaryDirectory(prefix="kvfuse-test-")

    def _folder(self, name):
        folder = Path(self._scratch.name, name)
        folder.mkdir(exist_ok=True)
        return folder

    @functools.cached_property
    def rewritten(self):
        path = self._folder("rewritten") / "model.onnx"
        report = kvfuse.rewrite(self.write(self._folder("original"), widened=False), path)
        assert report.fused_layers == report.layers > 0, str(report)
        return self.amend(path)

    def amend(self, path):
        """Adds to the rewritten model what no stock op can ask for."""
        return path

    @functools.cached_property
    def stock(self):
        """Stock ORT on the float32 twin, which kvfuse has not touched."""
        return open_session(self.write(self._folder("widened"), widened=True), "bodies")

    def session(self, backend, config=()):
        if (backend, config) not in self._sessions:
            session = open_session(self.rewritten, backend, config)
            if backend.startswith("gpu"):
                assert set(kvfuse.cpu_nodes(session)) <= self.left_on_cpu, kvfuse.cpu_nodes(session)
            self._sessions[backend, config] = session
        return self._sessions[backend, config]
