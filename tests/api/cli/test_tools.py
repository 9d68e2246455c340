"""`kvfuse bench` and `kvfuse doctor`."""

import json
import sys
from itertools import count

import numpy as np
import onnxruntime as ort
import pytest

import kvfuse
from fixtures.exports import export
from kvfuse.session import runtime
from kvfuse.tools import timing
from kvfuse.tools.timed_decoding import CacheDecoder


@pytest.mark.parametrize("exporter", ["optimum", "genai-fp32"])
def test_bench_times_both_models(command, exporter, tmp_path, device):
    options = "--contexts=3, 20", "--turns=1", f"--device={device}", "--plot", tmp_path / "a.svg"
    result = json.loads(command("bench", export(exporter), *options, "--json").out)
    assert (result["device"], [each["context"] for each in result["timings"]]) == (device, [3, 20])
    for each in result["timings"]:
        assert each["speed_up"] == pytest.approx(each["before_ms"] / each["after_ms"])
    assert f"kvfuse on {device}" in (tmp_path / "a.svg").read_text()


def test_a_rewritten_model_is_timed_alone_within_its_positions(command, rewritten):
    status, out, err = command("bench", rewritten("genai-fp32"), "--turns=1", "--device=cpu")
    assert (status, "rewritten already" in err) == (0, True)
    assert [line.split()[:2] for line in out.splitlines()[1:]] == [["128", "-"], ["505", "-"]]


def test_the_timed_cache_is_full_of_real_keys(opened):
    cache = CacheDecoder(opened(), context=21, steps=1).cache
    assert cache.lengths.tolist() == [21]
    for buffer in cache._rows.buffers._by_ratio[1]._values:
        slots = buffer.read()
        assert np.array_equal(slots[:, :, :21], slots[:, :, np.arange(21) % 8])


def test_the_median_leaves_out_the_warm_up():
    clock, calls = [0.0], count()

    def steady():
        clock[0] += 0.002

    def slowing():
        clock[0] += next(calls) / 1000

    medians = timing.median_milliseconds([steady, slowing], 1, lambda: clock[0])
    assert medians == pytest.approx([2, 4.5])


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--contexts=0", 2, "such as 128,8000"),
        ("--contexts=4k", 2, "such as 128,8000"),
        ("--contexts=600", 1, "a context of 477 at most"),
        ("--plot=decode.doc", 1, "must end in .png"),
        ("--plot=absent/decode.png", 1, "no such folder"),
    ],
)
def test_bad_options_of_bench(command, rewritten, option, status, message):
    outcome = command("bench", rewritten("genai-fp32"), "--device=cpu", option)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def findings(command):
    status, out, _ = command("doctor", "--json")
    result = json.loads(out)
    assert result["can_run"] == (status == 0)
    return status, {each["subject"]: each for each in result["findings"]}


@pytest.mark.simulator
def test_doctor_lists_what_it_finds(command):
    status, found = findings(command)
    assert status == 0
    assert found["ONNX Runtime"]["detail"].startswith(ort.__version__)
    assert found["CPU kernels"]["detail"] == kvfuse.library_path()
    assert "gfx1100" in found["gpu:0"]["detail"]
    assert found["kvfuse serve"]["detail"].startswith("fastapi ")
    for kind in ("runtime", "compiler", "BLAS"):
        assert found[f"AMD {kind}"]["detail"].endswith(".so")


def test_doctor_says_what_to_do(command, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.23.2")
    monkeypatch.setattr(runtime, "wheels", lambda: ["onnxruntime-gpu", "onnxruntime"])
    status, found = findings(command)
    assert status == 0
    assert found["GPU"]["detail"].endswith("pip install --upgrade 'onnxruntime-gpu>=1.24'")
    assert "pip uninstall onnxruntime-gpu onnxruntime" in found["One ORT wheel"]["detail"]

    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, _ = command("doctor")
    assert status == 1
    assert "ERROR  ONNX Runtime" in out
