"""`verify` on the kinds of export that people download: it blames only a wrong rewrite."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization

import kvfuse
from fixtures.exports import export
from kvfuse.format import files
from kvfuse.format.ops import OPS, attach_functions
from kvfuse.tools.comparison import far
from kvfuse.tools.comparison.rounding import Inserter
from tests.support.api import stock
from tests.support.passes.decoders import Decoder

from .test_verify import with_attention
from .test_verify_far import verified

FLOAT, WIDTH, VOCABULARY, HEAD_SIZE = ir.DataType.FLOAT, 144, 256, 32
STEP = ["batch_size", "sequence_length"]


def nodes(graph, op_type):
    return [node for node in graph if node.op_type == op_type]


def constant(op, values, dtype=np.int64):
    return op("Constant", value=ir.tensor(np.array(values, dtype)))


def new_input(graph, name, dtype, shape, default=None):
    graph.inputs.append(value := ir.val(name, dtype, shape))
    if default is not None:
        value.const_value = ir.tensor(default, name=name)
        graph.register_initializer(value)
    return value


def conv_state(graph):
    """A short convolution over the tokens, as in LFM2."""
    reader = nodes(graph, "MatMul")[5]
    op, past = Inserter(reader, "conv"), new_input(graph, "past_conv.1", FLOAT, [STEP[0], WIDTH, 2])
    seen = op("Concat", past, op("Transpose", reader.inputs[0], perm=[0, 2, 1]), axis=2)
    present = op("Slice", seen, *(constant(op, [x]) for x in (-2, 2**62, 2)))
    present.name, present.dtype, present.shape = "present_conv.1", FLOAT, past.shape
    graph.outputs.append(present)
    taps = constant(op, np.random.default_rng(0).normal(0, 0.6, (WIDTH, 1, 3)), np.float32)
    mixed = op("Conv", seen, taps, group=WIDTH)
    reader.replace_input_with(0, op("Transpose", mixed, perm=[0, 2, 1]))


def shared_cache(graph):
    """The second layer adds no keys, and reads the first one's, as in Gemma 3n."""
    first, second = nodes(graph, "GroupQueryAttention")
    op, packed = Inserter(second, "shared"), second.inputs[0]
    queries = op("Slice", packed, *(constant(op, [x]) for x in (0, 4 * HEAD_SIZE, 2)))
    none = op("Slice", packed, *(constant(op, x) for x in ([0, 0], [0, 2 * HEAD_SIZE], [1, 2])))
    for past, present in zip(second.inputs[3:5], second.outputs[1:], strict=True):
        graph.inputs.remove(past)
        graph.outputs.remove(present)
    for index, value in enumerate([queries, none, none, *first.outputs[1:]]):
        second.replace_input_with(index, value)


def embeddings(graph):
    lookup = nodes(graph, "Gather")[-1]
    graph.inputs.remove(lookup.inputs[1])
    given = new_input(graph, "inputs_embeds", FLOAT, [*STEP, WIDTH])
    lookup.outputs[0].replace_all_uses_with(given)
    graph.remove(lookup, safe=True)


def logits_to_keep(graph):
    head = nodes(graph, "MatMul")[-1]
    op, count = (
        Inserter(head, "kept"),
        new_input(graph, "num_logits_to_keep", ir.DataType.INT64, []),
    )
    start = op("Unsqueeze", op("Neg", count), constant(op, [0]))
    kept = op("Slice", head.inputs[0], start, constant(op, [2**62]), constant(op, [1]))
    head.replace_input_with(0, kept)
    head.outputs[0].shape = ir.Shape([STEP[0], "kept", VOCABULARY])


def pruned_head(graph):
    head = nodes(graph, "MatMul")[-1]
    op = Inserter(head, "pruned")
    head.replace_input_with(0, op("Gather", head.inputs[0], constant(op, [-1]), axis=1))
    head.outputs[0].shape = ir.Shape([STEP[0], 1, VOCABULARY])


def lora(graph, has_default=False):
    product = nodes(graph, "MatMul")[2]
    op, x = Inserter(product, "lora"), product.inputs[0]
    for name, shape in (("lora_A", [WIDTH, "r"]), ("lora_B", ["r", WIDTH])):
        empty = np.zeros([0 if size == "r" else size for size in shape], np.float32)
        x = op("MatMul", x, new_input(graph, name, FLOAT, shape, empty if has_default else None))
    product.replace_input_with(0, op("Add", product.inputs[0], x))


