"""Phi-3 and Phi-4: packed projections, a rotation that may be partial, and LongRoPE."""

from ..config import Config
from ..decoder import Decoder
from ..layers import Attention, GatedMlp, Heads, layer_count, pre_norm
from ..rotary import rotation_of, settings_of
from . import llama


def describe(config: Config) -> Decoder:
    config.default(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    config.default(**llama.DEFAULTS)
    heads, settings = Heads.of(config), settings_of(config)
    for older_name in ("su", "yarn"):
        settings.rename(older_name, "longrope", "rope_type", "type")
    rotation = rotation_of(config, heads.size, settings, may_be_partial=True)
    attention = Attention(heads, rotation, config.integer("sliding_window", 0), is_packed=True)
    layer = pre_norm(attention, GatedMlp.of(config, is_packed=True))
    return Decoder.of(config, [layer] * layer_count(config))
