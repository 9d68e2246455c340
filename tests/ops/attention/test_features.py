"""GroupQueryAttention's later inputs: head norms, sinks, bias, position_ids and query_seqlens."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.catalogue import FEATURES
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import Sequences, both_ways, start

_ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))
_ROTATING = [Layer("fp32", size=16, rotary=16, window=7), Layer(size=32, rotary=32, packed=True)]
POSITIONED = AttentionModel(_ROTATING, extras=("input_ids", "position_ids"))
CHUNKED = AttentionModel(_ROTATING, extras=("input_ids", "query_seqlens"))


def stock_twin(model):
    """Stock ORT's CPU kernel has no head norm."""
    layers = [replace(layer, dtype="fp32", head_norm=False) for layer in model.layers]
    return AttentionModel(layers, extras=model.extras)


def test_the_reference_has_stock_onnxruntime_s_sinks_and_bias():
    twin = stock_twin(FEATURES)
    rows = Sequences(twin, twin.stock, [0])
    for tokens in (12, 1, 3):
        rows.step(tokens)


@both_ways
def test_head_norms_sinks_and_bias(backend, in_place):
    rows = start(FEATURES, backend, [0, 0], 50, in_place)
    rows.step(35, real=[35, 2])
    for tokens in (1, 1, 1, 4):
        rows.step(tokens)


def test_a_sink_counts_once_however_the_past_is_split(backend):
    rows = start(FEATURES, backend, [700], 702)
    rows.step(1, sample=lambda name, shape: -6 if name == "bias" else None)


def test_a_bias_that_hides_whole_tiles(backend):
    def sample(name, shape):
        return np.where(np.arange(shape[-1]) < 140, -np.inf, 0) if name == "bias" else None

    rows = start(FEATURES, backend, [150, 143], 170)
    for tokens in (1, 10):
        rows.step(tokens, sample=sample)


def test_a_bias_narrower_than_a_row(backend):
    rows = start(FEATURES, backend, [3, 8])
    message = rows.refuse(1, bias_width=8)
    assert "bias" in message
    assert backend == "bodies" or "seqlens_k is 8 in row 1" in message
    rows.step(1)


def _follow_positions(rows):
    rows.step(5, position_ids=np.tile(100 + np.arange(5), (2, 1)))
    for positions in ([[7], [4000]], [[0], [3]], [[99], [98]]):
        rows.step(1, position_ids=np.array(positions))


def test_the_reference_has_stock_onnxruntime_s_position_ids():
    twin = stock_twin(POSITIONED)
    _follow_positions(Sequences(twin, twin.stock, [0, 0]))


@both_ways
def test_position_ids_turn_the_heads_and_do_not_move_the_slots(backend, in_place):
    rows = start(POSITIONED, backend, [0, 0], 16, in_place)
    _follow_positions(rows)
    rows.step(3, position_ids=np.array([[9, 2, 2], [50, 0, 7]]))


def _feed_chunks(rows):
    for real in ([4, 1, 3], [2, 4, 0], [4, 0, 1], [1, 4, 4]):
        rows.step(4, real=real)
    rows.step(1, real=[0, 1, 1])
    rows.step(12, real=[12, 0, 5])


@pytest.mark.skipif(_ORT_VERSION < (1, 32), reason="this ONNX Runtime has no query_seqlens")
def test_the_reference_has_stock_onnxruntime_s_query_seqlens():
    twin = stock_twin(CHUNKED)
    rows = Sequences(twin, twin.stock, [0, 0, 0], 24)
    rows.padding_is_finite = False
    _feed_chunks(rows)


@both_ways
def test_right_padded_chunks_with_idle_rows(backend, in_place):
    _feed_chunks(start(CHUNKED, backend, [0, 0, 0], 24, in_place))


@pytest.mark.parametrize("count", [-1, 5, 2**31 - 1])
def test_query_seqlens_outside_the_chunk(backend, count):
    rows = start(CHUNKED, backend, [6, 6])
    message = rows.refuse(4, query_seqlens=[4, count])
    assert "seqlens" in message
    assert backend == "bodies" or all(part in message for part in ("row 1", str(count)))
    rows.step(4)
