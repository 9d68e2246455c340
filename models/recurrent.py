"""The layers that carry a state of a fixed size, in place of a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from ..format.ops import GATED_DELTA, SHORT_CONV, Op, Setting
from .config import Config
from .layers import FULL
from .scope import Gain, Scope, width_of


@dataclass(frozen=True)
class GatedConvolution:
    """LFM2's: a short convolution, with a gate before it and one after."""

    size: int
    has_bias: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        size = _setting(config, "conv_L_cache", SHORT_CONV, "kernel_size")
        return cls(size, config.flag("conv_bias"))

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        hidden = width_of(x)
        first = scope.linear("in_proj", 3 * hidden, hidden, self.has_bias)
        parts = (scope / "in_proj").project(x, [first], norm, [hidden] * 3)
        inputs = dict(zip(("in_gate", "out_gate", "x"), parts, strict=True))
        if self.has_bias:
            inputs["bias"] = scope.constant("conv.bias", scope.numbers("conv.bias", hidden))
        last = scope.linear("out_proj", hidden, hidden, self.has_bias)
        return (scope / "out_proj").project(_convolve(scope / "conv", inputs, self.size), [last])[0]


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3.5's: a short convolution, the gated delta rule, and a gated norm of each head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: int
    epsilon: float

    @classmethod
    def of(cls, config: Config) -> Self:
        config.one_of("hidden_act", ["silu", "swish"])
        keys, values = (
            _setting(config, f"linear_num_{side}_heads", GATED_DELTA, f"{side}_heads")
            for side in ("key", "value")
        )
        if values % keys:
            raise config.wrong("linear_num_key_heads", f"must divide {values}, and is {keys}")
        return cls(
            keys,
            values,
            _setting(config, "linear_key_head_dim", GATED_DELTA, "key_size"),
            _setting(config, "linear_value_head_dim", GATED_DELTA, "value_size"),
            _setting(config, "linear_conv_kernel_dim", SHORT_CONV, "kernel_size"),
            config.number("rms_norm_eps"),
        )

    @property
    def width(self) -> int:
        return self.value_heads * self.value_size

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        heads, sizes = self.value_heads, (self.key_size, self.value_size)
        qkv, gate, *rates = self._project(scope, x, norm)
        numbers = {
            "decay_rate": -np.exp(scope.numbers("A_log", heads)),
            "decay_bias": scope.numbers("dt_bias", heads),
            "norm_weight": scope.numbers("norm.weight", self.value_size),
        }
        inputs = {name: scope.constant(name, each) for name, each in numbers.items()}
        inputs["qkv"] = _convolve(scope / "conv1d", {"x": qkv}, self.convolution, silu=1)
        inputs |= dict(zip(("decay", "beta"), rates, strict=False), gate=gate)
        y = _advance(
            scope,
            GATED_DELTA,
            inputs,
            self.width,
            scope.graph.state(f"{scope.layer}.recurrent_state", heads, *sizes),
            key_heads=self.key_heads,
            value_heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
            scale=self.key_size**-0.5,
            epsilon=self.epsilon,
        )
        last = scope.linear("out_proj", width_of(x), self.width)
        return (scope / "out_proj").project(y, [last])[0]

    def _project(self, scope: Scope, x: ir.Value, norm: Gain) -> Sequence[ir.Value]:
        """Q, K and V; the gate; and the decay and beta, as one value or two."""
        wide, heads = (
            [2 * self.key_heads * self.key_size + self.width, self.width],
            self.value_heads,
        )
        rows = dict(zip(("qkv", "z", "a", "b"), [*wide, heads, heads], strict=True))
        linears = [scope.linear(f"in_proj_{name}", rows[name], width_of(x)) for name in rows]
        if len({each.form for each in linears}) == 1:
            return (scope / "in_proj").project(x, linears, norm, [*wide, 2 * heads])
        # Quantisers mostly leave the two small matrices as they are.
        return [
            *(scope / "in_proj_qkvz").project(x, linears[:2], norm, wide),
            *(scope / "in_proj_ab").project(x, linears[2:], norm),
        ]


def check_hybrid(config: Config, kinds: Sequence[str]) -> None:
    if FULL not in kinds:  # a step's lengths are checked against a cache
        raise config.unimplemented("layer_types", f"some layer must have {FULL}")


def _setting(config: Config, name: str, op: Op, attribute: str) -> int:
    if not (bounds := op.bounds[attribute]).allows(value := config.integer(name)):
        raise config.unimplemented(name, f"it must be {bounds}")
    return value


def _convolve(scope: Scope, inputs: dict[str, ir.Value], size: int, silu: int = 0) -> ir.Value:
    channels = width_of(inputs["x"])
    weight = scope.constant("weight", scope.numbers("weight", channels, 1, size)[:, 0])
    state = scope.graph.state(f"{scope.layer}.conv_state", channels, size - 1)
    settings = {"channels": channels, "kernel_size": size, "silu": silu}
    return _advance(scope, SHORT_CONV, inputs | {"weight": weight}, channels, state, **settings)


def _advance(
    scope: Scope,
    op: Op,
    inputs: dict[str, ir.Value],
    width: int,
    state: tuple[ir.Value, ir.Value],
    **settings: Setting,
) -> ir.Value:
    graph, (past, present) = scope.graph, state
    step = {"past": past, "spans": graph.spans, "occupied": graph.occupied, "cache": graph.a_cache}
    return scope.add(op, inputs | step, [width, present], **settings)[0]
