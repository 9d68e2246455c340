"""Llama, and the many models that use its config, such as SmolLM2."""

from ..config import Config
from ..decoder import Decoder
from ..layers import Attention, GatedMlp, Heads, layer_count, pre_norm
from ..rotary import rotation_of

# Those of Llama 7B, which the other families' configs start from.
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


def describe(config: Config) -> Decoder:
    config.default(**DEFAULTS)
    heads, has_bias = Heads.of(config), config.flag("attention_bias")
    rotation = rotation_of(config, heads.size)
    attention = Attention(heads, rotation, has_bias=has_bias, has_output_bias=has_bias)
    mlp = GatedMlp.of(config, has_bias=config.flag("mlp_bias"))
    return Decoder.of(config, [pre_norm(attention, mlp)] * layer_count(config))
