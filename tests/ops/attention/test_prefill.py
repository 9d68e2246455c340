"""Prompts with work for every multiprocessor: smaller ones go to the decode kernel."""

import numpy as np
import pytest

from tests.simulator.trace import launching
from tests.support.ops import catalogue
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.paged import PagedSequences
from tests.support.ops.sequences import start

TOKENS = 160  # several rounds of slots
MODELS = {name: getattr(catalogue, name) for name in ("EVERYDAY", "HEAD_SHAPES", "FEATURES")}
MODELS["QUANTISED"] = catalogue.QUANTISED
# NVRTC 13.0 lost such queries after the first round; see `renew`.
MODELS["CONVERTED"] = AttentionModel(
    [Layer("fp32", heads=3, kv_heads=1, cache="fp8", scales="tensor")]
)


@pytest.fixture
def batch(pytestconfig):
    """With two heads, enough for 304 multiprocessors; or for the simulator's 8."""
    return 16 if pytestconfig.getoption("--gpu") else 1


def prefilling(gpu, model):
    return launching(gpu, prefill=len(model.layers), decode=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_after_a_short_past(gpu, batch, name):
    with prefilling(gpu, MODELS[name]):
        start(MODELS[name], gpu, [3 + 5 * row for row in range(batch)], 256).step(TOKENS)


def test_a_prompt_with_holes(gpu, batch):
    real = np.random.default_rng(0).random((batch, TOKENS)) < 0.7
    with prefilling(gpu, catalogue.CONCAT):
        start(catalogue.CONCAT, gpu, [0] * batch, TOKENS).step(TOKENS, real)


def test_a_paged_prompt(gpu, batch):
    with prefilling(gpu, catalogue.PAGED):
        PagedSequences(catalogue.PAGED, gpu, [7] * batch, 16, 11).step([TOKENS] * batch)
