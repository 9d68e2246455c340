"""Quantised weights stay near the original under stock ONNX Runtime, and say how near."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from fixtures.exports import SMOLLM2, checkpoint, export
from kvfuse.format import files, ops
from kvfuse.format.weights import Weight
from kvfuse.rewriting.lossy import weight_rounding as rounding
from kvfuse.tools.perplexity import perplexity
from tests.support.api import stock
from tests.support.graphs import open_session

from .test_lossy import ALICE, first_step

IDS = np.random.default_rng(1).integers(96, size=(1, 24))
# Of a normal weight. Fitted codes give up some of this, for their product's sake.
MOST_ERROR = {"int4": 0.12, "int8": 0.007, "fp8": 0.028}
GAIN = 7  # by which the tiny model's sharp attention multiplies it


@pytest.fixture(scope="module", params=MOST_ERROR)
def quantised(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "model.onnx"
    return request.param, path, kvfuse.rewrite(export("optimum"), path, quantize=request.param)


def distance(rounded, exact):
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def weights_of(path):
    model = files.load(path)
    files.open_external_data(path, model)
    return [Weight.of(n) for n in model.graph if ops.PROJECT.matches(n) or ops.EMBED.matches(n)]


def test_every_back_end_gives_nearly_the_originals_logits(quantised, backend):
    kind, path, _ = quantised
    exact = stock.logits_of(IDS[0].tolist())
    rounded = first_step(open_session(path, backend), IDS)
    assert 1e-4 < distance(rounded, exact) < GAIN * MOST_ERROR[kind]


def test_every_matrix_has_codes_and_the_ends_have_8_bits(quantised, rewritten):
    kind, path, report = quantised
    originals = weights_of(rewritten() / "model.onnx")
    for weight, original in zip(weights_of(path), originals, strict=True):
        assert distance(weight.numpy(), original.numpy()) < MOST_ERROR[kind]
    first, *inner, last = ((weight.format, weight.bits) for weight in weights_of(path))
    assert first == last == ("int", 8)
    assert set(inner) == {("fp8" if kind == "fp8" else "int", int(kind[-1]))}
    assert report.quantised.bytes_after < 0.3 * report.quantised.bytes_before
    assert 0 < report.damage.kl_divergence < 0.5


def test_the_codes_are_the_same_each_time(quantised, tmp_path):
    kind, path, report = quantised
    again = kvfuse.rewrite(export("optimum"), tmp_path / "again.onnx", quantize=kind)
    assert again.damage == report.damage
    for one, other in zip(weights_of(path), weights_of(tmp_path / "again.onnx"), strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_with_16_bit_numbers_and_an_fp8_cache(tmp_path, backend):
    path = tmp_path / "model.onnx"
    kvfuse.rewrite(export("optimum"), path, "fp16", "fp8", quantize="int8")
    exact = stock.logits_of(IDS[0].tolist())
    rounded = first_step(open_session(path, backend), IDS)
    assert distance(rounded, exact) < GAIN * MOST_ERROR["fp8"]


@pytest.mark.parametrize(
    ("exporter", "settings", "message"),
    [
        ("optimum", {"quantize": "int3"}, "one of int4, int8, fp8"),
        ("optimum", {"quantize": "int4", "max_kl": 0}, "too much.*Use --quantize int8"),
        ("genai-int4", {"quantize": "int8"}, "quantised already"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, exporter, settings, message):
    with pytest.raises(kvfuse.Error, match=message):
        kvfuse.rewrite(export(exporter), tmp_path / "out", **settings)
    assert not list(tmp_path.iterdir())


def test_a_trained_model_in_int4_keeps_its_perplexity(tmp_path):
    figures = []
    for quantize in (None, "int4"):
        kvfuse.build(checkpoint(SMOLLM2), tmp_path / str(quantize), quantize=quantize)
        figures.append(perplexity(tmp_path / str(quantize), ALICE, "cpu", tokens=1024).perplexity)
    assert figures[0] == pytest.approx(19.57, 0.01)  # as transformers has it in float32
    assert figures[1] < 1.15 * figures[0]
    assert sum(file.stat().st_size for file in (tmp_path / "int4").iterdir()) < 105e6


def test_fitted_codes_keep_a_product_closer_than_the_nearest_do():
    random, width = np.random.default_rng(0), 992  # two groups, the second not full
    weight = random.standard_normal((40, width), np.float32)
    mixing = random.standard_normal((64, width), np.float32)
    seen, unseen = (
        np.float32(random.normal(size=(512, 64)) @ mixing + random.normal(size=(512, width)))
        for _ in range(2)
    )
    blocks = weight.reshape(40, -1, 32)
    parts = rounding.Int4Rounding(rounding.input_products(seen))(blocks, ir.DataType.BFLOAT16)
    parts[1] = parts[1].astype(ml_dtypes.bfloat16)
    fitted = Weight.from_parts([ir.tensor(part) for part in parts], width, 4, 32).numpy()

    low, step = blocks.min(2, keepdims=True), np.ptp(blocks, 2, keepdims=True) / 15
    nearest = (np.rint((blocks - low) / step) * step + low).reshape(40, -1)
    errors = [np.linalg.norm(unseen @ (each - weight).T) for each in (fitted, nearest)]
    assert errors[0] < 0.6 * errors[1]
