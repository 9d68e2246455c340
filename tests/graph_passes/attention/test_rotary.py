"""A rotation is taken into the fused op only if it is the same one. Any other stays before it."""

import numpy as np
import pytest

from tests.support.passes.comparing import PADDED, Rewritten, after, rewritten
from tests.support.passes.decoders import END, Decoder

SWITCH = 24


def _looked_up(d, tables=None):
    rows = (d.op("Gather", table, d.positions) for table in tables or d.tables())
    return [d.op("Unsqueeze", d.op("Concat", x, x, axis=-1), [1]) for x in rows]


def _interleaved(d, x):
    even, odd = (d.op("Slice", x, [first], [END], [3], [2]) for first in (0, 1))
    cos, sin = d.op("Cos", d.angles), d.op("Sin", d.angles)
    pairs = (
        d.op("Sub", d.op("Mul", even, cos), d.op("Mul", odd, sin)),
        d.op("Add", d.op("Mul", odd, cos), d.op("Mul", even, sin)),
    )
    stacked = d.op("Concat", *(d.op("Unsqueeze", part, [4]) for part in pairs), axis=4)
    return d.op("Reshape", stacked, [0, 0, 0, -1])


def _onnx_op(interleaved, pairs):
    def rotate(d, x):
        settings = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs}
        return d.op("RotaryEmbedding", x, *d.waves, d.positions, **settings)

    return Decoder.but(opset=23, size=64, rotate=rotate, waves=lambda d: d.tables(pairs=pairs))


def _contrib_op(interleaved, pairs):
    def rotate(d, x):
        settings = {"interleaved": interleaved, "rotary_embedding_dim": 2 * pairs}
        heads = d.kv_heads if any(n.op_type == "RotaryEmbedding" for n in d.graph) else d.heads
        heads = d.kv_heads + d.heads - heads  # the keys come first
        op = "com.microsoft:RotaryEmbedding"
        return d.op(op, x, d.positions, *d.waves, num_heads=heads, **settings)

    return Decoder.but(size=64, rotate=rotate, waves=lambda d: d.tables(pairs=pairs))


def switched_tables(d, is_long):
    def tables(stretch):
        return d.branch(lambda: [d.op("Identity", x) for x in d.tables(stretch=stretch)])

    return d.op("If", is_long, then_branch=tables(3), else_branch=tables(1), outputs=2)


def _switched_frequencies(is_long):
    def angles(d):
        chosen = d.op("Where", is_long(d), d.frequencies / 3, d.frequencies)
        return d.op("Mul", d.op("Unsqueeze", d.cast(d.positions, "FLOAT"), [1, 3]), chosen)

    return Decoder.but(angles=angles)


def _moved(change):
    return Decoder.but(positions=lambda d: change(d, Decoder.positions.func(d)))


def _past_the_switch(d):
    return d.op("GreaterOrEqual", d.op("ReduceMax", d.positions, keepdims=0), SWITCH)


ROTATIONS = {
    "tables": Decoder.but(waves=_looked_up),
    "interleaved": Decoder.but(rotate=_interleaved),
    "slots for positions": Decoder.but(positions=lambda d: d.op("Transpose", d.queries)),
    "amplified": Decoder.but(
        waves=lambda d: [d.op("Mul", wave, 1.2) for wave in Decoder.waves.func(d)]
    ),
    "one odd frequency": Decoder.but(
        frequencies=lambda d: Decoder.frequencies.func(d) * np.float32([1] * 7 + [1.001])
    ),
    **{
        f"{spell.__name__}, {interleaved=}, {pairs=}": spell(interleaved, pairs)
        for spell in (_onnx_op, _contrib_op)
        for interleaved, pairs in ((0, 32), (1, 32), (0, 16), (1, 16))
    },
    "tables chosen by the length": Decoder.but(
        waves=lambda d: _looked_up(d, switched_tables(d, d.op("Greater", d.total, SWITCH)))
    ),
    "frequencies chosen by the last position": _switched_frequencies(_past_the_switch),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations_that_fuse(name):
    steps = [*PADDED, after(SWITCH - 1), after(SWITCH), after(SWITCH - 2, 5), after(63)]
    Rewritten(ROTATIONS[name]).assert_fused().check(steps)


def _other_way(d, x):
    cos, sin = d.waves
    first, second = d.op("Split", x, axis=3, num_outputs=2, outputs=2)
    turned = d.op("Concat", second, d.op("Neg", first), axis=-1)
    return d.op("Add", d.op("Mul", x, cos), d.op("Mul", turned, sin))


def _halves_differ(d):
    doubled = d.op("Concat", d.angles, d.op("Mul", d.angles, 1.0001), axis=-1)
    return d.op("Cos", doubled), d.op("Sin", doubled)


# Each with a step on which it differs from the plain rotation.
NEAR_MISSES = {
    "keys not rotated": (Decoder.but(rotate_key=lambda d, x: x), after(3, 4)),
    "keys turned the other way": (Decoder.but(rotate_key=_other_way), after(3, 4)),
    "halves at different rates": (Decoder.but(waves=_halves_differ), after(3000)),
    "positions from 1": (_moved(lambda d, p: d.op("Add", p, 1)), after(3, 4)),
    "positions that stop": (_moved(lambda d, p: d.op("Min", p, 9000)), after(9002)),
    "positions that wrap": (_moved(lambda d, p: d.op("Mod", p, 8192)), after(8200)),
    "one position skipped": (
        _moved(lambda d, p: d.op("Where", d.op("Equal", p, 100), 0, p)),
        after(100),
    ),
    "positions in fp16": (_moved(lambda d, p: d.cast(p, "FLOAT16")), after(2049)),
    "frequencies for one length": (
        _switched_frequencies(lambda d: d.op("Equal", d.total, 50)),
        after(49),
    ),
    "frequencies for long steps": (
        _switched_frequencies(lambda d: d.op("Greater", d.tokens, SWITCH)),
        after(0, 30),
    ),
    "frequencies for a range of lengths": (
        _switched_frequencies(
            lambda d: d.op("Xor", *(d.op("Greater", d.op("Mul", d.total, 2), n) for n in (40, 90)))
        ),
        after(30),
    ),
    "a clip after the rotation": (
        Decoder.but(rotate=lambda d, x: d.op("Clip", Decoder.rotate(d, x), -2.0, 2.0)),
        after(3, 4),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_rotation_that_is_nearly_the_usual_one_is_kept(name):
    decoder, step = NEAR_MISSES[name]
    model, plain = Rewritten(decoder).assert_fused(wholly=False), rewritten(Decoder)
    (ours,), (usual,) = (m.stock.run(["logits"], m.feeds(step)) for m in (model, plain))
    assert np.abs(ours - usual).max() > 1e-2
    assert "Cos" in model.leftovers
    assert "stays outside the fused op" in model.reasons
    model.check([*PADDED, step], tolerance=1e-3)


def test_positions_far_beyond_the_slots():
    step = after(2, 3, position_ids=[[70000, 5, 0]])
    Rewritten(Decoder).assert_fused().check([step], tolerance=1e-3)


def test_a_position_past_the_table_is_an_error(backend):
    model = Rewritten(ROTATIONS["tables"]).assert_fused()
    with pytest.raises(Exception, match="position"):
        model.session(backend).run(None, model.feeds(after(64)))