def float32_caches(graph):
    """Around an fp16 model, as in transformers.js's q4f16 files."""
    for node in nodes(graph, "GroupQueryAttention"):
        for index in (1, 2):
            past, present = node.inputs[index + 2], node.outputs[index]
            past.dtype = FLOAT
            half = Inserter(node, f"in{index}")("Cast", past, to=ir.DataType.FLOAT16)
            node.replace_input_with(index + 2, half)
            wide = Inserter(node, f"out{index}", is_after=True)("Cast", present, to=FLOAT)
            wide.name, wide.dtype, wide.shape = present.name, FLOAT, present.shape
            present.name += ".half"
            graph.outputs[graph.outputs.index(present)] = wide


def edited(edit, exporter="genai-fp32"):
    return lambda folder: stock.edited(export(exporter), folder, edit) / "model.onnx"


def dynamic_int8(exporter, folder):
    quantization.quantize_dynamic(
        export(exporter) / "model.onnx",
        folder / "model.onnx",
        extra_options={"DefaultTensorType": FLOAT.value},
    )
    return folder / "model.onnx"


def static_int8(form, folder):
    class Reader(quantization.CalibrationDataReader):
        ids = np.arange(VOCABULARY).reshape(8, -1)
        session = stock._session("genai-fp32", "tiny")
        feeds = iter([stock.feed(session, ids, np.ones_like(ids), lambda _: HEAD_SIZE)])

        def get_next(self):
            return next(self.feeds, None)

    source = edited(lambda graph: None)(folder / "source")
    quantization.quantize_static(
        source, folder / "model.onnx", Reader(), form, op_types_to_quantize=["MatMul"]
    )
    return folder / "model.onnx"


KINDS = {
    "conv state": edited(conv_state),
    "shared cache": edited(shared_cache),
    "embeddings": edited(embeddings),
    "logits to keep": edited(logits_to_keep),
    "pruned head": edited(pruned_head),
    "LoRA": edited(lora),
    "LoRA with defaults": edited(functools.partial(lora, has_default=True)),
    "float32 caches": edited(float32_caches, "genai-fp16"),
    "dynamic int8, optimum": functools.partial(dynamic_int8, "optimum"),
    "dynamic int8, genai": functools.partial(dynamic_int8, "genai-fp32"),
    "static QDQ": functools.partial(static_int8, quantization.QuantFormat.QDQ),
}
ONLY_COPYING = ("conv state", "shared cache")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def make(kind):
        original = KINDS[kind](folder := tmp_path_factory.mktemp("kind"))
        (folder / "config.json").write_text('{"max_position_embeddings": 128}')
        assert kvfuse.rewrite(original, folder / "out" / "model.onnx").fused_layers
        return original, folder / "out"

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_a_right_rewrite_passes(pair, kind):
    result = kvfuse.verify(*pair(kind), "cpu")
    assert result.passed, str(result)
    assert {"padded batch", "far position"} <= {check.stage for check in result.checks}
    assert ("in place" in result.skipped) == (kind in ONLY_COPYING)
    closest = min(result.worst(check.mode) for check in result.checks)
    assert closest < (1e-2 if kind == "float32 caches" else 1e-4)


@pytest.mark.parametrize(
    "kind", [*ONLY_COPYING, "pruned head", "float32 caches", "dynamic int8, genai", "static QDQ"]
)
def test_a_scale_that_is_a_little_wrong_fails(pair, kind, tmp_path):
    original, rewritten = pair(kind)
    scale = HEAD_SIZE**-0.5 * (0.95 if kind == "float32 caches" else 0.995)
    model = files.load(rewritten / "model.onnx")
    files.open_external_data(rewritten / "model.onnx", model)
    with_attention(scale=scale)(model.graph)
    attach_functions(model)
    files.save(model, tmp_path / "model.onnx")
    result = kvfuse.verify(original, tmp_path, "cpu")
    assert "MISMATCH" in str(result)
    assert not result.failed_runs


def test_a_step_that_stock_ort_refuses_is_skipped_with_its_reason(pair):
    skipped = kvfuse.verify(*pair("shared cache"), "cpu").skipped
    assert "cannot run the original" in skipped["a step of the padded batch"]


def test_an_adapter_with_a_default_is_fed(pair, tmp_path):
    def forget_adapter(graph):
        (value,) = (value for value in graph.inputs if value.name == "lora_B")
        for reader, index in list(value.uses()):
            reader.replace_input_with(index, Inserter(reader, "none")("Sub", value, value))

    original, rewritten = pair("LoRA with defaults")
    result = kvfuse.verify(original, stock.edited(rewritten, tmp_path, forget_adapter), "cpu")
    assert not any(check.passed for check in result.checks)


