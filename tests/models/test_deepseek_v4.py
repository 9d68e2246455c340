"""DeepSeek-V4 gives transformers' float32 logits, however its tokens arrive."""

import functools
import shutil

import numpy as np
import onnxruntime as ort
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import kvfuse
from fixtures.deepseek_v4 import HEAVY, SLIDING, SPARSE, TINY, publish, write_saved
from kvfuse.cache.copying import CopyingCache
from kvfuse.format.layout import read_layout
from tests.simulator.trace import tracing
from tests.support.checkpoints import built, configure, decoded, expected, load, store, tensors_of
from tests.support.graphs import assert_close, open_session

# Long enough for the windows' buffers to slide, and for the indexer to keep 3 groups of 40.
TEXTS = np.random.default_rng(0).integers(3, 100, (3, 160))
SHORT = TEXTS[0, :27].tolist()
EXACT = 1e-4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_saved(tmp_path_factory.mktemp("v4") / "saved")


@pytest.fixture(scope="module")
def model(saved):
    return built(saved)


@pytest.fixture(scope="module")
def session_on(model):
    return functools.cache(lambda device, **options: kvfuse.session(model, device, **options))


@pytest.fixture(scope="module")
def logits_of(saved):
    reference = load(saved)
    return lambda tokens: expected(reference, list(tokens))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def dequantised(folder):
    """A float32 twin, by transformers' own reading of the codes."""
    twin, tensors = shutil.copytree(folder, folder.with_name("twin")), tensors_of(folder)
    for scale in [name for name in tensors if name.endswith(".scale")]:
        name = scale.replace(".scale", ".weight")
        parts = {"weight": tensors[name], "weight_scale_inv": tensors.pop(scale)}
        tensors[name] = Fp8Dequantize(None).convert(parts)["weight"].float()
    return store(configure(twin, quantization_config=..., expert_dtype=...), tensors)


@pytest.mark.parametrize("change", [{"index_topk": 4}, {"sliding_window": 7}])
def test_each_limit_matters_in_the_shortest_text(folder, logits_of, change):
    assert np.abs(expected(configure(folder, **change), SHORT) - logits_of(SHORT)).max() > 0.05


def test_a_prompt_chunks_and_single_steps(session_on, logits_of, device):
    cache = kvfuse.KVCache(session_on(device), capacity=83)
    parts = np.split(TEXTS[:1, :83], [1, 3, 21, 22, 23, 24, 37, 68, 69, 70, 71, 79, 80], axis=1)
    assert_close(
        np.hstack([cache.step(part) for part in parts])[0], logits_of(TEXTS[0, :83]), EXACT
    )
    assert device == "cpu" or not kvfuse.cpu_nodes(cache.session)


@pytest.mark.parametrize("backend", ["bodies", "cpu", "gpu:0"])
def test_plain_runs_whose_presents_grow(model, logits_of, backend):
    session = open_session(model / "model.onnx", backend)
    cache = CopyingCache(session, read_layout(session.get_modelmeta().custom_metadata_map))
    logits = [cache.step(part) for part in np.split(np.array([SHORT]), [2, 19, 20, 21], axis=1)]
    assert_close(np.hstack(logits)[0], logits_of(SHORT), EXACT)
    assert [cache.contents(f"past_key_values.{n}.compressed").shape[2] for n in (1, 2)] == [7, 3]


def test_left_padding_is_refused_in_a_plain_run(session_on):
    session = session_on("cpu")
    feed = {
        each.name: np.zeros((1, 1, 0, each.shape[3]), np.float32)
        for each in session.get_inputs()[2:]
    }
    feed |= {"input_ids": np.array([[0, 5]]), "attention_mask": np.array([[0, 1]])}
    options = ort.RunOptions()
    options.log_severity_level = 4
    with pytest.raises(Exception, match="padding must be on the right"):
        session.run(None, feed, options)


