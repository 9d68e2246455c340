"""`kv_cache="fp8"` on real exports, and its calibration."""

import shutil

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.exports import export
from kvfuse.cache.copying import CopyingCache
from kvfuse.engine.text.tokenizer import Tokenizer
from kvfuse.format import ops
from kvfuse.format.layout import read_layout
from kvfuse.rewriting.lossy import calibration, sample_text
from kvfuse.session.opening import stock_session
from tests.support.api import stock

pytestmark = pytest.mark.both_gpus

TEXT = "A café sells tea,\nand a second line ends the text.\n"
IDS = np.random.default_rng(0).integers(3, 90, (1, 27))
TURNS = np.hsplit(IDS, [19, 20, 21])


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


def scales_of(folder, names=("k_scale", "v_scale")):
    """By each past's name."""
    return {
        ops.APPEND.input(node, past).name: numbers.const_value.numpy().copy()
        for node in filter(ops.APPEND.matches, ir.load(folder / "model.onnx").graph)
        for past, name in zip(("past_key", "past_value"), names, strict=False)
        if (numbers := ops.APPEND.input(node, name))
    }


def layout_of(session):
    return read_layout(session.get_modelmeta().custom_metadata_map)


def converse(cache):
    return np.concatenate([cache.step(ids) for ids in TURNS], axis=1).astype(np.float32)


def original_reading(held, source=None):
    """The optimum export's logits if its attention reads `held`, and what it would have stored."""
    model = ir.load((source or export("optimum")) / "model.onnx")
    for present in model.graph.outputs[1:]:
        constant = ir.node("Constant", [], {"value": ir.tensor(held[present.name])})
        model.graph.insert_before(model.graph[0], constant)
        present.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
        model.graph.outputs[model.graph.outputs.index(constant.outputs[0])] = present
    ir.external_data.load_to_model(model)
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    logits, *presents = session.run(
        None, stock.feed(session, IDS, np.ones_like(IDS), lambda past: past.shape[3])
    )
    return logits, dict(
        zip((value.name for value in model.graph.outputs[1:]), presents, strict=True)
    )


def assert_only_the_cache_is_rounded(folder, session, tolerance, source=None):
    """Returns the logits."""
    layout, scales = layout_of(session), scales_of(folder)
    offsets = {
        each.present: scales_of(folder, ["k_offset"]).get(each.past, 0) for each in layout.caches
    }
    cache = CopyingCache(session, layout)
    logits = converse(cache)
    assert {cache.contents(name).dtype for name in scales} == {np.dtype(ml_dtypes.float8_e4m3fn)}
    held = {
        each.present: cache.contents(each.past).astype(np.float32) * scales[each.past]
        + offsets[each.present]
        for each in layout.caches
    }
    expected, exact = original_reading(held, source)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    for name, values in exact.items():
        slack = 2**-10 + tolerance * np.abs(values).max()
        stored, wanted = held[name] - offsets[name], values - offsets[name]
        np.testing.assert_allclose(stored, wanted, rtol=1 / 16, atol=slack)
    return logits


FORMS = [
    ("optimum", "bf16", True, 6e-2),
    ("genai-fp16", None, True, 1e-2),
    ("optimum", None, False, 1e-4),
    ("genai-fp32", None, True, 1e-4),
]