def test_quantisers_that_cannot_be_taken_out_are_not_blamed(tmp_path):
    original = static_int8(quantization.QuantFormat.QOperator, tmp_path)
    kvfuse.rewrite(original, tmp_path / "out.onnx")
    result = kvfuse.verify(original, tmp_path / "out.onnx", "cpu")
    assert "MISMATCH" not in str(result)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    kvfuse.rewrite(export("optimum"), folder, kv_cache="fp8", max_kl=1)
    return folder


def test_an_fp8_cache_needs_no_tolerance(fp8, device):
    result = kvfuse.verify(export("optimum"), fp8, device)
    assert (result.passed, result.skipped) == (True, {}), str(result)
    assert result.worst("unrounded") < 1e-4 < 1e-2 < result.worst("in place")


@pytest.mark.parametrize(
    ("readers", "factor"), [(["Attention"], 1.01), (["Append", "Attention"], 1e-3)]
)
def test_an_fp8_cache_with_wrong_scales_fails(fp8, tmp_path, readers, factor):
    """Scales that disagree, and scales under which the values saturate."""

    def rescale(graph):
        for node in (node for op_type in readers for node in nodes(graph, op_type)):
            op, index = Inserter(node, "rescaled"), OPS[node.op_type].inputs.index("v_scale")
            scales = node.inputs[index].const_value.numpy() * factor
            node.replace_input_with(index, wrong := constant(op, scales, np.float32))
            wrong.dtype = FLOAT

    result = kvfuse.verify(export("optimum"), stock.edited(fp8, tmp_path, rescale), "cpu")
    assert "MISMATCH" in str(result)
    assert not result.failed_runs


def test_one_token_that_8_bits_throw_off_is_no_mismatch(fp8, monkeypatch):
    """As happens to SmolLM2. The same fault with no rounding to explain it is one."""
    play = far.FarSteps.play

    def verify_with_odd_token(in_modes):
        modes = iter(["copying", "in place", "no library", "unrounded"])

        def thrown_off(*arguments, **options):
            logits, is_hit = play(*arguments, **options), next(modes) in in_modes
            for each in logits.values():
                each[0] *= -5 if is_hit else 1
            return logits

        monkeypatch.setattr(far.FarSteps, "play", thrown_off)
        return kvfuse.verify(export("optimum"), fp8, "cpu")

    result = verify_with_odd_token({"copying", "in place"})
    assert (result.passed, result.worst() > 2) == (True, True), str(result)
    assert not verify_with_odd_token({"unrounded"}).passed


def test_a_trained_model_that_amplifies_rounding(tmp_path):
    original = export("optimum", "EleutherAI/pythia-14m")
    kvfuse.rewrite(original, tmp_path / "right")
    result = kvfuse.verify(original, tmp_path / "right", "cpu")
    assert result.passed, str(result)
    assert 1e-4 < result.limit < 5e-3
    wrong = stock.edited(tmp_path / "right", tmp_path / "wrong", with_attention(scale=0.17))
    assert "MISMATCH" in str(kvfuse.verify(original, wrong, "cpu"))


def test_the_rounding_of_a_16_bit_cache_counts_as_the_originals_own(tmp_path):
    """Keys with a large common part lose more in 16 bits than the products before them do."""
    decoder = Decoder.but(rotate=lambda d, x: x, rotate_key=lambda d, x: d.op("Add", x, 100.0))
    result = verified(tmp_path, decoder, config=64, dtype="fp16")
    assert result.passed, str(result)
    assert result.worst() > 5e-3


def test_an_original_whose_cache_evicts(tmp_path):
    """genai's default for Gemma's windowed layers."""

    def evict(graph):
        nodes(graph, "GroupQueryAttention")[0].attributes.add(
            ir.AttrInt64("sliding_window_cache", 1)
        )

    original = stock.edited(export("genai-fp32", "gemma2"), tmp_path / "in", evict)
    kvfuse.rewrite(original, tmp_path / "out")
    result = kvfuse.verify(original, tmp_path / "out", "cpu")
    assert (result.passed, result.skipped) == (True, {}), str(result)


def test_an_original_that_declares_wrong_shapes(tmp_path):
    """As genai's MultiHeadAttention export does. ORT would give two such values one buffer."""

    def keys(d):
        counts = d.op("Range", d.op("Add", d.past, 1), d.op("Add", d.total, 1), 1)
        slots = d.op("Range", 0, d.op("ReduceMax", counts, keepdims=0), 1)
        for value in (counts, slots):
            value.dtype, value.shape = ir.DataType.INT64, ir.Shape(["length"])
        return slots

    source = Decoder.but(keys=keys)().save(tmp_path / "model.onnx")
    kvfuse.rewrite(source, tmp_path / "fused.onnx")
    result = kvfuse.verify(source, tmp_path / "fused.onnx", "cpu")
    assert (result.passed, result.skipped) == (True, {}), str(result)
