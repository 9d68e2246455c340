"""Qwen3.5: most layers have the gated delta rule. The rest attend, with a gate on the output."""

from ..config import Config
from ..decoder import Decoder
from ..layers import FULL, Attention, GatedMlp, Heads, Mixer, Residual, RmsNorm, layer_types
from ..recurrent import GatedDeltaNet, check_hybrid
from ..rotary import rotation_of, settings_of
from . import llama

LINEAR = "linear_attention"

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DRAFT_HEAD = r"mtp\..*"


def describe(config: Config) -> Decoder:
    config.default(**DEFAULTS)
    return decoder_with(config, GatedMlp.of(config))


def decoder_with(config: Config, mlp: Mixer) -> Decoder:
    norm = RmsNorm(config.number("rms_norm_eps"), offset=1.0)
    period = config.integer("full_attention_interval", 4)
    mixers = {
        FULL: Residual("self_attn", _attention(config, norm), "input_layernorm"),
        LINEAR: Residual("linear_attn", GatedDeltaNet.of(config), "input_layernorm"),
    }
    kinds = layer_types(config, lambda n: LINEAR if (n + 1) % period else FULL, list(mixers))
    check_hybrid(config, kinds)
    layers = [[mixers[kind], Residual("mlp", mlp, "post_attention_layernorm")] for kind in kinds]
    return Decoder.of(config, layers, norm=norm, skipped=[_DRAFT_HEAD])


def _attention(config: Config, norm: RmsNorm) -> Attention:
    config.one_of("attn_output_gate", [True], True)
    heads, has_bias, rotary = Heads.of(config), config.flag("attention_bias"), settings_of(config)
    rotary.ignore("mrope_section", "mrope_interleaved")  # text is at one position on every axis
    return Attention(
        heads,
        rotation_of(config, heads.size, rotary, may_be_partial=True),
        has_bias=has_bias,
        has_output_bias=has_bias,
        head_norm=norm,
        has_gate=True,
    )
