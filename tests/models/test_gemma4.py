"""Gemma 4 gives transformers' float32 logits, with each of its optional parts."""

import copy

import pytest
import torch
import transformers

import kvfuse
from fixtures.checkpoints import write_checkpoint
from fixtures.families import FAMILIES, WINDOW
from tests.support.checkpoints import built, check, configure, load, store, tensors_of

KINDS = ["sliding_attention", "full_attention"]
PLAIN = FAMILIES["qwen3"] | {
    "model_type": "gemma4_text",
    "layer_types": KINDS,
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
SMALL = PLAIN | {  # as E2B
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *KINDS, *KINDS],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": PLAIN["vocab_size"],
    "rms_norm_eps": 0.01,
}
MIXTURE = PLAIN | {  # as 26B-A4B
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "use_bidirectional_attention": "vision",
}
FORMS = {
    "plain": PLAIN | {"attention_bias": True, "layer_types": None},
    "small": SMALL,
    "mixture": MIXTURE,
    "unified": PLAIN | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
EXACT = 1e-4  # scores are not scaled down, so they round more


@pytest.fixture
def folder(request, tmp_path):
    write_checkpoint(FORMS[request.param], tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("folder", FORMS, indirect=True)
def test_the_config_as_published_and_as_saved(folder):
    first = (check(folder, tolerance=EXACT) / "model.onnx").read_bytes()
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert (built(folder) / "model.onnx").read_bytes() == first


@pytest.mark.parametrize("folder", ["small", "mixture"], indirect=True)
def test_a_gpu_takes_the_whole_model(folder):
    out = check(folder, tolerance=EXACT, device="gpu:0")
    assert not kvfuse.cpu_nodes(kvfuse.session(out, "gpu:0"))


@pytest.mark.parametrize("folder", ["small", "mixture"], indirect=True)
def test_int8_weights_and_an_fp8_cache(folder):
    softer = {n: each / 4 if "q_norm" in n else each for n, each in tensors_of(folder).items()}
    check(store(folder, softer), tolerance=0.3, quantize="int8", kv_cache="fp8")


def test_as_published_beside_a_vision_model(tmp_path):
    parts = copy.deepcopy({"text_config": SMALL, "vision_config": VISION})
    kind, folder = transformers.AutoModelForImageTextToText, tmp_path / "model"
    torch.manual_seed(0)
    kind.from_config(transformers.AutoConfig.for_model("gemma4", **parts)).save_pretrained(folder)
    unread = {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(64, 64)}
    store(configure(folder, text_config=SMALL), tensors_of(folder) | unread)
    check(folder, load(folder, kind), EXACT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 1}, "no earlier one of its kind"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "1.intermediate_size"),
        ({"per_layer_config": {"7": {"head_dim": 8}}}, "per_layer_config.7"),
    ],
)
@pytest.mark.parametrize("folder", ["plain"], indirect=True)
def test_refused_settings(folder, settings, message):
    with pytest.raises(kvfuse.Error, match=message):
        built(configure(folder, **settings))
