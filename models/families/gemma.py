"""Gemma 2 and 3: a norm on both sides of each mixer, whose weights count from one."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers import (
    FULL,
    SLIDING,
    Attention,
    GatedMlp,
    Heads,
    Residual,
    RmsNorm,
    layer_types,
    window_of,
)
from ..rotary import Rotation, rotation_of

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def describe_2(config: Config) -> Decoder:
    config.default(**DEFAULTS, vocab_size=256000, max_position_embeddings=8192)
    config.default(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    rotation = rotation_of(config, Heads.of(config).size)
    softcap = config.number("attn_logit_softcapping", 0.0)
    rotations = dict.fromkeys((FULL, SLIDING), rotation)
    return _decoder(config, 2, rotations, lambda attention: replace(attention, softcap=softcap))


def describe_3(config: Config) -> Decoder:
    config.default(**DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    by_kind = config.section("rope_parameters")
    full, sliding = by_kind.section(FULL), by_kind.section(SLIDING)
    by_kind.one_of("rope_type", ["default"], "default")  # some saved configs have it beside those
    for name in by_kind.unread():
        raise by_kind.unimplemented(name)
    if config.get("rope_scaling"):  # the older spelling
        theta, full = full.get("rope_theta"), config.section("rope_scaling")
        full.default(**{"rope_theta": theta} if theta else {})
    full.default(rope_theta=config.number("rope_theta", 1e6))
    sliding.default(rope_theta=config.number("rope_local_base_freq", 1e4))
    size, period = Heads.of(config).size, config.integer("sliding_window_pattern", 6)
    rotations = {FULL: rotation_of(config, size, full), SLIDING: rotation_of(config, size, sliding)}
    return _decoder(config, period, rotations, lambda each: replace(each, head_norm=_norm(config)))


def _norm(config: Config) -> RmsNorm:
    return RmsNorm(config.number("rms_norm_eps"), offset=1.0)


def _decoder(
    config: Config,
    period: int,
    rotations: Mapping[str, Rotation],
    adapt: Callable[[Attention], Attention],
) -> Decoder:
    """Unless the config lists them, the last layer of each `period` has no window."""
    has_bias, mlp = config.flag("attention_bias"), GatedMlp.of(config, "hidden_activation")

    def layer(kind: str) -> list[Residual]:
        attention = Attention(
            Heads.of(config),
            rotations[kind],
            window_of(config, kind),
            has_bias=has_bias,
            has_output_bias=has_bias,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
        )
        return [
            Residual("self_attn", adapt(attention), "input_layernorm", "post_attention_layernorm"),
            Residual("mlp", mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        ]

    config.ignore("sliding_window")  # no layer need have it
    kinds = layer_types(config, lambda index: SLIDING if (index + 1) % period else FULL)
    return Decoder.of(
        config,
        list(map(layer, kinds)),
        norm=_norm(config),
        embedding_scale=config.integer("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping", 0.0),
    )
