"""Each family gives transformers' float32 logits."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers

import kvfuse
from fixtures.checkpoints import write_checkpoint
from fixtures.exports import SMOLLM2, checkpoint, export
from fixtures.families import FAMILIES, LONGROPE_SWITCH, WINDOW
from kvfuse.format import files
from kvfuse.format.layout import read_layout
from kvfuse.rewriting.building import build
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
from tests.support.graphs import assert_close

BUILT = ("tiny", "llama3", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "phi3-longrope")
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = FAMILIES["phi3-longrope"]["rope_scaling"]

# Changes to a family's config that call for no other tensors.
SETTINGS = {
    "linear": ("llama3", {"rope_scaling": {"type": "linear", "factor": 3}}),
    "yarn": ("qwen2", {"rope_scaling": YARN}),
    "yarn-untruncated": ("qwen3", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4}}),
    "yarn-mscale": ("llama3", {"rope_scaling": YARN | {"mscale": 2, "mscale_all_dim": 0.7}}),
    "yarn-amplitude": ("llama3", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    "both-spellings": ("llama3", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
    "su": ("phi3-longrope", {"rope_scaling": LONGROPE | {"type": "su"}}),
    "gelu": ("llama3", {"hidden_act": "gelu", "rms_norm_eps": 0.01}),
    "relu": ("llama3", {"hidden_act": "relu"}),
    "no-window": ("mistral", {"sliding_window": None}),
    "ministral": ("mistral", {"layer_types": [FULL, SLIDING], "head_dim": 16}),
    "window-off": ("qwen2", {"sliding_window": WINDOW, "max_window_layers": 0}),
    "late-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "listed-window": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": [SLIDING, FULL]},
    ),
    "gemma2-defaults": ("gemma2", {"layer_types": ..., "final_logit_softcapping": ...}),
    "gemma3-pattern": ("gemma3", {"layer_types": ..., "final_logit_softcapping": 3.0}),
    "gemma3-linear": ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
}


def respelled(folder):
    """As transformers writes a config today."""
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()
    return folder


def test_a_default_rope_type_beside_gemma3s_two(tmp_path):
    by_kind = {FULL: {"rope_theta": 1e6}, SLIDING: {"rope_theta": 1e4}}
    stray = {"rope_type": "default", "rope_theta": None}
    folder = copy_of("gemma3", tmp_path / "model", rope_parameters=by_kind | stray)
    check(folder, copy_of("gemma3", tmp_path / "plain"))


@pytest.mark.parametrize(("family", "settings"), SETTINGS.values(), ids=list(SETTINGS))
def test_settings_in_both_spellings(tmp_path, family, settings):
    out = check(folder := copy_of(family, tmp_path / "model", **settings))
    first = (out / "model.onnx").read_bytes()
    assert (built(respelled(folder)) / "model.onnx").read_bytes() == first


@pytest.mark.parametrize("family", BUILT)
def test_a_family_on_stock_onnxruntime_with_padding(tmp_path, family):
    folder = respelled(copy_of(family, tmp_path / "model"))
    session = ort.InferenceSession(check(folder) / "model.onnx")
    ids = np.array([TOKENS, [0] * 4 + TOKENS[:-4]])
    feeds = feed(session, ids, (ids > 0).astype(np.int64), lambda past: past.shape[3])
    (logits,) = session.run(["logits"], feeds)
    assert_close(logits[0], wanted := expected(folder), 1e-5, "logits")
    assert_close(logits[1, 4:], wanted[:-4], 1e-5, "padded logits")


@pytest.mark.parametrize("family", ["llama3", "qwen3", "gemma3"])
def test_biases(tmp_path, family):
    biases = {"attention_bias": True} | ({"mlp_bias": True} if family == "llama3" else {})
    write_checkpoint(FAMILIES[family] | biases, tmp_path / "model")
    check(tmp_path / "model")


def test_longrope_takes_its_long_factors_past_the_original_length(tmp_path):
    folder = copy_of("phi3-longrope", tmp_path / "model")
    session = kvfuse.session(built(folder), "cpu")
    for count in (LONGROPE_SWITCH, LONGROPE_SWITCH + 1):
        tokens = (TOKENS * 2)[:count]
        logits = kvfuse.KVCache(session, 1, 64).step(np.array([tokens]))[0]
        assert_close(logits, expected(folder, tokens), 1e-5, "logits")


@pytest.mark.parametrize("family", ["llama3", "qwen3", "gemma2", "phi3-longrope"])
def test_a_gpu_takes_the_whole_model(tmp_path, family):
    out = check(copy_of(family, tmp_path / "model"), tolerance=1e-2, device="gpu:0", dtype="fp16")
    parts = kvfuse.session(out, "gpu:0").get_provider_graph_assignment_info()
    assert [part.ep_name for part in parts] == ["kvfuse"]


@pytest.mark.simulator
def test_a_layer_is_five_kernels(tmp_path):
    out = built(copy_of("llama3", tmp_path / "model"), dtype="fp16")
    cache = kvfuse.KVCache(kvfuse.session(out, "gpu:0"), 1, 16)
    for token in TOKENS[:5]:
        with tracing() as trace:
            cache.step(np.array([[token]]))
    # Beside the layers: Locate, the angles, the embedding and the head.
    assert len(trace.details("replayed")) == 5 * 2 + 4


def test_it_is_the_same_kind_of_file_as_a_rewrite(tmp_path):
    def outline(folder):
        model = files.load(folder / "model.onnx")
        ends = [(each.name, each.dtype) for each in (*model.graph.inputs, *model.graph.outputs)]
        return ends, sorted(node.op_type for node in model.graph), read_layout(model.metadata_props)

    build(checkpoint("tiny"), tmp_path / "built", dtype="fp16")
    kvfuse.rewrite(export("dynamo23", "tiny"), tmp_path / "rewritten", dtype="fp16")
    assert outline(tmp_path / "built") == outline(tmp_path / "rewritten")


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"embed_dim": 16, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
MULTIMODAL = {
    "gemma3": ("gemma3", {"mm_tokens_per_image": 4}),
    "mistral3": ("mistral", {"tie_word_embeddings": False}),
    "llava": ("llama3", {}),
    "qwen2_vl": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_5_vl": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3_vl": ("qwen3", {}),
    "idefics3": ("llama3", {"pad_token_id": 0}),
    "smolvlm": ("llama3", {"pad_token_id": 0}),
}


def _is_text(name):
    return name.startswith(("model.language_model.", "model.text_model."))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_of_a_multimodal_one(tmp_path, kind):
    family, settings = MULTIMODAL[kind]
    text, vision = FAMILIES[family], _VISION
    if kind.startswith("qwen"):
        rope = {"type": "default" if family == "qwen3" else "mrope", "mrope_section": [2, 3, 3]}
        text, vision = text | {"model_type": f"{kind}_text", "rope_scaling": rope}, _QWEN_VISION
    parts = copy.deepcopy({"text_config": text, "vision_config": vision})
    config = transformers.AutoConfig.for_model(kind, **parts, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    folder = configure(tmp_path / "model", text_config=text)
    if kind == "qwen2_5_vl":  # it is published with no text_config
        configure(folder, **text | {"model_type": kind, "text_config": ...})
    model = load(folder, transformers.AutoModelForImageTextToText)
    check(folder, model)
    report = build(store(folder, model.state_dict()), tmp_path / "out")  # under its inner names
    assert_close(decoded(tmp_path / "out"), expected(model), 1e-5, "logits")
    used = {*tensors_of(folder)} - {*report.skipped}
    assert used == {"lm_head.weight", *(name for name in tensors_of(folder) if _is_text(name))}
    assert f"Skipped {len(report.skipped)} tensors" in str(report)


def test_trained_smollm2(tmp_path):
    build(folder := checkpoint(SMOLLM2), tmp_path, dtype="fp32")
    text = "The capital of France is Paris, and the capital of Italy is"
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert_close(decoded(tmp_path, tokens=tokens), expected(folder, tokens), 1e-4, "logits")
