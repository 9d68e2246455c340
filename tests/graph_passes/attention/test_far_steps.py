"""Arithmetic that does nothing on short steps, and begins at some far one, is never dropped."""

import random

import numpy as np
import pytest

from tests.support.passes.comparing import Rewritten, after, rewritten
from tests.support.passes.decoders import END, LOWEST, Decoder

from .test_concat import with_extra
from .test_group_query import STEPS, GroupQuery, _given_lengths, _rotary, having
from .test_masks import _from_table, _triangle, also, unless
from .test_merged import Merged, without_past
from .test_rotary import SWITCH, _looked_up, _switched_frequencies, switched_tables

NEAR = (after(0, 9), after(5, 3, batch=2))


def assert_kept(decoder, step, plain=Decoder, fuses=True, near=NEAR):
    """On `step` it differs from the `plain` decoder, and its rewrite does as it does."""
    model, usual = Rewritten(decoder), rewritten(plain)
    feeds = model.feeds(step)
    (ours,) = model.stock.run(["logits"], feeds)
    (without,) = usual.stock.run(["logits"], usual.feeds(step))
    assert np.abs(ours - without).max() > 2e-2
    model.check([*near, step], ["cpu"], tolerance=1e-3)
    if fuses:
        model.assert_fused(wholly=False)
    else:
        assert model.reasons
    return model


def _by_token(d, x):
    return d.op("Unsqueeze", x, [1, 3])


def _float(d, x):
    return d.cast(x, "FLOAT")


# What the arithmetic reads: an integer, or one for each token.
LENGTHS = {
    "position": lambda d: _by_token(d, d.positions),
    "slot": lambda d: d.queries,
    "last position": lambda d: d.op("ReduceMax", d.positions, keepdims=0),
    "past's shape": lambda d: d.past,
    "mask's width": lambda d: d.axis(d.padding, 1),
    "mask's sum": lambda d: d.op("Unsqueeze", d.op("ReduceSum", d.padding, [1]), [2, 3]),
}
MEASURES = LENGTHS | {"batch": lambda d: d.axis(d.ids, 0), "tokens": lambda d: d.tokens}


def _ratio(d, x, a, b):
    """x over a * b, a number that no constant holds."""
    return d.op("Div", d.op("Div", _float(d, x), float(a)), float(b))


def _of_ratio(curve):
    return lambda d, x, a, b: curve(d, _ratio(d, x, a, b))


def _squared_often(d, x):
    for _ in range(6):
        x = d.op("Mul", x, x)
    return x


