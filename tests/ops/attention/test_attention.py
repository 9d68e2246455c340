"""Append and attention give float64's results, and touch only the new tokens' slots."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.catalogue import BARE, CONCAT, COUNTED, EVERYDAY, HEAD_SHAPES
from tests.support.ops.sequences import Sequences, attend_to_a_sink_and_its_tail, both_ways, start


@pytest.mark.parametrize("model", [EVERYDAY, COUNTED, CONCAT], ids=["seqlens", "ones", "concat"])
def test_the_reference_is_what_stock_onnxruntime_computes(model):
    twin = AttentionModel([replace(layer, dtype="fp32") for layer in model.layers], model.lengths)
    rows = Sequences(twin, twin.stock, [0])
    for tokens in (80, 1, 3):
        rows.step(tokens)


@both_ways
@pytest.mark.parametrize("model", [EVERYDAY, COUNTED, BARE], ids=["seqlens", "ones", "bare"])
def test_a_ragged_prompt_then_decoding_then_a_second_turn(backend, model, in_place):
    rows = start(model, backend, [0, 0, 0], 16, in_place)
    rows.step(6, real=[6, 2, 4])
    for tokens in (1, 1, 3, 1):
        rows.step(tokens)


@both_ways
def test_a_first_prompt_of_one_token(backend, in_place):
    rows = start(EVERYDAY, backend, [0, 0], 2, in_place)
    rows.step(1)
    rows.step(1)


@both_ways
def test_one_to_nine_tokens_over_rows_of_different_lengths(backend, in_place):
    rows = start(EVERYDAY, backend, [5, 100], 150, in_place)
    for tokens in range(1, 10):
        rows.step(tokens)


def test_long_prompts_cross_tiles(backend):
    rows = start(EVERYDAY, backend, [0, 0], 210)
    rows.step(131, real=[131, 63])
    rows.step(70)


@pytest.mark.parametrize(
    "lengths", [[15, 16, 31, 32, 63, 64, 127, 128], [255, 256, 1], [1023], [1500, 511]], ids=str
)
def test_decoding_at_the_edges_of_tiles_and_splits(backend, lengths):
    rows = start(EVERYDAY, backend, lengths, max(lengths) + 6)
    for tokens in (1, 1, 4):
        rows.step(tokens)


@both_ways
def test_every_head_size_and_group(backend, in_place):
    rows = start(HEAD_SHAPES, backend, [0, 0], 26, in_place)
    rows.step(19, real=[19, 7])
    for tokens in (1, 5):
        rows.step(tokens)


def test_every_head_size_and_group_over_a_long_past(backend):
    start(HEAD_SHAPES, backend, [333], 400).step(1)


def _one_hot_slots(kind, shape):
    _, length, size = shape
    return np.broadcast_to(np.eye(size)[np.arange(length) % size] * (kind == "value"), shape)


def test_a_window_of_four_over_eight_tokens_keeps_slots_five_to_eight(backend):
    rows = start(EVERYDAY, backend, [8], 16)
    rows.fill(_one_hot_slots)
    outputs = rows.step(
        1, sample=lambda name, shape: (np.arange(shape[2]) % 64 == 8) * (name == "v")
    )
    windowed = next(y for y, x in zip(outputs, EVERYDAY.layers, strict=True) if x.window == 4)
    assert (windowed.reshape(4, 64) == np.isin(np.arange(64), [5, 6, 7, 8]) / 4).all()


def test_each_slot_of_a_long_past_counts_once(backend):
    """With equal scores the output counts slots, so one lost at a split's edge shows in fp16."""
    rows = start(EVERYDAY, backend, [2049], 2100)
    rows.fill(_one_hot_slots)
    rows.step(1, sample=lambda name, shape: 0)


def test_a_long_tail_of_small_weights_counts(backend):
    attend_to_a_sink_and_its_tail(BARE, backend)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_fp16(backend, sign):
    rows = start(HEAD_SHAPES, backend, [0], 16)
    for tokens in (10, 1):
        rows.step(tokens, sample=lambda name, shape: {"q": 6 * sign, "k": 400}.get(name))


@both_ways
def test_a_concat_model_honours_left_padding_and_holes(backend, in_place):
    rows = start(CONCAT, backend, [0] * 4, 16, in_place)
    rows.step(4, real=[[1, 1, 1, 1], [0, 0, 1, 1], [1, 0, 1, 1], [1, 1, 0, 0]])
    rows.step(1)
    rows.step(3, real=[[1, 1, 1], [0, 1, 1], [0, 0, 0], [1, 0, 1]])
    rows.step(1, real=[[1], [0], [1], [1]])


def test_a_concat_model_with_whole_tiles_of_padding(backend):
    rows = start(CONCAT, backend, [0, 0], 160)
    rows.step(150, real=[np.arange(150) >= 140, (np.arange(150) < 3) | (np.arange(150) > 135)])
    for tokens in (1, 1, 1, 2):
        rows.step(tokens)


def test_a_short_row_in_a_large_cache(backend):
    rows = start(BARE, backend, [127], 32768)
    for tokens in (1, 10):
        rows.step(tokens)


def test_a_step_replayed_from_length_3_to_4095(device):
    rows = start(COUNTED, device, [2], 4096)
    for _ in range(3):
        rows.step(1)
    for length in (64, 1000, 4094):
        rows.restart([length])
        rows.step(1)
    rows.step(1)
