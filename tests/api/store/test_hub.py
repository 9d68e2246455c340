"""The store follows the Hub's commits, downloads only what it needs, and works offline."""

import json
import shutil

import pytest
import transformers
from huggingface_hub import constants

from fixtures.exports import export
from kvfuse.store import sources
from tests.support.api.mock_hub import REPOSITORY


@pytest.mark.parametrize(
    ("model", "is_id"),
    [("gpt2", True), ("a/b-1.5B", True), ("a/b.onnx", False), ("./a", False), ("a/b/c", False)],
)
def test_what_counts_as_an_id(model, is_id):
    assert sources.is_hub_id(model) == is_id


def test_a_branch_that_moves_gives_the_new_text(hub, generate, versions, stored):
    old, new = versions
    assert generate().out == old.text
    hub.requests.clear()
    assert ("(once" in generate().err, len(hub.requests)) == (False, 1)
    hub.push(new.folder)
    assert generate().out == new.text
    assert len(stored()) == 1


def test_a_commit_stays_while_a_revision_names_it(hub, generate, versions, stored):
    old, new = versions
    hub.push(old.folder, "refs/pr/1")
    generate(REPOSITORY, "--revision=refs/pr/1")
    assert "(once" not in generate().err
    hub.push(new.folder)
    assert generate().out == new.text
    for revision in (hub.first, "refs/pr/1"):
        hub.requests.clear()
        _, out, err = generate(REPOSITORY, "--revision", revision)
        assert (out, "(once" in err) == (old.text, False)
        assert len(hub.requests) == (revision != hub.first)
    assert (generate().out, len(stored())) == (new.text, 2)


def test_a_wrong_revision(hub, command, generate):
    assert generate().status == 0
    assert "has no revision 'v9'" in generate(REPOSITORY, "--revision=v9").err
    assert "has no revision 'v9'" in command("bench", REPOSITORY, "--revision=v9").err
    assert "is for a Hugging Face id" in generate(export("optimum"), "--revision=main").err


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "no connection", "server error"])
def test_offline_it_uses_what_it_has(hub, generate, versions, monkeypatch, tmp_path, outage):
    old, new = versions
    hub.push(old.folder, "v1")
    generate()
    commit = hub.push(new.folder)
    generate()
    generate(REPOSITORY, "--revision=v1")
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "HF_HUB_OFFLINE")
    hub.status = 503
    if outage == "no connection":
        hub.stop()
    _, out, err = generate()
    assert (out, f"using commit {commit[:7]}" in err, "(once" in err) == (new.text, True, False)
    assert generate(REPOSITORY, "--revision=main").out == new.text
    assert generate(REPOSITORY, "--revision=v1").out == old.text
    assert generate(REPOSITORY, "--revision", hub.first).out == old.text
    assert generate(REPOSITORY, "--revision=v2")[:2] == (1, "")


@pytest.mark.parametrize("lost", ["models", "."])
def test_offline_it_builds_from_the_hubs_cache(
    hub, generate, versions, monkeypatch, store_root, lost
):
    generate()
    shutil.rmtree(store_root / lost)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate().out == versions[0].text


def test_offline_and_without_the_checkpoint_it_names_what_was_made(
    hub, generate, versions, monkeypatch, stored, tmp_path
):
    generate()
    (made,) = stored()
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate(REPOSITORY, "--dtype=fp32").err.endswith(f"name {made}\n")
    assert generate(made).out == versions[0].text


def test_offline_with_only_the_configs(hub, generate, tmp_path):
    generate()
    next((tmp_path / "hub").rglob("model.safetensors")).unlink()
    hub.status = 503
    err = generate(REPOSITORY, "--dtype=fp32").err
    assert ("downloading it failed" in err, "503" in err) == (True, True)


def test_a_failed_download_leaves_nothing_behind(hub, generate, stored):
    status, _, err = generate("nobody/nothing")
    assert status == 1
    assert "nobody/nothing is no file or folder, and downloading it failed: 404" in err
    assert stored() == []


def test_a_commit_that_cannot_be_built_leaves_the_earlier_one(hub, generate, versions, tmp_path):
    generate()
    broken = shutil.copytree(versions[1].folder, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")
    hub.push(broken)
    assert generate()[:2] == (1, "")
    hub.status = 503
    assert generate().out == versions[0].text


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_only_what_is_needed_is_downloaded(hub, generate, versions, tmp_path, shard_size):
    folder = shutil.copytree(versions[1].folder, tmp_path / "in")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, max_shard_size=shard_size)
    needed = {file.name for file in folder.iterdir()}
    assert ("model.safetensors.index.json" in needed) == (shard_size == "40KB")
    (folder / "onnx").mkdir()
    others = "pytorch_model.bin", "modeling_tiny.py", "consolidated.safetensors", "train.json"
    for name in (*others, "onnx/model.onnx", "onnx/config.json"):
        (folder / name).write_text("unwanted")
    hub.push(folder)
    assert generate().out == versions[1].text
    assert hub.downloads() == needed


@pytest.mark.parametrize("shard", [None, "pytorch_model.bin", "../model.safetensors"])
def test_no_pickle_is_downloaded(hub, generate, versions, tmp_path, shard):
    folder = shutil.copytree(versions[1].folder, tmp_path / "older")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    if shard:
        index = {"weight_map": {"lm_head.weight": shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.push(folder)
    status, _, err = generate()
    assert (status, "pytorch_model.bin" in hub.downloads()) == (1, False)
    assert ("not a safetensors file beside it" if shard else "loads no pickles") in err


def test_a_repository_of_exports(hub, generate, tmp_path, stored):
    folder = shutil.copytree(export("genai-fp32"), tmp_path / "in")
    expected = generate(export("genai-fp32")).out
    (folder / "onnx").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        (folder / name).rename(folder / "onnx" / name)
    (folder / "onnx/model_q4.onnx").write_text("unwanted")
    hub.push(folder)
    assert generate().out == expected
    assert "onnx/model_q4.onnx" not in hub.downloads()

    (folder / "onnx/model.onnx").rename(folder / "onnx/model_fp32.onnx")
    hub.push(folder)
    assert "name one of onnx/model_fp32.onnx, onnx/model_q4.onnx" in generate().err
