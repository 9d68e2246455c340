"""A bad length fails its own run, says why, changes no cache, and leaves the session usable."""

import re

import numpy as np
import pytest

from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.catalogue import BARE, CONCAT, COUNTED, EVERYDAY
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import start

LARGEST, SMALLEST = 2**31 - 1, -(2**31)

_LAYERS = [Layer(size=16), Layer(size=16, rotary=16, table_rows=8), Layer(size=16)]
SHORT_TABLE = AttentionModel(_LAYERS)
BARE_SHORT_TABLE = AttentionModel(_LAYERS, extras=())
GIVEN_POSITIONS = AttentionModel(_LAYERS, extras=("input_ids", "position_ids"))


def assert_names(message, backend, row, value, *limits):
    """A function body can only fail with a node's name, so it gives neither row nor limit."""
    assert "seqlens_k" in message
    if backend != "bodies":
        head = f"seqlens_k is {value} in row {row}"
        assert head in message
        assert set(map(str, limits)) <= set(re.findall(r"-?\d+", message.partition(head)[2]))


@pytest.mark.parametrize("model", [BARE, EVERYDAY], ids=["bare", "five_layers"])
@pytest.mark.parametrize(("value", "limit"), [(-1, 0), (SMALLEST, 0), (16, 16), (LARGEST, 16)])
def test_a_length_outside_the_cache(backend, model, value, limit):
    rows = start(model, backend, [15, 3, 9])
    message = rows.refuse(1, seqlens_k=[15, value, 9])
    assert_names(message, backend, 1, value, limit)
    rows.step(1)  # seqlens_k = 15 fills the last slot


@pytest.mark.parametrize("value", [-1, 6, LARGEST])
def test_a_length_outside_a_copied_past(backend, value):
    rows = start(EVERYDAY, backend, [5, 2], in_place=False)
    assert_names(rows.refuse(1, seqlens_k=[5, value]), backend, 1, value)
    rows.step(1)


def test_a_total_below_the_new_tokens(backend):
    rows = start(EVERYDAY, backend, [5])
    assert_names(rows.refuse(4, seqlens_k=[1]), backend, 0, 1, 4)
    rows.step(4)


def test_a_first_prompt_longer_than_its_tokens(backend):
    rows = start(EVERYDAY, backend, [0, 0])
    assert_names(rows.refuse(4, seqlens_k=[3, 4]), backend, 1, 4, 4)
    rows.step(4)


@pytest.mark.parametrize("tokens", [2, 12])
@pytest.mark.parametrize("model", [BARE, COUNTED, CONCAT], ids=["bare", "ones", "concat"])
def test_a_step_that_overflows_the_shared_buffer(backend, model, tokens):
    rows = start(model, backend, [15])
    message = rows.refuse(tokens)
    if backend != "bodies":  # there ORT itself refuses the longer present
        assert_names(message, backend, 0, 14 + tokens, 16)
    rows.step(1)


@pytest.mark.parametrize("total", [0, -1, SMALLEST, LARGEST])
def test_a_total_sequence_length_that_cannot_be(device, total):
    rows = start(BARE, device, [5])
    assert "seqlens_k" in rows.refuse(1, total_sequence_length=total)
    rows.step(1)


def test_an_all_zero_mask(backend):
    rows = start(COUNTED, backend, [3, 3])
    message = rows.refuse(1, attention_mask=[[1] * 4, [0] * 4])
    if backend != "bodies":  # there either of two checks may fail first
        assert_names(message, backend, 1, -1, 0)
    rows.step(1)


def test_left_padding_where_the_mask_is_counted(backend):
    rows = start(COUNTED, backend, [0, 0])
    message = rows.refuse(4, attention_mask=[[1, 1, 1, 1], [0, 0, 1, 1]])
    assert re.search("attention_mask.*right", message)
    rows.step(4)


@pytest.mark.parametrize("model", [SHORT_TABLE, BARE_SHORT_TABLE], ids=["with_ids", "bare"])
def test_a_position_outside_the_rotary_table_of_one_layer(backend, model):
    rows = start(model, backend, [2, 7])
    rows.step(1)
    assert_names(rows.refuse(1), backend, 1, 8, 8)
    rows.restart([2, 4])
    assert_names(rows.refuse(5), backend, 1, 8, 8)
    rows.step(4)


@pytest.mark.parametrize("position", [-1, 8, 2**32, 2**63 - 1])
def test_a_given_position_outside_the_rotary_table(backend, position):
    rows = start(GIVEN_POSITIONS, backend, [2, 11])
    assert_names(rows.refuse(1, position_ids=[[2], [position]]), backend, 1, 11, position, 8)
    rows.step(1, position_ids=np.array([[7], [0]]))


def test_a_replayed_step_refuses_and_recovers(device):
    rows = start(EVERYDAY, device, [3, 6])
    for _ in range(3):
        rows.step(1)
    for row, value, limit in [(0, -1, 0), (1, 16, 16), (0, LARGEST, 16)]:
        lengths = np.where(np.arange(2) == row, value, rows.lengths)
        assert_names(rows.refuse(1, seqlens_k=lengths), device, row, value, limit)
        rows.step(1)


def test_a_step_that_fails_while_it_is_captured(device):
    rows = start(EVERYDAY, device, [3, 6], capacity=17)
    for _ in range(3):
        assert_names(rows.refuse(1, seqlens_k=[3, 17]), device, 1, 17, 17)
    rows.step(1)


def test_one_of_many_bad_rows_is_named_with_its_own_value(device):
    rows = start(BARE, device, [4] * 70)
    lengths = np.where(np.arange(70) < 65, 4, 100 + np.arange(70))
    row, value = re.search(r"is (\d+) in row (\d+)", rows.refuse(1, seqlens_k=lengths)).groups()[
        ::-1
    ]
    assert int(value) == 100 + int(row)
    rows.step(1)


def test_seqlens_k_of_another_batch(backend):
    rows = start(BARE, backend, [4, 4])
    message = rows.refuse(1, seqlens_k=[4])
    assert backend == "bodies" or "seqlens_k" in message
    rows.step(1)
