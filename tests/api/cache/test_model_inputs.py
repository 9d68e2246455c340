"""KVCache on models with pruned heads, embeddings, further inputs or int8 activations."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import kvfuse
from fixtures.exports import export
from kvfuse.tools import timing
from tests.support.api import stock

GENAI, LONGROPE = "genai-fp32", "phi3-longrope"
MASKS = [[[1, 1, 1, 1], [0, 0, 1, 1], [1, 0, 1, 0]], [[1], [1], [0]], [[0, 1], [1, 1], [1, 0]]]
PROMPT = [5, 17, 90, 33, 8]


def _adder(graph, before):
    def add(op_type, *inputs, **attributes):
        values = []
        for given in inputs:
            if not isinstance(given, ir.Value):
                tensor = ir.tensor(np.array(given), name=f"added_{len(graph.initializers)}")
                given = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
                graph.register_initializer(given)
            values.append(given)
        graph.insert_before(before, node := ir.node(op_type, values, attributes))
        return node.outputs[0]

    return add


def _count(name, shape=()):
    def choose(add, x, graph):
        graph.inputs.append(count := ir.val(name, ir.DataType.INT64, list(shape)))
        start = add("Reshape", add("Neg", count), [1])
        return add("Slice", x, start, [2**63 - 1], [1]), ["kept"]

    return choose


def _indices(add, x, graph):
    graph.inputs.append(indices := ir.val("logits_to_keep", ir.DataType.INT64, ["kept"]))
    return add("Gather", x, indices, axis=1), ["kept"]


HEADS = {
    "num_logits_to_keep": _count("num_logits_to_keep"),
    "logits_to_keep": _count("logits_to_keep", [1]),
    "indices": _indices,
    "prune_lm_head": lambda add, x, _: (add("Unsqueeze", add("Gather", x, -1, axis=1), [1]), [1]),
    "last of a list": lambda add, x, _: (add("Gather", x, [-1], axis=1), [1]),
    "no token axis": lambda add, x, _: (add("Gather", x, -1, axis=1), []),
}


def _rewritten(folder, edit, family="tiny"):
    source = stock.edited(export(GENAI, family), folder / "in", edit)
    kvfuse.rewrite(source, folder / "out")
    return folder / "out"


def _with_head(name, folder):
    def edit(graph):
        logits = graph.outputs[0]
        head = logits.producer()
        kept, axes = HEADS[name](_adder(graph, head), head.inputs[0], graph)
        head.replace_input_with(0, kept)
        logits.shape = ir.Shape([logits.shape[0], *axes, logits.shape[2]])

    return _rewritten(folder, edit)


@pytest.mark.parametrize("name", HEADS)
def test_heads_that_keep_only_some_tokens(name, tmp_path):
    folder = _with_head(name, tmp_path)
    session, expected = kvfuse.session(folder, "cpu"), stock.logits_of(PROMPT, GENAI)
    stock.converse(kvfuse.KVCache(session, 3, 8), MASKS, GENAI)
    last = kvfuse.KVCache(session, 2, 8).step([PROMPT] * 2, [[1] * 5, [1, 1, 0, 0, 0]], None, True)
    stock.assert_close(last[:, 0], expected[[4, 1]])

    cache = kvfuse.KVCache(kvfuse.session(folder, "cpu", samples=True), 2, 16)
    assert cache.sample_each([PROMPT] * 2)[1].tolist() == expected.argmax(axis=1).tolist()
    cache.reset()
    assert cache.sample([PROMPT] * 2, 4)[1].tolist() == stock.greedy(PROMPT, 4, GENAI)

    cache = kvfuse.KVCache(kvfuse.session(folder, "cpu", samples="host"), 2, 16)
    stock.assert_close(cache.last_logits([PROMPT[:2]] * 2)[1], expected[1:2])
    stock.assert_close(cache.last_logits([PROMPT[2:]] * 2, each=True)[1], expected[2:])


@pytest.mark.parametrize("name", ["num_logits_to_keep", "prune_lm_head"])
def test_such_a_head_samples_wholly_on_the_gpu(name, tmp_path, gpu):
    folder = _with_head(name, tmp_path)
    cache = kvfuse.KVCache(kvfuse.session(folder, gpu, samples=True), capacity=16)
    assert cache.runs_ahead
    assert cache.sample([PROMPT], 4)[0].tolist() == stock.greedy(PROMPT, 4, GENAI)
    stock.converse(kvfuse.KVCache(kvfuse.session(folder, gpu), 3, 8), MASKS, GENAI)


def _with_embeddings(folder):
    """The model, and the table that it no longer has."""
    tables = []

    def edit(graph):
        ids = graph.inputs[0]
        (gather,) = ids.consumers()
        tables.append(np.array(gather.inputs[0].const_value.numpy()))
        embeddings = ir.val("inputs_embeds", ir.DataType.FLOAT, [*ids.shape, tables[0].shape[1]])
        gather.outputs[0].replace_all_uses_with(embeddings)
        graph.remove(gather, safe=True)
        graph.inputs[0] = embeddings

    return _rewritten(folder, edit, LONGROPE), tables[0]


def test_embeddings(tmp_path, device):
    folder, table = _with_embeddings(tmp_path)
    cache = kvfuse.KVCache(kvfuse.session(folder, device), 2, 8)
    given = table[[PROMPT[:4], [0, *PROMPT[:2], 0]]].astype(np.float64)
    given[1, [0, 3]] = np.nan
    logits = cache.step(given, [[1, 1, 1, 1], [0, 1, 1, 0]])
    expected = stock.logits_of(PROMPT, GENAI, LONGROPE)
    stock.assert_close(logits[1, 1:3], expected[:2])
    stock.assert_close(cache.step(table[[PROMPT[4:], PROMPT[2:3]], :])[:, 0], expected[[4, 2]])
    with pytest.raises(kvfuse.Error, match=r"takes embeddings, floats of the shape \[2, tokens, "):
        cache.step([[1], [2]])


def test_embeddings_are_drawn_from_timed_and_kept_for_longrope(tmp_path):
    folder, table = _with_embeddings(tmp_path)
    text, cache = list(range(30)), kvfuse.KVCache(kvfuse.session(folder, "cpu", samples=True))
    cache.sample(table[None, text[:20]])
    expected = stock.logits_of(text, GENAI, LONGROPE).argmax(axis=1)
    assert cache.sample_each(table[None, text[20:]])[0, 4:].tolist() == expected[24:].tolist()
    with pytest.raises(kvfuse.Error, match="cannot be fed its draws"):
        cache.sample(table[None, :1], 2)
    assert timing.bench(None, folder, "cpu", [40], 1).timings[0].context == 40


def _with_adapter(folder, has_defaults):
    """The head gains x A B; each row's logits also gain an offset of its own."""

    def edit(graph):
        logits = graph.outputs[0]
        head = logits.producer()
        x, width = head.inputs[0], head.inputs[1].shape[0]
        shapes = {"lora_A": [width, "r"], "lora_B": ["r", width], "offset": [logits.shape[0], 1, 1]}
        a, b, offset = (ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items())
        graph.inputs.extend([a, b, offset])
        for value, shape in ((a, (width, 0)), (b, (0, width))) if has_defaults else ():
            value.const_value = ir.tensor(np.zeros(shape, np.float32), name=value.name)
            graph.register_initializer(value)
        add = _adder(graph, head)
        adapted = add("Add", x, add("MatMul", add("MatMul", x, a), b))
        head.replace_input_with(0, add("Add", adapted, offset))

    return _rewritten(folder, edit)