@pytest.mark.parametrize("backend", ["bodies", "cpu"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_only_the_cache_is_rounded(tmp_path, text_file, backend, form):
    check_form(tmp_path, text_file, backend, *form)


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_only_the_cache_is_rounded_on_a_gpu(tmp_path, text_file, gpu, form):
    check_form(tmp_path, text_file, gpu, *form)


def check_form(tmp_path, text_file, backend, exporter, dtype, is_calibrated, tolerance):
    calibrate = text_file if is_calibrated else None
    report = kvfuse.rewrite(export(exporter), tmp_path, dtype, "fp8", calibrate)
    assert {layer.cache_type for layer in report.details} == {"float8e4m3fn"}
    if backend == "bodies":
        session = stock_session(tmp_path / "model.onnx")
    else:
        session = kvfuse.session(tmp_path, backend)
    if backend.startswith("gpu"):
        assert not kvfuse.cpu_nodes(session)
    copied = assert_only_the_cache_is_rounded(tmp_path, session, tolerance)
    cache = kvfuse.KVCache(session, capacity=40)
    assert cache.bytes_per_token == sum(layer.cache_bytes_per_token for layer in report.details)
    np.testing.assert_allclose(converse(cache), copied, atol=1e-5)


def with_large_values(folder):
    """The same function, with values 4096 times as large as fp8 at scale 1 would like."""

    def edit(graph):
        for node in graph:
            factors = {"v_proj": 4096, "o_proj": 1 / 4096}
            if node.op_type == "MatMul" and (factor := factors.get(node.name.split("/")[-2])):
                weight = node.inputs[1]
                weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32(factor))

    shutil.copytree(export("optimum"), folder)
    return stock.edited(export("optimum"), folder, edit)


def test_values_that_would_saturate_are_scaled(tmp_path):
    source = with_large_values(tmp_path / "large")
    kvfuse.rewrite(source, tmp_path / "fitted", kv_cache="fp8")
    session = kvfuse.session(tmp_path / "fitted", "cpu")
    assert_only_the_cache_is_rounded(tmp_path / "fitted", session, 1e-4, source)


def test_scales_leave_headroom_over_every_stretch_of_the_text(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr("kvfuse.rewriting.lossy.ROW_TOKENS", 16)
    monkeypatch.setattr("kvfuse.rewriting.lossy.trial._PASS_TOKENS", 16)
    kvfuse.rewrite(export("optimum"), tmp_path, kv_cache="fp8", calibrate=text_file)
    original = stock_session(export("optimum") / "model.onnx")
    text = TEXT + sample_text.BUILT_IN.read_text("utf-8")
    ids = np.reshape(Tokenizer(export("optimum")).encode(text, chat=False)[:256], (-1, 16))
    feed = stock.feed(original, ids, np.ones_like(ids), lambda past: past.shape[3])
    offsets = scales_of(tmp_path, ["k_offset"])
    for (past, scales), seen in zip(
        scales_of(tmp_path).items(), original.run(None, feed)[1:], strict=True
    ):
        largest = np.abs(seen - offsets.get(past, 0)).max(axis=(0, 2, 3), keepdims=True)
        headroom = 448 * scales / largest
        assert 4 - 1e-3 < headroom.min() <= headroom.max() < (24 if past in offsets else 8.001)


def test_a_steady_number_is_rounded_best_and_an_idle_head_gets_a_scale():
    values = np.zeros((100, 2, 64), np.float32)
    values[:, 0] = np.linspace(3, 12, 64)
    scales = calibration.best_scales(values[0], calibration.rounding_errors(values))
    held = (values / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    np.testing.assert_allclose(held, values, rtol=1 / 128)


def test_a_text_with_a_bom_and_crlf_gives_the_same_scales(tmp_path, text_file, command):
    (tmp_path / "windows é.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    for name in ("text.txt", "windows é.txt"):
        options = "--kv-cache", "fp8", "--calibrate", tmp_path / name
        assert command("rewrite", export("genai-fp32"), tmp_path / name[0], *options).status == 0
    np.testing.assert_equal(scales_of(tmp_path / "w"), scales_of(tmp_path / "t"))
    assert all(scales.size > 1 for scales in scales_of(tmp_path / "t").values())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "no text"),
        (b"\xef\xbb\xbf \r\n", "no text"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_is_named_and_nothing_is_written(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(kvfuse.Error, match=f"bad.txt: .*{cause}"):
        kvfuse.rewrite(export("optimum"), tmp_path / "out", None, "fp8", tmp_path / "bad.txt")
    assert not (tmp_path / "out").exists()


def test_requests_that_cannot_be_met(tmp_path, text_file):
    source, out = export("genai-fp32"), tmp_path / "out"
    with pytest.raises(kvfuse.Error, match="--kv-cache fp8"):
        kvfuse.rewrite(source, out, calibrate=text_file)
    with pytest.raises(kvfuse.Error, match="must be fp8, not 'int4'"):
        kvfuse.rewrite(source, out, kv_cache="int4")

    def expose_a_cache(graph):
        graph.append(
            ir.node("Neg", [graph.outputs[1]], outputs=[ir.val("peek", ir.DataType.FLOAT)])
        )
        graph.outputs.append(graph[-1].outputs[0])

    exposed = stock.edited(source, tmp_path / "exposed", expose_a_cache)
    with pytest.raises(kvfuse.Error, match="is read outside attention"):
        kvfuse.rewrite(exposed, out, kv_cache="fp8")
    with pytest.raises(kvfuse.Error, match=r"tokenizer\.json"):
        kvfuse.rewrite(exposed, out, kv_cache="fp8", calibrate=text_file)

    def spoil_a_layer(graph):
        node = next(node for node in graph if node.op_type == "GroupQueryAttention")
        node.attributes.add(ir.AttrInt64("from_the_future", 1))

    with pytest.raises(kvfuse.Error, match=r"1 of 2 .* from_the_future"):
        kvfuse.rewrite(stock.edited(source, tmp_path / "spoilt", spoil_a_layer), out, None, "fp8")
    assert not out.exists()


def test_a_rewritten_model_can_get_fp8_once_and_then_16_bit_weights(tmp_path, rewritten):
    kvfuse.rewrite(rewritten(), tmp_path / "fp8", kv_cache="fp8")
    with pytest.raises(kvfuse.Error, match="already FLOAT8E4M3FN"):
        kvfuse.rewrite(tmp_path / "fp8", tmp_path / "again", kv_cache="fp8")
    report = kvfuse.rewrite(tmp_path / "fp8", tmp_path / "fp16", "fp16")
    assert {layer.cache_type for layer in report.details} == {"float8e4m3fn"}
    session = kvfuse.session(tmp_path / "fp16", "cpu")
    assert_only_the_cache_is_rounded(tmp_path / "fp16", session, 1e-2)


def test_an_opset_without_fp8_is_raised_with_its_other_nodes(tmp_path):
    """ReduceMax's axes stopped being an attribute at opset 18."""
    model = ir.load(export("genai-fp32") / "model.onnx")
    model.opset_imports[""] = 14
    best = ir.val("best", ir.DataType.FLOAT)
    model.graph.append(ir.node("ReduceMax", model.graph.outputs[:1], {"axes": [2]}, outputs=[best]))
    model.graph.outputs.append(best)
    ir.save(model, tmp_path / "old.onnx", external_data="old.data")
    kvfuse.rewrite(tmp_path / "old.onnx", tmp_path / "model.onnx", kv_cache="fp8")
    for session in (stock_session(tmp_path / "model.onnx"), kvfuse.session(tmp_path, "cpu")):
        assert_only_the_cache_is_rounded(tmp_path, session, 1e-4)


def with_eight_bits(folder, dtype):
    """The genai export, whose GroupQueryAttention nodes quantise their caches themselves."""

    def edit(graph):
        scale = ir.val("scale", ir.DataType.FLOAT, [1], const_value=ir.tensor([0.05]))
        graph.register_initializer(scale)
        for node in graph:
            if node.op_type == "GroupQueryAttention":
                node.resize_inputs(14)
                for index in (12, 13):
                    node.replace_input_with(index, scale)
                node.attributes.add(ir.AttrInt64("kv_cache_bit_width", 8))
                for name in ("k_quant_type", "v_quant_type"):
                    node.attributes.add(ir.AttrString(name, "PER_TENSOR"))
                for cache in (*node.inputs[3:5], *node.outputs[1:]):
                    cache.dtype = dtype
        graph.opset_imports[""] = 18

    shutil.copytree(export("genai-fp32"), folder)
    return stock.edited(export("genai-fp32"), folder, edit)


def test_a_model_s_own_int8_cache_gives_stock_onnxruntime_s_logits(tmp_path, command, device):
    source = with_eight_bits(tmp_path / "int8", ir.DataType.INT8)
    kvfuse.rewrite(source, tmp_path / "out")
    result = kvfuse.verify(source, tmp_path / "out", device, 1e-3 if device == "cpu" else 3e-2)
    assert (result.passed, result.skipped) == (True, {}), str(result)
    status, _, err = command("generate", source, "Hi", "--max-tokens=4", "--device", device)
    assert (status, "Answer: 4 tokens" in err) == (0, True)


def test_a_model_s_own_fp8_cache_runs_with_no_library(tmp_path):
    kvfuse.rewrite(with_eight_bits(tmp_path / "fp8", ir.DataType.FLOAT8E4M3FN), tmp_path)
    assert_only_the_cache_is_rounded(tmp_path, stock_session(tmp_path / "model.onnx"), 1e-4)


def test_generate_keeps_the_fp8_model_apart(command, store_root):
    arguments = "generate", export("genai-fp32"), "Hi", "--max-tokens=4", "--device=cpu"
    for options in ([], ["--kv-cache", "fp8"]):
        status, _, err = command(*arguments, *options)
        assert (status, "Answer: 4 tokens" in err) == (0, True)
    types = [ir.load(file).graph.outputs[1].dtype for file in store_root.glob("*/*/model.onnx")]
    assert sorted(types) == [ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN]
