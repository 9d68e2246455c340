"""Project, Embed and Norm for each format and instruction set, against float64."""

import numpy as np
import pytest

from kvfuse.format.ops import EMBED, NORM, PROJECT
from tests.support.cpu.dense import OneNode, SeededWeight
from tests.support.graphs import TYPES, assert_close, typed

# The rows, the width, the type of the numbers or scales, and the codes.
WEIGHTS = [
    (37, 96, "fp32"),
    (115, 416, "fp16"),  # several tasks, and two panels deep
    (16, 64, "bf16"),
    (9, 1043, "bf16"),  # no multiple of a vector
    (1, 3, "fp32"),
    (43, 576, "bf16", "int", 4, 32, "codes"),  # a row ends inside a vector
    (21, 160, "fp16", "int", 4, 32, "codes"),  # rows of zero points are padded
    (19, 1100, "fp32", "int", 4, 16),
    (9, 160, "bf16", "int", 4, 16, "codes"),
    (9, 144, "fp16", "int", 4, 16, "codes"),
    (26, 288, "fp32", "int", 4, 32, "codes"),
    (50, 896, "fp16", "int", 4, 128, "codes"),
    (18, 328, "fp16", "int", 4, 256, "floats"),
    (11, 24, "fp32", "int", 4, 16, "codes"),  # shorter than a vector
    (27, 576, "bf16", "int", 8, 64),
    (10, 280, "fp16", "int", 8, 16, "codes"),
    (17, 200, "fp32", "int", 8, 128, "floats"),
    (13, 256, "bf16", "fp8", 8, 128),
    (12, 70, "fp32", "fp8", 8, 20),
    (20, 150, "fp16", "fp8", 8, 32),
    (14, 200, "fp32", "mxfp4", 4, 32),
]
TOKENS = [1, 2, 4, 7, 9, 70]
ROUNDING = {"fp32": 5e-5, "fp16": 6e-4, "bf16": 4e-3}
EACH_WEIGHT = pytest.mark.parametrize("form", WEIGHTS, ids=lambda form: "-".join(map(str, form)))


def normed(x, gain, shift, kind):
    x = x.astype(float)
    if kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(0.01)) * gain.astype(float)
    return y if shift is None else y + shift.astype(float)


def multiplier(weight, back_end, **settings):
    rows, width = weight.numbers.shape
    operands = [np.zeros((1, width), np.float32), *weight.parts]
    node = OneNode(PROJECT, operands, [np.float32], back_end, **weight.settings, **settings)
    return lambda x: node.run([x, *weight.parts], (len(x), rows))[0]


def tokens_for(weight, count):
    size = count, weight.numbers.shape[1]
    return np.random.default_rng(count).normal(0.3, 1, size).astype(np.float32)


def check_products(weight, multiply, error):
    """`error` is the root mean square that is allowed, over the results'."""
    xs = [tokens_for(weight, count) for count in TOKENS]
    typical = np.sqrt(np.mean((xs[-1] @ weight.numbers.T) ** 2))
    for x in xs:
        assert np.sqrt(np.mean((multiply(x) - x @ weight.numbers.T) ** 2)) < error * typical


@EACH_WEIGHT
def test_products(dense_back_end, form):
    weight = SeededWeight(*form)
    is_rounded = "int" in form and "fp32" not in form
    check_products(weight, multiplier(weight, dense_back_end), 3e-5 if is_rounded else 3e-6)


@pytest.mark.parametrize(
    "form", [form for form in WEIGHTS if {"int", "fp32"} <= set(form)], ids=str
)
def test_products_that_may_round_their_input_keep_16_bits(kernels, form):
    weight = SeededWeight(*form)
    check_products(weight, multiplier(weight, kernels, accuracy_level=4), 3e-5)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_and_inputs_do_not_overflow(kernels, bits, level):
    weight = SeededWeight(3, 256, "fp32", "int", bits, 256, "codes")
    for part, value in zip(weight.parts, (255, 1, 0), strict=True):
        part[...] = value
    multiply = multiplier(weight, kernels, accuracy_level=level)
    for count, value in ((1, 3), (2, -3), (20, 3), (20, -3)):
        found = multiply(np.full((count, 256), value, np.float32))
        np.testing.assert_allclose(found, 256 * value * (2**bits - 1), 1e-6)


@EACH_WEIGHT
def test_embeddings_are_exact(dense_back_end, form):
    weight = SeededWeight(*form)
    rows, width = weight.numbers.shape
    operands = [np.arange(-rows - 2, rows - 2).reshape(2, rows), *weight.parts]
    if dense_back_end == "plain" and form[-1] == "floats":
        pytest.skip("GatherBlockQuantized takes no float zero points")
    node = OneNode(EMBED, operands, [np.float32], dense_back_end, **weight.settings, offset=2)
    (found,) = node.run(operands, (2, rows, width))
    np.testing.assert_allclose(found, np.stack([weight.numbers] * 2), 2e-7)