@pytest.mark.parametrize("has_defaults", [False, True])
def test_further_inputs(tmp_path, has_defaults, device):
    session = kvfuse.session(_with_adapter(tmp_path, has_defaults), device)
    original = ort.InferenceSession(tmp_path / "in" / "model.onnx")
    given = [*original.get_inputs(), *original.get_overridable_initializers()]
    width = next(value.shape[0] for value in given if value.name == "lora_A")
    random = np.random.default_rng(0)
    inputs = {
        "lora_A": random.standard_normal((width, 3), np.float32),
        "lora_B": random.standard_normal((3, width), np.float32) / 9,
        "offset": np.float32([0, 0.5]).reshape(2, 1, 1),
    }
    ids = np.array([PROMPT] * 2)
    feed = stock.feed(stock._session(GENAI, "tiny"), ids, np.ones_like(ids), lambda _: 32)
    (expected,) = original.run(["logits"], feed | inputs)

    cache = kvfuse.KVCache(session, 2, 4, inputs)
    inputs["lora_A"][:] = 0  # the cache has its own copy
    stock.assert_close(cache.step(ids[:, :3]), expected[:, :3])
    cache.reorder([1, 0])
    stock.assert_close(cache.step(ids[:, 3:4]), expected[::-1, 3:4])
    cache.grow(5)
    stock.assert_close(cache.step(ids[:1, 4:], rows=[0]), expected[1:, 4:])

    offset = {"offset": np.zeros((1, 1, 1))}
    if has_defaults:
        stock.converse(kvfuse.KVCache(session, 1, 4, offset), [[[1, 1]], [[1]]], GENAI)
    else:
        with pytest.raises(kvfuse.Error, match=r"inputs lora_A, lora_B; give their values"):
            kvfuse.KVCache(session, 1, 4, offset)


def test_bad_further_inputs(tmp_path):
    session = kvfuse.session(_with_adapter(tmp_path, True), "cpu")
    offset = {"offset": np.zeros((1, 1, 1))}
    for inputs, message in [
        ([1], "inputs must be a dict"),
        (offset | {"input_ids": [[1]]}, "'input_ids' is not one of the model's further inputs"),
        (offset | {"lora_A": np.zeros((3, 3))}, "lora_A must have the shape"),
        ({"offset": np.zeros((2, 1, 1))}, "the cache's 1 rows, not 2"),
        ({"offset": [[["a"]]]}, "offset must hold numbers"),
    ]:
        with pytest.raises(kvfuse.Error, match=message):
            kvfuse.KVCache(session, inputs=inputs)


@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_sampling_from_statically_quantised_logits(tmp_path, activations):
    ids = np.array([PROMPT])
    feeds = iter([stock.feed(stock._session(GENAI, "tiny"), ids, ids // ids, lambda _: 32)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        export(GENAI) / "model.onnx",
        tmp_path / "int8.onnx",
        Reader(),
        op_types_to_quantize=["MatMul"],
        activation_type=quantization.QuantType[activations],
    )
    kvfuse.rewrite(tmp_path / "int8.onnx", tmp_path / "fused.onnx")
    plain, sampling = (
        kvfuse.KVCache(kvfuse.session(tmp_path / "fused.onnx", "cpu", samples=samples), capacity=8)
        for samples in (False, True)
    )
    logits = plain.step(ids)
    drawn = np.take_along_axis(logits, sampling.sample_each(ids)[..., None], axis=2)
    np.testing.assert_array_equal(drawn[..., 0], logits.max(axis=2))
