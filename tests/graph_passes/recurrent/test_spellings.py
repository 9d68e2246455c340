"""Recurrent layers, and the attention that comes with them, as each exporter spells them."""

from functools import cached_property

import numpy as np
import pytest

from tests.graph_passes.attention.test_group_query import GroupQuery
from tests.support.passes.comparing import PLAIN, Rewritten, after
from tests.support.passes.decoders import WIDTH

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 8, 16
WIDTHS = [KEY_HEADS * KEY_SIZE] * 2 + [VALUE_HEADS * VALUE_SIZE]
CHANNELS = sum(WIDTHS)


class Hybrid(GroupQuery):
    """A delta rule on the queries, before attention. Its states' names say nothing."""

    domain, copies = "com.microsoft:", 1

    def rule_settings(self):
        return {}

    def conv_settings(self):
        return {"activation": "silu"}

    def project(self, x, width):
        return self.op("MatMul", x, self.weight(self.heads * self.size, width, spread=0.1))

    def stateful(self, op_type, name, shape, *inputs, **settings):
        past = self.input(f"{name}_in", "fp32", [self.batch, *shape])
        inputs = *inputs[:3], past, *inputs[3:]
        y, present = self.op(self.domain + op_type, *inputs, outputs=2, **settings)
        self.output(present, f"{name}_out", "fp32", [self.batch, *shape])
        return y

    def flip(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def convolve(self, x):
        operands = self.flip(x), self.weight(CHANNELS, 1, 4, spread=0.5), self.weight(CHANNELS)
        y = self.stateful(
            "CausalConvWithState", "a", [CHANNELS, 3], *operands, **self.conv_settings()
        )
        return self.flip(y)

    def unit(self, x):
        return self.op("LpNormalization", x, axis=-1)

    def keyed(self, x):
        heads = self.unit(self.op("Reshape", x, [0, 0, KEY_HEADS, KEY_SIZE]))
        if self.copies > 1:
            heads = self.op("Expand", self.op("Unsqueeze", heads, [3]), [self.copies, 1])
        return self.op("Reshape", heads, [0, 0, -1])

    def gates(self, a, b):
        rates = -np.arange(1, VALUE_HEADS + 1, dtype=np.float32) / 4
        return self.op("com.microsoft:LinearAttentionGate", a, self.weight(4), rates, b, outputs=2)

    def gated_norm(self, y, z):
        return self.op("com.microsoft:GatedRMSNorm", y, self.weight(VALUE_SIZE), z, epsilon=0.01)

    def attention(self, x, *others):
        mixed = self.convolve(self.project(x, CHANNELS))
        q, k, v = self.op("Split", mixed, WIDTHS, axis=-1, outputs=3)
        y = self.stateful(
            "LinearAttention",
            "b",
            [VALUE_HEADS, KEY_SIZE, VALUE_SIZE],
            *(self.op("Mul", self.keyed(q), 0.7), self.keyed(k), v),
            *self.gates(self.project(x, VALUE_HEADS), self.project(x, VALUE_HEADS)),
            q_num_heads=KEY_HEADS * self.copies,
            kv_num_heads=VALUE_HEADS,
            **self.rule_settings(),
        )
        y = self.gated_norm(y, self.project(x, WIDTHS[2]))
        return super().attention(self.op("Add", x, y), *others)


class Spelled(Hybrid):
    """With no op of ORT's own but the two that carry a state."""

    def unit(self, x):
        total = self.op("Add", self.op("ReduceSum", self.op("Mul", x, x), [-1]), 0.5)
        return self.op("Mul", x, self.op("Reciprocal", self.op("Sqrt", total)))

    def gates(self, a, b):
        rates = self.op("Neg", self.op("Exp", self.weight(VALUE_HEADS)))
        softened = self.op("Softplus", self.op("Add", a, self.weight(VALUE_HEADS)))
        return self.op("Mul", rates, softened), self.op("Sigmoid", b)

    def gated_norm(self, y, z):
        heads, z = (self.op("Reshape", each, [-1, VALUE_SIZE]) for each in (y, z))
        normed = self.op("SimplifiedLayerNormalization", heads, self.weight(VALUE_SIZE), axis=-1)
        product = self.op("Mul", normed, self.op("Mul", z, self.op("Sigmoid", z)))
        return self.op("Reshape", product, self.op("Shape", y))


def by_length(d, x):
    return d.op("Div", x, d.op("Sqrt", d.op("ReduceSumSquare", x, [-1])))


WHOLE = {
    "genai": Hybrid,
    "spelled": Spelled,
    "by length": Spelled.but(unit=by_length, conv_settings=lambda d: {}),
    "a scale": Hybrid.but(rule_settings=lambda d: {"scale": 0.3}),
    "opset 27": Spelled.but(domain="", opset=27, copies=2),
}


@pytest.mark.parametrize("name", WHOLE)
def test_nothing_is_left(name):
    Rewritten(WHOLE[name]).assert_fused().check(PLAIN)


@pytest.mark.parametrize(
    "changes",
    [
        {"unit": lambda d, x: d.op("LpNormalization", x, axis=-1, p=1)},
        {"unit": lambda d, x: d.op("LpNormalization", x, axis=2)},
        {"unit": lambda d, x: d.op("LpNormalization", x, axis=1)},
        {"unit": lambda d, x: d.op("Mul", by_length(d, x), 0.5)},
        {
            "gated_norm": lambda d, y, z: d.op(
                "com.microsoft:GatedRMSNorm", y, d.weight(VALUE_SIZE), z, activation="sigmoid"
            )
        },
    ],
)
def test_other_steps_stay_outside(changes):
    model = Rewritten(Hybrid.but(**changes)).assert_fused(wholly=False).check(PLAIN)
    assert model.leftovers
    assert "LinearAttention" not in model.leftovers


def test_another_rule_is_declined():
    model = Rewritten(Hybrid.but(rule_settings=lambda d: {"update_rule": "gated"})).check(PLAIN)
    assert "update_rule='gated'" in model.reasons


@pytest.mark.parametrize("epsilons", [(0.5, 0.5), (None, 0.5), (0.1, 0.5)])
def test_a_norm_over_each_head_of_the_values(epsilons):
    def normed(d, x, epsilon):
        heads, weight = d.op("Reshape", x, [0, -1, d.size]), d.weight(d.size)
        y = d.op("SimplifiedLayerNormalization", heads, weight, axis=-1, epsilon=epsilon)
        return d.op("Reshape", y, [0, -1, d.kv_heads * d.size])

    def attention(d, q, k, v, *pasts):
        k, v = (normed(d, x, each) if each else x for x, each in zip((k, v), epsilons, strict=True))
        return GroupQuery.attention(d, q, k, v, *pasts)

    model = Rewritten(GroupQuery.but(attention=attention)).check(PLAIN)
    assert model.leftovers == ({"Reshape"} if epsilons[0] == 0.1 else set())


class MultiAxis(GroupQuery):
    """With Qwen3.5's gate, which comes with each head of the query."""

    layout, sections = 1, [4, 2, 2]

    @cached_property
    def positions(self):
        return self.input("position_ids", "int64", [3, self.batch, self.count])

    @cached_property
    def waves(self):
        return self.tables()

    def rotate(self, x, heads):
        settings = {"mrope_section": self.sections, "mrope_layout": self.layout, "num_heads": heads}
        return self.op("com.microsoft:MRotaryEmbedding", x, self.positions, *self.waves, **settings)

    def attention(self, _, k, v, *pasts):
        x = next(iter(k.producer().inputs))
        both = self.op("MatMul", x, self.weight(WIDTH, 2 * self.heads * self.size, spread=0.25))
        heads = self.op("Reshape", both, [0, 0, self.heads, -1])
        halves = self.op("Split", heads, axis=-1, num_outputs=2, outputs=2)
        q, gate = (self.op("Reshape", half, [0, 0, -1]) for half in halves)
        q, k = self.rotate(q, self.heads), self.rotate(k, self.kv_heads)
        y, *presents = super().attention(q, k, v, *pasts)
        return self.op("Mul", y, self.op("Sigmoid", gate)), *presents


def spelled_rotation(d, x, heads):
    def chosen(table):
        rows = [d.op("Gather", table, d.op("Gather", d.positions, axis)) for axis in range(3)]
        pairs = np.arange(d.size // 2)
        return d.op("Where", pairs % 3 == 2, rows[2], d.op("Where", pairs == 1, rows[1], rows[0]))

    return d.op("RotaryEmbedding", x, *map(chosen, d.waves), num_heads=heads)


@pytest.mark.parametrize(
    "decoder",
    [
        MultiAxis,
        MultiAxis.but(sections=[1, 4, 3]),
        MultiAxis.but(layout=0, sections=[3, 0, 5]),
        MultiAxis.but(opset=23, rotate=spelled_rotation),
    ],
)
def test_each_pair_turns_by_its_own_axis(decoder):
    random = np.random.default_rng(0)
    steps = [
        after(past, tokens, 2, position_ids=random.integers(64, size=(3, 2, tokens)))
        for past, tokens in ((0, 5), (7, 1))
    ]
    Rewritten(decoder).assert_fused().check(steps)
