"""`kvfuse inspect` and `kvfuse rewrite`: what they say of a model."""

import json
import shutil
from collections import Counter

import onnx_ir as ir
import pytest

import kvfuse
from fixtures.exports import export
from tests.support.api import stock

TINY = """\
2 of 2 attention layers {}.
  layers 0-1: 4 heads over 2 of 32, float cache, 512 bytes a token
Cache: 1,024 bytes a token.
With the GPU provider: 0 nodes on the CPU.
"""


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def no_decoder(tmp_path):
    x, y = (ir.val(name, ir.DataType.FLOAT, [3]) for name in "xy")
    nodes = [ir.node("Relu", [x], outputs=[y])]
    graph = ir.Graph([x], [y], nodes=nodes, opset_imports={"": 21}, name="relu")
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "relu.onnx")
    return tmp_path / "relu.onnx"


@pytest.fixture
def half_fusable(tmp_path):
    """The second layer also gives its attention scores, which no kernel of kvfuse's does."""

    def output_scores(graph):
        node = [node for node in graph if node.op_type == "GroupQueryAttention"][1]
        node.name = "second\x1b[2J[red]layer"
        node.attributes.add(ir.AttrInt64("qk_output", 1))
        node.resize_outputs(4)
        node.outputs[3].name, node.outputs[3].dtype = "scores", ir.DataType.FLOAT
        graph.outputs.append(node.outputs[3])

    return stock.edited(export("genai-fp32"), tmp_path / "half", output_scores)


@pytest.mark.parametrize("exporter", ["optimum", "dynamo23", "genai-fp32"])
def test_an_original_and_its_rewritten_form(command, rewritten, exporter):
    assert command("inspect", export(exporter)).out == TINY.format("fuse")
    assert command("inspect", rewritten(exporter)).out == TINY.format("are fused")


def test_json(command, rewritten):
    result = json.loads(command("inspect", rewritten(dtype="fp16"), "--json").out)
    summary = {"is_rewritten": True, "fused_layers": 2, "cache_bytes_per_token": 512}
    nothing_else = {"sparse_ops": 0, "declined": [], "cpu_nodes": []}
    assert result == summary | nothing_else | {"layers": result["layers"]}
    assert [(layer["past_key"], layer["cache_type"]) for layer in result["layers"]] == [
        (f"past_key_values.{index}.key", "float16") for index in range(2)
    ]


def test_it_writes_nothing(command, tmp_path, monkeypatch):
    folder = shutil.copytree(export("genai-int4"), tmp_path / "model")
    monkeypatch.chdir(folder)
    assert command("inspect", ".").status == 0
    assert contents(folder) == contents(export("genai-int4"))
    assert list(tmp_path.iterdir()) == [folder]


def test_a_layer_that_does_not_fuse(command, half_fusable, tmp_path):
    assert command("rewrite", half_fusable, tmp_path / "out").status == 0
    for model in (half_fusable, tmp_path / "out"):
        first, second = kvfuse.inspect(model).layers
        assert (first.fused, second.fused, second.op_type) == (True, False, "GroupQueryAttention")
        assert second.node.startswith("second")
        assert "qk" in second.reason
        out = command("inspect", model).out
        assert "layer 1: left GroupQueryAttention 'second" in out
        assert out.count(second.reason) == 1
        assert "\x1b" not in out


def test_a_partly_fused_model_verifies_but_does_not_run_in_place(half_fusable, tmp_path):
    kvfuse.rewrite(half_fusable, tmp_path / "out")
    result = kvfuse.verify(half_fusable, tmp_path / "out", "cpu")
    assert result.passed, str(result)
    assert "1 of the model's attention layers are not fused" in result.skipped["in place"]


def test_it_foretells_what_the_provider_leaves_to_the_cpu(half_fusable, tmp_path, gpu):
    kvfuse.rewrite(half_fusable, tmp_path / "out")
    foretold = Counter(node.op_type for node in kvfuse.inspect(half_fusable).cpu_nodes)
    assert foretold["GroupQueryAttention"] == 1
    assert foretold == kvfuse.cpu_nodes(kvfuse.session(tmp_path / "out", gpu))


def test_a_model_with_nothing_to_fuse_says_so(command, no_decoder, tmp_path):
    inspected = command("inspect", no_decoder)
    assert (inspected.status, inspected.out[:15]) == (0, "Nothing to fuse")
    assert json.loads(command("inspect", no_decoder, "--json").out)["layers"] == []
    written = command("rewrite", no_decoder, tmp_path / "out.onnx")
    assert (written.status, written.out[:15]) == (1, "Nothing to fuse")


@pytest.mark.parametrize(
    ("exporter", "dtype"), [("optimum", None), ("dynamo23", "bf16"), ("genai-int4", None)]
)
def test_a_second_rewrite_changes_nothing(command, rewritten, tmp_path, exporter, dtype):
    first = rewritten(exporter, dtype=dtype)
    status, out, _ = command("rewrite", first, tmp_path / "second")
    assert (status, out[:12]) == (0, "Fused 2 of 2")
    assert contents(tmp_path / "second") == contents(first)


@pytest.mark.parametrize("name", ["inspect", "rewrite", "verify", "generate"])
@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_no_model_gives_one_line(command, tmp_path, name, content):
    file = tmp_path / "model.onnx"
    if content is not None:
        file.write_bytes(content)
    shutil.copy(export("optimum") / "tokenizer.json", tmp_path)
    status, out, err = command(name, file, *([] if name == "inspect" else [tmp_path / "other"]))
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert str(tmp_path) in err.splitlines()[-1]
