"""Weights stream from any layout of files to a model that loads."""

import filecmp
import os
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import kvfuse
from benchmarks.rewrite_scale import cost
from fixtures import seeded
from fixtures.exports import export
from kvfuse.format import files, streamed


def _are_same(a, b):
    return all(filecmp.cmp(a / f, b / f, shallow=False) for f in ("model.onnx", "model.onnx.data"))


@pytest.mark.parametrize("one_file", [True, False])
def test_every_tensor_external(tmp_path, one_file):
    original, source = export("optimum"), tmp_path / "in"
    source.mkdir()
    onnx.save(
        onnx.load(original / "model.onnx"),
        source / "model.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        size_threshold=0,
        convert_attribute=True,
    )
    result = tmp_path / "another" / "folder"
    assert kvfuse.rewrite(source, result).fused_layers == 2
    shutil.rmtree(source)
    assert kvfuse.verify(original, result, "cpu").passed


@pytest.mark.parametrize(
    ("exporter", "family", "dtype"),
    [("optimum", "tiny", "bf16"), ("genai-fp32", "tiny", None), ("genai-int4", "tiny", None)],
)
def test_the_band_size_changes_no_byte(tmp_path, monkeypatch, exporter, family, dtype):
    kvfuse.rewrite(export(exporter, family), tmp_path / "whole", dtype)
    monkeypatch.setattr(streamed, "_BAND_BYTES", 20_000)
    kvfuse.rewrite(export(exporter, family), tmp_path / "banded", dtype)
    assert _are_same(tmp_path / "whole", tmp_path / "banded")


@pytest.mark.parametrize(("exporter", "family"), [("optimum", "tiny"), ("genai-fp32", "gemma2")])
def test_a_tied_head_is_stored_once(tmp_path, exporter, family):
    kvfuse.rewrite(export(exporter, family), tmp_path)
    graph = files.load(tmp_path / "model.onnx").graph
    (embed,) = _embeddings(graph)
    assert [node.op_type for node in embed.inputs[1].consumers()] == ["Embed", "Project"]


def _embeddings(graph):
    return [n for n in graph if n.op_type == "Embed" and n.inputs[0].name == "input_ids"]


def test_tables_that_differ_in_their_last_element_are_not_tied(monkeypatch):
    monkeypatch.setattr(streamed, "_BAND_BYTES", 100)
    table = np.arange(600, dtype=np.float32).reshape(30, 20)
    head = table.T.copy()
    assert streamed.are_equal(ir.Tensor(table), streamed.transposed(ir.Tensor(head)))
    head[-1, -1] += 1
    assert not streamed.are_equal(ir.Tensor(table), streamed.transposed(ir.Tensor(head)))


def test_more_than_2_gb_of_weights_stream(tmp_path):
    """The vocabulary grows into a hole in the data file, so the input costs no disk."""
    model = ir.load(seeded.write_llama(tmp_path / "in", "tiny"))
    hidden, vocabulary = 128, 4_300_000
    table = next(node for node in model.graph if node.inputs[-1].name == "input_ids").inputs[0]
    table.shape = ir.Shape([vocabulary, hidden])
    table.const_value = tensor = ir.ExternalTensor(
        "table", 0, 4 * vocabulary * hidden, table.dtype, shape=table.shape, name=table.name
    )
    model.graph.outputs[0].shape = ir.Shape(["batch", "tokens", vocabulary])
    ir.save(model, tmp_path / "in" / "model.onnx")
    (tmp_path / "in" / "table").touch()
    os.truncate(tmp_path / "in" / "table", tensor.nbytes)

    try:
        measured = cost(tmp_path / "in", tmp_path / "out")
        assert measured.report.fused_layers == 2
        assert measured.peak_bytes < 500e6
        assert (tmp_path / "out" / "model.onnx.data").stat().st_size > 2**31
        onnx.checker.check_model(tmp_path / "out" / "model.onnx")
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


def test_links_as_in_the_hugging_face_cache(tmp_path):
    original = export("genai-fp32")
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for index, name in enumerate(("model.onnx", "model.onnx.data")):
        shutil.copy(original / name, tmp_path / "blobs" / str(index))
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{index}")
    kvfuse.rewrite(tmp_path / "snapshot", tmp_path / "linked")
    kvfuse.rewrite(original, tmp_path / "plain")
    assert _are_same(tmp_path / "linked", tmp_path / "plain")


def test_paths_with_spaces_and_accents(tmp_path):
    source = shutil.copytree(export("genai-fp32"), tmp_path / "mes modèles [v2]")
    (source / "model.onnx").rename(source / "größer 1.onnx")
    kvfuse.rewrite(source, tmp_path / "déjà vu")
    assert kvfuse.verify(source, tmp_path / "déjà vu" / "größer 1.onnx", "cpu").passed


@pytest.mark.parametrize(("kept_in", "given"), [(".", "."), ("onnx", "."), ("onnx", "onnx")])
def test_the_config_and_tokenizer_come_along(tmp_path, kept_in, given):
    source = shutil.copytree(export("optimum"), tmp_path / "in")
    (source / "onnx").mkdir()
    (source / "model.onnx").rename(source / kept_in / "model.onnx")
    assert kvfuse.rewrite(source / given, tmp_path / "out").fused_layers == 2
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert filecmp.cmp(source / name, tmp_path / "out" / name, shallow=False)
