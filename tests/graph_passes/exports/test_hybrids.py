"""genai's exports with experts and recurrent layers, against transformers' float32 logits."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers

import kvfuse
from fixtures import exports
from fixtures.checkpoints import write_checkpoint
from fixtures.exporters import RECIPES
from tests.models.test_gemma4 import MIXTURE as GEMMA_4
from tests.models.test_gemma4 import VISION
from tests.support import checkpoints
from tests.support.graphs import assert_close

DENSE, MIXTURE = "qwen3_5-vl", "qwen3_5_moe-vl"
# 16 bits and int4 would flip a near tie between experts, so `verify` judges those.
EXACT = [("genai-fp32", family) for family in (DENSE, MIXTURE, "lfm2", "gpt-oss")]
ROUNDED = [("genai-int4-cpu", MIXTURE), ("genai-int4", DENSE), ("genai-fp16", "lfm2")]
IDS = np.random.default_rng(0).integers(3, 100, size=(2, 14))


@pytest.fixture(scope="session")
def rewritten(tmp_path_factory):
    @functools.cache
    def rewrite(exporter, family, dtype=None):
        folder = tmp_path_factory.mktemp(family)
        report = kvfuse.rewrite(exports.export(exporter, family), folder, dtype)
        assert (report.fused_layers, report.declined) == (report.layers, [])
        assert {node.domain for node in ir.load(folder / "model.onnx").graph} == {"ai.kvfuse"}
        return folder

    return rewrite


@functools.cache
def transformers_logits(family):
    model = transformers.AutoModelForCausalLM.from_pretrained(exports.checkpoint(family))
    with torch.no_grad():
        return model(torch.from_numpy(IDS)).logits.numpy()


def error_of(session, family):
    cache = kvfuse.KVCache(session, batch=2, capacity=16)
    steps = [cache.step(IDS[:, :11]), *(cache.step(IDS[:, [n]]) for n in (11, 12, 13))]
    expected = transformers_logits(family)
    return np.linalg.norm(np.concatenate(steps, 1) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("device", ["cpu", "gpu:0"])
@pytest.mark.parametrize(("exporter", "family"), EXACT)
def test_the_logits_are_transformers(rewritten, exporter, family, device):
    session = kvfuse.session(rewritten(exporter, family), device)
    assert device == "cpu" or kvfuse.cpu_nodes(session) == {}
    assert error_of(session, family) < 2e-4


@pytest.mark.parametrize(("exporter", "family"), EXACT + ROUNDED)
def test_they_are_the_originals(rewritten, exporter, family):
    result = kvfuse.verify(exports.export(exporter, family), rewritten(exporter, family), "cpu")
    assert result.passed, str(result)


def test_gemma_4(tmp_path, monkeypatch):
    parts = {"model_type": "gemma4", "text_config": GEMMA_4, "vision_config": VISION}
    write_checkpoint(parts, source := tmp_path / "checkpoint")
    model = checkpoints.load(source, transformers.AutoModelForImageTextToText)
    expected = checkpoints.expected(model)
    # genai reads these settings where an older transformers kept them.
    allowed = property(lambda _: True, lambda *_: None)
    name = "allow_global_per_layer_attribute_access"
    monkeypatch.setattr(transformers.PreTrainedConfig, name, allowed, raising=False)
    for name in ("global_head_dim", "num_global_key_value_heads"):
        monkeypatch.setattr(transformers.Gemma4Config, name, GEMMA_4[name], raising=False)
    RECIPES["genai-fp32"](source, tmp_path / "export")
    fused = tmp_path / "fused"
    assert kvfuse.rewrite(tmp_path / "export", fused).declined == []
    assert {node.domain for node in ir.load(fused / "model.onnx").graph} == {"ai.kvfuse"}
    assert_close(checkpoints.decoded(fused), expected, 1e-4, "logits")


def test_experts_are_rounded_with_the_other_weights(rewritten):
    whole, half = (rewritten("genai-fp32", MIXTURE, dtype) for dtype in (None, "fp16"))
    sizes = [(folder / "model.onnx.data").stat().st_size for folder in (whole, half)]
    assert sizes[1] < 0.55 * sizes[0]
    assert error_of(kvfuse.session(half, "cpu"), MIXTURE) < 0.05


def test_codes_that_are_packed_for_cuda_are_those_for_the_cpu(rewritten):
    sessions = (kvfuse.session(rewritten(e, MIXTURE), "cpu") for e in exports.GENAI_EXPORTERS[2:])
    packed, plain = (kvfuse.KVCache(each, 2, 16).step(IDS).astype(float) for each in sessions)
    assert np.median(np.linalg.norm(packed - plain, axis=2) / np.linalg.norm(plain, axis=2)) < 0.1
