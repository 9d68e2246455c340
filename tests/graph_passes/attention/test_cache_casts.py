"""Caches of another type than the layers, with a Cast on each side."""

from functools import partial, partialmethod

import numpy as np
import onnx_ir as ir
import pytest

import kvfuse
from fixtures.exports import export
from fixtures.seeded import write_llama
from tests.support.graphs import TYPES, assert_close, open_session
from tests.support.passes.decoders import Decoder
from tests.support.passes.in_place import Fused, adder, edited, saved_by_ort, to_float16

from .test_group_query import GroupQuery
from .test_merged import TWO_LAYERS, Merged, without_past

pytestmark = pytest.mark.filterwarnings("ignore:the float32 number")

FP16, BF16 = 1e-2, 8e-2


def _converted(exporter, folder, source="tiny", **settings):
    return to_float16(export(exporter, source) / "model.onnx", folder / "model.onnx", **settings)


@pytest.mark.parametrize("exporter", ["genai-fp32", "optimum", "dynamo18", "dynamo23"])
def test_orts_converter_on_real_exports(exporter, tmp_path):
    model = Fused(_converted(exporter, tmp_path)).check(tolerance=FP16)
    assert (model.leftovers, model.report.declined) == (set(), [])
    assert {layer.cache_type for layer in model.report.details} == {"float"}
    result = kvfuse.verify(tmp_path / "model.onnx", model.path, "cpu")
    assert result.passed, str(result)


@pytest.mark.parametrize("exporter", ["genai-fp32", "optimum"])
def test_orts_converter_on_a_gpu(exporter, gpu, tmp_path):
    assert not Fused(_converted(exporter, tmp_path)).check(gpu, FP16).leftovers


@pytest.mark.parametrize(
    ("exporter", "op_type"),
    [("genai-fp32", "GroupQueryAttention"), ("optimum", "Softmax"), ("dynamo23", "Attention")],
)
def test_an_op_that_the_converter_leaves_in_float32(exporter, op_type, tmp_path):
    model = Fused(_converted(exporter, tmp_path, op_block_list=[op_type])).check(tolerance=FP16)
    assert model.leftovers == set()


@pytest.mark.parametrize("exporter", ["optimum", "dynamo18"])
def test_a_converted_model_that_ort_has_saved(exporter, tmp_path):
    """It casts around each op that has no fp16 kernel, and spells Softmax out."""
    model = Fused(saved_by_ort(_converted(exporter, tmp_path), tmp_path / "saved.onnx"))
    assert not model.check(tolerance=FP16).leftovers & {"Exp", "Softmax", "IsNaN"}


def _with_caches_in(dtype, graph):
    op = adder(graph)
    for past in [value for value in graph.inputs if value.name.startswith("past")]:
        uses, inner = list(past.uses()), op("Cast", past, to=past.dtype)
        for node, index in uses:
            node.replace_input_with(index, inner)
        inner.name, past.type = f"inner_{past.name}", ir.TensorType(dtype)
    for index, inner in enumerate(graph.outputs):
        if (name := inner.name).startswith("present"):
            inner.name, outer = f"inner_{name}", op("Cast", inner, to=dtype)
            outer.name, outer.dtype, outer.shape = name, dtype, inner.shape
            graph.outputs[index] = outer


def _mix(folder, layers, caches):
    source = write_llama(folder / "plain", "tiny", layers)
    path = edited(source, folder / "model.onnx", partial(_with_caches_in, TYPES[caches]))
    return Fused(path, write_llama(folder / "reference", "tiny"))


@pytest.mark.parametrize(
    ("layers", "caches"),
    [("fp32", "fp16"), ("fp32", "bf16"), ("bf16", "fp32"), ("bf16", "fp16"), ("fp16", "bf16")],
)
def test_every_mix_of_types(layers, caches, tmp_path):
    tolerance = BF16 if "bf16" in (layers, caches) else FP16
    assert _mix(tmp_path, layers, caches).check(tolerance=tolerance).leftovers == set()


@pytest.mark.parametrize(("layers", "caches"), [("bf16", "fp32"), ("fp16", "bf16")])
def test_mixes_on_a_gpu(layers, caches, gpu, tmp_path):
    _mix(tmp_path, layers, caches).check(gpu, BF16)


class StoresRounded(Decoder):
    """Casts the new tokens, and not the past, as a trace of such a model does."""

    def cache_input(self, name):
        return self.input(name, "fp16", [self.batch, self.kv_heads, self.past_length, self.size])

    def output(self, value, name, dtype, shape):
        super().output(value, name, "fp16" if name.startswith("present") else dtype, shape)

    def append(self, past, new):
        return super().append(past, self.cast(new, "FLOAT16"))

    def repeat(self, x):
        return super().repeat(self.cast(x, "FLOAT"))


def test_a_concat_in_the_caches_type(tmp_path):
    model = Fused(StoresRounded().save(tmp_path / "model.onnx"))
    assert model.check(tolerance=FP16).leftovers == set()


@pytest.mark.parametrize("caches", ["fp16", "bf16"])
def test_a_concat_in_the_layers_type(caches, tmp_path):
    source = Decoder().save(tmp_path / "plain.onnx")
    path = edited(source, tmp_path / "model.onnx", partial(_with_caches_in, TYPES[caches]))
    assert Fused(path, source).check(tolerance=BF16).leftovers == set()


def _merged(folder, *decoders):
    Merged(*decoders).save(folder / "plain.onnx")
    return edited(
        folder / "plain.onnx", folder / "model.onnx", partial(_with_caches_in, TYPES["fp16"])
    )


