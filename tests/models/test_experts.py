"""The families with experts give transformers' float32 logits."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import kvfuse
from fixtures.checkpoints import write_checkpoint
from fixtures.families import FAMILIES, HYBRIDS, WINDOW
from fixtures.seeded_checkpoints import CONFIGS, write_model
from kvfuse.format import files, ops
from kvfuse.format.layout import read_layout
from tests.simulator.trace import tracing
from tests.support.api.stock import feed
from tests.support.checkpoints import TOKENS, built, check, configure, load, store, tensors_of

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN = FAMILIES["qwen3"] | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True}
MIXTRAL = FAMILIES["mistral"] | {"model_type": "mixtral", "num_local_experts": 4}
QWEN_3_5 = HYBRIDS["qwen3_5"] | EXPERTS | {"model_type": "qwen3_5_moe_text"}
SHARED = [QWEN_3_5 | {"shared_expert_intermediate_size": width} for width in (32, 48)]
GPT_OSS = FAMILIES["gpt-oss"] | {"swiglu_limit": 1.5}  # low enough to matter


def written(settings, folder):
    """With a bias for each expert, which starts as zeros."""
    write_checkpoint(settings, folder := folder / "model")
    tensors = tensors_of(folder)
    biases = {name: torch.randn_like(t) / 4 for name, t in tensors.items() if "proj_bias" in name}
    return store(folder, tensors | biases)


@pytest.mark.parametrize(
    "settings",
    [
        QWEN,
        QWEN | {"norm_topk_prob": False, "mlp_only_layers": [1], "hidden_act": "gelu"},
        QWEN | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": WINDOW},
        GPT_OSS,
        MIXTRAL,
        *SHARED,
    ],
    ids=["qwen", "qwen-dense-last", "qwen-window", "gpt-oss", "mixtral", "shared", "wide"],
)
def test_a_family_as_it_is_saved_and_as_it_is_held(tmp_path, settings):
    model = load(folder := written(settings, tmp_path))
    first = (check(folder, model, 2e-5) / "model.onnx.data").read_bytes()
    model.config.save_pretrained(folder)
    assert (built(store(folder, model.state_dict())) / "model.onnx.data").read_bytes() == first


@pytest.mark.parametrize("settings", SHARED, ids=["shared", "wide"])
def test_a_shared_expert_on_a_gpu(tmp_path, settings):
    out = check(written(settings, tmp_path), tolerance=1e-4, device="gpu:0")
    assert not kvfuse.cpu_nodes(kvfuse.session(out, "gpu:0"))


def test_mxfp4_keeps_its_codes(tmp_path):
    tensors = tensors_of(folder := written(GPT_OSS, tmp_path))
    coded, numbers = dict(tensors), dict(tensors)
    for name in filter(lambda name: name.endswith("_proj"), tensors):
        experts, inputs, outputs = coded.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        coded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        numbers[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    model = load(store(folder, numbers))
    configure(store(folder, coded), quantization_config={"quant_method": "mxfp4"})
    nodes = filter(ops.MIX_EXPERTS.matches, files.load(check(folder, model) / "model.onnx").graph)
    assert [node.attributes.get_string("format") for node in nodes] == ["mxfp4"] * 2
    check(folder, model, tolerance=2e-2, device="gpu:0", dtype="fp16")


@pytest.mark.simulator
def test_experts_take_three_kernels_with_their_router(tmp_path):
    out = check(written(QWEN, tmp_path), tolerance=2e-2, device="gpu:0", dtype="fp16")
    cache = kvfuse.KVCache(kvfuse.session(out, "gpu:0"), 1, 16)
    for token in TOKENS[:5]:
        with tracing() as trace:
            cache.step(np.array([[token]]))
    ran = [name.rpartition("_")[0] for name in trace.details("replayed")]
    assert ran[-4:] == ["project_rows", "project_choices", "mix_choices", "project_rows"]
    assert "route" not in ran


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_the_benchmarks_tokens_spread_over_the_experts(tmp_path, shape):
    sizes = {"hidden_size": 256, "vocab_size": 512, "num_attention_heads": 8}
    sizes |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 6}
    model = ir.load(path := write_model(tmp_path / "model.onnx", CONFIGS[shape] | sizes, "fp32"))
    route = [node for node in model.graph if node.op_type.startswith("Route")][-1]
    model.graph.outputs.append(route.outputs[0])
    ir.save(model, path)
    session, ids = kvfuse.session(path, "cpu"), np.arange(256)[None]
    feeds = feed(session, ids, np.ones_like(ids), lambda past: past.shape[3])
    (experts,) = session.run([route.outputs[0].name], feeds)
    counts = np.bincount(experts.ravel(), minlength=route.attributes.get_int("num_experts"))
    assert counts.min() > 0
    assert counts.max() < 3 * counts.mean()


def test_a_step_is_said_to_read_only_the_chosen_experts(tmp_path):
    def read_bytes(**settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        path = write_model(folder / "model.onnx", QWEN | settings, "fp32")
        return read_layout(files.load(path).metadata_props).weight_bytes

    layers, hidden, width = 2, QWEN["hidden_size"], QWEN["moe_intermediate_size"]
    assert read_bytes(num_experts_per_tok=3) - read_bytes() == layers * 3 * hidden * width * 4
    assert read_bytes(num_experts=7) - read_bytes() == layers * hidden * 4  # the router's row
