"""What takes torch or transformers: a family that the builder lacks, and an original to compare."""

import json
import shutil

import pytest
import torch
import transformers

import kvfuse
from fixtures.exports import checkpoint
from kvfuse import export as exporter
from kvfuse.engine.text import chat_template
from kvfuse.store import exporting, making
from tests.support.api.mock_hub import REPOSITORY
from tests.support.api.versions import UNSAVEABLE, greedy_text, write_version


@pytest.fixture(scope="module")
def exports_once(tmp_path_factory):
    """torch's exporter takes seconds, so it sees each set of weights once."""
    write_graph, folder = exporter._write_graph, tmp_path_factory.mktemp("graphs")

    def write(model, opset, path):
        made = folder / str(sum(weights.sum().item() for weights in model.parameters()))
        if not made.exists():
            made.mkdir()
            write_graph(model, opset, made / path.name)
        shutil.copytree(made, path.parent, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "_write_graph", write)
        yield


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    return write_version(tmp_path_factory.mktemp("family") / "gptj", 1, torch.bfloat16, "gptj")


def test_an_unknown_family_is_exported_and_held_once(hub, exports_once, generate, unknown, stored):
    hub.push(unknown.folder)
    first, second = (generate(REPOSITORY, "--dtype=fp32") for _ in range(2))
    assert first.out == second.out == unknown.text
    assert ("Exporting" in first.err, "(once" in second.err) == (True, False)
    (entry,) = stored()
    assert (entry / "generation_config.json").read_text() == UNSAVEABLE


def test_an_unknown_family_keeps_its_type(exports_once, unknown, tmp_path, store_root, stored):
    with pytest.warns(match="gptj.* through torch's exporter"):
        report = kvfuse.rewrite(unknown.folder, tmp_path / "out")
    assert (report.fused_layers, stored()) == (1, [])
    assert kvfuse.inspect(tmp_path / "out").layers[0].cache_type == "bfloat16"


def test_without_the_extra_it_is_refused_before_its_weights_come(
    hub, generate, unknown, without_torch
):
    hub.push(unknown.folder)
    status, _, err = generate()
    assert (status, "gptj" in err, "`export` extra" in err) == (1, True, True)
    assert "model.safetensors" not in hub.downloads()


def test_build_takes_no_unknown_family(hub, command, unknown, tmp_path):
    hub.push(unknown.folder)
    status, _, err = command("build", REPOSITORY, tmp_path / "out")
    assert (status, "gptj" in err, "model.safetensors" in hub.downloads()) == (1, True, False)


def test_an_id_is_compared_with_torchs_export(hub, exports_once, command, versions, stored):
    hub.push(versions[1].folder)
    assert kvfuse.verify(REPOSITORY, REPOSITORY, "cpu").passed
    options = "--device=cpu", "--contexts=3", "--turns=1", "--json"
    _, out, err = command("bench", REPOSITORY, *options)
    assert (json.loads(out)["timings"][0]["before_ms"] > 0, "(once" in err) == (True, False)
    (exported,) = (entry for entry in stored() if "-export-" in entry.name)
    (exported / "model.onnx.data").unlink()
    assert "Exporting" in command("verify", REPOSITORY, REPOSITORY, "--device=cpu").err
    assert len(stored()) == 2


def test_bench_says_how_to_time_what_torch_cannot_export(command):
    options = checkpoint("lfm2"), "--device=cpu", "--contexts=3", "--turns=1"
    status, _, err = command("bench", *options)
    assert (status, "exporting" in err, "--alone" in err) == (1, True, True)
    assert command("bench", *options, "--alone").status == 0


def test_an_older_vocabulary_is_converted(generate, command, versions, tmp_path, monkeypatch):
    folder = shutil.copytree(versions[1].folder, tmp_path / "in")
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    config = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "is_installed", lambda: False)
        assert f"kvfuse cache --remove {folder}" in generate(folder).err
    assert command("cache", "--remove", folder).status == 0
    assert generate(folder).out == greedy_text(folder)


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, "bf16"),
        ({"text_config": {"dtype": "bfloat16"}}, "bf16"),
        ({"text_config": {"torch_dtype": "bfloat16"}, "dtype": "float16"}, "bf16"),
        ({"torch_dtype": "float16"}, "fp16"),
        ({"dtype": "float32"}, None),
        ({}, None),
    ],
)
def test_the_type_that_a_config_states(tmp_path, stated, dtype):
    (tmp_path / "config.json").write_text(json.dumps(stated))
    assert making._saved_type(tmp_path) == dtype


def test_settings_in_config_json_outlast_the_export(exports_once, versions, tmp_path):
    folder = shutil.copytree(versions[1].folder, tmp_path / "in")
    (folder / "generation_config.json").unlink()
    settings = {"temperature": 0.5, "repetition_penalty": 1.3, "suppress_tokens": [7]}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    exported = exporter.export_dynamo(folder, tmp_path / "out")
    saved = transformers.GenerationConfig.from_pretrained(exported).to_dict()
    assert settings.items() <= saved.items()


def test_a_processors_template_outlasts_the_export(exports_once, versions, tmp_path):
    folder = shutil.copytree(versions[1].folder, tmp_path / "in")
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    (folder / "chat_template.json").write_text('{"chat_template": "Mine"}')
    assert chat_template.find(exporter.export_dynamo(folder, tmp_path / "out")) == "Mine"


def test_an_export_replaces_only_its_own_files(exports_once, unknown, versions, tmp_path):
    old, new = unknown.folder, versions[1].folder
    exporter.export_dynamo(old, tmp_path / "out")
    exporter.export_dynamo(new, tmp_path / "out")
    (tmp_path / "out" / "config.json").write_text("mine")
    with pytest.raises(kvfuse.Error, match=r"holds config\.json, which"):
        exporter.export_dynamo(new, tmp_path / "out")

    own = shutil.copytree(new, tmp_path / "own")
    exporter.export_dynamo(own, own)
    assert (own / "model.onnx").exists()
    assert all(file.read_bytes() == (own / file.name).read_bytes() for file in new.iterdir())