def test_a_merged_decoder(tmp_path):
    assert Fused(_merged(tmp_path, TWO_LAYERS)).check(tolerance=FP16).leftovers == set()


def _assert_runs_as_before(source, fused):
    stock, random = open_session(source, "bodies"), np.random.default_rng(0)
    known = {
        "input_ids": np.array([[3, 4]]),
        "attention_mask": np.ones((1, 7), np.int64),
        "position_ids": np.array([[5, 6]]),
        "use_cache_branch": np.array([True]),
    }
    feeds = {
        value.name: known.get(value.name, random.normal(size=(1, 2, 5, 16)).astype(np.float16))
        for value in stock.get_inputs()
    }
    results = open_session(fused, "cpu").run(None, feeds)
    for found, expected in zip(results, stock.run(None, feeds), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, FP16)


def test_a_merged_decoder_that_keeps_its_choice_keeps_its_casts(tmp_path):
    source = _merged(tmp_path, TWO_LAYERS, without_past(TWO_LAYERS).but(scale=lambda d, x: x))
    assert kvfuse.rewrite(source, tmp_path / "fused.onnx").fused_layers == 2
    _assert_runs_as_before(source, tmp_path / "fused.onnx")


def _squared_from_layer(d, first, scores):
    weights = Decoder.softmax(d, scores)
    return d.op("Mul", weights, weights) if len(d.graph.outputs) >= 2 * first else weights


def _with_fp16_caches(decoder, folder):
    edit = partial(_with_caches_in, TYPES["fp16"])
    return edited(decoder().save(folder / "plain.onnx"), folder / "model.onnx", edit)


@pytest.mark.parametrize("fused", [0, 1])
def test_a_layer_that_is_left_keeps_its_casts(fused, tmp_path):
    decoder = TWO_LAYERS.but(softmax=partialmethod(_squared_from_layer, fused))
    source = _with_fp16_caches(decoder, tmp_path)
    assert kvfuse.rewrite(source, tmp_path / "fused.onnx").fused_layers == fused
    _assert_runs_as_before(source, tmp_path / "fused.onnx")


def test_another_reader_of_a_fused_cache_gets_it_in_the_layers_type(tmp_path):
    def attention(d, *operands):
        y, keys, values = GroupQuery.attention(d, *operands)
        return d.op("Add", y, d.op("ReduceMax", keys, keepdims=0)), keys, values

    source = _with_fp16_caches(GroupQuery.but(attention=attention), tmp_path)
    assert kvfuse.rewrite(source, tmp_path / "fused.onnx").fused_layers == 1
    _assert_runs_as_before(source, tmp_path / "fused.onnx")


def test_keys_that_alone_are_rotated_in_16_bits(tmp_path):
    """As ORT saves genai's fp16 export for the CPU, where it has widened the other ops."""

    class Mixed(Decoder):
        def cache_input(self, name):
            return self.input(name, "fp16", [self.batch, self.kv_heads, "past", self.size])

        def output(self, value, name, dtype, shape):
            super().output(value, name, dtype if name == "logits" else "fp16", shape)

        def rotate_key(self, x):
            tables = (self.cast(table, "FLOAT16") for table in self.tables())
            x = self.cast(x, "FLOAT16")
            return self.op("com.microsoft:RotaryEmbedding", x, self.positions, *tables)

        def rotate(self, x):
            return self.op("com.microsoft:RotaryEmbedding", x, self.positions, *self.tables())

        def append(self, past, new):
            return super().append(past, self.cast(new, "FLOAT16"))

        def repeat(self, x):
            return self.cast(super().repeat(x), "FLOAT")

    Fused(Mixed().save(tmp_path / "model.onnx")).check(tolerance=FP16)


def test_rounded_angles_are_right_far_out(tmp_path):
    """In fp16, position 3001 is 3000, and its angles are off by a radian."""
    model = Fused(_converted("optimum", tmp_path))
    twin = open_session(_converted("dynamo18", tmp_path), "bodies")  # stock ORT widens this one
    feeds = {v.name: np.zeros((1, v.shape[1], 0, v.shape[3]), "f") for v in twin.get_inputs()[3:]}
    ids = np.arange(8)[None]
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids + 3001}
    (found,), (expected,) = (
        s.run(["logits"], feeds) for s in (open_session(model.path, "cpu"), twin)
    )
    assert_close(found, expected, FP16)


def test_a_rounded_alibi_bias_is_right_far_out(tmp_path):
    """In fp16, a slope times position 8000 is a multiple of 1."""
    model = Fused(_converted("optimum", tmp_path, "bloom"))
    exact = open_session(export("optimum", "bloom") / "model.onnx", "bodies")
    feeds = {"input_ids": np.arange(4)[None], "attention_mask": np.ones((1, 8004), np.int64)}
    for past in (value for value in exact.get_inputs() if value.name not in feeds):
        shape = 1, past.shape[1], 8000, past.shape[3]
        feeds[past.name] = np.random.default_rng(len(feeds)).standard_normal(shape, "f")
    (found,), (expected,) = (
        s.run(["logits"], feeds) for s in (open_session(model.path, "cpu"), exact)
    )
    assert_close(found, expected, FP16)


def test_rounding_that_a_float32_model_asks_for_stays(tmp_path):
    def angles(d):
        return d.cast(d.cast(Decoder.angles.func(d), "BFLOAT16"), "FLOAT")

    model = Fused(Decoder.but(angles=angles)().save(tmp_path / "model.onnx"))
    assert "Cos" in model.check().leftovers
