"""ProjectHeads against float64."""

import numpy as np
import onnx_ir as ir
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from kvfuse.format.weights import Weight
from tests.support.graphs import assert_close
from tests.support.ops.sparse_models import BF16, FP8, OpModel

HEADS = 3


def weight_of(kind, rows, width):
    random = np.random.default_rng(width)
    if not isinstance(kind, str):
        return Weight.dense(ir.tensor(random.standard_normal((rows, width)).astype(kind)))
    blocks = (rows, -(-width // 32))
    scales = ir.tensor(random.uniform(0.5, 2, blocks).astype(np.float16))
    if kind == "fp8":
        codes = random.standard_normal((*blocks, 32)).astype(FP8).view(np.uint8)
        return Weight(ir.tensor(codes), width, scales, None, 8, 32, kind)
    codes = random.integers(256, size=(*blocks, 16), dtype=np.uint8)
    zeros = random.integers(256, size=(rows, -(-blocks[1] // 2)), dtype=np.uint8)
    return Weight(ir.tensor(codes), width, scales, ir.tensor(zeros), 4, 32)


@pytest.mark.parametrize(
    ("kind", "width", "height", "tolerance"),
    [
        (np.float32, 24, 21, 1e-5),
        (BF16, 128, 144, 2e-2),
        ("int", 400, 40, 3e-3),
        ("fp8", 2080, 16, 3e-3),
    ],
    ids=["fp32", "bf16", "int4", "fp8"],
)
def test_each_head_has_its_own_matrix(backend, kind, width, height, tolerance):
    weight, graph = weight_of(kind, HEADS * height, width), OpGraph(x=np.float32)
    for name, tensor in (parts := weight.tensors(HEADS)).items():
        graph.constant(name, tensor.numpy())
    settings = weight.settings | {"out_features": height, "num_heads": HEADS}
    graph.add(ops.PROJECT_HEADS, ["x", *parts], {"y": np.float32}, **settings)
    model, matrices = OpModel(lambda: graph), weight.numpy().reshape(HEADS, height, width)
    for tokens in (1, 35):
        x = np.random.default_rng(tokens).standard_normal((1, tokens, HEADS, width), np.float32)
        expected = np.einsum("bthi,hoi->btho", x.astype(np.float64), matrices).reshape(
            1, tokens, -1
        )
        results = model.run(backend, {"x": x.reshape(1, tokens, -1)}, {"y": np.float32(expected)})
        assert_close(results["y"], expected, tolerance, "y")


def test_a_float_input_that_is_held_in_16_bits_gives_the_same_numbers(gpu):
    """It is, unless it is an output too."""
    weight, results = weight_of("int", HEADS * 40, 400), []
    x = np.random.default_rng(0).standard_normal((1, 2, HEADS * 400), np.float32)
    for name, others in [("_scaled", {}), ("scaled", {"scaled": x})]:
        graph = OpGraph(x=np.float32)
        for part, tensor in (parts := weight.tensors(HEADS)).items():
            graph.constant(part, tensor.numpy())
        graph.add(ops.POINTWISE, ["x"], {name: np.float32}, formula="Mul x0 1.1")
        settings = weight.settings | {"out_features": 40, "num_heads": HEADS}
        graph.add(ops.PROJECT_HEADS, [name, *parts], {"y": np.float32}, **settings)
        like = {"y": x[..., : HEADS * 40], **others}
        results.append(OpModel(lambda graph=graph: graph).run(gpu, {"x": x}, like))
    np.testing.assert_array_equal(results[1]["scaled"], x * np.float32(1.1))
    np.testing.assert_array_equal(results[0]["y"], results[1]["y"])
    assert np.isfinite(results[0]["y"]).all()
