"""A rewrite replaces only kvfuse's files, and a folder opens as the model last written there."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import kvfuse
from fixtures.exports import export
from kvfuse.format import files, paths
from tests.api.session.test_hosts import genai_tokens
from tests.support.api import stock

RELEASED = Path(__file__).parents[2] / "released" / "11f114e"
MERGED = "decoder_model_merged.onnx"
PROMPT = [[1, 40, 41, 42]]


def contents(folder):
    found = (file for file in folder.rglob("*") if file.is_symlink() or file.is_file())
    return {
        str(file.relative_to(folder)): file.readlink() if file.is_symlink() else file.read_bytes()
        for file in found
    }


def logits(model):
    return kvfuse.KVCache(kvfuse.session(model, "cpu"), capacity=8).step(PROMPT)


@pytest.fixture
def first(tmp_path):
    """An export with a config, a draft head and a template that `second` lacks."""
    folder = shutil.copytree(export("genai-fp32"), tmp_path / "first")
    shutil.copy(export("optimum") / "config.json", folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    (folder / paths.HEAD_FILE).write_text("a head")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "default.jinja").write_text("First")
    (folder / "requirements.txt").write_text("the exporter's")
    return folder


@pytest.fixture
def second(tmp_path):
    """Other weights, under another name, with another tokenizer."""
    folder = tmp_path / "second"
    folder.mkdir()
    model = onnx.load(export("genai-fp32") / "model.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = np.frombuffer(weights.raw_data, np.float32)[::-1].tobytes()
    onnx.save(model, folder / MERGED)
    shutil.copy(export("optimum") / "tokenizer.json", folder)
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def refused(monkeypatch, tmp_path):
    """Checks that a rewrite names a file, changes nothing, and stops before the passes."""

    def check(name, *arguments):
        before = contents(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr("kvfuse.rewriting.rewrite_model", lambda *_: pytest.fail("too late"))
            with pytest.raises(kvfuse.Error, match=name):
                kvfuse.rewrite(*arguments)
        assert contents(tmp_path) == before

    return check


WRITTEN = [
    *("model.onnx", "model.onnx.data", "config.json", "tokenizer.json", "markov_head.onnx"),
    *("genai_config.json", "libkvfuse_cpu.so", "additional_chat_templates/default.jinja"),
]


@pytest.mark.parametrize("name", [*WRITTEN, "special_tokens_map.json", ".kvfuse.json"])
def test_a_users_file_is_never_replaced(first, out, refused, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    refused(name, first, out)


def test_a_file_that_was_edited_or_linked_is_the_users(first, second, out, refused, tmp_path):
    kvfuse.rewrite(first, out)
    for name in WRITTEN:
        file, written = out / name, (out / name).read_bytes()
        file.write_bytes(written[:-1] + b"~")
        refused(name, first, out)
        file.write_bytes(written)
    (out / "config.json").symlink_to((out / "config.json").rename(tmp_path / "shared.json"))
    refused("config.json", second, out)
    (tmp_path / "shared.json").unlink()
    refused("config.json", first, out)


def test_only_what_the_model_needs_is_copied(first, out):
    (out / "requirements.txt").write_text("mine")
    (first / "results.json").write_text("{}")
    kvfuse.rewrite(first, out)
    assert (out / "requirements.txt").read_text() == "mine"
    assert not (out / "results.json").exists()


def test_an_identical_file_is_no_conflict_and_stays_the_users(first, second, out, refused):
    shutil.copy(first / "config.json", out)
    (out / "tokenizer.json").symlink_to(first / "tokenizer.json")
    kvfuse.rewrite(first, out)
    kvfuse.rewrite(first, out, "fp16")
    assert (out / "tokenizer.json").is_symlink()
    refused("config.json, tokenizer.json", second, out)


def test_a_copy_of_an_output_is_the_users(first, out):
    kvfuse.rewrite(first, out)
    (out / ".kvfuse.json").unlink()
    kvfuse.rewrite(first, out)
    before = contents(out)
    with pytest.raises(kvfuse.Error, match=r"holds model\.onnx, model\.onnx\.data, which"):
        kvfuse.rewrite(first, out, "fp16")
    assert contents(out) == before


def test_a_renamed_output_keeps_its_weights(first, second, out, refused):
    kvfuse.rewrite(first, out)
    (out / "model.onnx").rename(out / "kept.onnx")
    refused("kept.onnx", first, out)
    refused("kept.onnx", second, out)


def test_a_file_that_appears_during_the_work_is_kept(first, out, monkeypatch):
    save = files.save
    monkeypatch.setattr(files, "save", lambda *a: (save(*a), (out / "config.json").touch()))
    with pytest.raises(kvfuse.Error, match=r"config\.json"):
        kvfuse.rewrite(first, out)
    assert contents(out) == {"config.json": b""}


def test_what_a_user_added_for_this_model_stays(second, out, refused):
    kvfuse.rewrite(export("genai-fp32"), out)
    shutil.copy(export("optimum") / "generation_config.json", out)
    kvfuse.rewrite(export("genai-fp32"), out, "fp16")
    refused("generation_config.json", second, out)


def test_a_users_model_does_not_get_anothers_folder(first, second, out, refused):
    shutil.copy(export("optimum") / "model.onnx", out)
    refused("model.onnx", second, out)
    refused("model.onnx", second, out / "named.onnx")
    refused("tokenizer.json", second / MERGED, first / "named.onnx")
    kvfuse.rewrite(second / MERGED, out / "named.onnx")
    assert paths.find_model(out) == out / "model.onnx"


def test_a_record_names_no_path(first, second, out, tmp_path):
    kvfuse.rewrite(first, out)
    outside = Path(shutil.copy(out / "model.onnx", tmp_path))
    file = out / ".kvfuse.json"
    file.write_text(file.read_text().replace('"model.onnx"', '"../model.onnx"'))
    (out / "model.onnx").unlink()
    with pytest.raises(kvfuse.Error):
        kvfuse.session(out, "cpu")
    kvfuse.rewrite(second, out)
    assert outside.exists()


@pytest.mark.parametrize("is_from_file", [False, True])
def test_nothing_stays_of_the_earlier_model(first, second, out, tmp_path, is_from_file):
    for source, name in ((first, "model.onnx"), (second, MERGED), (first, "model.onnx")):
        kvfuse.rewrite(source / name if is_from_file else source, out)
        kvfuse.rewrite(source, fresh := tmp_path / f"fresh-{source.name}")
        assert contents(out) == contents(fresh)
    assert genai_tokens(out) == genai_tokens(first)


@pytest.mark.parametrize("name", ["model.onnx", "named.onnx"])
def test_a_named_output_brings_its_tokenizer_to_kvfuses_folder(command, first, second, out, name):
    kvfuse.rewrite(first, out)
    kvfuse.rewrite(second / MERGED, out / name)
    assert kvfuse.verify(second, out, "cpu").passed
    flags = "Hi", "--device=cpu", "--max-tokens=8"
    assert command("generate", out, *flags)[:2] == (0, command("generate", second, *flags).out)
    assert not (out / paths.HEAD_FILE).exists()
    if name != "model.onnx":
        assert kvfuse.verify(first, out / "model.onnx", "cpu").passed
        assert "now those of named.onnx" in command("generate", out / "model.onnx", *flags).err


def test_variants_share_a_folder_that_opens_as_the_last(second, out):
    shutil.copy(export("optimum") / "model.onnx", second / "other.onnx")
    for name in (MERGED, "other.onnx", MERGED):
        kvfuse.rewrite(second / name, out)
        assert np.array_equal(logits(out), logits(out / name))
    assert not np.allclose(logits(out), logits(out / "other.onnx"))
    (out / ".kvfuse.json").write_text("{")
    with pytest.raises(kvfuse.Error, match="record of its files is damaged"):
        logits(out)
    (out / "other.onnx").unlink()
    assert paths.find_model(out) == out / MERGED


def test_the_sources_own_folder_still_names_the_source(first):
    before = contents(first)
    for dtype in ("fp16", None):
        kvfuse.rewrite(first, first / "fused.onnx", dtype)
    assert before.items() <= contents(first).items()
    assert paths.find_model(first) == first / "model.onnx"
    assert kvfuse.verify(first, first / "fused.onnx", "cpu").passed


def test_an_earlier_model_that_is_the_input_stays(first, out, refused, tmp_path):
    kvfuse.rewrite(first, out)
    (linked := tmp_path / "linked").mkdir()
    (linked / "other.onnx").symlink_to(out / "model.onnx")
    (linked / "model.onnx.data").symlink_to(out / "model.onnx.data")
    refused("belongs to the input", linked, out)


def test_a_folder_that_a_released_version_wrote(second, out, refused):
    shutil.copytree(RELEASED / "int4", out, dirs_exist_ok=True)
    refused("chat_template.jinja, tokenizer.json, tokenizer_config.json", second, out)
    config = json.loads((export("genai-fp32") / "genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = "libkvfuse_cpu.so"
    (out / "genai_config.json").write_text(json.dumps(config, indent=4) + "\n")
    (out / "libkvfuse_cpu.so").write_text("an older build")
    kvfuse.rewrite(export("genai-fp32"), out)
    assert genai_tokens(out) == genai_tokens(export("genai-fp32"))


def test_a_released_model_gives_way_to_one_of_another_name(second, out):
    for file in (RELEASED / "int4").glob("model.*"):
        shutil.copy(file, out)
    kvfuse.rewrite(second, out)
    assert [file.name for file in out.glob("model.*")] == []
    assert kvfuse.verify(second, out, "cpu").passed


def test_a_kill_at_any_rename_is_mended_by_the_next_rewrite(
    first, second, out, tmp_path, monkeypatch
):
    kvfuse.rewrite(first, out)
    states, rename = [], Path.rename

    def rename_and_copy(source, target):
        rename(source, target)
        states.append(shutil.copytree(out, tmp_path / f"state-{len(states)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        kvfuse.rewrite(second, out)
    assert len(states) > 10
    for state in states[:-1]:
        assert {file.name for file in state.glob("*.onnx")} <= {paths.HEAD_FILE}
        kvfuse.rewrite(second, state)
        assert contents(state) == contents(out)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    folder = shutil.copytree(export("optimum"), tmp_path / "repo")
    (folder / "onnx").mkdir()
    shutil.copy(folder / "model.onnx", folder / "onnx" / "model_q4.onnx")
    (folder / "model.onnx").rename(folder / "onnx" / "model.onnx")
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.mark.parametrize("name", ["fused/", "fused", "new/Qwen2.5-0.5B", "fused.onnx/"])
def test_a_file_becomes_a_folder_that_generate_takes(command, repository, name):
    assert command("rewrite", "repo/onnx/model_q4.onnx", name).status == 0
    flags = "Hi", "--device=cpu", "--max-tokens=8"
    assert command("generate", name, *flags)[:2] == (0, command("generate", "repo", *flags).out)
    for file in repository.glob("*.j*"):
        assert Path(name, file.name).read_bytes() == file.read_bytes()


def test_from_python_a_name_without_the_suffix_is_a_folder(repository, refused):
    source = repository / "onnx" / "model_q4.onnx"
    kvfuse.rewrite(source, Path("fused"))
    assert logits("fused")[0, -1].argmax() == stock.greedy(PROMPT[0], 1)[0]
    assert Path("fused/tokenizer.json").exists()
    kvfuse.rewrite(source, "alone.onnx")
    assert Path("alone.onnx").is_file()
    assert not Path("tokenizer.json").exists()
    Path("notes").write_text("mine")
    refused("is a file, not a folder", source, "notes")


def test_an_export_in_a_folder_named_onnx_keeps_its_own_config(tmp_path, out):
    source = shutil.copytree(export("dynamo23"), tmp_path / "onnx")
    (source / "tokenizer.json").unlink()
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 3}')
    kvfuse.rewrite(source, out)
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert kvfuse.KVCache(kvfuse.session(out, "cpu"), capacity=1).layout.positions == 512


@pytest.mark.parametrize("path", [None, 3, b"model.onnx", "x" * 300])
def test_what_is_no_path(first, refused, path):
    problem = "too long" if isinstance(path, str) else "a str or a Path"
    refused(problem, first, path)
    refused(problem, path, first)
    with pytest.raises(kvfuse.Error, match=problem):
        kvfuse.session(path)


def test_an_empty_file_may_reserve_the_outputs_name(second, out):
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=out) as file:
        kvfuse.rewrite(second / MERGED, file.name)
        assert kvfuse.inspect(file.name).is_rewritten