@pytest.mark.parametrize(("device", "capacity"), [("cpu", 160), ("gpu:0", 36)])
def test_drawn_calls_on_rows_of_different_lengths(session_on, logits_of, device, capacity):
    """Steps with padding, steps of some rows, crops to any length, reorders and copies."""
    random, cache = np.random.default_rng(1), kvfuse.KVCache(session_on(device), 3, capacity)
    texts = [[], [], []]
    for turn in range(capacity // 4):
        rows = np.sort(random.permutation(3)[:2]) if turn % 5 == 4 else np.arange(3)
        width = random.choice([1, 3, capacity // 4])
        real = random.random((len(rows), width)) < 0.9
        real &= real.cumsum(1) <= capacity - cache.lengths[rows, None]
        tokens = random.integers(3, 100, real.shape)
        logits = cache.step(tokens, real, rows=rows if len(rows) < 3 else None)
        for row, own, mask, given in zip(rows, logits, real, tokens, strict=True):
            texts[row] = [*texts[row], *given[mask]]
            if mask.any():
                assert_close(own[mask], logits_of(texts[row])[-mask.sum() :], EXACT, f"turn {turn}")
        if turn % 3 == 2:
            row = random.integers(3)
            length = max(len(texts[row]) - random.choice([1, 5, random.integers(capacity)]), 0)
            cache.crop(length, row)
            texts[row] = texts[row][:length]
        if turn % 4 == 3:
            cache.reorder(order := random.integers(3, size=3))
            texts = [texts[row] for row in order]
        cache = cache.copy() if turn % 7 == 6 else cache
        assert cache.lengths.tolist() == list(map(len, texts))


def test_a_crop_to_every_length(session_on, logits_of):
    cache, right = kvfuse.KVCache(session_on("cpu"), capacity=160), logits_of(TEXTS[0])
    cache.step(TEXTS[:1, :40])
    for token in TEXTS[0, 40:]:
        cache.step([[token]])
    for length in range(159, -1, -1):
        cache.crop(length)
        assert_close(cache.step(TEXTS[:1, length, None])[0, 0], right[length], EXACT, str(length))


def test_only_the_compressed_caches_grow_with_the_capacity(session_on):
    small, large = (kvfuse.KVCache(session_on("cpu"), capacity=n).nbytes for n in (200, 1000))
    assert large - small == 4 * (800 // 4 * (32 + 16) + 800 // 10 * 32)


def test_a_step_counts_only_the_slots_that_it_reads(session_on):
    windows, pooled = 3 * 6 * 32, 4 * (32 + 16) + 2 * 32
    chosen, scored, heavy = 3 * 32, 100 // 4 * 16, 100 // 10 * 32
    cache = kvfuse.KVCache(session_on("cpu"), capacity=100)
    assert cache.bytes_a_step(100) == 4 * (windows + pooled + chosen + scored + heavy)


@pytest.mark.simulator
def test_steps_are_drawn_ahead_and_replayed(session_on, logits_of):
    cache = kvfuse.KVCache(session_on("gpu:0", samples=True), capacity=40)
    drawn = cache.sample([SHORT[:17]], 4)
    drawn = np.hstack([drawn, cache.sample(drawn[:, -1:], 3)])
    with tracing() as trace:
        drawn = np.hstack([drawn, cache.sample(drawn[:, -1:], 3)])[0].tolist()
    assert (trace.kinds().count("launch"), trace.kinds().count("graph_launch")) == (0, 3)
    assert drawn == logits_of(SHORT[:17] + drawn)[16:-1].argmax(-1).tolist()


def test_the_published_layout_gives_the_same_model(folder, model):
    out = built(publish(folder))
    assert (out / "model.onnx").read_bytes() == (model / "model.onnx").read_bytes()
    assert_close(decoded(out, tokens=SHORT), expected(folder, SHORT), EXACT)


def test_the_names_of_transformers_own_modules(folder, logits_of):
    store(folder, load(folder).state_dict())
    assert_close(decoded(built(folder), tokens=SHORT), logits_of(SHORT), EXACT)


@pytest.mark.parametrize("experts", ["fp8", "fp4"])
def test_block_fp8_as_published(folder, experts):
    report = kvfuse.build(publish(folder, experts=experts), out := folder.with_name("out"))
    assert report.skipped == ["mtp.0.norm.weight"]
    assert_close(decoded(out, tokens=SHORT), expected(dequantised(folder), SHORT), EXACT)


def test_the_published_types_on_a_gpu(tmp_path):
    """No rounding can change a choice: the table gives the experts, and every group is seen."""
    settings = TINY | {"num_hash_layers": 3, "index_topk": 8, "initializer_range": 0.05}
    folder = publish(write_saved(tmp_path / "model", settings), settings, experts="fp4")
    out = built(folder, dtype="bf16")
    assert_close(decoded(out, "gpu:0", SHORT), expected(dequantised(folder), SHORT), 4e-2)
    assert not kvfuse.cpu_nodes(kvfuse.session(out, "gpu:0"))


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_types": [SLIDING] * 2, "num_hash_layers": 0, "scoring_func": "sigmoid"},
        {"layer_types": [SPARSE, SPARSE], "compress_rate_csa": 5, "hc_mult": 3, "o_groups": 4},
        {
            "layer_types": [HEAVY, HEAVY],
            "hc_sinkhorn_iters": 1,
            "hc_eps": 0.01,
            "rope_scaling": None,
        },
        {"compress_ratios": None, "num_hidden_layers": 4, "tie_word_embeddings": True},
    ],
)
def test_other_settings(tmp_path, settings):
    settings = TINY | {"num_hidden_layers": 2} | settings
    folder = publish(write_saved(tmp_path / "model", settings), settings)
    assert_close(decoded(built(folder), tokens=SHORT), expected(folder, SHORT), EXACT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compress_ratios": [0, 4]}, "an entry for each of 3 layers"),
        ({"compress_ratios": [0, 2, 4]}, "compress_ratios"),
        ({"mlp_layer_types": ["moe", "dense", "moe"]}, "mlp_layer_types"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"hc_mult": 9}, "the limit is 8"),
        ({"o_groups": 3}, "must divide"),
        ({"qk_rope_head_dim": 24}, "index_head_dim is 16"),
        ({"rope_scaling": TINY["rope_scaling"] | {"attention_factor": 2}}, "with a gain"),
        ({"q_lora_rank": 16}, r"layers.0.attn.wq_a.weight is \[32, 64\]"),
    ],
)
def test_refused_settings(folder, settings, message):
    with pytest.raises(kvfuse.Error, match=message):
        built(configure(publish(folder), **settings))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.0.ffn.gate.tid2eid", torch.full((112, 2), 6), "experts from 6 to 6"),
        ("model.embed_tokens.weight", torch.ones(112, 64), "names of one tensor"),
        ("layers.0.attn.engram.weight", torch.ones(2), "no place for layers.0.attn.engram"),
    ],
)
def test_refused_tensors(folder, name, tensor, message):
    with pytest.raises(kvfuse.Error, match=message):
        built(store(folder, tensors_of(publish(folder)) | {name: tensor}))


