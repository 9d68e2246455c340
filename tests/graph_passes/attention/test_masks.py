"""A mask is taken for causal only if it is. Any other is kept, and added to the scores."""

import numpy as np
import pytest

from tests.support.passes.comparing import PADDED, Rewritten, after, padded, rewritten
from tests.support.passes.decoders import LOWEST, Decoder


def also(condition):
    """The causal mask, hiding as well the earlier keys for which `condition` fails."""

    def causal(d):
        shown = d.op("Or", condition(d), d.op("Equal", d.distance, 0))
        return d.op("And", d.op("LessOrEqual", d.keys, d.queries), shown)

    return Decoder.but(causal=causal)


def near(d):
    return d.op("Less", d.distance, 3)


def unless(condition):
    """A window of three keys, but only in the steps for which `condition` holds."""
    return also(lambda d: d.op("Or", d.op("Not", condition(d)), near(d)))


def _triangle(d):
    shape = d.op("Concat", *(d.op("Unsqueeze", n, [0]) for n in (d.tokens, d.total)), axis=0)
    future = d.op("Trilu", d.op("Expand", LOWEST, shape), d.op("Add", d.past, 1))
    return d.op("Where", d.real, future, LOWEST)


def _from_table(d, table):
    bounds = (d.op("Unsqueeze", n, [0]) for n in (d.past, d.total))
    rows = d.op("Slice", table, *bounds, [0])
    return d.op("Slice", rows, [0], d.op("Unsqueeze", d.total, [0]), [1])


def _two_terms(d, scores):
    scores = d.op("Where", d.causal, scores, -1e4)
    absent = d.op("Sub", 1.0, d.cast(d.op("Unsqueeze", d.padding, [1, 2]), "FLOAT"))
    return d.op("Add", scores, d.op("Mul", absent, -1e4))


def _unmask_blind_rows(d):
    visible = d.op("And", d.causal, d.real)
    seen = d.op("ReduceMax", d.cast(visible, "INT32"), [-1])
    return d.op("Or", visible, d.op("Equal", seen, np.int32(0)))


def _in_branch(d, condition, then, other):
    """An If that chooses between two boolean values, each computed inside its branch."""
    branches = {"then_branch": d.branch(then), "else_branch": d.branch(other)}
    return d.op("If", condition, **branches)


