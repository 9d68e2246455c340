"""LFM2: most layers have a gated convolution, and the rest attend."""

import math
from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers import FULL, Attention, GatedMlp, Heads, Residual, RmsNorm, layer_types
from ..recurrent import GatedConvolution, check_hybrid
from ..rotary import rotation_of

_CONV = "conv"
_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": True,
}


def describe(config: Config) -> Decoder:
    norm = RmsNorm(config.number("norm_eps", 1e-5))
    config.default(**_DEFAULTS, rms_norm_eps=norm.epsilon)
    heads = Heads.of(config)
    attention = Attention(
        heads,
        rotation_of(config, heads.size),
        head_norm=norm,
        head_norm_name="layernorm",
        output_name="out_proj",
    )
    mixers = {
        FULL: Residual("self_attn", attention, "operator_norm"),
        _CONV: Residual("conv", GatedConvolution.of(config), "operator_norm"),
    }
    mlp = GatedMlp(_mlp_width(config), "silu", names=("w1", "w3", "w2"))

    def usual(layer: int) -> str:
        is_listed = config.get("full_attn_idxs") is not None
        return _CONV if is_listed and layer not in config.indices("full_attn_idxs") else FULL

    check_hybrid(config, kinds := layer_types(config, usual, list(mixers)))
    layers = [[mixers[kind], Residual("feed_forward", mlp, "ffn_norm")] for kind in kinds]
    decoder = Decoder.of(config, layers, norm=norm, norm_name="embedding_norm")
    return replace(decoder, is_tied=config.flag("tie_embedding", decoder.is_tied))


def _mlp_width(config: Config) -> int:
    width = config.integer("block_ff_dim", config.integer("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    step = config.integer("block_multiple_of")
    return step * math.ceil(int(config.number("block_ffn_dim_multiplier") * width) / step)
