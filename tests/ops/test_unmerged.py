"""A small projection that alone reads one token's attention merges the splits itself."""

import numpy as np
import pytest

from .attention_models import AttentionModel
from .layers import Layer
from .sequences import attend_to_a_sink_and_its_tail, both_ways, start


class Projected(AttentionModel):
    """By the identity, so that the result is still attention's."""

    def result(self, graph, layer, output):
        identity = graph.constant(np.eye(layer.heads * layer.size), layer.dtype)
        return graph.op("MatMul", output, identity)


GROUPED = Projected(
    [
        Layer(heads=1, kv_heads=1),
        Layer(heads=1, kv_heads=1, window=150, sinks="learned", cache="fp8", scales="channel"),
        Layer("bf16", heads=2, kv_heads=1, bias=(True, True)),
    ]
)
MASKED = Projected([Layer("fp32", heads=1, kv_heads=1)], "width", extras=())


@both_ways
@pytest.mark.parametrize("length", [0, 127, 300, 4000])
def test_any_count_of_splits(gpu, length, in_place):
    rows = start(GROUPED, gpu, [length], length + 6, in_place)
    for tokens in (1, 1, 2, 1):
        rows.step(tokens)


def test_a_shorter_row_in_the_same_buffers(gpu):
    rows = start(GROUPED, gpu, [600], 700)
    for length in (600, 20, 400):
        rows.restart([length])
        rows.step(1)


def test_splits_that_are_all_padding(gpu):
    rows = start(MASKED, gpu, [0], 400)
    rows.step(300, np.arange(300)[None] > 270)
    for is_real in (1, 0, 1):
        rows.step(1, [[is_real]])


def test_splits_of_very_different_weight(gpu):
    attend_to_a_sink_and_its_tail(Projected([Layer(heads=1, kv_heads=1)]), gpu)


def test_a_bad_length_leaves_no_count_to_follow(gpu):
    rows = start(GROUPED, gpu, [300], 400)
    assert "seqlens_k" in rows.refuse(1, seqlens_k=[400])
    rows.step(1)
