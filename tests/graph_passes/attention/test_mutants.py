"""One random change to a decoder. Whatever the passes make of it must compute what it does."""

import random

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from tests.support.passes.comparing import Rewritten, after, padded

from .test_concat import SPELLINGS

_KIN = (
    ("Add", "Sub", "Mul"),
    ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
    ("And", "Or", "Xor"),
    ("Cos", "Sin", "Neg", "Sigmoid", "Tanh", "Sqrt"),
    ("Min", "Max"),
)
STEPS = (after(0, 9), after(30), after(5, 3, batch=2), padded(3, "00111111011", "11100100111"))


class Mutant:
    def __init__(self, path, seed):
        self.model, self.random = ir.load(path), random.Random(seed)
        ir.external_data.load_to_model(self.model)
        ir.passes.common.LiftConstantsToInitializersPass(True, 0)(self.model)
        changes = self._other_op, self._other_order, self._other_constant, self._other_attribute
        nodes = list(self.model.graph)
        while not self.random.choice(changes)(self.random.choice(nodes)):
            pass

    def save(self, path):
        ir.save(self.model, path)

    def _other_op(self, node):
        kin = [op for ops in _KIN if node.op_type in ops for op in ops if op != node.op_type]
        if kin:
            node.op_type = self.random.choice(kin)
        return bool(kin)

    def _other_order(self, node):
        if node.op_type not in ("Sub", "Div", "Concat", "Where", *_KIN[1]) or len(node.inputs) < 2:
            return False
        *_, first, second = node.inputs
        node.replace_input_with(len(node.inputs) - 2, second)
        node.replace_input_with(len(node.inputs) - 1, first)
        return True

    def _other_constant(self, node):
        indices = [i for i, value in enumerate(node.inputs) if value and value.const_value]
        if not indices:
            return False
        index = self.random.choice(indices)
        array = node.inputs[index].const_value.numpy().copy()
        if not 0 < array.size <= 64:
            return False
        at = self.random.randrange(array.size)
        if array.dtype.kind == "f":
            array.flat[at] = array.flat[at] * self.random.choice([0, 0.98, -1]) or 0.5
        else:
            array.flat[at : at + 1] = array.flat[at : at + 1] + self.random.choice([-1, 1])
        value = ir.val("mutated", const_value=ir.tensor(array))
        self.model.graph.register_initializer(value)
        node.replace_input_with(index, value)
        return True

    def _other_attribute(self, node):
        settings = [a for a in node.attributes.values() if a.name not in ("to", "value")]
        if not settings:
            return False
        setting = self.random.choice(settings)
        if isinstance(setting.value, int | float):
            value = setting.value + self.random.choice([-1, 1])
        elif setting.name == "perm":
            value = self.random.sample(list(setting.value), len(setting.value))
        else:
            return False
        node.attributes[setting.name] = ir.Attr(setting.name, setting.type, value)
        return True


def _runs(model, step):
    try:
        *_, logits = results = model.stock.run(None, model.feeds(step))
    except Exception:  # most changes to a shape leave no valid model
        return False
    return logits.shape[:-1] == step.real.shape and all(np.isfinite(x).all() for x in results)


@pytest.mark.parametrize("name", ["head norms", "sinks"])
def test_mutants(name, tmp_path):
    source, outcomes = SPELLINGS[name]().save(tmp_path / "model.onnx"), []
    for seed in range(25):
        try:
            model = Rewritten(Mutant(source, seed))
        except kvfuse.Error:
            continue
        if steps := [step for step in STEPS if _runs(model, step)]:
            model.check(steps, ["cpu"], tolerance=1e-3)
            outcomes.append(model.report.fused_layers)
    assert len(outcomes) > 10
    assert set(outcomes) == {0, 1}
