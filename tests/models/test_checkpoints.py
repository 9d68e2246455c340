"""Checkpoints as they are published, and as they get damaged."""

import json
import os
import shutil
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import kvfuse
from fixtures.exports import checkpoint
from fixtures.hollow import write_hollow
from fixtures.seeded import SHAPES
from kvfuse.format import files, ops, streamed
from kvfuse.format.errors import UnknownFamily
from kvfuse.rewriting.building import build, check_family
from tests.support.checkpoints import built, check, configure, copy_of, store, tensors_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    """An untied Llama."""
    return copy_of("llama3", tmp_path / "model")


def shard(folder):
    tensors, places = tensors_of(folder), {}
    (folder / "model.safetensors").unlink()
    for part in range(3):
        names, file = sorted(tensors)[part::3], f"model-{part + 1:05}-of-00003.safetensors"
        store(folder, {name: tensors[name] for name in names}, file)
        places |= dict.fromkeys(names, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return places


def ends(out):
    """The weights of the embedding and of the head."""
    nodes = list(files.load(out / "model.onnx").graph)
    return next(filter(ops.EMBED.matches, nodes)).inputs[1], nodes[-1].inputs[1]


def test_linked_shards_with_byte_order_marks_beside_other_weights(folder, tmp_path):
    first, second, _ = (folder / name for name in sorted({*shard(folder).values()}))
    first.symlink_to(first.rename(tmp_path / "blob"))
    os.link(second, tmp_path / "hard link")
    store(folder, {"other": torch.zeros(1)}, "consolidated.safetensors")
    for file in (folder / INDEX, folder / "config.json"):
        file.write_text(file.read_text(), "utf-8-sig")
    check(folder, checkpoint("llama3"))


@pytest.mark.parametrize("stored", ["embedding", "head", "copies", "both"])
def test_a_tied_model(folder, stored):
    tensors = tensors_of(folder)
    if stored == "copies":
        tensors[HEAD] = tensors[EMBEDDING]
    tensors.pop({"embedding": HEAD, "head": EMBEDDING}.get(stored), None)
    embedding, head = ends(check(store(configure(folder, tie_word_embeddings=True), tensors)))
    assert (embedding is head) == (stored != "both")


def test_a_model_saved_without_its_head_or_prefix(tmp_path):
    folder = copy_of("qwen2", tmp_path / "model")
    check(store(folder, {n.removeprefix("model."): t for n, t in tensors_of(folder).items()}))


@pytest.mark.parametrize(
    ("prefix", "other"),
    [
        ("model.", "model.visual.pos_embed.weight"),
        ("model.language_model.", "model.vision_embedder.patch_dense.weight"),  # Gemma 4 12B's
        ("model." + "language_model." * 2, "model.language_model.visual.pos_embed.weight"),
        ("model." + "language_model." * 3, "model.language_model.visual.pos_embed.weight"),
    ],
)
def test_the_places_of_the_text_model_and_of_the_rest(folder, prefix, other):
    first = (built(folder) / "model.onnx.data").read_bytes()
    moved = {name.replace("model.", prefix): each for name, each in tensors_of(folder).items()}
    out = built(store(folder, moved | {other: torch.ones(2)}))
    assert (out / "model.onnx.data").read_bytes() == first


def test_stale_rotary_buffers_are_skipped_and_reported(folder, tmp_path):
    stale = {
        f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.ones(8).double() for n in "01"
    }
    check(store(folder, tensors_of(folder) | stale))
    assert build(folder, tmp_path / "out").skipped == list(stale)


@pytest.mark.parametrize(
    ("stored", "dtype", "wanted", "tolerance"),
    [
        (torch.bfloat16, None, "BFLOAT16", 5e-2),
        (torch.float16, None, "FLOAT16", 1e-2),
        (torch.bfloat16, "fp16", "FLOAT16", 1e-2),
        (torch.bfloat16, "fp32", "FLOAT", 1e-5),
        (torch.float32, "bf16", "BFLOAT16", 1e-1),
    ],
)
def test_types(tmp_path, stored, dtype, wanted, tolerance):
    """Gemma's 1 + w would show if it were rounded. The tensors decide, not the config."""
    folder = copy_of("gemma3", tmp_path / "model", torch_dtype="float32")
    store(folder, {name: each.to(stored) for name, each in tensors_of(folder).items()})
    graph = files.load(check(folder, None, tolerance, dtype=dtype) / "model.onnx").graph
    matrices = [node.inputs[1] for node in graph if ops.PROJECT.matches(node)]
    assert {each.dtype.name for each in (*matrices, *graph.outputs[1:])} == {wanted}


@pytest.mark.parametrize("options", [{"quantize": "int4", "dtype": "bf16"}, {"kv_cache": "fp8"}])
def test_lossy_builds_are_measured(folder, tmp_path, options):
    shard(folder)
    report = build(folder, tmp_path / "out", max_kl=10, **options)
    assert 0 < report.damage.kl_divergence < 1
    assert (report.quantised is None) == (report.details[0].cache_type == "float8e4m3fn")
    with pytest.raises(kvfuse.Error, match="nothing was written"):
        build(folder, tmp_path / "refused", max_kl=0, **options)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt2"}, "model_type = 'gpt2'"),
        ({"model_type": "llava", "text_config": {"model_type": "opt"}}, "text_config.model_type"),
        ({"hidden_act": "xielu"}, "hidden_act = 'xielu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type = 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn", "attn_factor": 0.9}}, "attn_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"is_causal": False}, "is_causal"),
        ({"head_dim": 100}, "head_dim"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
    ],
)
def test_what_is_not_implemented_is_named_from_the_config_alone(folder, settings, named):
    (folder / "model.safetensors").unlink()
    check_family(folder)
    for attempt in (check_family, built):
        with pytest.raises(UnknownFamily, match=named):
            attempt(configure(folder, **settings))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": ...}, "model_type is missing"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers is 10000000; the limit"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_parameters": {"rope_theta": 1e6}}, "rope_scaling and rope_parameters differ"),
        ({"num_hidden_layers": 3}, r"has no model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1\..* and 6 more"),
        ({"attention_bias": True}, "has no model.layers.0.self_attn.q_proj.bias"),
        ({"vocab_size": 100}, r"embed_tokens.weight is \[112, 64\], but .* \[100, 64\]"),
    ],
)
def test_a_wrong_config_is_named(folder, settings, named):
    with pytest.raises(kvfuse.Error, match=named) as raised:
        built(configure(folder, **settings))
    assert not isinstance(raised.value, UnknownFamily)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({HEAD: None}, "has no lm_head.weight"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "no place for .*up_proj.bias"),
        ({"score.weight": torch.ones(2, 64)}, "no place for score.weight"),
        ({HEAD: torch.ones(112, 64, dtype=torch.int8)}, "lm_head.weight is I8"),
        ({HEAD: torch.full((112, 64), 1e5)}, "does not fit in fp16"),
    ],
)
def test_a_wrong_tensor_is_named(folder, tmp_path, changes, named):
    store(folder, {n: t for n, t in (tensors_of(folder) | changes).items() if t is not None})
    with pytest.raises(kvfuse.Error, match=named):
        build(folder, tmp_path / "out", dtype="fp16")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "model.bin"])
