"""Runs models of the sparse ops on each back end, with guarded inputs and poisoned outputs."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

import kvfuse
from tests.support.buffers import Buffers
from tests.support.graphs import Graph, open_session

BF16, FP8 = ir.DataType.BFLOAT16.numpy(), ir.DataType.FLOAT8E4M3FN.numpy()


class OpModel:
    """Decorates a function that returns an OpGraph."""

    def __init__(self, build):
        self._build, self._sessions, self._buffers = build, {}, {}

    @functools.cached_property
    def rewritten(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kvfuse-test-")
        return self._build().save(Path(self._folder.name, "model.onnx"))

    def session(self, backend, config=()):
        if (backend, config) not in self._sessions:
            session = self._sessions[backend, config] = open_session(
                self.rewritten, backend, config
            )
            assert not backend.startswith("gpu") or not kvfuse.cpu_nodes(session)
        return self._sessions[backend, config]

    def run(self, backend, feed, like, config=()):
        """The outputs, which have the shapes and types of `like`. Shapes seen before replay."""
        if (backend, config) not in self._buffers:
            session = self.session(backend, config)
            assert {output.name for output in session.get_outputs()} == set(like)
            self._buffers[backend, config] = Buffers(session)
        buffers = self._buffers[backend, config]
        for name, array in feed.items():
            buffers.feed(name, array)
        for name, array in like.items():
            buffers.expect(name, array.shape, array.dtype)
        buffers.run()
        return {name: buffers[name] for name in like}

    def check(self, backend, feed, expected):
        for name, actual in self.run(backend, feed, expected).items():
            assert_equal(actual, expected[name], name)


def assert_equal(actual, expected, name=""):
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), name)


@functools.cache
def _stock_top_k():
    graph = Graph()
    _, indices = graph.op(
        "TopK", graph.input("x", "fp32", ["columns"]), graph.input("k", "int64", [1]), outputs=2
    )
    graph.output(indices, "indices", "int64", ["k"])
    with tempfile.TemporaryDirectory() as folder:
        return open_session(graph.save(Path(folder, "model.onnx")), "bodies")


def best_columns(row, k):
    """By stock ORT's TopK; all of them if there are fewer than `k`."""
    row = np.where(np.isnan(row), np.inf, row).astype(np.float32)
    if not row.size:
        return np.zeros(0, np.int64)
    return _stock_top_k().run(None, {"x": row, "k": np.array([min(k, row.size)])})[0]


def filled(rows, width, filler, dtype):
    result = np.full((len(rows), width), filler, dtype)
    for to, row in zip(result, rows, strict=True):
        to[: len(row)] = row
    return result


def best_blocks(logits, ends, size, count):
    chosen = []
    for row, end in zip(logits, ends, strict=True):
        scores = np.array([row[:end][first : first + size].max() for first in range(0, end, size)])
        scores[-1:] = np.inf
        chosen.append(sorted(i for i in best_columns(scores, count) if scores[i] != -np.inf))
    return filled(chosen, count, -1, np.int32)
