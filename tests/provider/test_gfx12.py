"""gfx12 has gfx11's wave size and a matrix layout of its own. The third simulated GPU has both."""

import pytest

import kvfuse
from tests.ops.attention_models import AttentionModel
from tests.ops.layers import Layer
from tests.ops.sequences import start

from .decoders import DECODERS, Conversation

pytestmark = pytest.mark.simulator

GFX12 = "gpu:2"
ATTENTION = AttentionModel(
    [Layer("fp16", size=128, cache="fp8", scales="channel"), Layer("bf16", size=32, window=20)]
)


def test_decode_and_prefill_attention():
    rows = start(ATTENTION, GFX12, [150, 3], capacity=256)
    for tokens in (1, 5, 70):
        rows.step(tokens)


def test_a_decoder_on_matrix_units():
    decoder = DECODERS["int4"]
    talk = Conversation(decoder, kvfuse.KVCache(decoder.session(GFX12), 1, 64))
    for tokens in (20, 12, 3, 1):
        talk.step(tokens)
