"""The store follows the Hub's commits, works offline, heals itself, and leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants

import kvfuse
from fixtures.exports import checkpoint, export
from kvfuse import export as exporter
from kvfuse import store
from kvfuse.cli.options import Dtype, source_of
from kvfuse.engine.text import chat_template
from kvfuse.session import devices
from kvfuse.store import entries
from tests.support.api.mock_hub import REPOSITORY, MockHub

TOKENS = 8
GPU = SimpleNamespace(id="gpu:0")
UNSAVEABLE = '{"temperature": 0.6, "top_p": 0.9, "top_k": 20, "length_penalty": 2.0}'


def _write_version(folder, seed, dtype):
    """A checkpoint of one layer, and transformers' greedy text from it."""
    shutil.copytree(checkpoint(), folder)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").write_text(UNSAVEABLE)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("Hi", return_tensors="pt").input_ids
    tokens = model.generate(ids, max_new_tokens=TOKENS, do_sample=False)[0, ids.shape[1] :]
    return SimpleNamespace(folder=folder, text=tokenizer.decode(tokens) + "\n")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    old = _write_version(folder / "old", 1, torch.bfloat16)
    new = _write_version(folder / "new", 2, torch.float32)
    assert old.text != new.text
    return old, new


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


@pytest.fixture
def hub(monkeypatch, tmp_path, versions, exports_once):
    server = MockHub()
    server.use(monkeypatch, tmp_path / "hub")
    server.first = server.push(versions[0].folder)
    yield server
    server.stop()


@pytest.fixture
def generate(command):
    def run(model=REPOSITORY, *options):
        flags = "--raw", f"--max-tokens={TOKENS}", "--device=cpu"
        return command("generate", model, "Hi", *flags, *options)

    return run


def _entries(store_root):
    return sorted((store_root / "models").iterdir())


def test_a_branch_that_moves_gives_the_new_text(hub, generate, versions):
    old, new = versions
    assert generate().out == old.text
    assert "(once" not in generate().err
    hub.push(new.folder)
    assert generate().out == new.text

    hub.push(old.folder, "refs/pr/1")
    for revision in (hub.first, "refs/pr/1"):
        hub.requests.clear()
        _, out, err = generate(REPOSITORY, "--revision", revision)
        assert (out, "(once" in err) == (old.text, False)
        assert len(hub.requests) == (revision != hub.first)
    assert generate().out == new.text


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
def test_offline_it_exports_from_the_hubs_cache(
    hub, generate, versions, monkeypatch, store_root, lost
):
    generate()
    shutil.rmtree(store_root / lost)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate().out == versions[0].text


def test_offline_and_without_the_export_it_names_the_rewrite(
    hub, generate, versions, monkeypatch, store_root, tmp_path
):
    generate()
    exported, rewritten = _entries(store_root)
    shutil.rmtree(exported)
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generate().err.endswith(f"name {rewritten}\n")
    assert generate(rewritten).out == versions[0].text


def test_a_failed_download_leaves_nothing_behind(hub, generate, store_root):
    status, _, err = generate("nobody/nothing")
    assert status == 1
    assert "nobody/nothing is no file or folder, and exporting it failed: 404" in err
    assert _entries(store_root) == []


