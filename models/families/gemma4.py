"""Gemma 4. Its last layers may read earlier ones' caches, and each layer may have experts beside
its MLP, or an embedding of its own."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...format import streamed
from ...format.ops import EMBED
from ...format.weights import Weight
from ..config import Config
from ..decoder import EMBEDDED, Decoder
from ..experts import Experts
from ..layers import (
    FULL,
    SLIDING,
    Attention,
    Block,
    GatedMlp,
    Heads,
    Residual,
    RmsNorm,
    gated,
    layer_count,
    layer_types,
    window_of,
)
from ..rotary import Rotation, rotation_of
from ..scope import Gain, Scope, width_of
from . import gemma

_DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "global_head_dim": 512,
}
_ROTATIONS = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PERIOD = 6
_SCALAR = "layer_scalar"


@dataclass(frozen=True)
class _BesideExperts:
    """The MLP and the experts, each between norms of its own."""

    mlp: GatedMlp
    experts: Experts

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        hidden, router, experts = width_of(x), scope / "router", self.experts
        gain = Gain(router.numbers("scale", hidden) * np.float32(hidden**-0.5), norm.epsilon)
        (logits,) = router.project(x, [router.linear("proj", experts.count, hidden)], gain)
        scales = router.constant("scales", router.numbers("per_expert_scale", experts.count))
        choices = experts.route(router, {"logits": logits, "expert_scales": scales})
        own = RmsNorm(norm.epsilon).read(scope / "pre_feedforward_layernorm_2", hidden)
        weights = experts.read(scope / "experts", experts.count, hidden, experts.width)
        parts = self.mlp(scope / "mlp", x, norm), experts.mix(scope, x, own, choices, *weights)
        names = (scope / f"post_feedforward_layernorm_{n}" for n in (1, 2))
        normed = (RmsNorm(norm.epsilon)(name, y) for name, y in zip(names, parts, strict=True))
        return scope.pointwise("Add x0 x1", *normed)


@dataclass(frozen=True)
class _OwnEmbedding:
    """A layer's share of a second table, and of a projection of the first, times a gate."""

    vocabulary: int
    width: int
    layers: int
    activation: str

    def __call__(self, scope: Scope, x: ir.Value, norm: RmsNorm) -> ir.Value:
        hidden, width = width_of(x), self.width
        model, own = scope.model, scope / "per_layer_input"
        share = slice(scope.layer * width, (scope.layer + 1) * width)
        sizes = self.vocabulary, self.layers * width
        whole = scope.checkpoint.take(f"{model.path}embed_tokens_per_layer.weight", sizes)
        table = Weight.dense(
            streamed.cast(streamed.columns(whole, share), scope.dtype or whole.dtype)
        )
        inputs = {"ids": scope.graph.ids, **(own / "table").weight_inputs(table)}
        (looked_up,) = own.add(EMBED, inputs, [width], **table.settings)

        projection = model.linear("per_layer_model_projection", sizes[1], hidden)
        rows = projection.taken(np.arange(sizes[1])[share])
        (projected,) = (own / "projection").project(scope.graph.shared[EMBEDDED][0], [rows])
        # A norm undoes the projection's factor of hidden^-1/2, except against its epsilon.
        gain = RmsNorm(norm.epsilon * hidden).read(model / "per_layer_projection_norm", width)
        formula = f"Mul x1 {width**0.5};Add x0 t0;Mul t1 {0.5**0.5}"
        given = own.pointwise(formula, own.normalise(projected, gain), looked_up)

        (gate,) = (own / "gate").project(x, [scope.linear("per_layer_input_gate", width, hidden)])
        mixed = own.pointwise(gated(self.activation), gate, given)
        back = scope.linear("per_layer_projection", hidden, width)
        (y,) = (own / "output").project(mixed, [back])
        return scope.join(x, norm(scope / "post_per_layer_input_norm", y), _SCALAR)


def describe_unified(config: Config) -> Decoder:
    config.default(max_position_embeddings=262144, sliding_window=1024)
    config.default(hidden_size_per_layer_input=0)
    return describe(config)


