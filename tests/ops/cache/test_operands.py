"""A misshapen operand of any layer is refused before the first layer stores its tokens."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.ops.sequences import start

_PLAIN = Layer("fp32", size=16)
_FULL = replace(_PLAIN, sinks="learned", head_norm=True, cache="int8", scales="channel")
_VECTORS = {"head_sink": 11, "k_scale": 12, "v_scale": 13, "q_norm_weight": 14, "k_norm_weight": 15}


def _last_layer(graph):
    return [node for node in graph.graph if node.op_type == "GroupQueryAttention"][-1]


class Given(AttentionModel):
    """The last layer's vectors are inputs, and each bias has any shape."""

    def build(self, graph):
        super().build(graph)
        node, self.vectors = _last_layer(graph), {}
        for name, index in _VECTORS.items():
            self.vectors[name] = node.inputs[index].const_value.numpy().ravel()
            node.replace_input_with(index, graph.input(name, "fp32", [f"{name}_size"]))
        for value in graph.graph.inputs:
            if value.name.startswith("bias"):
                value.shape = type(value.shape)([f"{value.name}_{axis}" for axis in range(4)])

    def draw(self, index, layer, shape, sample):
        feeds, qkv = super().draw(index, layer, shape, sample)
        return feeds | self.vectors, qkv


class ShortSinks(AttentionModel):
    def build(self, graph):
        super().build(graph)
        sinks = graph.constant(np.zeros(3), "fp32")
        _last_layer(graph).replace_input_with(_VECTORS["head_sink"], sinks)


GIVEN = Given([_PLAIN, *(replace(layer, bias=(True, True)) for layer in (_PLAIN, _FULL))])
SHORT_SINKS = ShortSinks([_PLAIN, replace(_PLAIN, sinks="learned")])


@pytest.mark.parametrize("name", _VECTORS)
def test_a_vector_of_the_wrong_size(backend, monkeypatch, name):
    rows = start(GIVEN, backend, [3, 8])
    with monkeypatch.context() as patch:
        patch.setitem(GIVEN.vectors, name, GIVEN.vectors[name][:-1])
        message = rows.refuse(2)
    assert backend == "bodies" or name in message  # a body's own arithmetic may fail first
    rows.step(2)


@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize("shape", [(3, 4, 2, 10), (2, 3, 2, 10), (2, 4, 3, 10), (2, 4, 2, 9)])
def test_a_bias_of_the_wrong_shape(backend, layer, shape):
    rows = start(GIVEN, backend, [3, 8])
    assert "bias" in rows.refuse(2, **{f"bias_shape.{layer}": shape})
    rows.step(2)


def test_constant_sinks_of_the_wrong_size(device):
    assert "head_sink" in start(SHORT_SINKS, device, [3]).refuse(1)
