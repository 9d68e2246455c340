"""TopK and DeepSeek's indexer give the original's results after a rewrite."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from transformers.exporters.configs import OnnxConfig
from transformers.exporters.exporter_onnx import OnnxExporter
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Indexer

import kvfuse
from fixtures.exports import export
from tests.support.graphs import Graph, open_session, typed


def op_types(path):
    return [node.op_type for node in ir.load(path).graph]


def rewritten(original):
    report = kvfuse.rewrite(original, path := original.with_name("rewritten.onnx"))
    return path, [refusal.reason for refusal in report.declined]


def top_k(folder, shape, k, dtype="fp32", **attributes):
    """`k` is a number, or a function of the graph."""
    graph = Graph()
    x = graph.input("x", dtype, shape)
    values, indices = graph.op("TopK", x, k(graph) if callable(k) else [k], outputs=2, **attributes)
    graph.output(values, "values", dtype, [None] * len(shape))
    graph.output(indices, "indices", "int64", [None] * len(shape))
    return graph.save(folder / "model.onnx")


def capped(graph, cap=20):
    return graph.op("Min", graph.input("n", "int64", [1]), [cap])


def assert_same(original, path, backend, feeds):
    stock, ours = open_session(original, "bodies"), open_session(path, backend)
    for feed in feeds:
        for actual, expected in zip(ours.run(None, feed), stock.run(None, feed), strict=True):
            assert actual.shape == expected.shape
            assert actual.tobytes() == expected.tobytes()


def tied(shape, dtype="fp32"):
    x = np.round(np.random.default_rng(0).normal(-1, 1, shape), 1)
    return typed(np.where(x < -1, -np.inf, x), dtype)


def test_symbolic_rows(backend, tmp_path):
    original = top_k(tmp_path, ["batch", 3, "columns"], 40, axis=2)
    path, _ = rewritten(original)
    assert op_types(path) == ["SelectTop"]
    shapes = [(2, 3, 40), (1, 3, 9000)]
    assert_same(original, path, backend, [{"x": tied(shape)} for shape in shapes])
    with pytest.raises(Exception, match="greater than"):
        open_session(path, backend).run(None, {"x": tied((1, 3, 39))})


def test_no_rows(device, tmp_path):
    """Not beside stock TopK, which divides by zero here in ONNX Runtime 1.30."""
    path, _ = rewritten(top_k(tmp_path, ["batch", 3, "columns"], 40, axis=2))
    outputs = open_session(path, device).run(None, {"x": tied((0, 3, 50))})
    assert [output.shape for output in outputs] == [(0, 3, 40)] * 2


@pytest.mark.parametrize("backend", ["bodies", "cpu"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("k", [1, 5, 1024])
def test_wide_rows(backend, tmp_path, dtype, k):
    original = top_k(tmp_path, [1024], k, dtype)
    path, _ = rewritten(original)
    assert op_types(path) == ["SelectTop"]
    assert_same(original, path, backend, [{"x": tied(1024, dtype)}])


@pytest.mark.parametrize("backend", ["bodies", "cpu"])
def test_a_capped_k(backend, tmp_path):
    original = top_k(tmp_path, [2, "columns"], capped)
    path, _ = rewritten(original)
    assert "TopK" not in op_types(path)
    sizes = [(100, 100), (7, 7), (100, 3), (100, 0)]
    feeds = [{"x": tied((2, width)), "n": np.array([n])} for width, n in sizes]
    assert_same(original, path, backend, feeds)
    for n in (8, -1, -(2**32)):
        with pytest.raises(Exception, match=r"ends.is"):
            open_session(path, backend).run(None, {"x": tied((2, 7)), "n": np.array([n])})


def test_a_second_rewrite_changes_nothing(tmp_path):
    once, _ = rewritten(top_k(tmp_path, [2, "columns"], capped))
    assert str(kvfuse.rewrite(tmp_path / "model.onnx", once)).startswith("Rewrote 1 TopK")
    kvfuse.rewrite(once, twice := tmp_path / "twice.onnx")
    assert op_types(twice) == op_types(once)
    assert_same(once, twice, "bodies", [{"x": tied((2, 30)), "n": np.array([30])}])


@pytest.mark.parametrize(
    ("shape", "k", "settings", "reason"),
    [
        ([4, 64], 8, {}, None),
        ([2048, 2048], 8, {"axis": 0}, None),
        (["columns"], 2, {}, "narrow"),
        ([2048], 8, {"largest": 0}, "smallest"),
        ([2048], 8, {"sorted": 0}, "sorted=0"),
        ([2048], 8, {"dtype": "int64"}, "not float32"),
        ([2048], lambda graph: graph.input("k", "int64", [1]), {}, "constant"),
        (["columns"], lambda graph: capped(graph, 2**24), {}, "above 4096"),
        (["columns"], lambda graph: capped(graph, 2**63 - 1), {}, "above 4096"),
    ],
)
def test_what_is_left(tmp_path, shape, k, settings, reason):
    path, reasons = rewritten(top_k(tmp_path, shape, k, **settings))
    assert op_types(path)[-1] == "TopK"
    assert [reason in each for each in reasons] == [True] * bool(reason)


def test_the_tools_agree_on_a_model_with_no_attention(tmp_path):
    original = top_k(tmp_path, [2048], 8)
    assert str(kvfuse.inspect(original)) == "1 TopK or indexer nodes fuse."
    with pytest.raises(kvfuse.Error, match="only decoders can be verified"):
        kvfuse.verify(original, rewritten(original)[0], "cpu")
    left = top_k(tmp_path, [2048], 8, sorted=0)
    assert "sorted=0" in str(kvfuse.inspect(left))
    assert "sorted=0" in str(kvfuse.rewrite(left, tmp_path / "left.onnx"))


def test_after_a_decoder(tmp_path):
    model = ir.load(export("optimum") / "model.onnx")
    ir.external_data.load_to_model(model)
    k, repeats = (
        ir.val(name, const_value=ir.tensor(np.array(x)))
        for name, x in [("k", [5]), ("repeats", [1, 1, 16])]
    )
    model.graph.register_initializer(k), model.graph.register_initializer(repeats)
    wide = ir.node("Tile", [model.graph.outputs[0], repeats])
    best = ir.val("best", ir.DataType.INT64, ["batch_size", "sequence_length", 5])
    model.graph.extend([wide, ir.node("TopK", [*wide.outputs, k], outputs=[ir.val("_"), best])])
    model.graph.outputs.append(best)
    ir.save(model, original := tmp_path / "model.onnx")
    path, _ = rewritten(original)
    assert {"Attention", "SelectTop"} <= set(op_types(path))
    stock = open_session(original, "bodies")
    feed = {"input_ids": np.array([[3, 9, 4]]), "attention_mask": np.ones((1, 3), np.int64)}
    feed["position_ids"] = np.arange(3)[None]
    for past in stock.get_inputs():
        if past.name.startswith("past"):
            feed[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
    assert (open_session(path, "cpu").run(["best"], feed)[0] == stock.run(["best"], feed)[0]).all()


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        ({}, True),
        ({"scale": np.float32(-2)}, True),
        ({"scale": np.float32([[1], [-1]] * 16)}, False),
        ({"key_batch": 1}, False),
        ({"weight_tokens": 1}, False),
        ({"axis": 0}, False),
        ({"heads": 4}, False),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_what_counts_as_an_indexer(tmp_path, change, is_fused):
    graph, heads = Graph(), change.get("heads", 32)
    shapes = {
        "query": [2, 2, heads, 128],
        "keys": [change.get("key_batch", 2), 9, 128],
        "weights": [2, change.get("weight_tokens", 2), 1, heads],
    }
    query, keys, weights = (graph.input(name, "fp32", shape) for name, shape in shapes.items())
    keys = graph.op(
        "Unsqueeze", graph.op("Transpose", keys, perm=[0, 2, 1]), [change.get("axis", 1)]
    )
    dots = graph.op("Mul", change.get("scale", np.float32(0.5)), graph.op("MatMul", query, keys))
    graph.output(graph.op("MatMul", weights, graph.op("Relu", dots)), "y", "fp32", [2, 2, 1, 9])
    path, _ = rewritten(original := graph.save(tmp_path / "model.onnx"))
    assert ("IndexerLogits" in op_types(path)) == is_fused
    random = np.random.default_rng(0)
    feed = {name: np.float32(random.integers(-3, 4, shape)) for name, shape in shapes.items()}
    assert_same(original, path, "cpu", [feed])


class Indexer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config = transformers.DeepseekV32Config(
            hidden_size=32,
            q_lora_rank=16,
            index_n_heads=32,
            index_head_dim=128,
            qk_rope_head_dim=8,
            index_topk=16,
        )
        self.indexer = DeepseekV32Indexer(self.config, 0)

    def forward(self, hidden, query, cos, sin, counts):
        return self.indexer(hidden, query, (cos, sin), counts)


def indexer_inputs(tokens):
    """The second row is padded on the left."""
    sizes = {"hidden": 32, "query": 16, "cos": 8, "sin": 8}
    counts = (torch.arange(tokens + 1) - torch.tensor([[0], [3]])).clamp_min(0)
    return {name: torch.randn(2, tokens, size) for name, size in sizes.items()} | {"counts": counts}


@pytest.fixture(scope="session")
def indexer(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Indexer().eval(), tmp_path_factory.mktemp("indexer") / "model.onnx"
    exported = OnnxExporter().export(module, indexer_inputs(21), OnnxConfig(dynamic=True))
    ir.save(exported.program, path)
    return module, rewritten(path)[0]


def test_transformers_indexer(backend, indexer):
    module, path = indexer
    assert {"IndexerLogits", "SelectTop"} <= set(op_types(path))
    assert not {"Relu", "TopK"} & set(op_types(path))
    session = open_session(path, backend)
    if backend.startswith("gpu"):
        assert not {"IndexerLogits", "SelectTop"} & set(kvfuse.cpu_nodes(session))
    torch.manual_seed(1)
    for tokens in (9, 30):
        inputs = indexer_inputs(tokens)
        actual = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]
        # The export leaves out the padding of rows shorter than k.
        np.testing.assert_array_equal(actual, module(**inputs)[..., :tokens])
