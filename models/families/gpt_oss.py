"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..experts import Experts, interleaved
from ..layers import FULL, SLIDING, Attention, Heads, layer_types, pre_norm, window_of
from ..rotary import ORIGINAL, rotation_of

DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "attention_bias": True,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


def describe(config: Config) -> Decoder:
    config.default(**DEFAULTS)
    if not config.get("rope_scaling"):
        config.default(rope_parameters=_YARN)
    heads, has_bias = Heads.of(config), config.flag("attention_bias")
    attention = Attention(
        heads,
        rotation_of(config, heads.size),
        has_bias=has_bias,
        has_output_bias=has_bias,
        has_sinks=True,
    )
    gain, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    gate = f"Min x0 {limit};Mul t0 {gain};Sigmoid t1;Mul t0 t2"
    formula = f"{gate};Max x1 {-limit};Min t4 {limit};Add t5 1.0;Mul t3 t6"
    mlp = Experts.of(
        config,
        "intermediate_size",
        formula,
        router="router",
        has_router_bias=True,
        read=interleaved,
    )
    kinds = layer_types(config, lambda layer: FULL if layer % 2 else SLIDING)
    layers = [pre_norm(replace(attention, window=window_of(config, k)), mlp) for k in kinds]
    return Decoder.of(config, layers)
