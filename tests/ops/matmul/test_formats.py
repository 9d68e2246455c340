"""fp8 and MXFP4 weights, with every code, against ml_dtypes' numbers in float64."""

import ml_dtypes
import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import codes, ops
from tests.support.buffers import Buffers
from tests.support.graphs import TOLERANCES, TYPES, assert_close, open_session, typed

IN, OUT = 328, 21  # the last block is not full


def _fp8(random, scale_type):
    drawn = random.integers(256, size=(OUT, 3, 128), dtype=np.uint8)
    drawn[drawn & 127 == 127] = 0  # NaN
    scales = typed(random.uniform(1e-4, 2e-3, (OUT, 3)), scale_type)
    numbers = drawn.view(ml_dtypes.float8_e4m3fn).astype(float) * scales.astype(float)[..., None]
    return drawn, scales, numbers, {"format": "fp8", "bits": 8, "block_size": 128}


def _mxfp4(random, _):
    drawn = random.integers(16, size=(OUT, 11, 32), dtype=np.uint8)
    scales = random.integers(118, 125, (OUT, 11), np.uint8)
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(float)[..., None]
    numbers = drawn.view(ml_dtypes.float4_e2m1fn).astype(float) * factors
    return codes.pack(drawn, 4), scales, numbers, {"format": "mxfp4", "bits": 4, "block_size": 32}


@pytest.mark.parametrize(
    ("draw", "dtype", "scale_type"),
    [
        (_fp8, "fp16", "fp16"),
        (_fp8, "bf16", "fp32"),  # as checkpoints have it
        (_fp8, "fp32", "fp32"),
        (_mxfp4, "fp16", None),
        (_mxfp4, "bf16", None),
    ],
)
def test_products_and_rows(backend, draw, dtype, scale_type, tmp_path):
    random, number_type = np.random.default_rng(0), TYPES[dtype].numpy()
    data, scales, numbers, settings = draw(random, scale_type)
    weight = numbers.reshape(OUT, -1)[:, :IN]
    graph = OpGraph(x=number_type, ids=np.int64)
    graph.constant("codes", data)
    graph.constant("scales", scales)
    settings |= {"in_features": IN, "out_features": OUT}
    graph.add(ops.PROJECT, ["x", "codes", "scales"], {"y": number_type}, **settings, widths=(OUT,))
    graph.add(ops.EMBED, ["ids", "codes", "scales"], {"rows": np.float32}, **settings)
    session = open_session(graph.save(tmp_path / "model.onnx"), backend)

    for count in (1, 5, 40):
        x, ids = typed(random.normal(size=(1, count, IN)), dtype), random.integers(OUT, size=(1, 3))
        buffers = Buffers(session)
        buffers.feed("x", x)
        buffers.feed("ids", ids)
        buffers.expect("y", (1, count, OUT), number_type)
        buffers.expect("rows", (1, 3, IN), np.float32)
        buffers.run()
        assert_close(buffers["y"], x.astype(float) @ weight.T, TOLERANCES[dtype], f"{count} rows")
        assert_close(buffers["rows"], weight[ids], 1e-6)
