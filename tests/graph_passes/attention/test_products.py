"""Layers fuse, and run in place, behind every spelling of the weights' products."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime import quantization
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import kvfuse
from fixtures.exports import export
from fixtures.seeded import write_llama
from tests.support.passes.decoders import Decoder
from tests.support.passes.in_place import Fused, adder, edited, saved_by_ort

LEVELS = ort.GraphOptimizationLevel
ONE_PROMPT = ((9,),)  # for models whose scales depend on the step's tokens


def _weighted(graph):
    products = (node for node in graph if node.op_type == "MatMul")
    return [node for node in products if node.inputs[1].const_value is not None]


def _respelled(folder, spell, source=None):
    """`spell(op, x, weight, graph)` takes the place of each product with a constant."""

    def edit(graph):
        for node in _weighted(graph):
            x, weight = node.inputs
            y, old = spell(adder(graph), x, weight.const_value.numpy(), graph), node.outputs[0]
            if old.is_graph_output():
                y.name, y.type, y.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(y, replace_graph_outputs=True)
            graph.remove(node, safe=True)

    source = source or Decoder.but(layers=2)().save(folder / "plain.onnx")
    return edited(source, folder / "model.onnx", edit)


def _codes(weight, axis=None):
    scale = np.abs(weight).max(axis) / 127
    return np.round(weight / scale).astype(np.int8), scale


def _quantised(op, x):
    scale, zero = np.float32(0.06), np.uint8(128)
    return op("QuantizeLinear", x, scale, zero), scale, zero


def _flat(product):
    def spell(op, x, weight, _):
        shape = op("Concat", op("Shape", x, end=2), [weight.shape[1]], axis=0)
        return op("Reshape", product(op, op("Reshape", x, [-1, len(weight)]), weight), shape)

    return spell


def _integer(op, x, weight, _):
    (rows, step, zero), (codes, scale) = _quantised(op, x), _codes(weight)
    return op("Mul", op("Cast", op("MatMulInteger", rows, codes, zero), to=1), step * scale)


def _integer_to_float(op, x, weight, _):
    (rows, step, zero), (codes, scale) = _quantised(op, x), _codes(weight)
    return op("com.microsoft:MatMulIntegerToFloat", rows, codes, step, scale, zero)


def _linear(op, x, weight, _):
    result = np.float32(0.1), np.uint8(128)
    y = op("QLinearMatMul", *_quantised(op, x), *_codes(weight), np.int8(0), *result)
    return op("com.microsoft:DequantizeLinear", y, *result)


def _quantised_gemm(op, x, weight):
    return op("com.microsoft:QGemm", *_quantised(op, x), *_codes(weight.T), np.int8(0), transB=1)


AS_PROJECT = {
    "Einsum": lambda op, x, w, _: op("Einsum", x, w, equation="bsk,kn->bsn"),
    "Einsum, turned": lambda op, x, w, _: op("Einsum", w.T, x, equation="nk, ...k -> ...n"),
    "FusedMatMul": lambda op, x, w, _: op("com.microsoft:FusedMatMul", x, w.T, transB=1),
    "Gemm": _flat(lambda op, x, w: op("Gemm", x, w.T, transB=1)),
    "a scale for all": lambda op, x, w, _: op("MatMul", x, op("DequantizeLinear", *_codes(w))),
    "a scale an output": lambda op, x, w, _: op(
        "MatMul", x, op("DequantizeLinear", *_codes(w, 0), np.full(w.shape[1], 3, np.int8))
    ),
}
LEFT = {
    "a scaled Gemm": _flat(lambda op, x, w: op("Gemm", x, 2 * w, alpha=0.5)),
    "FusedGemm": _flat(lambda op, x, w: op("com.microsoft:FusedGemm", x, w, activation="Tanh")),
    "TransposeMatMul": lambda op, x, w, _: op("com.microsoft:TransposeMatMul", x, w.T, transB=1),
    "Einsum of three": lambda op, x, w, _: op("Einsum", x, w, w[0], equation="bsk,kn,n->bsn"),
    "a scale an input": lambda op, x, w, _: op(
        "MatMul", x, op("DequantizeLinear", _codes(w)[0], np.abs(w[:, 0]) / 64, axis=0)
    ),
}
OF_INTEGERS = {
    "MatMulInteger": _integer,
    "MatMulIntegerToFloat": _integer_to_float,
    "QLinearMatMul": _linear,
    "QGemm": _flat(_quantised_gemm),
    "DynamicQuantizeMatMul": lambda op, x, w, _: op(
        "com.microsoft:DynamicQuantizeMatMul", x, *_codes(w, 0)
    ),
}


def _unoptimised(path):
    """Stock ORT would round the activations of a product with dequantised weights."""
    options = ort.SessionOptions()
    options.graph_optimization_level = LEVELS.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options)


@pytest.mark.parametrize("name", [*AS_PROJECT, *LEFT])
def test_products_of_floats(name, tmp_path):
    model = Fused(path := _respelled(tmp_path, (AS_PROJECT | LEFT)[name]))
    model.stock = _unoptimised(path) if name in AS_PROJECT else model.stock
    assert (model.check().leftovers == set()) == (name in AS_PROJECT)


@pytest.mark.parametrize("name", OF_INTEGERS)
def test_products_of_integers(name, tmp_path):
    steps = {"steps": ONE_PROMPT} if "Dynamic" in name else {}
    model = Fused(_respelled(tmp_path, OF_INTEGERS[name])).check(tolerance=0.05, **steps)
    assert not model.leftovers & {"Softmax", "Cos"}


@pytest.mark.parametrize(
    ("exporter", "default_rank", "states_widths"),
    [
        ("optimum", None, True),
        ("dynamo18", 2, True),
        ("genai-fp32", 0, True),
        ("optimum", None, False),
        ("genai-fp32", 0, False),
    ],
)
def test_lora_adapters_stay_inputs(exporter, default_rank, states_widths, tmp_path):
    random, adapters = np.random.default_rng(0), {}

    def spell(op, x, weight, graph):
        y = x
        for shape in ((len(weight), "r"), ("r", weight.shape[1])):
            axes = shape if states_widths else [f"size_{size}" for size in shape]
            graph.inputs.append(value := ir.val(f"lora.{len(adapters)}", ir.DataType.FLOAT, axes))
            given, default = (
                random.normal(0, 0.1, [rank if n == "r" else n for n in shape]).astype(np.float32)
                for rank in (4, default_rank or 0)
            )
            adapters[value.name], y = given, op("MatMul", y, value)
            if default_rank is not None:
                value.const_value = ir.tensor(default, name=value.name)
                graph.register_initializer(value)
        return op("Add", op("MatMul", x, weight), y)

    model = Fused(_respelled(tmp_path, spell, export(exporter) / "model.onnx"))
    assert model.leftovers <= {"MatMul", "Add"}
    if default_rank is not None:
        model.check()
    model.check(inputs=adapters)


def test_dynamic_quantisation_that_ort_has_optimised(tmp_path):
    quantization.quantize_dynamic(export("optimum") / "model.onnx", tmp_path / "int8.onnx")
    model = Fused(saved_by_ort(tmp_path / "int8.onnx", tmp_path / "model.onnx"))
    assert model.leftovers & {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    model.check(tolerance=0.05, steps=ONE_PROMPT)


def test_bitsandbytes(tmp_path):
    quantiser = MatMulBnb4Quantizer(onnx.load(export("optimum") / "model.onnx"), 1, 32)
    quantiser.process()
    quantiser.model.save_model_to_file(str(tmp_path / "model.onnx"))
    assert Fused(tmp_path / "model.onnx").check().leftovers == {"MatMulBnb4"}


@pytest.mark.parametrize(
    ("exporter", "level"),
    [
        *(("genai-int4", level) for level in LEVELS.__members__),
        *((exporter, "ORT_ENABLE_ALL") for exporter in ("genai-fp16", "dynamo23")),
    ],
)
def test_a_model_that_ort_has_saved(exporter, level, tmp_path):
    source = export(exporter) / "model.onnx"
    model = Fused(saved_by_ort(source, tmp_path / "model.onnx", LEVELS.__members__[level]), source)
    assert (model.check(tolerance=1e-2).leftovers, model.report.declined) == (set(), [])


def test_a_saved_int4_model_on_a_gpu(gpu, tmp_path):
    model = Fused(saved_by_ort(export("genai-int4") / "model.onnx", tmp_path / "model.onnx"))
    assert model.check(gpu, 1e-2).leftovers == set()


def test_every_default_in_orts_schemas_is_taken(tmp_path):
    """Fails when a newer ORT adds an attribute that it would write into each saved model."""
    schemas = {s.name: s for s in get_all_operator_schema() if s.domain == "com.microsoft"}

    def edit(graph):
        for node in (node for node in graph if node.domain):
            for name, setting in schemas[node.op_type].attributes.items():
                default = onnx.AttributeProto.FromString(setting._default_value)
                if default.type and name not in node.attributes:
                    node.attributes[name] = ir.from_proto(default)

    model = Fused(
        edited(write_llama(tmp_path / "plain", "tiny", bits=4), tmp_path / "m.onnx", edit)
    )
    assert (model.check().leftovers, model.report.declined) == (set(), [])


def _with_inputs(folder, change, dtype="fp32", bits=4):
    def edit(graph):
        for node in [node for node in graph if node.op_type == "MatMulNBits"]:
            node.resize_inputs(5)
            change(node, lambda array: adder(graph)("Identity", array))

    source = write_llama(folder / "plain", "tiny", dtype, bits=bits)
    return edited(source, folder / "model.onnx", edit)


def _float_zero_points(draw, node, constant):
    scales = node.inputs[2].const_value.numpy()
    zeros = draw(np.random.default_rng(scales.size), scales.size)
    node.replace_input_with(3, constant(zeros.astype(scales.dtype)))


def _zero_point_types(model):
    projects = (node for node in model.graph if node.op_type.startswith("Project"))
    return {node.inputs[3].dtype.name for node in projects}


ZERO_POINTS = {
    "whole": (lambda random, count: random.integers(7, 10, count), "UINT8"),
    "fractional": (lambda random, count: random.uniform(7, 9, count), "FLOAT"),
    "out of range": (lambda random, count: np.resize([-1, 16, *[8] * 14], count), "FLOAT"),
}


@pytest.mark.parametrize("name", ZERO_POINTS)
def test_float_zero_points(name, tmp_path):
    draw, stored = ZERO_POINTS[name]
    model = Fused(_with_inputs(tmp_path, partial(_float_zero_points, draw))).check()
    assert (model.leftovers, _zero_point_types(model)) == (set(), {stored})


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-4), ("fp16", 1e-2)])
def test_fractional_zero_points_on_a_gpu(dtype, tolerance, gpu, tmp_path):
    change = partial(_float_zero_points, ZERO_POINTS["fractional"][0])
    model = Fused(_with_inputs(tmp_path, change, dtype))
    assert model.check(gpu, tolerance, steps=((40,), (4,), (1,))).leftovers == set()


def test_half_quadratic_quantisation(tmp_path):
    settings = nbits.HQQWeightOnlyQuantConfig(block_size=32)
    source = onnx.load(Decoder().save(tmp_path / "plain.onnx"))
    quantiser = nbits.MatMulNBitsQuantizer(source, algo_config=settings)
    quantiser.process()
    quantiser.model.save_model_to_file(str(tmp_path / "model.onnx"))
    model = Fused(tmp_path / "model.onnx").check()
    assert (model.leftovers, _zero_point_types(model)) == (set(), {"FLOAT"})


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reordered"])
def test_group_indices(step, tmp_path):
    def change(node, constant):
        groups = np.arange(node.attributes["K"].value, dtype=np.int32) // 32
        node.replace_input_with(4, constant(groups[::step]))

    model = Fused(_with_inputs(tmp_path, change)).check()
    assert ("MatMulNBits" in model.leftovers) == (step < 0)


def test_a_weight_that_is_prepacked_is_left(tmp_path):
    def change(node, _):
        node.attributes["weight_prepacked"] = ir.AttrInt64("weight_prepacked", 1)

    report = kvfuse.rewrite(_with_inputs(tmp_path, change), tmp_path / "fused.onnx")
    assert {"prepacked" in refusal.reason for refusal in report.declined} == {True}
