"""A mixture of experts, and the ways in which checkpoints store one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ..format import streamed
from ..format.errors import Error
from ..format.ops import MIX_EXPERTS, PROJECT_EXPERTS, ROUTE, Op, Setting
from ..format.ops.limits import MOST_CHOSEN_EXPERTS, MOST_EXPERTS
from ..format.weights import Weight
from .config import Config
from .graph import FLOAT
from .scope import Gain, Linear, Scope, width_of

# From the experts' scope, their count, the hidden size and their width: all their gates and values,
# each expert's gates first, and all their down projections.
Reader = Callable[[Scope, int, int, int], tuple[Linear, Linear]]


def apart_or_stacked(scope: Scope, count: int, hidden: int, width: int) -> tuple[Linear, Linear]:
    """A module for each expert, as they are saved, or two tensors, as transformers holds them."""
    if scope.has_stack("gate_up_proj"):
        up = scope.stack("gate_up_proj", count, 2 * width, hidden)
        return Linear(up), Linear(scope.stack("down_proj", count, hidden, width))

    def of_all(names: Sequence[str], rows: int, columns: int) -> Linear:
        each = [scope.linear(f"{n}.{name}", rows, columns) for n in range(count) for name in names]
        if any(one.order is not None or one.bias is not None for one in each):
            problem = "have biases or reordered columns, which the builder does not implement"
            raise Error(f"{scope.checkpoint.folder}: {scope.path}* {problem}")
        return Linear(Weight.stacked([one.weight for one in each]))

    return of_all(["gate_proj", "up_proj"], width, hidden), of_all(["down_proj"], hidden, width)


def interleaved(scope: Scope, count: int, hidden: int, width: int) -> tuple[Linear, Linear]:
    """gpt-oss's: with biases, gates and values in turn, and transposed unless they are codes."""

    def of_all(name: str, rows: int, columns: int) -> Linear:
        bias = scope.numbers(f"{name}_bias", count, rows).reshape(-1)
        if scope.has_matrix(name):
            return Linear(scope.stack(name, count, rows, columns), bias)
        stored = scope.stack(name, count, columns, rows).data
        parts = (
            streamed.taken(stored, each) for each in np.arange(count * columns).reshape(count, -1)
        )
        return Linear(Weight.dense(streamed.stacked(list(map(streamed.transposed, parts)))), bias)

    gates_first = np.arange(count * 2 * width).reshape(count, width, 2).swapaxes(1, 2).reshape(-1)
    up = of_all("gate_up_proj", 2 * width, hidden).taken(gates_first)
    return up, of_all("down_proj", hidden, width)


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    formula: str  # Pointwise's, of a gate and a value
    renormalises: bool = True
    router: str = "gate"
    has_router_bias: bool = False
    read: Reader = apart_or_stacked

    @classmethod
    def of(cls, config: Config, width: str, formula: str, **options: Any) -> Self:
        """`width` names a setting. The count has two names, of which transformers takes either."""
        name = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
        count, chosen = config.integer(name), config.integer("num_experts_per_tok")
        if count > MOST_EXPERTS:
            raise config.unimplemented(name, f"the limit is {MOST_EXPERTS}")
        if chosen > (most := min(count, MOST_CHOSEN_EXPERTS)):
            raise config.wrong("num_experts_per_tok", f"is {chosen}; the limit is {most}")
        return cls(count, chosen, config.integer(width), formula, **options)

    def __call__(self, scope: Scope, x: ir.Value, norm: Gain) -> ir.Value:
        hidden = width_of(x)
        experts, shares = self.route(scope, x, norm)
        up, down = self.read(scope / "experts", self.count, hidden, self.width)
        first, second = scope / "experts.gate_up_proj", scope / "experts.down_proj"
        inputs = {"x": x, "experts": experts, "norm_weight": first.constant("norm", norm.weight)}
        halves = [self._of_choices(x, FLOAT, self.width) for _ in range(2)]
        self._multiply(first, PROJECT_EXPERTS, up, inputs, halves, norm="rms", epsilon=norm.epsilon)
        gated = scope.pointwise(self.formula, *halves)
        gated.shape = halves[0].shape
        inputs = {"x": gated, "experts": experts, "shares": shares}
        return self._multiply(second, MIX_EXPERTS, down, inputs, [hidden])[0]

    def route(self, scope: Scope, x: ir.Value, norm: Gain) -> Sequence[ir.Value]:
        """Each token's experts, and their shares."""
        router = scope.linear(self.router, self.count, width_of(x), self.has_router_bias)
        return scope.add(
            ROUTE,
            {"logits": (scope / self.router).project(x, [router], norm)[0]},
            [self._of_choices(x, dtype) for dtype in (ir.DataType.INT32, FLOAT)],
            num_experts=self.count,
            k=self.chosen,
            renormalise=int(self.renormalises),
        )

    def _of_choices(self, x: ir.Value, dtype: ir.DataType, *width: int) -> ir.Value:
        assert x.shape is not None
        return ir.val(None, dtype, ir.Shape([*x.shape[:-1], self.chosen, *width]))

    def _multiply(
        self,
        scope: Scope,
        op: Op,
        linear: Linear,
        inputs: dict[str, ir.Value],
        outputs: Sequence[ir.Value | int],
        **settings: Setting,
    ) -> Sequence[ir.Value]:
        weight = linear.weight
        inputs = inputs | scope.weight_inputs(weight, self.count)
        if linear.bias is not None:
            inputs["bias"] = scope.constant("bias", linear.bias.reshape(self.count, -1))
        of_one = scope.settings_of(weight) | {"out_features": weight.out_features // self.count}
        return scope.add(op, inputs, outputs, **of_one, **settings)
