"""Norms and pointwise chains give stock ORT's results, and fold into their producer's kernel."""

import pytest

from tests.simulator.trace import tracing
from tests.support.ops.dense_models import Block, DenseModel

WIDTH, WIDE = 40, 56


def _after_projection(name, dtype, chain):
    def build(w, x):
        return chain(w, w.project(x, WIDTH, WIDE))

    return Block(name, dtype, WIDTH, WIDE, build)


def _every_step(w, y):
    op, one = w.op, w.constant(1)
    positive = op("Add", op("Abs", y), one)
    first = op("Div", op("Log", positive), op("Sqrt", positive))
    second = op("Mul", op("Reciprocal", positive), op("Softplus", op("Neg", y)))
    third = op("Min", op("Exp", y), op("Pow", y, w.constant(3)))  # a negative base
    fourth = op("Max", op("Relu", y), w.vector(WIDE))
    return op("Sub", op("Add", first, second), op("Sub", third, fourth))


def _soft_cap(w, y):
    return w.op("Mul", w.op("Tanh", w.op("Div", y, w.constant(1.5))), w.constant(1.5))


def _gelu_gate(w, x):
    gate, up = (w.project(x, WIDTH, WIDE) for _ in range(2))
    return w.op("Mul", w.op("Gelu", gate, approximate="tanh"), up)


def _parallel_residual(w, x):
    branches = [w.project(w.layer_norm(x, WIDTH), WIDTH, WIDTH, bias=True) for _ in range(2)]
    return w.op("Add", w.op("Add", *branches), x)


def _norm_after_projection(w, x):
    return w.op("Add", x, w.rms_norm(w.project(x, WIDTH, WIDTH), WIDTH))


def _read_twice(w, x):
    y = w.project(x, WIDTH, WIDTH)
    return w.op("Mul", w.project(w.op("Relu", y), WIDTH, WIDTH), y)


BLOCKS = DenseModel(
    [
        _after_projection("every step", "fp32", _every_step),
        _after_projection("soft cap", "bf16", _soft_cap),
        _after_projection("Gelu", "fp32", lambda w, y: w.op("Gelu", y)),
        _after_projection(
            "FastGelu", "fp16", lambda w, y: w.op("com.microsoft:FastGelu", y, w.vector(WIDE))
        ),
        _after_projection("QuickGelu", "fp32", lambda w, y: w.op("com.microsoft:QuickGelu", y)),
        Block("Gelu gate", "fp32", WIDTH, WIDE, _gelu_gate),
        Block("parallel residual", "fp32", WIDTH, WIDTH, _parallel_residual, launches=2),
        Block("norm, then residual", "fp16", WIDTH, WIDTH, _norm_after_projection, launches=2),
        Block("read twice", "fp32", WIDTH, WIDTH, _read_twice, launches=3),
        Block("wide LayerNorm", "fp16", 2056, 2056, lambda w, x: w.layer_norm(x, 2056)),
        Block("no bias", "bf16", 8, 8, lambda w, x: w.layer_norm(x, 8, bias=False)),
    ]
)
_ATTENTION_LAUNCHES = 3  # Locate, Append and Attention


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3), (2, 4), (3, 3), (2, 35)], ids=str)
def test_chains_and_norms(backend, shape):
    BLOCKS.check(BLOCKS.session(backend), shape)


def test_chains_and_norms_without_the_blas(gpu):
    BLOCKS.check(BLOCKS.session(gpu, (("ep.kvfuse.blas", "off"),)), (2, 35))


@pytest.mark.parametrize("shape", [(1, 1), (3, 3)], ids=str)
def test_saturated_activations_stay_finite(backend, shape):
    BLOCKS.check(BLOCKS.session(backend), shape, spread=100)


@pytest.mark.simulator
def test_a_chain_takes_no_launch_of_its_own():
    session = BLOCKS.session("gpu:0")
    with tracing() as trace:
        BLOCKS.check(session, (1, 1))
    kernels = trace.details("launch", "replayed")
    assert len(kernels) <= _ATTENTION_LAUNCHES + sum(b.launches for b in BLOCKS.blocks), kernels
