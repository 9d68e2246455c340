"""Projections that arrange the next one's input give float64's results, with fewer kernels."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.simulator.trace import launching
from tests.support.buffers import Buffers
from tests.support.graphs import TOLERANCES, assert_close, open_session, typed

from .test_staged import NO_BLAS, quantised

# Deep enough that all tiles are cut, as wide as no tile, and with a gate that needs no padding.
DEPTH, HIDDEN, GATE = 4096, 96, 256
EPSILON = 0.05


class HalfLayer:
    """A projection with a residual, and then a normed, gated MLP."""

    def __init__(self, folder):
        self.random, self.weights = np.random.default_rng(0), {}
        self.gain = typed(self.random.normal(0.3, 0.1, HIDDEN), "fp16")
        graph = OpGraph(x=np.float16, residual=np.float16)
        graph.constant("gain", self.gain)
        self._project(graph, "x", ["_product"], DEPTH, HIDDEN)
        self._combine(graph, "Add x0 x1", ["_product", "residual"], "_sum")
        self._project(graph, "_sum", ["_gate", "_up"], HIDDEN, GATE, is_normed=True)
        self._combine(graph, "Mul x0 x1", ["_gate", "_up"], "_gated")
        self._project(graph, "_gated", ["y"], GATE, HIDDEN)
        self.rewritten = graph.save(folder / "model.onnx")

    def _project(self, graph, x, outputs, depth, width, is_normed=False):
        columns = width * len(outputs)
        parts, self.weights[x] = quantised(self.random, "fp16", "int", 4, 32, None, depth, columns)
        for name, array in parts.items():
            graph.constant(f"{x}.{name}", array)
        inputs = [x, *(f"{x}.{name}" for name in parts)]
        settings = {"in_features": depth, "out_features": columns, "bits": 4, "block_size": 32}
        if is_normed:
            inputs += ["", "", "gain"]
            settings |= {"norm": "rms", "epsilon": EPSILON}
        results = dict.fromkeys(outputs, np.float16)
        graph.add(ops.PROJECT, inputs, results, widths=(width,) * len(outputs), **settings)

    @staticmethod
    def _combine(graph, formula, inputs, output):
        graph.add(ops.POINTWISE, inputs, {output: np.float16}, formula=formula, to=10)

    def check(self, session, rows):
        x = typed(self.random.normal(0, 0.05, (1, rows, DEPTH)), "fp16")
        residual = typed(self.random.normal(size=(1, rows, HIDDEN)), "fp16")
        buffers = Buffers(session)
        buffers.feed("x", x)
        buffers.feed("residual", residual)
        buffers.expect("y", residual.shape, np.float16)
        buffers.run()
        total = x.astype(float) @ self.weights["x"].T + residual
        normed = total / np.sqrt((total**2).mean(-1, keepdims=True) + EPSILON) * self.gain
        gate, up = np.split(normed @ self.weights["_sum"].T, 2, -1)
        expected = (gate * up) @ self.weights["_gated"].T
        assert_close(buffers["y"], expected, TOLERANCES["fp16"], f"{rows} rows")


@pytest.mark.parametrize("rows", [20, 70])  # several tiles of rows
def test_stripes_are_added_up_into_the_next_projections_lines(gpu, rows, tmp_path):
    layer = HalfLayer(tmp_path)
    session = open_session(layer.rewritten, gpu, NO_BLAS)
    with launching(gpu, project_staged=3, finish_into_lines=1, arrange_lines=1):  # only of x
        layer.check(session, rows)