def test_a_hub_id_without_the_export_extra(hub, generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "`export` extra" in generate().err


def test_weights_that_are_not_safetensors(hub, generate, versions, tmp_path):
    folder = shutil.copytree(versions[1].folder, tmp_path / "older")
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.push(folder)
    assert generate().out == versions[1].text


def test_generate_takes_every_entry_as_it_is(hub, generate, versions, store_root, tmp_path):
    generate()
    made = _entries(store_root)
    assert len(made) == 2
    for entry in made:
        assert (entry / "generation_config.json").read_text() == UNSAVEABLE
        moved = shutil.copytree(entry, tmp_path / entry.name)
        assert generate(moved).out == versions[0].text


def test_a_copied_store_makes_nothing_again(hub, generate, store_root):
    generate()
    shutil.copytree(store_root.rename(store_root.with_name("earlier")), store_root)
    assert "(once" not in generate().err


def test_a_damaged_export_is_made_again(hub, generate, versions, store_root):
    generate()
    made = _entries(store_root)
    (made[0] / "model.onnx.data").unlink()
    (made[1] / "model.onnx.data").unlink()
    assert generate().out == versions[0].text
    assert _entries(store_root) == made


def _flip_a_bit(file):
    """As a failing copy could, it keeps the size and the date."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0x40
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 9), _flip_a_bit])
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", ".seal"])
def test_a_damaged_entry_is_made_again(store_root, name, damage):
    def contents():
        entry = store.rewritten(export("genai-fp32") / "model.onnx", None, nullcontext).parent
        return {file.name: file.read_bytes() for file in entry.iterdir() if file.name != ".seal"}

    whole = contents()
    (entry,) = _entries(store_root)
    damage(entry / name)
    assert contents() == whole
    assert _entries(store_root) == [entry]


def test_a_whole_entry_is_not_read(store_root, monkeypatch):
    entry = store.rewritten(export("genai-fp32") / "model.onnx", None, nullcontext).parent
    (entry / "model.onnx.data").touch()
    assert entries.is_whole(entry)
    monkeypatch.delattr("kvfuse.format.record.digest")
    assert entries.is_whole(entry)


def test_the_key_covers_the_configs_and_the_weights(store_root, tmp_path):
    source = shutil.copytree(export("dynamo23"), tmp_path / "in") / "model.onnx"

    def rewritten():
        return store.rewritten(source, None, nullcontext)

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
    monkeypatch.setattr(store, "__file__", str(tmp_path / "store.py"))
    before = store._code_digest.__wrapped__()
    (tmp_path / "calibration.py").write_text("offset = 1")
    assert store._code_digest.__wrapped__() != before


def test_a_new_lossy_rewrite_shows_its_damage(generate):
    assert "KL divergence" in generate(export("genai-fp32"), "--kv-cache=fp8", "--max-kl=9").err


@contextmanager
def _writing_process(store_root):
    """A `generate` that has begun an entry, and goes no further."""
    script = """if True:
        import sys, kvfuse.cli, kvfuse.store
        def wait(source, path, *_, **__):
            path.parent.mkdir()
            path.write_text("half")
            print(flush=True)
            sys.stdin.read()
        kvfuse.store.rewrite = wait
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


def test_sigterm_removes_what_was_half_written(store_root):
    with _writing_process(store_root) as process:
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert _entries(store_root) == []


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


def test_a_bf16_checkpoint_runs_as_bf16_on_a_gpu(hub, store_root, versions):
    assert source_of(REPOSITORY, GPU, None)[1] == Dtype.bf16
    assert source_of(REPOSITORY, GPU, Dtype.fp16)[1] == Dtype.fp16
    assert source_of(REPOSITORY, devices.CPU, None)[1] is None
    assert source_of(str(versions[1].folder), GPU, None)[1] is None


@pytest.mark.parametrize(
    ("stated", "dtype"),
    [
        ({"torch_dtype": "bfloat16"}, Dtype.bf16),
        ({"text_config": {"dtype": "bfloat16"}}, Dtype.bf16),
        ({"text_config": {"torch_dtype": "bfloat16"}, "dtype": "float16"}, Dtype.bf16),
        ({"torch_dtype": "float16"}, Dtype.fp16),
        ({"dtype": "float32"}, None),
        ({}, None),
    ],
)
def test_a_checkpoints_type_outlasts_the_export(tmp_path, monkeypatch, store_root, stated, dtype):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"} | stated))
    (tmp_path / "model.safetensors").touch()
    model = SimpleNamespace(generation_config=transformers.GenerationConfig())
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: model)
    monkeypatch.setattr(exporter, "_write_graph", lambda _, __, path: path.touch())
    assert source_of(str(tmp_path), GPU, None)[1] == dtype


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


def test_an_export_replaces_only_its_own_files(exports_once, versions, tmp_path):
    old, new = (version.folder for version in versions)
    exporter.export_dynamo(old, tmp_path / "out")
    exporter.export_dynamo(new, tmp_path / "out")
    (tmp_path / "out" / "config.json").write_text("mine")
    with pytest.raises(kvfuse.Error, match=r"holds config\.json, which"):
        exporter.export_dynamo(new, tmp_path / "out")

    own = shutil.copytree(new, tmp_path / "own")
    exporter.export_dynamo(own, own)
    assert (own / "model.onnx").exists()
    assert all(file.read_bytes() == (own / file.name).read_bytes() for file in new.iterdir())
