"""With `auto`, a GPU of 16 or more multiprocessors times both forms of a step, and keeps one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from kvfuse.format import ops
from kvfuse.tools.self_test.graphs import Graph, normal
from tests.simulator import faults
from tests.simulator.building import ROOT, compile_cxx
from tests.simulator.rocm import LIBRARIES, rocm_path
from tests.simulator.trace import take_errors, tracing

FLOAT, LONG = ir.DataType.FLOAT, ir.DataType.INT64
SIZE, STEPS = 64, 6
TABLES = {name: normal(FLOAT, SIZE, SIZE, seed=len(name)) for name in ("ids", "positions")}

# Every other function is found in the simulator, which this links to.
_LARGER_GPU = """
#include <dlfcn.h>
extern "C" int hipGetDevicePropertiesR0600(int* fields, int index) {
  const auto simulated = reinterpret_cast<int (*)(int*, int)>(dlsym(RTLD_NEXT, __func__));
  const int status = simulated(fields, index);
  fields[388 / sizeof(int)] = 16;  // multiProcessorCount
  return status;
}
"""


def _build(graph):
    """The logits are the sum of a row for the token and a row for its position."""
    moving = {name: graph.input(name, LONG, 2) for name in ("ids", "mask", "positions")}
    features, rows = {"in_features": SIZE, "out_features": SIZE}, []
    for name in TABLES:
        table = graph.weight(f"table of {name}", TABLES[name].copy)
        rows += graph.node(ops.EMBED, [FLOAT], moving[name], table, **features)
    (logits,) = graph.node(ops.POINTWISE, [FLOAT], *rows, formula="Add x0 x1")
    draw = graph.input("seeds", LONG, 2), graph.input("settings", FLOAT, 1)
    cache = graph.input("cache", FLOAT, 4)
    graph.output(tokens=graph.node(ops.SAMPLE, [LONG], logits, *draw, *moving.values(), cache)[0])


def _generate(session, token, steps):
    feed = {
        "ids.0": [[token]],
        "mask.0": [[1]],
        "positions.0": [[0]],
        "seeds.0": [[0] * steps],
        "settings.0": kvfuse.Sampler().settings,
        "cache.0": np.zeros((1, 1, SIZE, 1), np.float32),
    }
    with tracing() as trace:
        (tokens,) = session.run(None, feed)
    for position, chosen in enumerate(tokens[0]):
        token = (TABLES["ids"][token] + TABLES["positions"][position]).argmax()
        assert chosen == token
    return [name.rpartition("_")[0] for name in trace.details("replayed")]


def _in_a_process_of_its_own(folder):
    model = Graph(_build, 1).save(folder)

    def open_with_auto():
        options = ort.SessionOptions()
        options.add_session_config_entry("ep.kvfuse.monokernel", "auto")
        return kvfuse.session(model, "gpu:0", options)

    unasked = kvfuse.session(model, "gpu:0")  # caches the separate kernels
    assert "monokernel" not in _generate(unasked, 3, STEPS)
    with faults.failing_compiles():
        assert "monokernel" not in _generate(open_with_auto(), 3, STEPS)

    session = open_with_auto()
    timed = _generate(session, 3, STEPS)
    assert sorted(map(timed.count, ["monokernel", "sample"])) == [3, 3 + STEPS]
    kept = _generate(session, 9, STEPS)
    assert kept == timed[-len(kept) :]
    assert kept.count("monokernel") + kept.count("sample") == STEPS

    assert _generate(session, 5, 1) == []
    with pytest.raises(Exception, match="outside the vocabulary"):  # while it is being timed
        _generate(session, SIZE, 1)
    assert {"monokernel", "sample"} <= {*_generate(session, 7, 1)}
    assert take_errors() == []


@pytest.mark.simulator
def test_neither_a_failed_compile_nor_timing_changes_a_token(tmp_path, capfd):
    (tmp_path / "lib").mkdir()
    (tmp_path / "larger.cpp").write_text(_LARGER_GPU)
    runtime, *others = (rocm_path() / "lib" / name for name in LIBRARIES)
    sources = tmp_path / "larger.cpp", "-Wl,--no-as-needed", runtime
    compile_cxx("-fPIC", "-shared", *sources, "-o", tmp_path / "lib" / runtime.name)
    for library in others:
        (tmp_path / "lib" / library.name).symlink_to(library)
    command = [sys.executable, "-m", __name__, tmp_path]
    variables = dict.fromkeys(["ROCM_PATH", "KVFUSE_CACHE"], str(tmp_path))
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)
    assert "the monokernel is not used: hiprtc" in capfd.readouterr().err


if __name__ == "__main__":
    _in_a_process_of_its_own(Path(sys.argv[1]))
