"""The checks of routing and of the experts' products."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ...format import codes, ops
from .graphs import Array, Case, Check, Graph, Sizes, normal

_Type = ir.DataType
_FP32, _FP16, _BF16, _INT32 = _Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16, _Type.INT32
_EXPERTS, _CHOSEN, _BLOCK = 16, 4, 32
_TOKENS = (1, 8, 40)  # not grouped, in narrow groups, and in wide ones
_GATE = "Sigmoid x0;Mul x0 t0;Mul t1 x1"


def expert_checks(sizes: Sizes) -> list[Check]:
    return [
        _route(sizes),
        _layer(sizes, "fp16", _FP16, 1e-2),
        _layer(sizes, "fp32", _FP32, 1e-4),
        _layer(sizes, "int4", _FP16, 1e-2, codes.INT),
        _layer(sizes, "fp8", _FP16, 1e-2, codes.FP8),
        _layer(sizes, "mxfp4", _BF16, 5e-2, codes.MXFP4),
    ]


def _route(sizes: Sizes) -> Check:
    count = 256
    settings = {"sigmoid": 1, "renormalise": 1, "groups": 8, "kept_groups": 4, "group_best": 2}

    def build(graph: Graph) -> None:
        logits, bias = (
            graph.input("logits", _FP32, 2),
            graph.normal("bias", _FP32, count, spread=0.1),
        )
        experts, shares = graph.node(
            ops.ROUTE, [_INT32, _FP32], logits, bias, num_experts=count, k=8, shared=1, **settings
        )
        graph.output(experts=experts, shares=shares)

    def cases() -> list[Case]:
        return [Case(f"{_TOKENS[-1]} tokens", {"logits": normal(_FP32, _TOKENS[-1], count)})]

    return Check("Route", 1e-4, build, cases)


def _layer(
    sizes: Sizes, name: str, dtype: ir.DataType, tolerance: float, format: str = ""
) -> Check:
    """The router's logits are an input, so that no rounding can change a choice."""
    hidden, width = (max(sizes.width // part, 2 * _BLOCK) for part in (4, 16))
    shapes = {"up": (hidden, 2 * width), "down": (width, hidden)}
    stack = cache(lambda side: _stack(dtype, format, *shapes[side]))

    def weights(graph: Graph, side: str) -> dict[str, Any]:
        parts = stack(side)
        named = {
            part: graph.weight(f"{side}.{part}", partial(parts.__getitem__, part)) for part in parts
        }
        coded = {"format": format, "bits": _bits(format), "block_size": _BLOCK} if format else {}
        return named | coded | dict(zip(("in_features", "out_features"), shapes[side], strict=True))

    def build(graph: Graph) -> None:
        x, logits = graph.input("x", dtype, 2), graph.input("logits", _FP32, 2)
        experts, shares = graph.node(
            ops.ROUTE, [_INT32, _FP32], logits, num_experts=_EXPERTS, k=_CHOSEN, renormalise=1
        )
        norm = {"norm_weight": graph.normal("gain", dtype, hidden), "norm": "rms", "epsilon": 1e-5}
        up = weights(graph, "up") | norm
        halves = graph.node(ops.PROJECT_EXPERTS, [dtype] * 2, x, experts=experts, **up)
        gated = graph.node(ops.POINTWISE, [dtype], *halves, formula=_GATE, to=dtype)
        down = weights(graph, "down") | {"experts": experts, "shares": shares}
        graph.output(y=graph.node(ops.MIX_EXPERTS, [dtype], *gated, **down)[0])

    def case(tokens: int) -> Case:
        logits = normal(_FP32, tokens, _EXPERTS)
        idle = _EXPERTS - len(np.unique(np.argsort(logits)[:, -_CHOSEN:]))
        of_one = sum(part[0].nbytes for side in shapes for part in stack(side).values())
        feed = {"x": normal(dtype, tokens, hidden), "logits": logits}
        return Case(f"{tokens} token{'s' * (tokens > 1)}", feed, idle * of_one)

    return Check(f"Experts {name}", tolerance, build, lambda: list(map(case, _TOKENS)))


def _bits(format: str) -> int:
    return 8 if format == codes.FP8 else 4


def _stack(dtype: ir.DataType, format: str, inputs: int, outputs: int) -> dict[str, Array]:
    """Every expert's weights and bias. They keep about the input's spread."""
    rows, spread = (_EXPERTS, outputs), inputs**-0.5
    bias, blocks = normal(dtype, *rows, spread=0.1), (*rows, inputs // _BLOCK)
    if not format:
        return {"weight": normal(dtype, *rows, inputs, spread=spread), "bias": bias}
    random = np.random.default_rng(blocks)
    scales = normal(dtype, *blocks, spread=spread / 4)
    if format == codes.FP8:
        weight = normal(_Type.FLOAT8E4M3FN, *blocks, _BLOCK, spread=4).view(np.uint8)
    else:
        weight = random.integers(256, size=(*blocks, _BLOCK // 2), dtype=np.uint8)
    if format == codes.MXFP4:
        scales = (round(np.log2(spread)) + random.integers(124, 127, blocks)).astype(np.uint8)
    return {"weight": weight, "scales": scales, "bias": bias}