def test_verify_passes_no_model_when_rounding_changes_selections(tmp_path):
    """Its router's rows differ by less than a half's precision."""
    settings = TINY | {"num_hidden_layers": 1, "layer_types": [SPARSE], "num_hash_layers": 0}
    folder = write_saved(tmp_path / "model", settings | {"max_position_embeddings": 64})
    tensors, router = tensors_of(folder), "model.layers.0.ffn.gate."
    tensors[f"{router}weight"] = tensors[f"{router}weight"][0] + 3e-5 * tensors[f"{router}weight"]
    tensors[f"{router}bias"].zero_()
    right = built(store(folder, tensors)).rename(tmp_path / "right")
    kvfuse.rewrite(built(configure(folder, sliding_window=5)), tmp_path / "half", "fp16")
    result = kvfuse.verify(right, tmp_path / "half", "cpu", prompt_tokens=20)
    assert result.own_error > 0.05
    assert not result.passed


def test_what_inspect_says(model):
    found = kvfuse.inspect(model)
    assert [layer.window for layer in found.layers] == [6, 0, 0]
    assert [layer.cache_bytes_per_token for layer in found.layers] == [4 * 32, 4 * (8 + 4), 4 * 4]
    assert (found.fused_layers, found.cpu_nodes, found.declined) == (3, [], [])


def test_int8_weights_but_no_fp8_cache(folder):
    report = kvfuse.build(folder, folder.with_name("int8"), quantize="int8")
    assert report.damage.kl_divergence < 0.1
    assert report.quantised.bytes_after < report.quantised.bytes_before / 3
    with pytest.raises(kvfuse.Error, match="compressed attention reads 16 or 32 bits"):
        built(folder, kv_cache="fp8")
