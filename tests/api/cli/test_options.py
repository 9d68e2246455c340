"""The options that several commands share, and how progress is shown."""

import json
import sys

import onnx
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.exports import checkpoint, export
from kvfuse.cli import terminal


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("A few words, to see how well they are foreseen.")
    return tmp_path / "text.txt"


@pytest.mark.parametrize("name", ["generate", "bench", "perplexity"])
def test_threads_reach_every_session(command, monkeypatch, text, name):
    threads, opened = [], ort.InferenceSession.__init__

    def noted(self, model, options, *others, **named):
        threads.append(options.intra_op_num_threads)
        opened(self, model, options, *others, **named)

    monkeypatch.setattr(ort.InferenceSession, "__init__", noted)
    model = export("genai-fp32")
    arguments, sessions = {
        "generate": (("Hi", "--max-tokens=2", "--draft", model), 2),
        "bench": (("--contexts=3", "--turns=1"), 2),
        "perplexity": ((text,), 1),
    }[name]
    assert command(name, model, *arguments, "--device=cpu", "--threads=3").status == 0
    assert threads == [3] * sessions
    assert command(name, model, *arguments, "--threads=0").status == 2


@pytest.mark.parametrize("verb", ["build", "rewrite"])
def test_quantize(command, text, tmp_path, verb):
    source, out = checkpoint() if verb == "build" else export("genai-fp32"), tmp_path / "out"
    assert "KL divergence" in command(verb, source, out, "--quantize=int8").out
    options = "Hi", "--device=cpu", "--max-tokens=8"
    _, answer, err = command("generate", source, *options, "--quantize=int8")
    assert (answer, "KL divergence" in err) == (command("generate", out, *options).out, True)
    result = command("perplexity", source, text, "--device=cpu", "--quantize=int8", "--json")
    rounded, exact = (kvfuse.perplexity(model, text, "cpu").perplexity for model in (out, source))
    assert json.loads(result.out)["perplexity"] == rounded != exact
    assert "(once" not in result.err
    assert "already rewritten; to get int8" in command("generate", out, "--quantize=int8").err
    assert "a limit with --max-kl" in command("generate", out, "--max-kl=1").err


@pytest.mark.parametrize("verb", ["build", "rewrite"])
def test_provider(command, tmp_path, verb):
    source = checkpoint() if verb == "build" else export("genai-fp32")
    assert command(verb, source, tmp_path, "--provider=rocm").status == 0
    assert "Program" in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


def test_past_the_limit_generate_stores_nothing(command, store_root):
    status, _, err = command("generate", checkpoint(), "Hi", "--quantize=int8", "--max-kl=0")
    assert (status, "changes this model too much" in err) == (1, True)
    assert list((store_root / "models").iterdir()) == []


def test_fp32_is_for_a_checkpoint(command, tmp_path):
    outcome = command("rewrite", export("genai-fp32"), tmp_path / "out", "--dtype=fp32")
    assert (outcome.status, "an export keeps its own type" in outcome.err) == (1, True)


def test_bench_alone(command):
    options = "--device=cpu", "--contexts=3", "--turns=1", "--alone", "--json"
    (timing,) = json.loads(command("bench", export("genai-fp32"), *options).out)["timings"]
    assert (timing["before_ms"], timing["after_ms"] > 0) == (None, True)


def test_perplexity_names_a_missing_text_before_it_builds(command, store_root, tmp_path):
    assert command("perplexity", checkpoint(), tmp_path / "absent.txt").status == 2
    assert not store_root.exists()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_build_shows_progress(command, monkeypatch, tmp_path, is_terminal):
    monkeypatch.setattr(terminal, "_LINE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = command("build", checkpoint(), tmp_path / "out")
    assert (status, "Built 2 " in out) == (0, True)
    assert ("Building the model" in err, "100%" in err, "━" in err) == (True, True, is_terminal)
