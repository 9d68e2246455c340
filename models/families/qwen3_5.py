"""Qwen3.5: most layers have the gated delta rule. The rest attend, with a gate on the output.

Qwen3.5 MoE has experts, one of them shared, in place of the MLP.
"""

from ..config import Config
from ..decoder import Decoder
from ..experts import Experts
from ..layers import (
    ACTIVATIONS,
    FULL,
    Attention,
    GatedMlp,
    Heads,
    Mixer,
    Residual,
    RmsNorm,
    gated,
    layer_types,
)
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
_MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_DRAFT_HEAD = r"mtp\..*"


def describe(config: Config) -> Decoder:
    config.default(**DEFAULTS)
    return _decoder(config, GatedMlp.of(config))


def describe_moe(config: Config) -> Decoder:
    config.default(**_MOE_DEFAULTS)
    config.one_of("norm_topk_prob", [True], True)
    config.one_of("mlp_only_layers", [[]], list[int]())
    formula = gated(config.one_of("hidden_act", ACTIVATIONS))
    shared = config.integer("shared_expert_intermediate_size")
    return _decoder(
        config, Experts.of(config, "moe_intermediate_size", formula, shared_width=shared)
    )


def _decoder(config: Config, mlp: Mixer) -> Decoder:
    norm = RmsNorm(config.number("rms_norm_eps"), offset=1.0)
    config.one_of("output_gate_type", ["silu", "swish"], "silu")  # of the delta rule's norm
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
