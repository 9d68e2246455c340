"""What has been found of one layer is used for the next, but only if they are spelled alike."""

import numpy as np
import onnx_ir as ir
import pytest

from kvfuse.graph_passes.pipeline import rewrite_model
from kvfuse.graph_passes.probes.evaluate import Evaluator
from tests.support.passes.comparing import PADDED, Rewritten, after
from tests.support.passes.decoders import LOWEST, Decoder


def _layer(d):
    return len(d.graph.outputs) // 2


def _window(d, scores):
    visible = d.op("And", d.visible, d.op("Less", d.distance, 100 + _layer(d)))
    return d.op("Add", scores, d.op("Where", visible, 0.0, LOWEST))


def _frequencies(d, x):
    d.frequencies = Decoder.frequencies.func(d) * np.float32(1 + _layer(d) / 100)
    d.angles = Decoder.angles.func(d)
    d.waves = Decoder.waves.func(d)
    return Decoder.rotate(d, x)


def _gains(d, x):
    return Decoder.rotate(d, d.op("Mul", x, d.weight(d.size, spread=0.5)))


UNLIKE = {
    "windows": {"hide": _window},
    "frequencies": {"rotate": _frequencies},
    "gains": {"rotate": _gains},
    "scales": {"scale": lambda d, x: d.op("Mul", x, 0.25 + _layer(d) / 100)},
    "one not rotated": {"rotate": lambda d, x: x if _layer(d) == 1 else Decoder.rotate(d, x)},
}


@pytest.mark.parametrize("name", UNLIKE)
def test_layers_that_differ_in_one_constant(name):
    Rewritten(Decoder.but(layers=3, **UNLIKE[name])).assert_fused().check([*PADDED, after(120)])


def test_six_times_the_layers_take_under_three_times_the_evaluations(monkeypatch):
    calls, apply = [], Evaluator.apply
    monkeypatch.setattr(Evaluator, "apply", lambda *given: calls.append(1) or apply(*given))
    counts = []
    for layers in (2, 12):
        calls.clear()
        report = rewrite_model(ir.Model(Decoder.but(layers=layers)().graph, ir_version=10))
        assert report.fused_layers == layers
        counts.append(len(calls))
    assert counts[1] < 3 * counts[0]
