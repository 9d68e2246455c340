"""The limit on positions that a model's configs set."""

import json
import shutil

import pytest
import transformers

import kvfuse
from fixtures.exports import export
from kvfuse.engine.settings.position_limits import position_limit

LIMIT, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"


def limit_of(folder, config, name="config.json"):
    (folder / name).write_text(json.dumps(config))
    return position_limit(folder)


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gptj", "codegen", "dbrx", "kimi_linear", "opt", "mistral3"]
)
def test_a_config_that_transformers_saved(tmp_path, family):
    config = transformers.AutoConfig.for_model(family)
    config.get_text_config().max_position_embeddings = 777
    config.save_pretrained(tmp_path)
    assert position_limit(tmp_path) == 777


@pytest.mark.parametrize(
    ("family", "options"),
    [("bloom", {"seq_length": 9}), ("falcon", {"alibi": True}), ("mpt", {}), ("t5", {LIMIT: 9})],
)
def test_a_bias_by_distance_has_no_limit(tmp_path, family, options):
    transformers.AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
    assert position_limit(tmp_path) is None


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("stated", "rope", "limit"),
    [
        (4096, None, 4096),
        (4096, {"rope_type": "default", "rope_theta": 1e4}, 4096),
        (4096, {"type": "linear", "factor": 2.5}, 10240),
        (4096, {"type": "linear", "factor": 0.5}, 4096),
        (4096, {"rope_type": "dynamic", "factor": 2}, 8192),
        (32768, {"type": "yarn", "factor": 4.0}, 131072),
        (40960, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (163840, {"type": "yarn", "factor": 40, ORIGINAL: 4096}, 163840),
        (131072, {"rope_type": "yarn", "factor": None, ORIGINAL: 4096}, 131072),
        (131072, {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 8192}, 131072),
        (8192, {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 8192}, 65536),
        (131072, {"type": "longrope", "long_factor": [40.0], ORIGINAL: 4096}, 131072),
        (4096, {"rope_type": "longrope", "factor": 32.0}, 131072),
        (100, {"sliding_attention": None, "full_attention": {"type": "yarn", "factor": 8}}, 800),
    ],
)
def test_a_scaled_rotation(tmp_path, spelling, stated, rope, limit):
    config = {LIMIT: stated, spelling: rope}
    assert limit_of(tmp_path, config) == limit_of(tmp_path, {"text_config": config}) == limit


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({LIMIT: 8192, "model_max_length": 131072}, 131072),
        ({LIMIT: 8192, "use_dynamic_ntk": True}, None),
        ({LIMIT: 77, "text_config": {LIMIT: 2048.0}}, 2048),
        *(({LIMIT: none}, None) for none in (None, 0, -1, 10**400)),
        ({"max_seq_len": 8, "seq_length": "long", "context_length": 8, "decoder": "mine"}, None),
    ],
)
def test_other_configs(tmp_path, config, limit):
    assert limit_of(tmp_path, config) == limit


def test_genai(tmp_path):
    assert position_limit(export("genai-fp32")) == 512
    assert limit_of(tmp_path, {"model": "mine"}, "genai_config.json") is None


def test_another_models_config(tmp_path):
    limit_of(tmp_path, {LIMIT: 8, "vocab_size": 30522})
    assert (position_limit(tmp_path, 30522), position_limit(tmp_path, 256)) == (8, None)


@pytest.mark.parametrize(
    "content", ["[1]", "// mine\n{}", *(f'{{"{LIMIT}": {bad}}}' for bad in ('"8"', "true", "NaN"))]
)
def test_a_config_that_cannot_be_used_does_not_stop_a_rewrite(tmp_path, content):
    source = shutil.copy(export("optimum") / "model.onnx", tmp_path)
    (tmp_path / "config.json").write_text(content)
    with pytest.warns(UserWarning, match=r"config\.json.*sets no limit"):
        kvfuse.rewrite(source, tmp_path / "fused.onnx")
    assert kvfuse.KVCache(kvfuse.session(tmp_path / "fused.onnx", "cpu")).layout.positions is None