def _less_in_parts(d, x, a, b):
    for _ in range(2):
        x = d.op("Sub", x, a * b // 2)
    return x


def _looked_up_by(rows):
    return lambda d, x, a, b: d.op("Gather", rows(np.arange(3 * a * b) / (a * b)).astype("f"), x)


# Each is 0 well below a * b, and between 0.5 and 1.5 at twice that.
CURVES = {
    "Relu": _of_ratio(lambda d, r: d.op("Relu", d.op("Sub", r, 1.0))),
    "Max": _of_ratio(lambda d, r: d.op("Sub", d.op("Max", r, 1.0), 1.0)),
    "Min": _of_ratio(lambda d, r: d.op("Sub", r, d.op("Min", r, 1.0))),
    "Clip": _of_ratio(lambda d, r: d.op("Sub", d.op("Clip", r, 1.0, 2.0), 1.0)),
    "Abs": _of_ratio(
        lambda d, r: d.op("Div", d.op("Add", x := d.op("Sub", r, 1.0), d.op("Abs", x)), 2.0)
    ),
    "Floor": _of_ratio(lambda d, r: d.op("Log", d.op("Add", d.op("Floor", r), 1.0))),
    "Sign": _of_ratio(lambda d, r: d.op("Relu", d.op("Sign", d.op("Sub", r, 1.0)))),
    "Pow": _of_ratio(lambda d, r: d.op("Tanh", d.op("Pow", r, 40.0))),
    "Mul": _of_ratio(lambda d, r: _squared_often(d, d.op("Div", r, 2.0))),
    "Sigmoid": _of_ratio(lambda d, r: d.op("Sigmoid", d.op("Mul", d.op("Sub", r, 1.5), 300.0))),
    "Where": _of_ratio(lambda d, r: d.op("Where", d.op("Greater", r, 1.0), 1.0, 0.0)),
    "Cast": _of_ratio(lambda d, r: _float(d, d.cast(d.op("Div", r, 1.5), "INT64"))),
    "Div": lambda d, x, a, b: d.op("Div", _float(d, d.op("Div", d.op("Div", x, a), b)), 2.0),
    "Mod": lambda d, x, a, b: _ratio(
        d, d.op("Sub", y := d.op("Div", x, a), d.op("Mod", y, b)), 2, b
    ),
    "integer Max": lambda d, x, a, b: _ratio(d, d.op("Max", _less_in_parts(d, x, a, b), 0), a, b),
    "Greater": lambda d, x, a, b: _float(d, d.op("Greater", _less_in_parts(d, x, a, b), 0)),
    "a table": _looked_up_by(lambda r: np.log(np.maximum(r, 1))),
    "a table of flags": _looked_up_by(lambda r: (r > 1.9) & (r < 2.1)),
}


def _times(d, x, excess):
    return d.op("Mul", x, d.op("Add", excess(d), 1.0))


def _on_queries(excess):
    return Decoder.but(
        attend=lambda d, q, *caches: Decoder.attend(d, _times(d, q, excess), *caches)
    )


def _on_new(kind):
    def site(excess):
        def append(d, past, new):
            is_chosen = past.name.endswith(kind)
            return Decoder.append(
                d, past, _times(d, new, lambda d: d.op("Mul", excess(d), 9.0)) if is_chosen else new
            )

        return Decoder.but(append=append)

    return site


def _on_angles(excess):
    def angles(d):
        moved = d.op("Sub", _float(d, _by_token(d, d.positions)), d.op("Mul", excess(d), 7.0))
        return d.op("Mul", moved, d.frequencies)

    return Decoder.but(angles=angles)


def _on_waves(waves):
    return lambda excess: Decoder.but(waves=lambda d: [_times(d, x, excess) for x in waves(d)])


def _on_mask(excess):
    def mask(d):
        earlier = _float(d, d.op("Greater", d.distance, 0))
        return d.op("Sub", Decoder.mask.func(d), d.op("Mul", d.op("Mul", excess(d), 2e4), earlier))

    return Decoder.but(mask=mask)


def _on_result_of(step):
    return lambda excess: with_extra(step, lambda d, x: _times(d, x, excess))


SITES = {
    "queries": _on_queries,
    "keys": _on_new("key"),
    "values": _on_new("value"),
    "heads before the rotation": _on_result_of("split"),
    "angles": _on_angles,
    "amplitude": _on_waves(Decoder.waves.func),
    "rows of tables": _on_waves(lambda d: _looked_up(d, d.tables(rows=2**15))),
    "scores": _on_result_of("scale"),
    "mask": _on_mask,
    "output": _on_result_of("attend"),
}


def _far_steps(measure, draw):
    """Two factors of a threshold, a step just below that, and one at twice that."""
    if measure == "batch":
        a, b = draw.randint(4, 7), draw.randint(6, 8)
        return a, b, after(3, 2, batch=a * b - 1), after(3, 2, batch=2 * a * b)
    if measure == "tokens":
        a, b = draw.randint(9, 15), draw.randint(9, 15)
        return a, b, after(2, a * b - 1), after(2, 2 * a * b)
    a, b = draw.randint(72, 120), draw.randint(72, 120)
    return a, b, after(a * b - 3, 2), after(2 * a * b, 2)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("seed", range(6))
def test_arithmetic_that_starts_at_a_random_far_step(site, seed):
    order = random.Random(site)
    curve, measure = (order.sample(list(x) * 2, 2 * len(x))[seed] for x in (CURVES, MEASURES))
    a, b, below, beyond = _far_steps(measure, random.Random(f"{site} {seed}"))
    decoder = SITES[site](lambda d: CURVES[curve](d, MEASURES[measure](d), a, b))
    print(f"{curve} of the {measure}, from {a * b}")
    assert_kept(decoder, beyond, fuses=site != "scores", near=(*NEAR, below))


def _log_n(d):
    """As Qwen-1: a table that is 1 up to the trained length."""
    table = np.log(np.maximum(np.arange(1, 32768), 2048)) / np.log(2048)
    bounds = (d.op("Unsqueeze", n, [0]) for n in (d.past, d.total))
    return d.op("Slice", table.astype("f").reshape(1, 1, -1, 1), *bounds, [2])


def test_log_n_scaling_of_the_queries_is_kept():
    decoder = Decoder.but(
        attend=lambda d, q, *kv: Decoder.attend(d, d.op("Mul", q, _log_n(d)), *kv)
    )
    assert_kept(decoder, after(3997, 3), near=(*NEAR, after(2045, 6)))


def test_a_clamped_rotary_position_is_kept():
    def angles(limit):
        def spell(d):
            position = d.op("Div", _float(d, _by_token(d, d.positions)), 4.0)
            return d.op("Mul", d.op("Min", position, limit) if limit else position, d.frequencies)

        return Decoder.but(angles=spell)

    rewritten(plain := angles(None)).assert_fused()
    assert_kept(angles(1535.0), after(6997, 3), plain, near=(*NEAR, after(6138, 6)))


def test_a_yarn_amplitude_that_grows_with_the_length_is_kept():
    def growth(d):
        ratio = d.op("Max", d.op("Mul", _float(d, d.total), 2.0**-13), 1.0)
        return d.op("Mul", d.op("Log", ratio), 0.1)

    assert_kept(SITES["amplitude"](growth), after(20000, 3), near=(*NEAR, after(8190, 4)))


def test_the_attention_temperature_of_llama_4_is_kept():
    def temperature(d):
        blocks = d.op("Floor", d.op("Mul", d.op("Add", _float(d, d.queries), 1.0), 2.0**-13))
        return d.op("Mul", d.op("Log", d.op("Add", blocks, 1.0)), 0.1)

    assert_kept(_on_queries(temperature), after(16400, 3), near=(*NEAR, after(8189, 4)))


def _dynamic_ntk(d):
    ratio = d.op("Max", _ratio(d, d.total, 64, 128), 1.0)
    stretch = d.op("Pow", ratio, np.linspace(0, -1, d.size // 2, dtype="f"))
    return d.op("Mul", Decoder.angles.func(d), stretch)


def _narrowed_positions(dtype):
    return Decoder.but(positions=lambda d: d.cast(Decoder.positions.func(d), dtype))


def _doubled(d, changed_from=None, stretch=1):
    """Tables that hold each pair's column twice, but perhaps not in their far rows."""
    tables = [np.tile(x.const_value.numpy(), 2) for x in d.tables(9000, stretch=stretch)]
    for table in tables if changed_from else ():
        table[changed_from : changed_from + 50, d.size // 2 :] *= -1
    return [d.constant(table) for table in tables]


def _rows_of(d, tables):
    return [d.op("Unsqueeze", d.op("Gather", table, d.positions), [1]) for table in tables]


def _switched_doubled(changed_from):
    def waves(d):
        pairs = zip(_doubled(d, changed_from, stretch=3), _doubled(d), strict=True)
        is_long = d.op("Greater", d.total, SWITCH)
        return _rows_of(d, [d.op("Where", is_long, long, short) for long, short in pairs])

    return Decoder.but(waves=waves)


def _second_rotation(d, x):
    angles = np.zeros((9000, d.size // 2), "f")
    angles[7000:7050] = 1
    x = Decoder.rotate(d, x)
    return d.op("RotaryEmbedding", x, np.cos(angles), np.sin(angles), d.positions)


def _remapped_positions(d):
    table = np.arange(9000)
    table[7000:7050] = 0
    return d.op("Gather", table, Decoder.positions.func(d))


def _length_of_tail(d, value, axis):
    """How much of an axis lies past 6000: a Slice hides a Max."""
    tail = value
    for _ in range(2):
        tail = d.op("Slice", tail, [3000], [END], [axis])
    return d.op("Div", _float(d, d.axis(tail, axis)), 1000.0)


def _doubled_from_token_64(d, q):
    early, late = (d.op("Slice", q, [a], [b], [2]) for a, b in ((0, 64), (64, END)))
    return d.op("Concat", early, d.op("Add", late, late), axis=2)


def _learned(position):
    class Learned(Decoder):
        def op(self, name, *inputs, **attributes):
            result = super().op(name, *inputs, **attributes)
            if name != "Gather" or inputs[1] is not self.ids:
                return result
            table = np.random.default_rng(1).standard_normal((9000, 32), "f")
            return self.op("Add", result, self.op("Gather", table, position(self)))

    return Learned


def _without_a_stretch(d):
    """The positions, but 0 from 7000 to 7099."""
    hundreds = d.op("Abs", d.op("Sub", d.op("Div", d.positions, 100), 70))
    return d.op("Mul", d.positions, d.op("Min", hundreds, 1))


def _slow_wave(d):
    return d.op("Sub", d.op("Cos", d.op("Mul", _float(d, d.queries), 8e-6)), 1.0)


def _is_ahead(d, lead):
    """[B,1,S,1]: a caller that has dropped tokens from the cache gives such positions."""
    return d.op("Greater", _by_token(d, d.positions), d.op("Add", d.queries, lead))


_AHEAD = after(5, 2, position_ids=[[700, 701]])

# Each with a step on which it shows, and perhaps the decoder that it resembles.
OTHERS = {
    "dynamic NTK": (Decoder.but(angles=_dynamic_ntk), after(9000, 3)),
    "positions in int16": (_narrowed_positions("INT16"), after(32766, 4)),
    "positions in uint16": (_narrowed_positions("UINT16"), after(65534, 4)),
    "positions from a table": (Decoder.but(positions=_remapped_positions), after(6998, 4)),
    "halves of a table that part": (
        Decoder.but(waves=lambda d: _rows_of(d, _doubled(d, 7000))),
        after(7010, 3),
    ),
    "halves of a long table that part": (
        _switched_doubled(7000),
        after(7010, 3),
        _switched_doubled(None),
    ),
    "a second rotation, of a few positions": (
        Decoder.but(opset=23, rotate=_second_rotation),
        after(7010, 3),
    ),
    "a gain that creeps": (
        _on_queries(lambda d: d.op("Mul", _float(d, _by_token(d, d.positions)), 1e-7)),
        after(5, 2, position_ids=[[3000000, 3000001]]),
    ),
    "a gain where positions are ahead": (_on_queries(lambda d: _float(d, _is_ahead(d, 0))), _AHEAD),
    "a mask where positions are far ahead": (
        unless(lambda d: d.op("And", _is_ahead(d, 500), d.op("Greater", d.distance, 1))),
        _AHEAD,
    ),
    "a gain that is a slow cosine": (_on_queries(_slow_wave), after(60000, 2)),
    "a gain from the tail of the mask": (
        _on_queries(lambda d: _length_of_tail(d, d.padding, 1)),
        after(7000, 2),
    ),
    "a gain from the ids' tail": (
        _on_queries(lambda d: _float(d, d.axis(d.op("Slice", d.ids, [40], [END], [1]), 1))),
        after(0, 42),
    ),
    "a second switch": (
        _switched_frequencies(
            lambda d: d.op("Greater", d.op("Mod", d.op("Div", d.total, 5), 2000), 4)
        ),
        after(10003, 3),
        _switched_frequencies(lambda d: d.op("Greater", d.total, SWITCH)),
    ),
    "learned positions with a gap": (
        _learned(_without_a_stretch),
        after(7010, 3),
        _learned(lambda d: d.positions),
    ),
    "a mask of distances in int16": (
        Decoder.but(
            causal=lambda d: d.op("GreaterOrEqual", d.cast(d.cast(d.distance, "INT16"), "INT64"), 0)
        ),
        after(60000, 2),
    ),
    "a mask from a column of flags": (
        unless(
            lambda d: d.op(
                "Gather", (np.arange(9000) // 100 == 70)[:, None], d.op("Squeeze", d.queries, [1])
            )
        ),
        after(7010, 3),
    ),
    "a window that a Max begins": (
        also(
            lambda d: d.op(
                "GreaterOrEqual",
                d.keys,
                d.op("Mul", d.op("Max", _less_in_parts(d, d.past, 80, 80), 0), 9),
            )
        ),
        after(7100, 3),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_changes_far_out(name):
    assert_kept(*OTHERS[name])


def test_queries_that_change_in_long_prompts():
    decoder = Decoder.but(
        attend=lambda d, q, *kv: Decoder.attend(d, _doubled_from_token_64(d, q), *kv)
    )
    assert_kept(decoder, after(0, 70))


def test_a_window_of_triangles_is_found():
    def mask(d):
        shape = d.op("Concat", *(d.op("Unsqueeze", n, [0]) for n in (d.tokens, d.total)), axis=0)
        diagonal = _less_in_parts(d, d.past, 80, 80)
        early = d.op("Trilu", d.op("Expand", np.array(True), shape), diagonal, upper=0)
        return d.op("Where", early, LOWEST, _triangle(d))

    model = assert_kept(Decoder.but(mask=mask), after(20000, 2), near=(*NEAR, after(6398, 4)))
    assert (model.leftovers, model.report.details[0].window) == (set(), 6400)


def test_a_table_for_each_row_does_not_limit_the_length():
    def visible(d):
        rows = d.op("Slice", np.ones((32, 1, 1, 1), bool), [0], d.op("Shape", d.ids, end=1), [0])
        return d.op("And", d.op("And", Decoder.visible.func(d), d.op("Less", d.distance, 50)), rows)

    assert_kept(Decoder.but(visible=visible), after(200, 2))


def test_a_table_that_shows_far_later_keys():
    table = np.tri(900, dtype=bool) | ~np.tri(900, k=700, dtype=bool)
    assert_kept(Decoder.but(causal=lambda d: _from_table(d, table)), after(0, 890))


def test_a_given_length_that_switches_the_tables_back():
    def switched(length):
        def extras(d):
            return _rotary(d, switched_tables(d, d.op("Greater", length(d), np.int32(SWITCH))))

        return having(extras).but(lengths=_given_lengths)

    wrapped = switched(lambda d: d.op("Mod", d.lengths[1], np.int32(60)))
    assert_kept(wrapped, after(61), switched(lambda d: d.lengths[1]), False, STEPS)


def test_lengths_that_stop_at_a_product():
    def lengths(d):
        last, total = GroupQuery.lengths.func(d)
        blocks = d.op("Div", d.op("Div", last, np.int32(80)), np.int32(80))
        return d.op("Sub", last, d.op("Mul", blocks, np.int32(6000))), total

    model = Rewritten(GroupQuery.but(lengths=lengths)).assert_fused(wholly=False)
    (ours,), (stock,) = (
        session.run(["logits"], model.feeds(after(6500)))
        for session in (model.session("cpu"), model.stock)
    )
    np.testing.assert_allclose(ours, stock, atol=1e-4)


def _past_6400(d, measure="mask's width"):
    return CURVES["Relu"](d, MEASURES[measure](d), 80, 80)


def _capped(cap):
    return with_extra("scale", lambda d, x: d.op("Mul", d.op("Tanh", x), cap(d)))


def _with_sinks(height):
    def softmax(d, scores):
        shape = d.op("Concat", d.op("Shape", scores, end=3), [1], axis=0)
        logits = d.op("Concat", scores, d.op("Expand", height(d), shape), axis=-1)
        return d.op("Slice", d.op("Softmax", logits, axis=-1), [0], [-1], [3])

    return Decoder.but(softmax=softmax)


def _normed(epsilon):
    def rotate(d, x):
        mean = d.op("Add", d.op("ReduceMean", d.op("Mul", x, x), [-1]), epsilon(d))
        return Decoder.rotate(d, d.op("Div", x, d.op("Sqrt", mean)))

    return Decoder.but(rotate=rotate)


@pytest.mark.parametrize(
    ("spell", "fuses"), [(_capped, False), (_with_sinks, False), (_normed, True)]
)
def test_a_setting_that_changes_far_out(spell, fuses):
    changing = spell(lambda d: d.op("Add", d.op("Mul", _past_6400(d), 9.0), 1.0))
    rewritten(plain := spell(lambda d: 1.0)).assert_fused()
    assert_kept(changing, after(12800, 2), plain, fuses)


def test_heads_that_are_regrouped_far_out():
    def by_tiles(d, x):
        far = d.op("Unsqueeze", d.op("Min", d.op("Div", d.op("Div", d.total, 80), 80), 1), [0])
        times = d.op("Concat", [1], d.op("Add", 1, far), d.op("Sub", 2, far), [1, 1], axis=0)
        copies = d.op("Tile", d.op("Unsqueeze", x, [2]), times)
        return d.op("Reshape", copies, [0, d.heads, -1, d.size])

    assert_kept(Decoder.but(repeat=by_tiles), after(6500, 2), fuses=False)


@pytest.mark.parametrize("measure", ["mask's width", "past's shape"])
def test_a_gain_before_group_query_attention(measure):
    def attention(d, q, *others):
        return GroupQuery.attention(d, _times(d, q, lambda d: _past_6400(d, measure)), *others)

    model, step = Rewritten(GroupQuery.but(attention=attention)), after(12800, 2)
    model.assert_fused(wholly=False).check([*STEPS, step], ["cpu"], in_place=False)
    assert "Relu" in model.leftovers


def test_branches_that_differ_only_on_long_prompts():
    def scale(d, scores):
        return _times(d, Decoder.scale(d, scores), lambda d: CURVES["Div"](d, d.tokens, 8, 8))

    def unchanged(d, scores):
        return _times(d, Decoder.scale(d, scores), lambda d: 0.0)

    with_past = Decoder.but(scale=unchanged)
    model = Rewritten(Merged(with_past, without_past(with_past).but(scale=scale)))
    assert "branches differ" in model.reasons
    model.check([after(0, 130), after(5)], ["cpu"], in_place=False)


def test_a_slice_that_cuts_only_long_prompts_is_kept():
    class Cut(Decoder):
        def output(self, value, name, dtype, shape):
            if name == "logits":
                end = self.op("Sub", self.tokens, self.op("Div", self.tokens, 40))
                value = self.op("Slice", value, [0], self.op("Unsqueeze", end, [0]), [1])
                shape = [self.batch, "kept", shape[2]]
            super().output(value, name, dtype, shape)

    model = Rewritten(Cut).assert_fused(wholly=False)
    (logits,) = model.session("cpu").run(["logits"], model.feeds(after(0, 45)))
    assert logits.shape[1] == 44


def test_a_mask_that_large_scores_overcome_is_added():
    def sharp(fill):
        return Decoder.but(
            scale=lambda d, x: d.op("Mul", x, 60.0),
            mask=lambda d: d.op("Where", d.visible, 0.0, fill),
        )

    assert_kept(sharp(-1000.0), after(0, 30), sharp(LOWEST))


UNDERSTOOD = {
    "a scale from the head's size": Decoder.but(
        attend=lambda d, q, *kv: Decoder.attend(
            d, d.op("Div", q, d.op("Sqrt", _float(d, d.op("Div", d.axis(q, 3), 4)))), *kv
        )
    ),
    "positions from a table that counts": Decoder.but(
        positions=lambda d: d.op("Gather", np.arange(9000), Decoder.positions.func(d))
    ),
    "a Max that never binds": Decoder.but(past=lambda d: d.op("Max", Decoder.past.func(d), 0)),
    "sizes clamped to the mask's table": Decoder.but(
        causal=lambda d: _from_table(d, np.tri(60, dtype=bool)),
        total=lambda d: d.op("Min", Decoder.total.func(d), 60),
    ),
    "a switch on the last slot": _switched_frequencies(
        lambda d: d.op("Greater", d.op("ReduceMax", d.op("Add", d.queries, 1), keepdims=0), SWITCH)
    ),
    "a switch between doubled tables": _switched_doubled(None),
}


@pytest.mark.parametrize("name", UNDERSTOOD)
def test_what_is_shown_for_every_step_is_still_dropped(name):
    Rewritten(UNDERSTOOD[name]).assert_fused().check([*NEAR, after(57, 3)], ["cpu"], tolerance=1e-3)