def test_a_shard_is_a_safetensors_file_beside_its_index(folder, tmp_path, name):
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {HEAD: name.format(tmp_path)}}))
    with pytest.raises(kvfuse.Error, match="not a safetensors file beside it"):
        built(folder)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: os.truncate(file, file.stat().st_size - 1), "cut off"),
        (lambda file: file.write_bytes(b""), "cut off"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "loads no pickles"),
        (lambda file: shutil.copy(file, file.with_name("adapter_config.json")), "adapter"),
        (lambda file: file.with_name("config.json").unlink(), "holds no config.json"),
        (lambda file: (file.parent / shard(file.parent)[HEAD]).unlink(), "00003.safetensors: no"),
    ],
)
def test_a_wrong_file_is_named(folder, damage, named):
    damage(folder / "model.safetensors")
    with pytest.raises(kvfuse.Error, match=named):
        built(folder)


def test_the_room_on_the_disk_is_checked_first(folder, tmp_path, monkeypatch):
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size * 0.6))
    with pytest.raises(kvfuse.Error, match="MB of disk"):
        build(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    build(folder, tmp_path / "out", dtype="fp16")


@pytest.mark.parametrize(("form", "dtype"), [("bf16", None), ("bf16", "fp16"), ("gptq", None)])
def test_weights_stream(tmp_path, monkeypatch, form, dtype):
    monkeypatch.setattr(streamed, "_BAND_BYTES", 1 << 20)
    shape = replace(SHAPES["tiny"], layers=6, hidden=1024, mlp=4096, vocabulary=8192)
    write_hollow(tmp_path / "model", shape, form)
    tracemalloc.start()
    try:
        build(tmp_path / "model", tmp_path / "out", dtype)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16e6 < (tmp_path / "out/model.onnx.data").stat().st_size / 4


def test_progress_and_an_interruption(folder, tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(folder, out := tmp_path / "out", progress=interrupt)
    assert not list(out.iterdir())
    calls = []
    build(folder, out, progress=lambda *call: calls.append(call))
    done, (total,) = [done for done, _ in calls], {total for _, total in calls}
    assert (done[0], done[-1]) == (0, total)
    assert sorted({*done}) == done
    earlier = {file.name: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(KeyboardInterrupt):
        build(folder, out, dtype="fp16", progress=interrupt)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == earlier


def test_destinations(folder, tmp_path):
    def names(place):
        return {file.name for file in place.iterdir()} - {".kvfuse.json"}

    own = names(folder)
    build(folder, tmp_path / "named" / "small.onnx")
    assert names(tmp_path / "named") == own - {"model.safetensors"} | {
        "small.onnx",
        "small.onnx.data",
    }
    for dtype in ("fp32", "fp16"):
        build(folder, folder, dtype=dtype)
    assert names(folder) == own | {"model.onnx", "model.onnx.data"}
    (tmp_path / "config.json").write_text("the user's")
    with pytest.raises(kvfuse.Error, match=r"config\.json, which kvfuse did not write"):
        build(folder, tmp_path)
    with pytest.raises(kvfuse.Error, match="is a file, not a folder"):
        build(folder, folder / "model.safetensors")