CAUSAL = {
    "where": Decoder,
    "trilu": Decoder.but(mask=_triangle),
    "table": Decoder.but(causal=lambda d: _from_table(d, np.tri(40, dtype=bool))),
    "two terms": Decoder.but(hide=_two_terms),
    "blind rows see all": Decoder.but(visible=_unmask_blind_rows),
    "width of the mask": Decoder.but(total=lambda d: d.axis(d.padding, 1)),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_spellings_of_the_causal_mask(name):
    Rewritten(CAUSAL[name]).assert_fused().check()


WINDOWS = {
    "short": (3, near),
    "long": (4096, lambda d: d.op("Greater", d.keys, d.op("Sub", d.queries, 4096))),
    "a sum": (6000, lambda d: d.op("Less", d.op("Sub", d.distance, 3000), 3000)),
    "scaled": (8192, lambda d: d.op("Less", d.op("Mul", d.cast(d.distance, "FLOAT"), 2**-13), 1.0)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_however_long(name):
    window, condition = WINDOWS[name]
    model = Rewritten(also(condition)).assert_fused()
    assert model.report.details[0].window == window
    model.check([*PADDED, after(window - 2, 4), after(2 * window)], tolerance=2e-3)


def _pads(d):
    pads = d.op("ReduceSum", d.op("Sub", 1, d.padding), [1])
    return d.op("Unsqueeze", pads, [1, 2])


def _holed_table(d):
    table = np.tri(40, dtype=bool)
    table[33, 2:20] = False
    return _from_table(d, table)


def _block(d, slots, size):
    return d.op("Div", slots, size)


# Each with a step on which it differs from the causal mask.
NEAR_MISSES = {
    "chunks": (
        also(lambda d: d.op("Equal", _block(d, d.keys, 8192), _block(d, d.queries, 8192))),
        after(8190, 5),
    ),
    "a window of whole blocks": (
        also(
            lambda d: d.op(
                "Less", d.op("Sub", _block(d, d.queries, 2048), _block(d, d.keys, 2048)), 3
            )
        ),
        after(6150),
    ),
    "a window that is divided": (
        also(lambda d: d.op("Less", d.op("Div", d.distance, 64), 100)),
        after(9000),
    ),
    "a window and the first keys": (
        also(lambda d: d.op("Or", d.op("Less", d.distance, 2000), d.op("Less", d.keys, 2))),
        after(4000),
    ),
    "every other key": (also(lambda d: d.op("Equal", d.op("Mod", d.distance, 2), 0)), after(7)),
    "only long caches": (unless(lambda d: d.op("Greater", d.total, 3000)), after(3100)),
    "only one length": (unless(lambda d: d.op("Equal", d.total, 777)), after(776)),
    "only a range of lengths": (
        unless(lambda d: d.op("And", d.op("Greater", d.past, 99), d.op("Less", d.past, 103))),
        after(101),
    ),
    "only once in a period": (
        unless(lambda d: d.op("Equal", d.op("Mod", d.past, 300), 200)),
        after(500),
    ),
    "only long prompts": (unless(lambda d: d.op("Greater", d.tokens, 700)), after(0, 710)),
    "only one count of tokens": (unless(lambda d: d.op("Equal", d.tokens, 16)), after(2, 16)),
    "only long steps on long caches": (
        unless(lambda d: d.op("And", d.op("Greater", d.tokens, 20), d.op("Greater", d.past, 50))),
        after(60, 25),
    ),
    "only a large product": (
        unless(lambda d: d.op("Greater", d.op("Mul", d.tokens, d.total), 5000)),
        after(90, 50),
    ),
    "only large batches": (
        unless(lambda d: d.op("Greater", d.axis(d.ids, 0), 8)),
        after(6, batch=9),
    ),
    "only without padding": (
        unless(lambda d: d.op("Equal", d.op("ReduceMin", d.padding), 1)),
        after(6),
    ),
    "only much padding": (
        unless(lambda d: d.op("Greater", _pads(d), 1000)),
        padded(1, "0" * 1001 + "1" * 9),
    ),
    "only one count of padding": (
        unless(lambda d: d.op("Equal", _pads(d), 13)),
        padded(1, "0" * 13 + "1" * 9),
    ),
    "padding only on the left": (
        Decoder.but(
            real=lambda d: d.cast(d.op("Unsqueeze", d.op("CumSum", d.padding, 1), [1, 2]), "BOOL")
        ),
        padded(1, "0110011"),
    ),
    "a window of real tokens": (
        also(
            lambda d: d.op(
                "Less",
                d.op(
                    "Sub",
                    d.op("Unsqueeze", d.positions, [1, 3]),
                    d.op("Unsqueeze", d.op("CumSum", d.padding, 1), [1, 2]),
                ),
                30,
            )
        ),
        padded(1, "1" * 20 + "0" * 20 + "1" * 20),
    ),
    "a table with a hole": (Decoder.but(causal=_holed_table), after(33)),
    "a window inside an If": (
        also(
            lambda d: _in_branch(
                d,
                d.op("Greater", d.op("Size", d.distance), 0),
                lambda: d.op("Or", d.op("Less", d.distance, 2000), d.op("Less", d.keys, 2)),
                lambda: d.op("Less", d.distance, 1),
            )
        ),
        after(4000),
    ),
    "a prefix that sees itself": (
        Decoder.but(
            causal=lambda d: d.op(
                "Or", d.op("LessOrEqual", d.keys, d.queries), d.op("Less", d.keys, 3)
            )
        ),
        after(0, 5),
    ),
    "one key ahead": (
        Decoder.but(causal=lambda d: d.op("GreaterOrEqual", d.distance, -1)),
        after(2, 5),
    ),
    "a weak mask": (Decoder.but(mask=lambda d: d.op("Where", d.visible, 0.0, -3.0)), after(0, 5)),
    "not the token itself": (
        Decoder.but(causal=lambda d: d.op("Greater", d.distance, 0)),
        after(0, 5),
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_mask_that_is_nearly_causal_is_honoured(name):
    decoder, step = NEAR_MISSES[name]
    model, plain = Rewritten(decoder).assert_fused(wholly=False), rewritten(Decoder)
    (ours,), (causal,) = (m.stock.run(["logits"], m.feeds(step)) for m in (model, plain))
    assert np.abs(ours - causal).max() > 1e-2
    model.check([*PADDED, step], tolerance=2e-3)


def test_a_mask_that_is_cut_to_the_keys_beside_a_table():
    """As in GPT-Neo: past the table, the second layer has no shapes."""

    def hide(d, scores):
        mask = d.op("Slice", d.mask, [0], d.op("Shape", scores, start=3), [3])
        table = _from_table(d, np.tri(40, dtype=bool))
        return d.op("Add", d.op("Where", table, scores, LOWEST), mask)

    Rewritten(Decoder.but(layers=2, hide=hide)).assert_fused().check()


def test_a_mask_of_plus_infinity_is_declined():
    decoder = Decoder.but(mask=lambda d: d.op("Where", d.visible, 0.0, np.inf))
    Rewritten(decoder).assert_declined("Where", "infinity")


def test_a_mask_that_hides_only_padding():
    model = Rewritten(Decoder.but(visible=lambda d: d.real)).assert_fused().check()
    (attention,) = (node for node in model.graph if node.op_type == "Attention")
    assert attention.attributes["causal"].value == 0


def test_a_model_that_ignores_its_padding_still_does():
    def visible(d):
        return d.op(
            "And", d.causal, d.op("GreaterOrEqual", d.op("Unsqueeze", d.padding, [1, 2]), 0)
        )

    Rewritten(Decoder.but(visible=visible)).assert_fused().check()


def _alibi(d, scores):
    slopes = np.float32(0.5) ** np.arange(d.heads, dtype=np.float32)[:, None, None]
    return d.op(
        "Add", d.op("Sub", scores, d.op("Mul", d.cast(d.distance, "FLOAT"), slopes)), d.mask
    )


def test_a_bias_for_each_head(backend):
    Rewritten(Decoder.but(hide=_alibi)).assert_fused(wholly=False).check(backends=[backend])


def test_a_mask_that_the_caller_makes():
    def mask(d):
        return d.input("bias", "fp32", ["batch", 1, "tokens", "total"])

    Rewritten(Decoder.but(mask=mask)).assert_fused(wholly=False).check(in_place=False)


@pytest.mark.parametrize("fill", [-1e4, float(LOWEST)])
def test_a_real_token_that_sees_nothing(fill):
    def hide(d, scores):
        return d.op("Where", d.op("And", d.op("Greater", d.distance, 0), d.real), scores, fill)

    Rewritten(Decoder.but(hide=hide)).check()
