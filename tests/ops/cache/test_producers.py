"""Whatever makes Q, K and V stores them into the slot itself, with no kernel in between."""

import functools

import numpy as np
import pytest

from tests.simulator.trace import taking_a_taller_tile, tracing
from tests.support.graphs import Model
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.dense_models import Weights
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import both_ways, start

HIDDEN = 64


def _packed_int4(w, x, widths):
    return [w.project(w.rms_norm(x, HIDDEN), HIDDEN, sum(widths), bits=4, bias=True)]


def _separate(w, x, widths):
    return [w.project(x, HIDDEN, width) for width in widths]


def _after_layer_norm(w, x, widths):
    normed = w.layer_norm(x, HIDDEN)
    return [w.project(normed, HIDDEN, width, bias=True) for width in widths]


def _clipped(w, x, widths):
    return [w.op("Clip", y, w.constant(-0.8), w.constant(0.6)) for y in _separate(w, x, widths)]


def _scaled(w, x, widths):
    q, k, v = _separate(w, x, widths)
    v = w.op("Mul", w.op("Tanh", v), w.vector(widths[2], mean=1))
    return q, w.op("Mul", k, w.constant(0.7)), v


class _Operands(Model):
    """Only the producers, for stock ORT to say what they give."""

    def __init__(self, whole):
        super().__init__()
        self.whole = whole

    def build(self, graph):
        for index, layer in enumerate(self.whole.layers):
            packed = graph.op("Concat", *self.whole.operands(graph, index, layer), axis=-1)
            graph.output(packed, f"qkv.{index}", layer.dtype, ["batch", "tokens", None])


class ProducedModel(AttentionModel):
    def __init__(self, producers):
        super().__init__(list(producers))
        self.producers = list(producers.values())

    def operands(self, graph, index, layer):
        x = graph.input(f"x.{index}", layer.dtype, ["batch", "tokens", HIDDEN])
        return self.producers[index](Weights(graph, layer.dtype), x, layer.widths)

    @functools.cached_property
    def _operands(self):
        return _Operands(self)

    def draw(self, index, layer, shape, sample):
        x = sample("x", (*shape, HIDDEN))
        feeds = {f"x.{other}": x.astype(np.float32) for other in range(len(self.layers))}
        (packed,) = self._operands.stock.run([f"qkv.{index}"], feeds)
        return {f"x.{index}": x}, np.split(packed, np.cumsum(layer.widths[:2]), axis=-1)


PRODUCED = ProducedModel(
    {
        Layer("fp32", size=16, rotary=16): _packed_int4,
        Layer("fp32", size=16, rotary=16, interleaved=True): _after_layer_norm,
        Layer("fp16", size=32, rotary=16): _clipped,
        Layer("fp32", size=16, rotary=16, scale=0.2): _scaled,
        Layer("fp16", size=16, rotary=16, cache="fp8", scales="channel", offset=True): _separate,
    }
)
HEAD_NORMED = ProducedModel({Layer("fp32", size=48, rotary=48, head_norm=True): _separate})
TALL = ProducedModel(
    {
        Layer(size=32, rotary=16, cache="fp8", scales="channel", offset=True): _packed_int4,
        Layer(size=16, rotary=16, interleaved=True): _packed_int4,
    }
)

both_models = pytest.mark.parametrize("model", [PRODUCED, HEAD_NORMED], ids=["plain", "head_norm"])


@both_ways
@both_models
def test_produced_keys_and_values_reach_their_slots(backend, model, in_place):
    rows = start(model, backend, [0, 0], 20, in_place)
    rows.step(11, real=[11, 3])
    for tokens in (1, 2, 4):
        rows.step(tokens)


def test_tall_tiles_store_adjacent_pairs_together(gpu):
    with taking_a_taller_tile(gpu, than=lambda: start(TALL, gpu, [0], 20).step(17)):
        start(TALL, gpu, [0] * 16, 32).step(31)


@both_models
@pytest.mark.parametrize("tokens", [1, 6])
def test_a_producer_stores_nothing_after_a_bad_length(backend, model, tokens):
    rows = start(model, backend, [3, 9])
    assert "seqlens_k" in rows.refuse(tokens, seqlens_k=[2 + tokens, 16])
    rows.step(tokens)


@pytest.mark.simulator
@both_models
def test_a_layer_is_its_projection_and_its_attention(model):
    rows = start(model, "gpu:0", [5])
    with tracing() as trace:
        rows.step(1)
    kernels = trace.details("launch", "replayed")
    stages = [name for name in kernels if not name.startswith(("locate", "rotary"))]
    # A norm over each head needs columns that other blocks make, so it has a kernel of its own.
    appends = len(model.layers) if model is HEAD_NORMED else 0
    assert sum(name.startswith(("append", "grow")) for name in stages) == appends, kernels
    assert len(stages) == 2 * len(model.layers) + appends, kernels
