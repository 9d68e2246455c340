"""Elementwise ONNX ops, spelled in Pointwise's steps.

Activations follow the order of steps that ORT's CPU optimiser fuses back into one kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...format.graph import FLOAT_TYPES, attribute, optional, scalar
from ...format.ops import CONTRIB
from ...format.ops.pointwise import BINARY_STEPS, UNARY_STEPS


@dataclass(frozen=True, eq=False)
class Step:
    kind: str
    arguments: tuple["Term", ...]


Term = ir.Value | float | Step


def _step(kind: str, *arguments: Term) -> Step:
    return Step(kind, arguments)


def _exact_gelu(x: Term) -> Step:
    weight = _step("Add", _step("Erf", _step("Div", x, math.sqrt(2))), 1.0)
    return _step("Mul", _step("Mul", x, weight), 0.5)


def _tanh_gelu(x: Term) -> Step:
    cubic = _step("Add", x, _step("Mul", _step("Pow", x, 3.0), 0.044715))
    weight = _step("Add", _step("Tanh", _step("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
    return _step("Mul", _step("Mul", x, 0.5), weight)


def _swish(x: Term, alpha: float) -> Step:
    return _step("Mul", x, _step("Sigmoid", x if alpha == 1 else _step("Mul", x, alpha)))


def _biased(x: Term, bias: Term | None) -> Term:
    return x if bias is None else _step("Add", x, bias)


def _clipped(x: Term, lowest: Term | None, highest: Term | None) -> Step:
    for kind, limit, no_limit in (("Max", lowest, -math.inf), ("Min", highest, math.inf)):
        if limit is not None and (scalar(limit) if isinstance(limit, ir.Value) else 0) != no_limit:
            x = _step(kind, x, limit)
    return x if isinstance(x, Step) else _step("Identity", x)


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Step:
    return _clipped(_step("Add", _step("Mul", x, alpha), beta), 0.0, 1.0)


def _leaky_relu(x: Term, alpha: float) -> Step:
    return _step("Add", _step("Relu", x), _step("Mul", _step("Min", x, 0.0), alpha))


def gated(gate: Term, up: Term, kind: str, alpha: float, beta: float, limit: float) -> Step:
    """The activations "geglu" and "swiglu" of ORT's MoE."""
    if kind == "geglu":
        return _step("Mul", _tanh_gelu(gate), up)
    if limit < np.finfo(np.float32).max:
        gate, up = _clipped(gate, None, limit), _clipped(up, -limit, limit)
    return _step("Mul", _swish(gate, alpha), _step("Add", up, beta) if beta else up)


_SPELLINGS: dict[tuple[str, str], Callable[[ir.Node, ir.Value], Step | None]] = {
    ("", "Cast"): lambda n, x: _step("Identity", x) if attribute(n, "to") in FLOAT_TYPES else None,
    ("", "Clip"): lambda n, x: _clipped(x, optional(n, 1), optional(n, 2)),
    ("", "Gelu"): lambda n, x: (
        _tanh_gelu(x) if attribute(n, "approximate") == "tanh" else _exact_gelu(x)
    ),
    ("", "Swish"): lambda n, x: _swish(x, attribute(n, "alpha", 1.0)),
    ("", "Mish"): lambda _, x: _step("Mul", x, _step("Tanh", _step("Softplus", x))),
    ("", "LeakyRelu"): lambda n, x: _leaky_relu(x, attribute(n, "alpha", 0.01)),
    ("", "HardSigmoid"): lambda n, x: _hard_sigmoid(
        x, attribute(n, "alpha", 0.2), attribute(n, "beta", 0.5)
    ),
    ("", "HardSwish"): lambda _, x: _step("Mul", x, _hard_sigmoid(x, 1 / 6, 0.5)),
    (CONTRIB, "Gelu"): lambda _, x: _exact_gelu(x),
    (CONTRIB, "BiasGelu"): lambda n, x: _exact_gelu(_biased(x, optional(n, 1))),
    (CONTRIB, "FastGelu"): lambda n, x: _tanh_gelu(_biased(x, optional(n, 1))),
    (CONTRIB, "QuickGelu"): lambda n, x: _swish(x, attribute(n, "alpha", 1.702)),
}


def spell(node: ir.Node) -> Step | None:
    """What an elementwise node computes from its inputs, or None for any other node."""
    inputs = [value for value in node.inputs if value is not None]
    if spelling := _SPELLINGS.get((node.domain, node.op_type)):
        return spelling(node, inputs[0])
    kind = "Add" if node.op_type == "Sum" else node.op_type
    if not node.domain and kind in {1: UNARY_STEPS, 2: BINARY_STEPS}.get(len(inputs), ()):
        return _step(kind, *inputs)
    return None


def is_elementwise(node: ir.Node) -> bool:
    return spell(node) is not None


def formula(result: Term, definition: Callable[[ir.Value], Step | str | float]) -> str:
    """Pointwise's text for `result`. `definition` gives a value's step, input name or number."""
    steps: list[str] = []
    names: dict[ir.Value | Step, str] = {}

    def name(term: Term | str) -> str:
        if isinstance(term, str):
            return term
        if not isinstance(term, ir.Value | Step):
            return repr(float(np.float32(term)))
        if term not in names:
            if isinstance(term, ir.Value):
                names[term] = name(definition(term))
            else:
                arguments = [name(argument) for argument in term.arguments]
                if term.kind == "Identity":
                    return arguments[0]
                names[term] = f"t{len(steps)}"
                steps.append(" ".join([term.kind, *arguments]))
        return names[term]

    last = name(result)
    return ";".join(steps) or f"Identity {last}"
