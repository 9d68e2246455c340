"""Layers with several blocks of experts, and products whose halves are read apart."""

import numpy as np
import pytest

from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from tests.support.graphs import TOLERANCES, assert_close
from tests.support.ops.experts import Layer, routed
from tests.support.ops.sparse_models import OpModel

HALF = np.float16
FIRST = Layer("fp16", "int8", hidden=64, width=48, experts=8, bias=True)
SECOND = Layer("fp16", hidden=64, width=16, experts=8)
SHARED = Layer("fp16", "int4", hidden=64, width=96, experts=1)
ROUTE, GATE = {"num_experts": 8, "k": 2}, {"num_experts": 1, "k": 1, "sigmoid": 1}


def add_block(graph, name, layer, route):
    """gate * up, mixed."""
    gate, up, h, y = (f"_{name}.{part}" for part in ("gate", "up", "h", "y"))
    inputs = ["x", *layer.up.add_to(graph, f"{name}.up."), "", "", route[0]]
    graph.add(ops.PROJECT_EXPERTS, inputs, {gate: HALF, up: HALF}, **layer.up.settings)
    graph.add(ops.POINTWISE, [gate, up], {h: HALF}, formula="Mul x0 x1", to=10)
    inputs = [h, *layer.down.add_to(graph, f"{name}.down."), *route]
    graph.add(ops.MIX_EXPERTS, inputs, {y: HALF}, **layer.down.settings)
    return y


@OpModel
def blocks():
    """Two blocks share a router, and a shared expert has a gate of its own."""
    graph = OpGraph(x=HALF, logits=np.float32, gate_logit=np.float32)
    route, gate = ("experts", "shares"), ("_only", "_gate")
    graph.add(ops.ROUTE, ["logits"], dict(zip(route, (np.int32, np.float32), strict=True)), **ROUTE)
    graph.add(ops.ROUTE, ["gate_logit"], {"_only": np.int32, "_gate": np.float32}, **GATE)
    sums = [add_block(graph, "first", FIRST, route), add_block(graph, "second", SECOND, route)]
    sums.append(add_block(graph, "shared", SHARED, gate))
    graph.add(ops.POINTWISE, sums, {"y": HALF}, formula="Add x0 x1;Add t0 x2", to=10)
    inputs = ["x", *FIRST.up.add_to(graph, "apart."), "", "", "experts"]
    graph.add(ops.PROJECT_EXPERTS, inputs, {"gate": HALF, "_up": HALF}, **FIRST.up.settings)
    graph.add(ops.POINTWISE, ["_up", "_first.h"], {"up": HALF}, formula="Sub x0 x1", to=10)
    return graph


def halves(layer, x, experts):
    x = np.broadcast_to(x[..., None, :].astype(np.float64), (*experts.shape, layer.hidden))
    return np.split(layer.up.times(x, experts), 2, -1)


def mixed(layer, x, experts, shares):
    h = np.multiply(*halves(layer, x, experts))
    return (layer.down.times(h, experts) * shares[..., None]).sum(-2)


@pytest.mark.parametrize("tokens", [1, 2, 19])
def test_blocks_add_up(device, tokens):
    random = np.random.default_rng(tokens)
    x = random.normal(0, 1, (tokens, 64)).astype(HALF)
    logits, gate_logit = (random.normal(0, 1, (tokens, n)).astype(np.float32) for n in (8, 1))
    experts, shares = routed(logits, **ROUTE)
    gate, up = halves(FIRST, x, experts)
    y = mixed(FIRST, x, experts, shares) + mixed(SECOND, x, experts, shares)
    y += mixed(SHARED, x, *routed(gate_logit, **GATE))
    expected = {"y": y, "gate": gate, "up": up - gate * up, "shares": shares, "experts": experts}
    types = {"shares": np.float32, "experts": np.int32}
    like = {name: array.astype(types.get(name, HALF)) for name, array in expected.items()}
    actual = blocks.run(device, {"x": x, "logits": logits, "gate_logit": gate_logit}, like)
    for name, array in expected.items():
        assert_close(actual[name], array, TOLERANCES["fp16"], name)
