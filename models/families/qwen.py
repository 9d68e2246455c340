"""Qwen2, which has biases on Q, K and V, and Qwen3, which normalises each head of Q and K."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers import (
    FULL,
    SLIDING,
    Attention,
    GatedMlp,
    Heads,
    RmsNorm,
    layer_types,
    pre_norm,
    window_of,
)
from ..rotary import rotation_of
from . import llama

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe_2(config: Config, rotary: Config | None = None) -> Decoder:
    config.default(**DEFAULTS)
    config.ignore("attention_bias")  # whatever it says, Q, K and V have one
    heads = Heads.of(config)
    return _decoder(
        config, Attention(heads, rotation_of(config, heads.size, rotary), has_bias=True)
    )


def describe_3(config: Config, rotary: Config | None = None) -> Decoder:
    config.default(**DEFAULTS, head_dim=128)
    heads, has_bias = Heads.of(config), config.flag("attention_bias")
    attention = Attention(
        heads,
        rotation_of(config, heads.size, rotary),
        has_bias=has_bias,
        has_output_bias=has_bias,
        head_norm=RmsNorm(config.number("rms_norm_eps")),
    )
    return _decoder(config, attention)


def _decoder(config: Config, attention: Attention) -> Decoder:
    slides = config.get("sliding_window") is not None and config.flag("use_sliding_window")

    def usual(layer: int) -> str:
        is_late = slides and layer >= config.integer("max_window_layers", lowest=0)
        return SLIDING if is_late else FULL

    kinds, mlp = layer_types(config, usual), GatedMlp.of(config)
    if SLIDING in kinds and not slides:
        raise config.wrong("layer_types", f"has {SLIDING}, but the sliding window is off")
    layers = [pre_norm(replace(attention, window=window_of(config, k)), mlp) for k in kinds]
    return Decoder.of(config, layers)