@pytest.mark.parametrize(("dtype", "kind"), [("fp32", "layer"), ("fp16", "rms"), ("bf16", "layer")])
def test_norm_bias_and_three_outputs(dense_back_end, dtype, kind):
    weight, widths = SeededWeight(131, 72, "fp16"), (50, 17, 64)
    random = np.random.default_rng(0)
    bias, gain, shift = (
        typed(random.normal(1, 0.3, size), each)
        for size, each in ((131, "bf16"), (72, "fp32"), (72, "fp16"))
    )
    rest = [*weight.parts, None, None, bias, gain, shift if kind == "layer" else None]
    settings = {"norm": kind, "epsilon": 0.01}
    types, x = [TYPES[dtype].numpy()], typed(tokens_for(weight, 1), dtype)
    norm = OneNode(NORM, [x, *rest[-2:]], types, dense_back_end, **settings)
    settings |= weight.settings
    node = OneNode(PROJECT, [x, *rest], types * 3, dense_back_end, widths=widths, **settings)
    for count in (1, 3, 20):
        x = typed(tokens_for(weight, count), dtype)[None]
        expected = normed(x, *rest[-2:], kind)
        assert_close(*norm.run([x, *rest[-2:]], x.shape), expected, ROUNDING[dtype])
        parts = node.run([x, *rest], *((1, count, width) for width in widths))
        expected = expected @ weight.numbers.T + bias.astype(float)
        assert_close(np.concatenate(parts, -1), expected, ROUNDING[dtype])


@pytest.mark.parametrize("form", [(300, 512, "bf16"), (600, 512, "fp16", "int", 4, 32, "codes")])
def test_threads_do_not_change_a_product(form):
    weight = SeededWeight(*form)
    one, three = (multiplier(weight, "best", threads=n, accuracy_level=4) for n in (1, 3))
    for count in (1, 5, 200):
        x = tokens_for(weight, count)
        found = one(x)
        np.testing.assert_array_equal(three(x), found)
        assert_close(found, x @ weight.numbers.T, ROUNDING["fp32"])


def test_more_than_one_round_of_tokens():
    weight = SeededWeight(3, 8192, "fp16")
    x = tokens_for(weight, 601)
    np.testing.assert_allclose(multiplier(weight, "best")(x), x @ weight.numbers.T, 0, 5e-5)


@pytest.mark.parametrize("count", [1, 20])
def test_an_outlier_costs_other_channels_no_precision(kernels, count):
    """Trained models have channels that are thousands of times larger than the rest."""
    weight = SeededWeight(16, 512, "fp32", "int", 4, 32)
    weight.parts[1][:, 3] = weight.numbers[:, 96:128] = 0
    x = tokens_for(weight, count)
    x[:, 100] = 1e6
    assert_close(
        multiplier(weight, kernels, accuracy_level=4)(x), x @ weight.numbers.T, ROUNDING["fp32"]
    )


@pytest.mark.parametrize("form", [WEIGHTS[1], WEIGHTS[5], WEIGHTS[14]], ids=str)
@pytest.mark.parametrize("level", [0, 4])
def test_a_token_of_any_size_keeps_to_itself(kernels, form, level):
    weight = SeededWeight(*form)
    multiply = multiplier(weight, kernels, accuracy_level=level)
    for count in (6, 20):
        x = tokens_for(weight, count)
        x[0, 5], x[1, -1] = np.nan, np.inf
        x[2:5] *= np.float32([[0], [1e-25], [1e30]])
        found = multiply(x)
        assert not np.isfinite(found[:2]).any()
        assert_close(found[2:], x[2:] @ weight.numbers.T, ROUNDING["fp32"])


@pytest.mark.parametrize(
    "form", [(9, 70, "fp32", "int", 2, 16, "codes"), (9, 70, "fp32", "int", 4, 6)]
)
def test_unusual_blocks(kernels, form):
    weight = SeededWeight(*form)
    x = tokens_for(weight, 2)
    operands = [x, *weight.parts]
    node = OneNode(PROJECT, operands, [np.float32], kernels, **weight.settings)
    assert_close(*node.run(operands, (2, 9)), x @ weight.numbers.T, ROUNDING["fp32"])


@pytest.mark.parametrize(
    ("index", "message"),
    [(0, "x has shape"), (1, "weight has shape"), (2, "scales has"), (3, "zero_points has")],
)
def test_a_misshapen_operand_is_named(index, message):
    weight = SeededWeight(8, 128, "fp32", "int", 4, 32, "codes")
    operands = [tokens_for(weight, 1), *weight.parts]
    node = OneNode(PROJECT, operands, [np.float32], "best", **weight.settings)
    operands[index] = operands[index][:, :-1]
    with pytest.raises(Exception, match=message):
        node.run(operands, (1, 8))


@pytest.mark.parametrize("token", [8, -9, 2**63 - 1])
def test_a_token_outside_the_table_is_named(token):
    weight = SeededWeight(8, 16, "fp16")
    operands = [np.array([0, token]), *weight.parts]
    node = OneNode(EMBED, operands, [np.float32], "best", **weight.settings)
    with pytest.raises(Exception, match=f"token id {token} at index 1 .* vocabulary of 8"):
        node.run(operands, (2, 16))
