"""MoE and QMoE in each layout. Those that ORT runs only on CUDA are held to their plain twins."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnxruntime_genai.models.loaders.gptoss import GptOssMXFP4Loader
from onnxruntime_genai.models.quantization.cuda_quantizer import CudaQuantizer

from kvfuse.format import codes
from tests.support.graphs import assert_close, typed
from tests.support.passes.dense import built, fused, ops, rewrite, run

EXPERTS, WIDTH, INNER = 5, 128, 64  # so the first matrix is square
SHAPES = [(EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)]
FUSED = ["Project", "Route", "ProjectExperts", "Pointwise", "MixExperts"]
USUAL = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}


def mixture(w, x, op_type, parts, **settings):
    normed = w.rms_norm(x, WIDTH)
    logits = w.op("Reshape", w.project(normed, WIDTH, EXPERTS, bias=True), [-1, EXPERTS])
    return w.op(f"com.microsoft:{op_type}", normed, logits, *parts, **USUAL | settings)


def matrices():
    random = np.random.default_rng(2)
    return [random.normal(0, shape[2] ** -0.5, shape).astype(np.float32) for shape in SHAPES]


def dense(w, x, weights=None, has_biases=True, **settings):
    parts = []
    for weight in weights or matrices():
        parts += [w.constant(weight), w.vector(weight.shape[:2]) if has_biases else None]
    return mixture(w, x, "MoE", parts, **settings)


def quantised(w, x, bits, block, zero_points=False, **settings):
    parts, zeros = [], []
    for count, rows, width in SHAPES:
        blocks = (count, rows, width // block) if block else (count, rows)
        parts += [
            w.random.integers(256, size=(count, rows, width * bits // 8), dtype=np.uint8),
            w.constant(w.random.uniform(0.1, 0.3, blocks) / 2**bits),
            w.vector((count, rows)),
        ]
        zeros += [codes.pack(w.random.integers(2**bits, size=blocks, dtype=np.uint8), bits)]
    parts += [None, None, None, *zeros] if zero_points else []
    settings |= {"block_size": block} if block else {}
    return mixture(w, x, "QMoE", parts, expert_weight_bits=bits, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"has_biases": False, "k": 1},
        {"normalize_routing_weights": 0, "k": 3},
        {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7},
        {"swiglu_limit": np.inf},
    ],
    ids=str,
)
def test_dense_experts(settings):
    assert ops(fused(lambda w, x: dense(w, x, **settings), width=WIDTH)) == FUSED


@pytest.mark.parametrize(
    ("bits", "block", "settings"),
    [
        (4, 32, {}),
        (4, 32, {"zero_points": True}),
        (4, 0, {}),
        (8, 0, {}),
    ],
    ids=str,
)
def test_quantised_experts(bits, block, settings):
    model = fused(lambda w, x: quantised(w, x, bits, block, **settings), width=WIDTH)
    assert ops(model) == FUSED


def assert_equals_twin(build, twin, dtype="fp32", tolerance=1e-4):
    x = typed(np.random.default_rng(1).normal(size=(2, 5, WIDTH)), dtype)
    model = built(build, dtype, width=WIDTH)
    assert rewrite(model).declined == []
    assert ops(model) == FUSED
    assert_close(run(model, x)[0], run(built(twin, dtype, width=WIDTH), x)[0], tolerance)


def test_gates_before_the_other_halves():
    first, second = matrices()
    weights = [np.concatenate([first[:, ::2], first[:, 1::2]], axis=1), second]
    assert_equals_twin(
        lambda w, x: dense(w, x, weights, has_biases=False, swiglu_fusion=2),
        lambda w, x: dense(w, x, has_biases=False),
    )


@pytest.mark.parametrize(
    ("bits", "block", "form"),
    [
        *((*size, form) for size in [(4, 32), (8, 32), (4, 0)] for form in ("plain", "prepacked")),
        *((bits, 0, "prepacked, in the plain shape") for bits in (4, 8)),
    ],
)
def test_codes_in_the_order_of_cutlass(bits, block, form):
    def quantise(is_prepacked):
        def one(expert):
            if not block:
                return CudaQuantizer.qmoe_per_channel_quantize(expert, bits, is_prepacked)
            if is_prepacked:
                return CudaQuantizer.qmoe_prepacked_blockwise_quantize(expert, bits, block)
            return CudaQuantizer.matmulnbits_blockwise_quantize(expert, bits, block)[:2]

        for weight in matrices():
            parts = zip(*map(one, torch.from_numpy(weight)), strict=True)
            yield weight.shape, *(torch.stack(part).numpy() for part in parts)

    def build(w, x):
        parts, settings = [], {"block_size": block} if block else {"swiglu_fusion": 0}
        for shape, data, scales in quantise(form != "plain"):
            data = data if form == "prepacked" else data.reshape(*shape[:2], -1)
            parts += [data, w.constant(scales), None]
        return mixture(w, x, "QMoE", parts, expert_weight_bits=bits, **settings)

    def twin(w, x):
        weights = []
        for shape, data, scales in quantise(False):
            steps = codes.unpack(data, bits).reshape(scales.size, -1) - 2.0 ** (bits - 1)
            weights.append((steps * scales.reshape(-1, 1)).reshape(shape))
        return dense(w, x, weights, has_biases=False)

    assert_equals_twin(build, twin, "fp16", 1e-2)


def test_mxfp4_codes():
    random, parts, weights = np.random.default_rng(0), [], []
    for count, rows, width in SHAPES:
        blocks = random.integers(256, size=(count, rows, width // 32, 16), dtype=np.uint8)
        scales = random.integers(120, 124, blocks.shape[:3], np.uint8)
        packed = GptOssMXFP4Loader.pack_blocks_for_qmoe(None, torch.from_numpy(blocks)).numpy()
        parts += [packed, scales.view(ir.DataType.FLOAT8E8M0.numpy()), None]
        numbers = codes.unpack(blocks, 4).view(ir.DataType.FLOAT4E2M1.numpy()).astype(float)
        weights.append((numbers * 2.0 ** (scales[..., None] - 127.0)).reshape(count, rows, width))
    parts += [*[None] * 7, *[np.ones(EXPERTS, np.float32)] * 2]
    assert_equals_twin(
        lambda w, x: mixture(w, x, "QMoE", parts, quant_type="fp4", block_size=32),
        lambda w, x: dense(w, x, weights, has_biases=False),
    )


def test_a_shared_expert_with_a_gate():
    def build(w, x):
        shared = w.project(w.silu(w.project(x, WIDTH, 48)), 48, WIDTH, bias=True, bits=4, block=16)
        return w.op("com.microsoft:GatedAdd", x, shared, w.op("Sigmoid", w.project(x, WIDTH, 1)))

    assert set(ops(fused(build, width=WIDTH))) == {"Project", "Pointwise", "Route", "MixExperts"}


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda w, x: dense(w, x, use_sparse_mixer=1), "use_sparse_mixer=1"),
        (lambda w, x: dense(w, x, activation_type="gelu"), "activation_type='gelu'"),
        (lambda w, x: quantised(w, x, 4, 32, normalize_routing_weights=0), "kernels differ"),
        (lambda w, x: quantised(w, x, 2, 32), "2-bit weights"),
        (lambda w, x: quantised(w, x, 4, 32, weights_prepacked=1), "not in ORT's layout"),
        (lambda w, x: quantised(w, x, 4, 32, quant_type="nvfp4"), "quant_type='nvfp4'"),
    ],
)
def test_declined(build, reason):
    model = built(build, width=WIDTH)
    (refusal,) = rewrite(model).declined
    assert reason in refusal.reason
    assert refusal.op_type == ops(model)[-1]
