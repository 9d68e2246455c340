"""Whatever takes a model takes an id or a checkpoint's folder, with no torch."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import kvfuse
from fixtures.exports import export
from tests.support.api.mock_hub import REPOSITORY

pytestmark = pytest.mark.usefixtures("without_torch")

TEXT = "A few words, to see how well they are foreseen."


@pytest.fixture(params=["id", "folder"])
def name(request, hub, versions):
    """Of a float32 checkpoint."""
    hub.push(versions[1].folder)
    return REPOSITORY if request.param == "id" else versions[1].folder


@pytest.fixture(scope="module")
def reference(versions):
    return transformers.AutoModelForCausalLM.from_pretrained(versions[1].folder)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_session_and_inspect(name, reference, command, stored):
    logits = kvfuse.KVCache(kvfuse.session(name, "cpu"), capacity=8).step([[1, 93, 27]])
    expected = reference(torch.tensor([[1, 93, 27]])).logits.detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert kvfuse.inspect(name).fused_layers == 1
    assert "1 of 1 attention layers are fused" in command("inspect", name).out
    assert len(stored()) == 1


def test_perplexity(name, reference, command, text, versions):
    ids = transformers.AutoTokenizer.from_pretrained(versions[1].folder)(TEXT).input_ids
    expected = math.exp(reference(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item())
    assert kvfuse.perplexity(name, text, "cpu").perplexity == pytest.approx(expected, 1e-4)
    result = json.loads(command("perplexity", name, text, "--device=cpu", "--json").out)
    assert result["perplexity"] == pytest.approx(expected, 1e-4)
    assert result["tokens"] == len(ids) - 1


@pytest.mark.parametrize("verb", ["build", "rewrite"])
def test_writing(name, verb, command, generate, versions, tmp_path, stored):
    counts = []
    report = getattr(kvfuse, verb)(name, tmp_path / "a", progress=lambda *c: counts.append(c))
    assert (report.fused_layers, counts[-1][0]) == (1, counts[-1][1])
    assert command(verb, name, tmp_path / "b").status == 0
    assert generate(tmp_path / "a").out == generate(tmp_path / "b").out == versions[1].text
    assert stored() == []


@pytest.mark.parametrize("verb", ["build", "rewrite"])
def test_writing_a_revision(hub, verb, command, generate, versions, tmp_path):
    hub.push(versions[1].folder, "v2")
    assert command(verb, REPOSITORY, tmp_path / "out", "--revision=v2").status == 0
    assert generate(tmp_path / "out").out == versions[1].text
    err = command(verb, versions[1].folder, tmp_path / "out", "--revision=v2").err
    assert "is for a Hugging Face id" in err


def test_a_draft(name, generate, versions):
    _, out, err = generate(name, "--draft", name)
    assert (out, "(100%)" in err) == (versions[1].text, True)


def test_with_no_original_to_compare(name, command):
    _, out, err = command("bench", name, "--device=cpu", "--contexts=3", "--turns=1", "--json")
    (timing,) = json.loads(out)["timings"]
    assert (timing["before_ms"], timing["after_ms"] > 0, "timed alone" in err) == (None, True, True)
    with pytest.raises(kvfuse.Error, match="torch's export of it, which needs kvfuse's `export`"):
        kvfuse.verify(name, name, "cpu")


@pytest.mark.parametrize(("dtype", "expected"), [([], "bfloat16"), (["--dtype=fp32"], "float")])
def test_a_checkpoint_keeps_its_type_on_every_device(hub, generate, stored, dtype, expected):
    generate(REPOSITORY, *dtype)
    assert "(once" not in generate(REPOSITORY, *dtype, "--device=auto", "--max-tokens=1").err
    assert kvfuse.inspect(*stored()).layers[0].cache_type == expected


def test_a_path_is_never_an_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kvfuse.Error, match="no such file or folder"):
        kvfuse.session(type(tmp_path)(REPOSITORY))
    assert hub.requests == []


def test_a_clone_with_a_checkpoint_and_an_export(generate, command, versions, tmp_path):
    folder = shutil.copytree(versions[1].folder, tmp_path / "clone")
    shutil.copytree(export("genai-fp32"), folder / "onnx")
    assert generate(folder).out == versions[1].text
    assert "Fused 2 of 2" in command("rewrite", folder, tmp_path / "a").out
    assert "Built 1 " in command("build", folder, tmp_path / "b").out
    assert "`kvfuse rewrite`" in command("build", folder / "onnx/model.onnx", tmp_path / "c").err
