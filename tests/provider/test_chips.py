"""What the further simulated GPUs add: gfx12's matrix layout, and gfx90a's lack of subnormals."""

import pytest

import kvfuse
from tests.ops.cache.test_quantised_caches import read_every_code_as_a_key
from tests.simulator.trace import launching
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import attend_to_a_sink_and_its_tail, start
from tests.support.provider.decoders import DECODERS, Conversation

pytestmark = pytest.mark.simulator

GFX12, GFX90A = "gpu:2", "gpu:3"
ATTENTION = AttentionModel(
    [Layer("fp16", size=128, cache="fp8", scales="channel"), Layer("bf16", size=32, window=20)]
)


@pytest.mark.parametrize("chip", [GFX12, GFX90A])
def test_decode_and_prefill_attention(chip):
    rows = start(ATTENTION, chip, [150, 3], capacity=256)
    for tokens, kernel in ((1, "decode"), (5, "decode"), (70, "prefill")):
        with launching(chip, **{kernel: len(ATTENTION.layers)}):
            rows.step(tokens)


def test_softmax_weights_below_the_normal_halves():
    attend_to_a_sink_and_its_tail(ATTENTION, GFX90A)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_query_whose_channels_span_more_than_the_normal_halves(tokens):
    read_every_code_as_a_key(GFX90A, "fp8", tokens)


def test_a_decoder_on_matrix_units():
    decoder = DECODERS["int4"]
    talk = Conversation(decoder, kvfuse.KVCache(decoder.session(GFX12), 1, 64))
    for tokens in (20, 12, 3, 1):
        with launching(GFX12, gemm=0, project_tiles=0):
            talk.step(tokens)
