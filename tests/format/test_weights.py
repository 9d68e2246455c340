"""Weights in each format: numpy and the ops' bodies against ml_dtypes' own numbers."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from kvfuse.format import codes, ops
from kvfuse.format.nodes import make_node
from kvfuse.format.weights import Weight

OUT, IN, BLOCKS = 6, 88, 3
FORMATS = [("int", 4), ("int", 8), ("fp8", 8), ("mxfp4", 4)]


def _weight(format, bits):
    rng = np.random.default_rng(bits)
    drawn = rng.integers(0, 1 << bits, (OUT, BLOCKS, 32), np.uint8)
    scales, zeros = rng.uniform(0.5, 2, (OUT, BLOCKS)).astype(np.float16), None
    factors = scales.astype(np.float64)
    if format == "int":
        points = rng.integers(0, 1 << bits, (OUT, BLOCKS), np.uint8)
        numbers, zeros = (
            drawn - points[..., None].astype(float),
            ir.tensor(codes.pack(points, bits)),
        )
    elif format == "fp8":
        drawn[drawn & 127 == 127] = 0  # NaN
        numbers = drawn.view(ml_dtypes.float8_e4m3fn).astype(float)
    else:
        scales = rng.integers(120, 130, (OUT, BLOCKS), np.uint8)
        factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(float)
        numbers = drawn.view(ml_dtypes.float4_e2m1fn).astype(float)
    data = ir.tensor(codes.pack(drawn, bits))
    weight = Weight(data, IN, ir.tensor(scales), zeros, bits, 32, format)
    return weight, (numbers * factors[..., None]).reshape(OUT, -1)[:, :IN]


@pytest.mark.parametrize(("format", "bits"), FORMATS)
def test_rows_are_stacked_taken_and_grouped_by_expert(format, bits):
    weight, expected = _weight(format, bits)
    both = Weight.stacked([weight, weight.taken(np.arange(OUT)[::-1])])
    parts = both.tensors(experts=2)
    assert parts["weight"].shape == [2, OUT, BLOCKS, 4 * bits]
    parts = [parts.get(name) for name in ("weight", "scales", "zero_points")]
    again = Weight.from_parts(parts, IN, bits, 32, format)
    np.testing.assert_array_equal(again.numpy(3, 11), np.vstack([expected, expected[::-1]])[3:11])


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(("format", "bits"), FORMATS)
def test_the_bodies_run_on_stock_onnxruntime(format, bits, opset):
    weight, expected = _weight(format, bits)
    x, y, rows = (ir.val(name, ir.DataType.FLOAT) for name in ("x", "y", "rows"))
    ids = ir.val("ids", ir.DataType.INT64)
    inputs = weight.inputs(lambda name, t: ir.val(name, t.dtype, t.shape, const_value=t))
    nodes = [
        make_node(ops.PROJECT, {"x": x, **inputs}, [y], widths=(OUT,), **weight.settings),
        make_node(ops.EMBED, {"ids": ids, **inputs}, [rows], **weight.settings),
    ]
    if format == "int":  # as older files have it
        for node in nodes:
            del node.attributes["format"]
    graph = ir.Graph(
        [x, ids], [y, rows], nodes=nodes, initializers=inputs.values(), opset_imports={"": opset}
    )
    ops.attach_functions(model := ir.Model(graph, ir_version=10))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    feeds = {"x": np.eye(IN, dtype=np.float32), "ids": np.array([[5, 0, 2]])}
    product, embedded = session.run(None, feeds)
    np.testing.assert_allclose(product.T, expected, 1e-5, 1e-5)
    np.testing.assert_allclose(embedded, expected[feeds["ids"]], 1e-6)