def describe(config: Config) -> Decoder:
    config.default(**_DEFAULTS)
    config.one_of("use_bidirectional_attention", ["vision", False], False)  # text is causal
    kinds = layer_types(config, lambda index: SLIDING if (index + 1) % _PERIOD else FULL)
    kinds = [*kinds[:-1], FULL]  # as transformers forces it
    attentions = _attentions(config, kinds)
    layers = [_layer(config, attention) for attention in attentions]
    readers = (n for n, attention in enumerate(attentions) if attention.cache_of is not None)
    return Decoder.of(
        config,
        layers,
        embedding_scale=config.integer("hidden_size") ** 0.5,
        logit_cap=config.number("final_logit_softcapping", 0.0),
        skipped=[rf".*layers\.{n}\.self_attn\.[kv]_(proj|norm)\..*" for n in readers],
    )


def _layer(config: Config, attention: Attention) -> list[Block]:
    mlp = GatedMlp.of(config, "hidden_activation")
    if attention.cache_of is not None and config.flag("use_double_wide_mlp"):
        mlp = replace(mlp, width=2 * mlp.width)
    first = Residual("self_attn", attention, "input_layernorm", "post_attention_layernorm")
    second = Residual("mlp", mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    if config.flag("enable_moe_block"):
        formula = gated(mlp.activation)
        experts = Experts.of(config, "moe_intermediate_size", formula, "top_k_experts")
        second = replace(second, name="", mixer=_BesideExperts(mlp, experts))
    if not (width := config.integer("hidden_size_per_layer_input", 0, lowest=0)):
        return [first, replace(second, scalar=_SCALAR)]
    vocabulary = config.integer("vocab_size_per_layer_input")
    return [first, second, _OwnEmbedding(vocabulary, width, layer_count(config), mlp.activation)]


def _attentions(config: Config, kinds: list[str]) -> list[Attention]:
    has_bias, shares_keys = config.flag("attention_bias"), config.flag("attention_k_eq_v")
    config.ignore("sliding_window")  # no layer need have it
    own = len(kinds) - config.integer("num_kv_shared_layers", 0, lowest=0)
    writers = {kind: index for index, kind in enumerate(kinds[: max(own, 0)])}
    heads = _heads(config, kinds)
    if any(kind not in writers or heads[n] != heads[writers[kind]] for n, kind in enumerate(kinds)):
        problem = "and layer_types leave a layer with no earlier one of its kind and its heads"
        raise config.wrong("num_kv_shared_layers", problem)
    return [
        Attention(
            heads[index],
            _rotation(config, kind, heads[index].size),
            window_of(config, kind),
            has_bias=has_bias,
            has_output_bias=has_bias,
            head_norm=RmsNorm(config.number("rms_norm_eps")),
            scale=1.0,
            normalises_values=True,
            values_are_keys=shares_keys and kind == FULL,
            cache_of=None if index < own else writers[kind],
        )
        for index, kind in enumerate(kinds)
    ]


def _heads(config: Config, kinds: list[str]) -> list[Heads]:
    """Published configs say how layers with no window differ; saved ones, how each layer does."""
    wide = {"head_dim": config.get("global_head_dim")}
    if config.flag("attention_k_eq_v") and (count := config.get("num_global_key_value_heads")):
        wide["num_key_value_heads"] = count
    is_listed = config.get("per_layer_config") is not None
    if not is_listed:
        config.default(per_layer_config={str(n): wide for n, k in enumerate(kinds) if k == FULL})
    by_layer, usual = config.section("per_layer_config"), Heads.of(config)
    names = {int(name): name for name in by_layer.unread() if name.isdecimal()}

    def of_layer(index: int) -> Heads:
        own = by_layer.section(names.get(index, str(index)))
        for name in own.unread().keys() - {"head_dim", "num_key_value_heads"}:
            raise own.unimplemented(name)
        own.default(num_attention_heads=usual.queries, num_key_value_heads=usual.keys)
        own.default(head_dim=usual.size, hidden_size=config.integer("hidden_size"))
        return Heads.of(own)

    heads = list(map(of_layer, range(len(kinds))))
    for name in by_layer.unread():
        raise by_layer.unimplemented(name)
    return heads


def _rotation(config: Config, kind: str, size: int) -> Rotation:
    if config.get("rope_scaling"):
        raise config.unimplemented("rope_scaling")
    by_kind = config.section("rope_parameters")
    if config.get("rope_parameters") is None:
        by_kind.default(**_ROTATIONS)
    return rotation_of(config, size, by_kind.section(kind))
