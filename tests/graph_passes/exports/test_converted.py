"""Exports that ONNX Runtime's own tools have quantised or optimised."""

from functools import partial

import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import kvfuse
from fixtures.exports import export
from tests.support.passes.dense import WIDTH, fused, ops


def _quantised(source, path, **settings):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **settings)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _optimised(source, path, level):
    options = ort.SessionOptions()
    options.register_custom_ops_library(kvfuse.library_path())  # the result imports its domain
    options.optimized_model_filepath, options.graph_optimization_level = str(path), level
    ort.InferenceSession(source, options)


_WITH_EMBEDDING = partial(_quantised, op_types_to_quantize=("MatMul", "Gather"))
_QDQ = partial(_quantised, quant_format=QuantFormat.QDQ)
TOOLS = {
    "uint4 embedding": _WITH_EMBEDDING,
    "int4 embedding": partial(_WITH_EMBEDDING, is_symmetric=True),
    "uint4 QDQ": _QDQ,
    "int4 QDQ": partial(_QDQ, is_symmetric=True),
    "optimised": partial(_optimised, level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC),
    "extended": partial(_optimised, level=ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED),
}


@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")
@pytest.mark.parametrize("name", TOOLS)
def test_all_of_it_fuses(tmp_path, name):
    TOOLS[name](export("optimum") / "model.onnx", tmp_path / "model.onnx")
    report = kvfuse.rewrite(tmp_path, tmp_path / "out")
    assert (report.fused_layers, report.declined) == (2, [])
    assert {node.domain for node in ir.load(tmp_path / "out/model.onnx").graph} == {"ai.kvfuse"}
    result = kvfuse.verify(tmp_path, tmp_path / "out", "cpu")
    assert result.passed, str(result)
    assert result.worst() < (0.1 if "QDQ" in name else 1e-4)


def _dequantised(w, x, dtype, has_zero_points, axis=1):
    def codes(*shape):
        return w.random.integers(dtype.min, dtype.max + 1, shape).astype(dtype.numpy())

    blocks = (48, WIDTH // 16) if axis else (48 // 16, WIDTH)
    zeros = codes(*blocks) if has_zero_points else None
    scales = w.constant(w.random.normal(0, 0.01, blocks))
    weight = w.op("DequantizeLinear", codes(48, WIDTH), scales, zeros, axis=axis, block_size=16)
    return w.op("MatMul", x, w.op("Transpose", weight))


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("dtype", ["INT4", "UINT4", "INT8", "UINT8"])
def test_dequantised_rows(dtype, has_zero_points):
    build = partial(_dequantised, dtype=ir.DataType[dtype], has_zero_points=has_zero_points)
    assert ops(fused(build)) == ["Project"]


@pytest.mark.parametrize("flag", ["transA", "transB", "transBatchA", "transBatchB"])
def test_fused_products_become_plain_ones(flag):
    def build(w, x):
        a, b = (w.op("Reshape", w.op(kind, x), [4, 4, 4, 4]) for kind in ("Tanh", "Abs"))
        y = w.op("com.microsoft:FusedMatMul", a, b, alpha=0.3, **{flag: 1})
        return w.op("Neg", y)

    assert "FusedMatMul" not in ops(fused(build, shape=(2, 4)))


def test_blocks_across_the_outputs_are_left():
    build = partial(_dequantised, dtype=ir.DataType.INT4, has_zero_points=False, axis=0)
    assert "Project" not in ops(fused(build))
