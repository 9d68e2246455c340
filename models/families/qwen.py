"""Qwen2, which has biases on Q, K and V, and Qwen3, which normalises each head of Q and K.

Qwen3 MoE has experts in place of the MLP.
"""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..experts import Experts
from ..layers import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    Attention,
    GatedMlp,
    Heads,
    RmsNorm,
    gated,
    layer_count,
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
_MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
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
    return _decoder(config, _with_head_norms(config, rotary))


def describe_3_moe(config: Config) -> Decoder:
    config.default(**_MOE_DEFAULTS)
    slides = config.get("sliding_window") is not None and config.flag("use_sliding_window")
    attention = replace(
        _with_head_norms(config), window=window_of(config, SLIDING) if slides else 0
    )
    formula = gated(config.one_of("hidden_act", ACTIVATIONS))
    renormalises = config.flag("norm_topk_prob")
    experts = Experts.of(config, "moe_intermediate_size", formula, renormalises=renormalises)
    step, dense = config.integer("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    layers = [
        pre_norm(attention, GatedMlp.of(config) if n in dense or (n + 1) % step else experts)
        for n in range(layer_count(config))
    ]
    return Decoder.of(config, layers)


def _with_head_norms(config: Config, rotary: Config | None = None) -> Attention:
    heads, has_bias = Heads.of(config), config.flag("attention_bias")
    return Attention(
        heads,
        rotation_of(config, heads.size, rotary),
        has_bias=has_bias,
        has_output_bias=has_bias,
        head_norm=RmsNorm(config.number("rms_norm_eps")),
    )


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
