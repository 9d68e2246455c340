"""A layer of experts in each format of weights, against float64."""

import numpy as np
import pytest

from tests.simulator.trace import launching
from tests.support.graphs import TOLERANCES, assert_close
from tests.support.ops.experts import Layer

GIVEN = Layer("fp16", "int4", hidden=288, width=160, zero_points=True, bias=True, k=3)
# Six tokens choose few of its experts, and their depth takes a wave several rounds.
MANY = Layer("fp16", hidden=24, width=328, experts=48, k=7, route={"shared": 1, "renormalise": 1})
LAYERS = [
    GIVEN,
    MANY,
    Layer("fp16", "int4", hidden=40, width=864, k=5, route={"scale": 0.5}),  # deep and narrow
    Layer("fp32", hidden=40, width=24, bias=True, route={"renormalise": 1}),
    Layer("bf16", hidden=72, width=136, norm=False, route={"shared": 1, "shared_gate": 1}),
    Layer("fp32", "int8", hidden=48, width=80, k=1),
    Layer("fp16", "fp8", hidden=128, width=64, block=64, route={"sigmoid": 1}),
    Layer("bf16", "mxfp4", hidden=96, width=96, bias=True, k=4, route={"renormalise": 1}),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_layer_gives_its_formula(backend, layer):
    # The second and third steps are replayed, with other experts.
    for seed, rows in enumerate([(1, 1), (1, 1), (1, 1), (3, 1), (2, 37)]):
        feed = layer.feed(rows, seed)
        assert_close(layer.run(backend, feed), layer.expected(feed), TOLERANCES[layer.dtype], rows)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("expert", [-1, GIVEN.experts, 2**31 - 1])
def test_a_bad_expert_raises_and_the_session_goes_on(backend, tokens, expert):
    feed = GIVEN.feed((1, tokens))
    bad = feed["_e"].copy()
    bad[0, -1, 1] = expert
    message = f"experts is {expert} in row {tokens - 1}: there are 6|experts_is_out_of_bounds"
    with pytest.raises(Exception, match=message):
        GIVEN.run(backend, {**feed, "_e": bad})
    assert_close(GIVEN.run(backend, feed), GIVEN.expected(feed), TOLERANCES["fp16"], "after")


def test_one_expert_may_take_every_token_and_runs_repeat_exactly(backend):
    feed = GIVEN.feed((1, 70))
    feed["_e"][..., :2] = 4
    first = GIVEN.run(backend, feed).copy()
    assert_close(first, GIVEN.expected(feed), TOLERANCES["fp16"], "crowded")
    np.testing.assert_array_equal(GIVEN.run(backend, feed), first)


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, {"route": 0, "project_choices": 1, "mix_choices": 1, "mix_products": 0}),
        (6, {"route": 0, "project_choices": 1, "mix_choices": 1, "mix_products": 0}),
        (7, {"route": 1, "project_staged_groups": 2, "mix_choices": 0, "mix_products": 1}),
    ],
)
def test_a_few_tokens_take_two_kernels_and_more_are_grouped(gpu, tokens, kernels):
    with launching(gpu, pointwise=0, **kernels):
        MANY.run(gpu, MANY.feed((tokens,)))


def test_each_count_of_a_few_tokens(gpu):
    """They take blocks that are sized for 1 to 4 tokens."""
    layer = Layer("fp16", "int4", hidden=96, width=64, experts=40, route={"renormalise": 1})
    for tokens in (2, 3, 4, 6, 7):
        feed = layer.feed((tokens,))
        with launching(gpu, project_choices=1, mix_choices=1):
            y = layer.run(gpu, feed)
        assert_close(y, layer.expected(feed), TOLERANCES[layer.dtype], tokens)


def test_no_tokens_give_no_rows(device):
    assert MANY.run(device, MANY.feed((2, 0))).shape == (2, 0, MANY.hidden)


def test_the_monokernel_follows_each_steps_experts(gpu):
    layer, config = LAYERS[-1], (("ep.kvfuse.monokernel", "on"),)
    for seed in range(4):
        feed = layer.feed((1, 1), seed)
        with launching(gpu, monokernel=min(seed, 1)):
            y = layer.run(gpu, feed, config)
        assert_close(y, layer.expected(feed), TOLERANCES[layer.dtype], seed)
