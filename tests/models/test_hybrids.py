"""The families with recurrent layers give transformers' float32 logits."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers

import kvfuse
from fixtures.checkpoints import write_checkpoint
from fixtures.families import HYBRIDS
from kvfuse.rewriting.building import build
from tests.simulator.trace import tracing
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

both_families = pytest.mark.parametrize("family", HYBRIDS)
EXACT = 2e-5


def remembering(family, folder, **settings):
    """As seeded, most of Qwen3.5's heads forget a token at once, which would hide a wrong state."""
    tensors = tensors_of(copy_of(family, folder, **settings))
    return store(folder, {n: each - 4 * n.endswith("A_log") for n, each in tensors.items()})


@both_families
def test_the_config_as_published_and_as_saved(tmp_path, family):
    out = check(folder := remembering(family, tmp_path / "model"), tolerance=EXACT)
    first = (out / "model.onnx").read_bytes()
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert (built(folder) / "model.onnx").read_bytes() == first


@both_families
def test_stock_onnxruntime_with_padding(tmp_path, family):
    folder = remembering(family, tmp_path / "model")
    session = ort.InferenceSession(built(folder) / "model.onnx")
    ids = np.array([TOKENS, [0] * 4 + TOKENS[:-4]])
    mask = (ids > 0).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - mask}
    for past in session.get_inputs()[3:]:
        shape = [{"batch": 2, "past": 0}.get(size, size) for size in past.shape]
        feeds[past.name] = np.zeros(shape, np.float32)
    (logits,) = session.run(["logits"], feeds)
    assert_close(logits[0], wanted := expected(folder), EXACT, "logits")
    assert_close(logits[1, 4:], wanted[:-4], EXACT, "padded logits")


OTHER_TENSORS = {
    "qwen3_5": {"attention_bias": True, "layer_types": None, "full_attention_interval": 2}
    | {"linear_conv_kernel_dim": 5, "rope_parameters": None, "tie_word_embeddings": True},
    "lfm2": {"conv_bias": True, "conv_L_cache": 4, "block_ff_dim": 80, "tie_embedding": False}
    | {"block_auto_adjust_ff_dim": False, "norm_eps": 0.01},
}


@both_families
def test_other_settings(tmp_path, family):
    write_checkpoint(HYBRIDS[family] | OTHER_TENSORS[family], tmp_path / "model")
    check(tmp_path / "model", tolerance=EXACT)


def test_qwen3_5_as_published_beside_a_vision_model_and_a_draft_head(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    text = HYBRIDS["qwen3_5"] | {"attn_output_gate": True, "mlp_only_layers": []}
    text["output_gate_type"] = "swish"
    parts = copy.deepcopy({"text_config": text, "vision_config": vision})
    config = transformers.AutoConfig.for_model("qwen3_5", **parts, tie_word_embeddings=True)
    torch.manual_seed(0)
    kind, folder = transformers.AutoModelForImageTextToText, tmp_path / "model"
    kind.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    tensors = tensors_of(configure(folder, text_config=text)) | {"mtp.fc.weight": torch.ones(2, 2)}
    rates = {name: each.float() - 4.001 for name, each in tensors.items() if "A_log" in name}
    assert "model.language_model.layers.0.linear_attn.A_log" in rates
    report = build(store(folder, tensors | rates), tmp_path / "out", dtype="fp32")
    assert_close(decoded(tmp_path / "out"), expected(load(folder, kind)), EXACT, "logits")
    assert {"mtp.fc.weight", "model.visual.pos_embed.weight"} <= {*report.skipped}


def test_rates_that_are_stored_in_another_type_than_the_rest(tmp_path):
    tensors = tensors_of(folder := remembering("qwen3_5", tmp_path / "model"))
    halves = {name: each.half() for name, each in tensors.items() if "in_proj_b" in name}
    check(store(folder, tensors | halves), tolerance=EXACT)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "must have full_attention"),
        ("qwen3_5", {"linear_key_head_dim": 12}, "linear_key_head_dim = 12.*multiple of 8"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "must divide 4"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "relu"}, "hidden_act"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache = 1"),
        ("lfm2", {"full_attn_idxs": "1"}, "a list of integers"),
    ],
)
def test_refused_settings(tmp_path, family, settings, message):
    with pytest.raises(kvfuse.Error, match=message):
        built(copy_of(family, tmp_path / "model", **settings))


@pytest.fixture(scope="module", params=HYBRIDS)
def on_gpu(request, tmp_path_factory):
    folder = remembering(request.param, tmp_path_factory.mktemp("hybrid") / "model")
    return folder, built(folder, dtype="fp16")


def test_a_gpu_takes_the_whole_model(on_gpu):
    folder, out = on_gpu
    assert_close(decoded(out, "gpu:0"), expected(folder), 1e-2, "logits")
    assert not kvfuse.cpu_nodes(kvfuse.session(out, "gpu:0"))


@pytest.mark.parametrize("monokernel", ["off", "on"])
def test_the_steps_of_one_run_advance_each_state_once(on_gpu, monokernel):
    folder, out = on_gpu
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.kvfuse.monokernel", monokernel)
    cache = kvfuse.KVCache(kvfuse.session(out, "gpu:0", options, samples=True), 1, 40)
    tokens = [*TOKENS[:5], *cache.sample(np.array([TOKENS[:5]]))[0]]
    for steps in (6, 1, 6, 6):
        tokens += [*cache.sample(np.array([tokens[-1:]]), steps)[0]]
    logits = expected(folder, tokens[:-1])[4:]
    chosen = logits[np.arange(len(logits)), tokens[5:]]
    assert (logits.max(1) - chosen < 1e-2 * abs(logits).max()).all()


@pytest.mark.simulator
def test_a_recurrent_layer_is_five_kernels(on_gpu):
    cache = kvfuse.KVCache(kvfuse.session(on_gpu[1], "gpu:0"), 1, 16)
    for token in TOKENS[:8]:
        with tracing() as trace:
            cache.step(np.array([[token]]))
    # Beside them: a layer that attends, with six; Locate, the angles, the embedding and the head.
    assert len(trace.details("replayed")) == 2 * 5 + 6 + 4


@both_families
def test_int8_weights_and_an_fp8_cache(tmp_path, family):
    folder = remembering(family, tmp_path / "model")
    out = check(folder, tolerance=0.15, quantize="int8", kv_cache="fp8")
    ort.InferenceSession(out / "model.onnx")
