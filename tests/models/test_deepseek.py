"""The families with latent attention give transformers' float32 logits."""

import functools

import numpy as np
import pytest
import torch

import kvfuse
from fixtures.families import LATENT
from kvfuse.format import files, ops
from tests.api.cache.paged_rows import PagedRows
from tests.api.server.conftest import running
from tests.simulator.trace import tracing
from tests.support.api.stock import feed
from tests.support.checkpoints import (
    TOKENS,
    built,
    check,
    configure,
    copy_of,
    decoded,
    expected,
    load,
    store,
    tensors_of,
)
from tests.support.graphs import assert_close, open_session

V2, V3, V32 = LATENT


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A family's built model, and transformers'."""

    @functools.cache
    def of(family, **options):
        folder = copy_of(family, tmp_path_factory.mktemp(family) / "model")
        return built(folder, **options), load(folder)

    return of


@pytest.mark.parametrize("family", LATENT)
def test_a_family_as_it_is_published_and_as_it_is_held(tmp_path, family):
    model = load(folder := copy_of(family, tmp_path / "model"))
    layers = model.config.num_hidden_layers
    store(folder, tensors_of(folder) | {f"model.layers.{layers}.eh_proj.weight": torch.ones(2, 2)})
    first = (check(folder, model, 2e-5) / "model.onnx.data").read_bytes()
    model.config.save_pretrained(folder)
    assert (built(store(folder, model.state_dict())) / "model.onnx.data").read_bytes() == first


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (V2, {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}),
        (V2, {"rope_scaling": None}),
        (V3, {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 0.1}),
        (V3, {"rope_scaling": {"type": "linear", "factor": 4.0, "mscale_all_dim": 1.0}}),
        (V32, {"index_topk": 64}),
    ],
)
def test_other_settings(tmp_path, family, settings):
    check(copy_of(family, tmp_path / "model", **settings), tolerance=2e-5)


def test_the_indexer_drops_tokens(tmp_path, models):
    whole = expected(copy_of(V32, tmp_path / "model", index_topk=len(TOKENS)))
    assert np.abs(expected(models(V32)[1]) - whole)[-3:].max() > 0.1


@pytest.mark.parametrize("family", LATENT)
def test_stock_onnxruntime_with_padding_anywhere(models, family):
    out, model = models(family)
    ids, mask = np.array([TOKENS, TOKENS[::-1]]), np.ones((2, len(TOKENS)), np.int64)
    mask[1, [0, 1, 7, 12]] = 0
    for backend in ("bodies", "cpu"):
        session = open_session(out / "model.onnx", backend)
        feeds = feed(session, ids, mask, lambda past: past.shape[3])
        (logits,) = session.run(["logits"], feeds)
        for row, is_real in enumerate(mask.astype(bool)):
            wanted = expected(model, ids[row, is_real].tolist())
            assert_close(logits[row, is_real], wanted, 2e-5, backend)


@pytest.mark.parametrize("family", [V2, V32])
def test_crop_and_reorder(models, family, device):
    out, model = models(family)
    session = kvfuse.session(out, device)
    assert device == "cpu" or not kvfuse.cpu_nodes(session)
    cache, texts = kvfuse.KVCache(session, 2, 24), np.array([TOKENS, TOKENS[::-1]])
    cache.step(texts[:, :14])
    cache.crop(11)
    cache.reorder([1, 0])
    texts = texts[::-1]
    logits = np.concatenate([cache.step(texts[:, [at]]) for at in range(11, 15)], axis=1)
    for row, text in enumerate(texts):
        assert_close(logits[row], expected(model, text.tolist())[11:15], 1e-4, "logits")
    alone = cache.step(texts[1:, 15:17], rows=[1])[0]
    assert_close(alone, expected(model, texts[1].tolist())[15:17], 1e-4, "a row alone")


@pytest.mark.parametrize(("family", "device"), [(V2, "cpu"), (V32, "cpu"), (V32, "gpu:1")])
def test_the_paged_form(models, family, device, pytestconfig):
    out, model = models(family)
    if pytestconfig.getoption("--gpu"):
        device = device.replace("1", "0")
    session = kvfuse.session(out, device, samples="paged")
    assert device == "cpu" or not kvfuse.cpu_nodes(session)
    is_close = functools.partial(assert_close, tolerance=1e-4, what="logits")
    PagedRows(session, functools.partial(expected, model), check=is_close).serve()


@pytest.mark.parametrize("family", LATENT)
def test_the_engine_and_the_server(models, family):
    out, model = models(family)
    prompts, count = [TOKENS, TOKENS[:3], TOKENS[:17] + TOKENS[:2]], 5
    with kvfuse.LLM(out, "cpu", threads=1, rows=4) as llm, running(llm) as server:
        assert llm.engine.dense_reason is None
        results = llm.generate(prompts, max_tokens=count, ignore_eos=True)
        for prompt, result in zip(prompts, results, strict=True):
            greedy = expected(model, prompt + result.token_ids).argmax(-1)
            assert result.token_ids == greedy[-count - 1 : -1].tolist()
        request = {"prompt": TOKENS, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json={"model": "tiny", **request}).json()
        assert reply["choices"][0]["text"] == results[0].text
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 16


def test_the_cache_holds_the_latent_once(models):
    settings = LATENT[V32]
    sizes = settings["kv_lora_rank"] + settings["qk_rope_head_dim"], settings["index_head_dim"]
    cache = kvfuse.KVCache(kvfuse.session(models(V32)[0], "cpu"), 1, 16)
    assert [each.head_size * each.heads for each in cache.layout.caches] == [*sizes[::-1]] * 2
    assert kvfuse.inspect(models(V32)[0]).cache_bytes_per_token == 2 * 4 * sum(sizes)


def test_a_step_counts_only_the_chosen_latents(models):
    settings, path = LATENT[V32], models(V32)[0]
    latent = settings["kv_lora_rank"] + settings["qk_rope_head_dim"]
    cache = kvfuse.KVCache(kvfuse.session(path, "cpu"), 1, 16)
    with kvfuse.LLM(path, "cpu", threads=1) as llm:
        for length, chosen in [(3, 3), (100, settings["index_topk"])]:
            wanted = 2 * 4 * (chosen * latent + length * settings["index_head_dim"])
            assert cache.bytes_a_step(length) == wanted
            assert llm.engine.bytes_a_step(length) == cache.layout.weight_bytes + wanted


@pytest.mark.simulator
@pytest.mark.parametrize("family", LATENT)
def test_a_decode_step_is_one_replay(models, family):
    cache = kvfuse.KVCache(kvfuse.session(models(family)[0], "gpu:0"), 1, 16)
    assert not kvfuse.cpu_nodes(cache.session)
    for token in TOKENS[:8]:
        with tracing() as trace:
            cache.step(np.array([[token]]))
    assert trace.kinds().count("graph_launch") == 1
    assert "launch" not in trace.kinds()


@pytest.mark.parametrize("family", LATENT)
def test_block_fp8_keeps_all_codes_but_the_keys_half_of_kv_b_proj(tmp_path, family):
    tensors = tensors_of(folder := copy_of(family, tmp_path / "model"))
    coded, numbers = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if (
            weight.ndim == 2
            and "layers" in name
            and not name.endswith(("gate.weight", "s_proj.weight"))
        ):
            tiles = torch.rand([-(-size // 16) for size in weight.shape]) / 64 + 1 / 128
            scales = torch.kron(tiles, torch.ones(16, 16))[: len(weight), : weight.shape[1]]
            coded[name] = (weight / scales).to(torch.float8_e4m3fn)
            coded[f"{name}_scale_inv"], numbers[name] = tiles, coded[name].float() * scales
    model = load(store(folder, numbers))
    method = {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"}
    configure(store(folder, coded), quantization_config=method)
    graph = files.load(check(folder, model, 2e-5) / "model.onnx").graph
    bits = [node.attributes.get_int("bits") for node in filter(ops.PROJECT_HEADS.matches, graph)]
    assert bits == [0, 8] * 2


@pytest.mark.parametrize("family", [V2, V32])
def test_rounded_weights_and_an_fp8_cache(tmp_path, family):
    folder = copy_of(family, tmp_path / "model", index_topk=128)
    report = kvfuse.build(folder, out := tmp_path / "out", quantize="int8", kv_cache="fp8")
    assert report.damage.kl_divergence < 0.05
    assert {layer.cache_type for layer in report.details} == {"float8e4m3fn"}
    assert_close(decoded(out, "gpu:0"), decoded(out), 0.1, "logits")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (V2, {"norm_topk_prob": True}, "does not implement norm_topk_prob"),
        (V2, {"kv_lora_rank": 1024}, "does not implement kv_lora_rank"),
        (V3, {"scoring_func": "softmax"}, "does not implement scoring_func"),
        (V3, {"n_group": 3}, "n_group must divide 8 experts"),
        (V3, {"topk_group": 1}, "topk_group must be at most n_group, and leave 3"),
        (V3, {"num_key_value_heads": 2}, "must equal num_attention_heads"),
        (V32, {"q_lora_rank": None}, "q_lora_rank is missing"),
        (V32, {"index_topk": 5000}, "does not implement index_topk"),
    ],
)
def test_refused_settings(tmp_path, family, settings, message):
    with pytest.raises(kvfuse.Error, match=message):
        built(copy_of(family, tmp_path / "model", **settings))
