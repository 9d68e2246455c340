"""The forms that only a real exporter writes: transformers' own, and optimum's Whisper."""

import numpy as np
import pytest

import kvfuse
from fixtures.exports import export
from kvfuse.format import files
from tests.support.graphs import assert_close, open_session

WHISPER = "openai/whisper-tiny"
START = [50258, 50259, 50359, 50363]  # a transcript, in English, with no times
FIRST_SPECIAL_TOKEN = 50257
NEW_TOKENS = 24


@pytest.mark.parametrize("exporter", ["transformers", "transformers-gqa"])
def test_transformers_exporter(exporter, tmp_path):
    report = kvfuse.rewrite(export(exporter), tmp_path)
    assert (report.fused_layers, report.layers, report.declined) == (2, 2, [])
    result = kvfuse.verify(export(exporter), tmp_path, "cpu")
    assert result.passed, str(result)
    assert result.skipped == {}


@pytest.fixture(scope="module")
def heard():
    """The trained encoder's states for two seconds of seeded noise."""
    features = np.full((1, 80, 3000), -0.6, np.float32)
    features[..., :200] = np.random.default_rng(0).normal(0.3, 0.4, (80, 200))
    encoder = open_session(export("optimum", WHISPER) / "encoder_model.onnx", "bodies")
    return encoder.run(None, {"input_features": features})[0]


def _transcribe(first, later, heard):
    """Greedy tokens and their logits. It may not stop, so that the cache fills."""
    empty = np.zeros((1, 6, 0, 64), np.float32)
    state = {value.name: empty for value in later.get_inputs()} | {"encoder_hidden_states": heard}
    tokens, logits = list(START), []
    for step in range(NEW_TOKENS):
        session, past = (later, len(tokens) - 1) if step else (first, 0)
        state["input_ids"] = np.array([tokens[past:]])
        state["cache_position"] = np.arange(past, len(tokens))
        state["use_cache_branch"] = np.array([step > 0])
        results = session.run(None, {v.name: state[v.name] for v in session.get_inputs()})
        for output, array in zip(session.get_outputs()[1:], results[1:], strict=True):
            if not step or "decoder" in output.name:
                state[output.name.replace("present", "past_key_values")] = array
        logits.append(results[0][0, -1])
        tokens.append(int(logits[-1][:FIRST_SPECIAL_TOKEN].argmax()))
    return tokens, np.array(logits)


@pytest.mark.parametrize("name", ["decoder_with_past_model", "decoder_model_merged"])
def test_trained_whisper_gives_the_originals_greedy_tokens(name, heard, tmp_path):
    folder, path = export("optimum", WHISPER), tmp_path / "model.onnx"
    original = folder / f"{name}.onnx"
    report = kvfuse.rewrite(original, path)
    assert (report.fused_layers, report.layers) == (4, 4)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.01 * original.stat().st_size
    graph = files.load(path).graph
    assert sum(node.op_type == "Attention" for node in graph.all_nodes()) == 4

    first = None if "merged" in name else open_session(folder / "decoder_model.onnx", "bodies")
    stock = open_session(original, "bodies")
    expected, expected_logits = _transcribe(first or stock, stock, heard)
    assert len(set(expected[len(START) :])) > 3
    for backend in ("cpu", "bodies"):
        session = open_session(path, backend)
        tokens, logits = _transcribe(first or session, session, heard)
        assert tokens == expected
        assert_close(logits, expected_logits, 1e-4, backend)
