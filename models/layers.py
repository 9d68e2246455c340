"""The layers that families share. Each is made from the config, and called to add its nodes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import onnx_ir as ir

from ..format.ops import APPEND, ATTENTION, ROTATE_HEADS
from ..format.ops.limits import HEAD_SIZE_STEP, LARGEST_HEAD_SIZE
from .config import Config
from .rotary import Rotation
from .scope import Gain, Scope, width_of

FULL, SLIDING = "full_attention", "sliding_attention"

_MOST_LAYERS = 1024
_TANH_GELU = (
    f"Mul x0 0.5;Pow x0 3.0;Mul t1 0.044715;Add x0 t2;Mul t3 {math.sqrt(2 / math.pi)};"
    "Tanh t4;Add t5 1.0;Mul t0 t6"
)
# As Pointwise's formulas, in the order of steps that ORT's CPU optimiser fuses.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "Sigmoid x0;Mul x0 t0"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), _TANH_GELU),
    "gelu": f"Div x0 {math.sqrt(2)};Erf t0;Add t1 1.0;Mul x0 t2;Mul t3 0.5",
    "relu": "Relu x0",
}


@dataclass(frozen=True)
class RmsNorm:
    epsilon: float
    offset: float = 0.0  # added to the stored weights

    def read(self, scope: Scope, width: int) -> Gain:
        return Gain(scope.numbers("weight", width) + np.float32(self.offset), self.epsilon)

    def __call__(self, scope: Scope, x: ir.Value) -> ir.Value:
        return scope.normalise(x, self.read(scope, width_of(x)))


class Block(Protocol):
    """A step of a layer. `norm` is the model's kind."""

    def __call__(self, scope: Scope, x: ir.Value, norm: RmsNorm) -> ir.Value: ...


class Mixer(Protocol):
    """Attention, an MLP or their like. It applies `norm` itself, inside its first projection."""

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value: ...


@dataclass(frozen=True)
class Residual:
    """x + mixer(norm(x)). The names are those of the modules in a layer."""

    name: str
    mixer: Mixer
    norm_before: str
    norm_after: str | None = None
    scalar: str | None = None  # multiplies the sum

    def __call__(self, scope: Scope, x: ir.Value, norm: RmsNorm) -> ir.Value:
        y = self.mixer(scope / self.name, x, norm.read(scope / self.norm_before, width_of(x)))
        y = norm(scope / self.norm_after, y) if self.norm_after else y
        return scope.join(x, y, self.scalar)


