"""A model that was opened before opens without onnx, and never as what it no longer is."""

import os
import shutil
import subprocess
import sys

import pytest

import kvfuse
from kvfuse.store import graphs

HEAVY = {"onnx", "onnx_ir", "onnxscript", "ml_dtypes", "sympy", "torch", "transformers"}


@pytest.fixture
def model(rewritten, tmp_path, store_root):
    return shutil.copytree(rewritten("genai-fp32"), tmp_path / "model")


def draw(folder):
    cache = kvfuse.KVCache(kvfuse.session(folder, "cpu", samples=True), capacity=16)
    return cache.sample([[1, 93, 27]], 8).tolist()


def test_what_each_run_imports(versions, store_root):
    script = """if True:
        import atexit, sys, kvfuse.cli
        atexit.register(lambda: print(*sys.modules, file=sys.stderr))
        kvfuse.cli.main()"""
    options = "Hi", "--raw", "--max-tokens=8", "--device=cpu"
    command = [sys.executable, "-c", script, "generate", versions[0].folder, *options]
    environment = os.environ | {"KVFUSE_CACHE": str(store_root)}
    for unwanted in ({"torch", "transformers"}, HEAVY):
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert run.stdout == versions[0].text
        assert unwanted & {*run.stderr.split()} == set()


def test_every_public_name_is_there():
    assert all(hasattr(kvfuse, name) and name in dir(kvfuse) for name in kvfuse.__all__)
    assert not hasattr(kvfuse, "absent")


def test_a_graph_is_read_once(model, monkeypatch):
    expected = draw(model)
    monkeypatch.delattr(graphs, "prepare")
    assert draw(model) == expected


def test_another_model_in_its_place(model, rewritten):
    other = rewritten("genai-fp32", dtype="fp16")
    draw(model)
    shutil.copytree(other, model, dirs_exist_ok=True)
    assert draw(model) == draw(other)


def test_weights_that_are_damaged_later(model):
    draw(model)
    os.truncate(model / "model.onnx.data", 100)
    with pytest.raises(kvfuse.Error, match="is cut off"):
        draw(model)


def test_a_link_to_weights_that_moves(model):
    link = model / "model.onnx.data"
    link.symlink_to(link.rename(model / "first"))
    expected = draw(model)
    link.unlink()
    link.symlink_to((model / "first").rename(model / "second"))
    assert draw(model) == expected


@pytest.mark.parametrize("kept", [0, 70, -1])
def test_a_damaged_file_is_not_used(model, store_root, kept):
    expected = draw(model)
    (file,) = (store_root / "graphs").iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert draw(model) == expected


def test_only_the_latest_are_kept(model, store_root, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_FILES", 2)
    for samples in (False, True, "host"):
        kvfuse.session(model, "cpu", samples=samples)
    assert len(list((store_root / "graphs").iterdir())) == 2


def test_a_graph_that_holds_its_weights_is_not_kept(model, store_root, monkeypatch):
    monkeypatch.setattr(graphs, "_LARGEST_GRAPH", 100)
    assert draw(model) == draw(model)
    assert not store_root.exists()


def test_no_store_is_needed(model, store_root):
    expected = draw(model)
    shutil.rmtree(store_root)
    store_root.touch()
    assert draw(model) == expected
