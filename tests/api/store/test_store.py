"""The store holds one copy of a model, heals itself, and leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvfuse
from fixtures.exports import export
from kvfuse import store
from kvfuse.store import entries, places
from tests.support.api.versions import UNSAVEABLE


def test_it_holds_one_copy_that_generate_takes_as_it_is(hub, generate, versions, stored, tmp_path):
    generate()
    (entry,) = stored()
    weights = versions[0].folder / "model.safetensors"
    assert (entry / "model.onnx.data").stat().st_size < 1.2 * weights.stat().st_size
    assert (entry / "generation_config.json").read_text() == UNSAVEABLE
    assert generate(shutil.copytree(entry, tmp_path / entry.name)).out == versions[0].text


def test_a_checkpoint_that_is_saved_again_takes_its_own_place(generate, versions, stored, tmp_path):
    for version in versions:
        folder = shutil.copytree(version.folder, tmp_path / "trained", dirs_exist_ok=True)
        assert generate(folder).out == version.text
        assert "(once" not in generate(folder).err
    assert len(stored()) == 1


def test_a_new_version_of_kvfuse_replaces_its_entry(generate, versions, stored, monkeypatch):
    generate(versions[0].folder)
    generate(versions[1].folder)
    before = stored()
    monkeypatch.setattr(places, "code_digest", lambda: "newer")
    assert generate(versions[0].folder).out == versions[0].text
    assert (len(stored()), len({*before} & {*stored()})) == (2, 1)


def test_a_copied_store_makes_nothing_again(hub, generate, store_root):
    generate()
    shutil.copytree(store_root.rename(store_root.with_name("earlier")), store_root)
    assert "(once" not in generate().err


def _flip_a_bit(file):
    """As a failing copy could, it keeps the size and the date."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0x40
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 9), _flip_a_bit])
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", ".seal"])
def test_a_damaged_entry_is_made_again(stored, name, damage):
    def contents():
        entry = store.fused(export("genai-fp32") / "model.onnx").parent
        return {file.name: file.read_bytes() for file in entry.iterdir() if file.name != ".seal"}

    whole = contents()
    (entry,) = stored()
    damage(entry / name)
    assert contents() == whole
    assert stored() == [entry]


def test_a_whole_entry_is_not_read(store_root, monkeypatch):
    entry = store.fused(export("genai-fp32") / "model.onnx").parent
    (entry / "model.onnx.data").touch()
    assert entries.is_whole(entry)
    monkeypatch.delattr("kvfuse.format.record.digest")
    assert entries.is_whole(entry)


def test_the_key_covers_the_configs_and_the_weights(store_root, tmp_path):
    source = shutil.copytree(export("dynamo23"), tmp_path / "in") / "model.onnx"

    def rewritten():
        return store.fused(source)

    def limit():
        return kvfuse.KVCache(kvfuse.session(rewritten(), "cpu"), capacity=1).layout.positions

    assert limit() == 512
    config = source.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 99}))
    assert limit() == 99
    before = rewritten()
    _flip_a_bit(source.with_name("model.onnx.data"))
    assert rewritten() != before


def test_the_key_covers_code_outside_the_passes(monkeypatch, tmp_path):
    home = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(places, "find_spec", lambda _: home)
    before = places.code_digest.__wrapped__()
    (tmp_path / "calibration.py").write_text("offset = 1")
    assert places.code_digest.__wrapped__() != before


def test_a_new_lossy_rewrite_shows_its_damage(generate):
    assert "KL divergence" in generate(export("genai-fp32"), "--kv-cache=fp8", "--max-kl=9").err


@contextmanager
def _writing_process(store_root):
    """A `generate` that has begun an entry, and goes no further."""
    script = """if True:
        import sys, kvfuse.cli, kvfuse.rewriting
        def wait(source, path, *_, **__):
            path.parent.mkdir()
            path.write_text("half")
            print(flush=True)
            sys.stdin.read()
        kvfuse.rewriting.rewrite = wait
        kvfuse.cli.main()"""
    arguments = "generate", export("genai-fp32"), "Hi", "--device=cpu"
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments],
        env=os.environ | {"KVFUSE_CACHE": str(store_root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        assert len(_partials(store_root)) == 1
        yield process


def _partials(store_root):
    return list(store_root.rglob(".partial-*"))


def test_sigterm_removes_what_was_half_written(store_root, stored):
    with _writing_process(store_root) as process:
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert stored() == []


def test_only_a_dead_process_loses_its_half_written_entry(generate, store_root):
    with _writing_process(store_root) as process:
        assert generate(export("genai-fp32")).status == 0
        (partial,) = _partials(store_root)
        assert (partial / "entry" / "model.onnx").read_text() == "half"
        process.kill()
        process.wait()
    assert "(once" not in generate(export("genai-fp32")).err
    assert _partials(store_root) == []


def test_the_first_of_two_processes_keeps_its_entry(tmp_path):
    def write(text, folder):
        folder.mkdir()
        (folder / "file").write_text(text)

    def write_slowly(folder):
        entries.make(tmp_path / "entry", lambda other: write("first", other))
        write("second", folder)

    entries.make(tmp_path / "entry", write_slowly)
    assert [file.read_text() for file in tmp_path.glob("*/file")] == ["first"]