def pre_norm(attention: Mixer, mlp: Mixer) -> list[Residual]:
    """A layer as Llama names it."""
    return [
        Residual("self_attn", attention, "input_layernorm"),
        Residual("mlp", mlp, "post_attention_layernorm"),
    ]


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int

    @classmethod
    def of(cls, config: Config) -> Self:
        queries = config.integer("num_attention_heads")
        keys = config.integer("num_key_value_heads", queries)
        if queries % keys:
            raise config.wrong("num_key_value_heads", f"must divide {queries}, and is {keys}")
        size = config.integer("head_dim", config.integer("hidden_size") // queries)
        if size % HEAD_SIZE_STEP or not 0 < size <= LARGEST_HEAD_SIZE:
            limit = f"multiples of {HEAD_SIZE_STEP} up to {LARGEST_HEAD_SIZE}"
            raise config.unimplemented("head_dim", f"heads are {size} wide; it has {limit}")
        return cls(queries, keys, size)

    @property
    def widths(self) -> list[int]:
        """Of Q, K and V."""
        return [count * self.size for count in (self.queries, self.keys, self.keys)]

    @property
    def settings(self) -> dict[str, int]:
        return {"num_heads": self.queries, "kv_num_heads": self.keys, "head_size": self.size}


@dataclass(frozen=True)
class Attention:
    heads: Heads
    rotation: Rotation
    window: int = 0
    has_bias: bool = False
    has_output_bias: bool = False
    head_norm: RmsNorm | None = None
    scale: float | None = None  # in place of 1 / sqrt(size)
    softcap: float = 0.0
    has_sinks: bool = False
    is_packed: bool = False  # whether Q, K and V are one tensor
    has_gate: bool = False  # on the output: each head of q_proj is a query and then its gate
    normalises_values: bool = False  # as the keys, but with no weights
    values_are_keys: bool = False  # before their norms
    cache_of: int | None = None  # the layer whose keys and values it reads, having none itself
    head_norm_name: str = "norm"  # after q_ and k_
    output_name: str = "o_proj"

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        if self.has_gate:
            *qkv, gate = self._project_with_gate(scope, x, norm)
            attended = self.attend(scope, qkv, gate)
        else:
            attended = self.attend(scope, self._project(scope, x, norm))
        sizes = width_of(x), self.heads.widths[0]
        output = scope.linear(self.output_name, *sizes, self.has_output_bias)
        return (scope / self.output_name).project(attended, [output])[0]

    def _project(self, scope: Scope, x: ir.Value, norm: Gain) -> Sequence[ir.Value]:
        hidden, widths = width_of(x), self.heads.widths
        count = 1 if self.cache_of is not None else 2 if self.values_are_keys else 3
        parts = dict(zip(("q_proj", "k_proj", "v_proj"), widths[:count], strict=False))
        parts = {"qkv_proj": sum(widths)} if self.is_packed else parts
        linears = [scope.linear(name, rows, hidden, self.has_bias) for name, rows in parts.items()]
        if count == 2:
            query, key = (scope / "qkv_proj").project(x, linears, norm, widths[:count])
            return query, key, key
        return (scope / "qkv_proj").project(x, linears, norm)

    def _project_with_gate(self, scope: Scope, x: ir.Value, norm: Gain) -> Sequence[ir.Value]:
        width, *others = self.heads.widths
        both, key, value = (
            scope.linear(f"{name}_proj", rows, width_of(x), self.has_bias)
            for name, rows in zip("qkv", [2 * width, *others], strict=True)
        )
        halves = np.arange(2 * width).reshape(-1, 2, self.heads.size).swapaxes(0, 1)
        query, gate = (both.taken(half.reshape(-1)) for half in halves)
        widths = [width + sum(others), width]
        return (scope / "qkv_proj").project(x, [query, key, value, gate], norm, widths)

    def attend(
        self, scope: Scope, qkv: Sequence[ir.Value], gate: ir.Value | None = None
    ) -> ir.Value:
        """`qkv` is three values, or one that holds them side by side."""
        graph, heads, width = scope.graph, self.heads, self.heads.widths[0]
        step = {"spans": graph.spans, "occupied": graph.occupied}
        if self.cache_of is None:
            query, keys, values = self._append(scope, qkv, step)
            graph.shared["caches", scope.layer] = keys, values
        else:
            query, (keys, values) = self._rotate(scope, *qkv), graph.shared["caches", self.cache_of]
        if self.has_sinks:
            step["sinks"] = scope.constant("sinks", scope.numbers("sinks", heads.queries))
        return scope.add(
            ATTENTION,
            {"query": query, "key_cache": keys, "value_cache": values, "gate": gate, **step},
            [width],
            **heads.settings,
            scale=self.scale or heads.size**-0.5,
            window=self.window,
            softcap=self.softcap,
            causal=1,
        )[0]

    def _append(
        self, scope: Scope, qkv: Sequence[ir.Value], step: dict[str, ir.Value]
    ) -> Sequence[ir.Value]:
        graph, heads = scope.graph, self.heads
        past_key, keys = graph.cache(f"{scope.layer}.key", heads.keys, heads.size)
        past_value, values = graph.cache(f"{scope.layer}.value", heads.keys, heads.size)
        inputs = dict(zip(("query", "key", "value"), qkv, strict=False))
        inputs |= zip(("cos", "sin"), self.rotation.waves(scope), strict=True)
        inputs |= {"past_key": past_key, "past_value": past_value, **step}
        epsilons = {}
        for side in "qk" if self.head_norm else ():
            inputs[f"{side}_norm_weight"], epsilons[f"{side}_epsilon"] = self._gain(scope, side)
        if self.normalises_values:
            inputs["v_norm_weight"] = scope.constant("v_norm", np.ones(heads.size, np.float32))
        outputs: list[ir.Value | int] = [heads.widths[0], keys, values]
        return scope.add(
            APPEND, inputs, outputs, **heads.settings, **epsilons, rotary_size=self.rotation.size
        )

    def _rotate(self, scope: Scope, query: ir.Value) -> ir.Value:
        (cos, sin), (weight, epsilon) = self.rotation.waves(scope), self._gain(scope, "q")
        return scope.add(
            ROTATE_HEADS,
            {"x": query, "cos": cos, "sin": sin, "norm_weight": weight},
            [width_of(query)],
            num_heads=self.heads.queries,
            head_size=self.heads.size,
            rotary_size=self.rotation.size,
            epsilon=epsilon,
        )[0]

    def _gain(self, scope: Scope, side: str) -> tuple[ir.Value, float]:
        assert self.head_norm is not None
        gain = self.head_norm.read(scope / f"{side}_{self.head_norm_name}", self.heads.size)
        return scope.constant(f"{side}_norm.weight", gain.weight), gain.epsilon


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: str
    has_bias: bool = False
    is_packed: bool = False  # whether the gate and the values are one tensor
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @classmethod
    def of(cls, config: Config, activation: str = "hidden_act", **options: Any) -> Self:
        kind = config.one_of(activation, ACTIVATIONS)
        return cls(config.integer("intermediate_size"), kind, **options)

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        hidden, width = width_of(x), self.width
        parts = {"gate_up_proj": 2 * width}
        parts = parts if self.is_packed else dict.fromkeys(self.names[:2], width)
        ups = [scope.linear(name, rows, hidden, self.has_bias) for name, rows in parts.items()]
        down = scope.linear(self.names[2], hidden, width, self.has_bias)
        if down.order is not None:  # its input is made in that order, so that it needs no Permute
            rows = np.concatenate([down.order, down.order + width])[: ups[0].weight.out_features]
            ups, down = [each.taken(rows) for each in ups], down._replace(order=None)
        gate, up = (scope / "gate_up_proj").project(x, ups, norm, [width, width])
        return (scope / "down_proj").project(scope.pointwise(self.formula, gate, up), [down])[0]

    @property
    def formula(self) -> str:
        return gated(self.activation)


def gated(activation: str) -> str:
    """Pointwise's formula, of a gate and a value."""
    activated = ACTIVATIONS[activation]
    return f"{activated};Mul t{activated.count(';')} x1"


def layer_count(config: Config) -> int:
    if (count := config.integer("num_hidden_layers")) > _MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"is {count}; the limit is {_MOST_LAYERS}")
    return count


def layer_types(
    config: Config, usual: Callable[[int], str], known: Sequence[str] = (FULL, SLIDING)
) -> list[str]:
    """The config's list, or without one, what is `usual` for each layer of the family."""
    if config.get("layer_types") is None:
        return list(map(usual, range(layer_count(config))))
    kinds = config.words("layer_types", layer_count(config))
    for kind in sorted({*kinds} - {*known}):
        raise config.unimplemented("layer_types", f"it has no {kind}")
    return kinds


def window_of(config: Config, kind: str) -> int:
    return config.integer("sliding_window") if kind == SLIDING else 0
