"""Mixtral: Mistral with experts in place of the MLP."""

from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ..config import Config
from ..decoder import Decoder
from ..experts import Experts, apart_or_stacked
from ..layers import ACTIVATIONS, Attention, Heads, Residual, RmsNorm, gated, layer_count
from ..rotary import rotation_of
from ..scope import Scope
from . import llama

DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_SAVED, _HELD = "block_sparse_moe", "mlp"  # in files, and in transformers' memory


@dataclass(frozen=True)
class _Mixture:
    experts: Experts

    def __call__(self, scope: Scope, x: ir.Value, norm: RmsNorm) -> ir.Value:
        name = _HELD if scope.has_matrix(f"{_HELD}.gate") else _SAVED
        return Residual(name, self.experts, "post_attention_layernorm")(scope, x, norm)


def describe(config: Config) -> Decoder:
    config.default(**DEFAULTS, rope_theta=1e6)
    heads, window = Heads.of(config), config.integer("sliding_window", 0)
    attention = Attention(heads, rotation_of(config, heads.size), window)
    formula = gated(config.one_of("hidden_act", ACTIVATIONS))
    read = partial(apart_or_stacked, names=("w1", "w3", "w2"))
    mixture = _Mixture(Experts.of(config, "intermediate_size", formula, read=read))
    layer = Residual("self_attn", attention, "input_layernorm"), mixture
    return Decoder.of(config, [layer] * layer_count(config))
