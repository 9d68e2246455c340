"""Zero points that are no whole numbers, against float64: stock ORT has none of 8 bits."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.graphs import assert_close, open_session

IN, OUT, BLOCK = 80, 24, 32  # the last block is not full


@pytest.mark.parametrize("bits", [4, 8])
def test_fractional_zero_points(backend, bits, tmp_path):
    random = np.random.default_rng(bits)
    codes = random.integers(2**bits, size=(OUT, 3, BLOCK), dtype=np.uint8)
    scales = random.uniform(1, 2, (OUT, 3)).astype(np.float32)
    zeros = (2**bits * random.uniform(0.3, 0.7, (OUT, 3))).astype(np.float32)
    weight = ((codes - zeros[..., None].astype(float)) * scales[..., None]).reshape(OUT, -1)[:, :IN]

    graph = OpGraph(x=np.float32)
    graph.constant("codes", codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4)
    graph.constant("scales", scales)
    graph.constant("zeros", zeros)
    sizes = {"in_features": IN, "out_features": OUT, "bits": bits, "block_size": BLOCK}
    inputs = ["x", "codes", "scales", "zeros"]
    graph.add(ops.PROJECT, inputs, {"y": np.float32}, **sizes, widths=(OUT,))
    session = open_session(graph.save(tmp_path / "model.onnx"), backend)
    for rows in (1, 5, 40):
        x = random.standard_normal((1, rows, IN), np.float32)
        assert_close(session.run(None, {"x": x})[0], x @ weight.T, 1e-4)
