"""A damaged input is an error that names the file and the cause, and no failure loses data."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import kvfuse
from fixtures import seeded

_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = seeded.write_llama(tmp_path_factory.mktemp("whole"), "tiny").parent
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def model(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "in") / "model.onnx"


def _data(model):
    return model.with_name("model.onnx.data")


def _contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def _edited(change):
    def edit(model):
        proto = onnx.load(model, load_external_data=False)
        change(proto)
        model.write_bytes(proto.SerializeToString())

    return edit


def _first(proto, op_type):
    return next(node for node in proto.graph.node if node.op_type == op_type)


def _weight(proto):
    return next(tensor for tensor in proto.graph.initializer if tensor.external_data)


def _data_moved_up(name):
    def move(model):
        moved = _data(model).rename(model.parent.parent / "moved")

        def point(proto):
            for entry in (e for tensor in proto.graph.initializer for e in tensor.external_data):
                entry.value = name(moved) if entry.key == "location" else entry.value

        _edited(point)(model)

    return move


def _data_linked_out(model):
    _data(model).symlink_to(_data(model).rename(model.parent.parent / "moved"))


def _cycle(proto):
    _first(proto, "Sigmoid").input[0] = "logits"


def _without_scales(proto):
    node = _first(proto, "Gather")
    node.domain, node.op_type = "com.microsoft", "GatherBlockQuantized"


def _newer(proto):
    _first(proto, "Sigmoid").domain = "ai.kvfuse"
    proto.opset_import.add(domain="ai.kvfuse", version=99)


def _nested(proto):
    graph = proto.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g


DAMAGE = {
    "empty": (lambda m: m.write_bytes(b""), "is empty"),
    "cut off": (lambda m: os.truncate(m, 3000), "cut off"),
    "a web page": (lambda m: m.write_text("<!DOCTYPE html><title>404</title>"), "not a readable"),
    "an LFS pointer": (lambda m: m.write_bytes(_POINTER), "Git LFS pointer"),
    "over 2 GiB": (lambda m: os.truncate(m, 2**31), "under 2 GiB"),
    "no data": (lambda m: _data(m).unlink(), r"model\.onnx\.data is missing"),
    "cut-off data": (lambda m: os.truncate(_data(m), 10_000), "cut off, at 10000 of"),
    "data an LFS pointer": (lambda m: _data(m).write_bytes(_POINTER), r"\.data: a Git LFS"),
    "data above": (_data_moved_up(lambda _: "../moved"), "outside the model's folder"),
    "data absolute": (_data_moved_up(str), "outside the model's folder"),
    "data linked out": (_data_linked_out, "outside the model's folder"),
    "a newer op set": (_edited(_newer), "version 99.*upgrade kvfuse"),
    "a lost node": (
        _edited(lambda p: p.graph.node.remove(_first(p, "Sigmoid"))),
        "which nothing computes",
    ),
    "a lost input": (_edited(lambda p: _first(p, "MatMul").input.pop()), "lacks its input B"),
    "a lost attribute": (_edited(lambda p: _first(p, "Cast").attribute.pop()), "attribute to"),
    "no scales": (_edited(_without_scales), "lacks its input scales"),
    "a wrong shape": (_edited(lambda p: _weight(p).dims.append(2)), "does not fit its shape"),
    "a cycle": (_edited(_cycle), "has a cycle"),
    "nested too deep": (_edited(_nested), "not a readable"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(model, name, monkeypatch):
    damage, cause = DAMAGE[name]
    damage(model)
    monkeypatch.chdir(model.parent)
    for path in (model, model.name):
        with pytest.raises(kvfuse.Error, match=rf"model\.onnx.*{cause}"):
            kvfuse.rewrite(path, "out.onnx")
        with pytest.raises(kvfuse.Error, match=cause):
            kvfuse.session(path, "cpu")
    assert not Path("out.onnx").exists()


def test_the_command_line_shows_one_line(model, tmp_path):
    DAMAGE["a lost node"][0](model)
    command = [sys.executable, "-m", "kvfuse", "rewrite", model, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Rewriting"))
    assert result.returncode == 1
    assert "the model is damaged" in line


@pytest.mark.filterwarnings("ignore:Ignoring unknown external data")
def test_flipped_bits_raise_only_our_error(model, tmp_path):
    intact, messages = model.read_bytes(), []
    for seed in range(50):
        choose, damaged = random.Random(seed), bytearray(intact)
        for _ in range(3):
            damaged[choose.randrange(len(damaged))] ^= 1 << choose.randrange(8)
        model.write_bytes(damaged)
        try:
            kvfuse.rewrite(model, tmp_path / "out.onnx")
        except kvfuse.Error as error:
            messages.append(str(error))
    assert len(messages) > 10
    assert all(str(model) in message for message in messages)


@pytest.mark.parametrize("output", [".", "model.onnx", "model.onnx.data", "../link/model.onnx"])
def test_the_input_is_never_overwritten(whole, model, tmp_path, output):
    (tmp_path / "link").symlink_to(model.parent)
    with pytest.raises(kvfuse.Error, match="belongs to the input"):
        kvfuse.rewrite(model, model.parent / output)
    assert _contents(model.parent) == _contents(whole)


@pytest.fixture
def earlier(whole, tmp_path):
    """A folder with an earlier output, in another type than the rewrites that follow."""
    kvfuse.rewrite(whole, tmp_path / "out", "fp16")
    return tmp_path / "out"


def test_a_full_disk_leaves_the_earlier_output(whole, earlier):
    before, limits = _contents(earlier), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(kvfuse.Error, match="cannot be written"):
            kvfuse.rewrite(whole, earlier)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert _contents(earlier) == before
    assert {file.name for file in earlier.iterdir()} == before.keys()


def test_a_killed_rewrite_leaves_the_earlier_output_and_the_next_cleans_up(whole, earlier):
    """The kernel kills the process, with no chance to clean up, part-way through the weights."""
    before = _contents(earlier)
    script = """if True:
        import resource, signal, sys, kvfuse
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        kvfuse.rewrite(*sys.argv[1:])"""
    result = subprocess.run([sys.executable, "-B", "-c", script, whole, earlier])
    assert result.returncode == -signal.SIGXFSZ
    assert _contents(earlier) == before
    assert (earlier / ".model.onnx.partial").exists()
    kvfuse.rewrite(whole, earlier)
    assert {file.name for file in earlier.iterdir()} == before.keys()


def test_a_model_never_stands_beside_anothers_weights(whole, earlier, monkeypatch):
    before, seen, rename = _contents(earlier), [], Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda a, b: (rename(a, b), seen.append(_contents(earlier)))
    )
    kvfuse.rewrite(whole, earlier)
    assert seen[-1] == _contents(earlier) != before
    assert not any("model.onnx" in state for state in seen[:-1])


@pytest.mark.parametrize("moves", range(6))
def test_an_interrupted_swap_is_undone(whole, earlier, monkeypatch, moves):
    before, count, rename = _contents(earlier), iter(range(99)), Path.rename

    def interrupted(source, target):
        if next(count) == moves:
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kvfuse.rewrite(whole, earlier)
    assert _contents(earlier) == before
