"""A file that is written for ORT's ROCm provider still runs everywhere else. See tests/rocm too."""

import random
from functools import partial

import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import kvfuse
from kvfuse.format import files, programs
from kvfuse.format.program_summary import Summary
from kvfuse.session import libraries
from tests.released.test_released import Released
from tests.support.provider.decoders import DECODERS, Conversation
from tests.support.provider.hosted import INTERRUPTED, RELEASED, decode_by_copying, own_session

FP32 = DECODERS["fp32"]


def plan(description):
    libraries.call("KvfusePlan", description.encode())


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gathered")
    kvfuse.rewrite(FP32.write(folder / "in", widened=False), folder / "out", provider="rocm")
    return folder / "out" / "model.onnx"


def test_the_decoder_is_one_node_of_a_valid_model(gathered):
    assert [node.op_type for node in ir.load(gathered).graph] == ["Program"]
    onnx.checker.check_model(gathered)


def test_stock_onnxruntime_runs_it(gathered):
    decode_by_copying(FP32, ort.InferenceSession(gathered))


@pytest.mark.parametrize("device", ["cpu", "gpu:0"])
@pytest.mark.parametrize("samples", [False, True])
def test_kvfuse_runs_it_in_place(gathered, device, samples, capfd):
    session = kvfuse.session(gathered, device, samples=samples)
    assert device == "cpu" or kvfuse.cpu_nodes(session) == {}
    assert capfd.readouterr().err == ""
    cache = kvfuse.KVCache(session, 1, 16)
    if samples:
        logits = kvfuse.KVCache(FP32.session("cpu"), 1, 16).step([[3, 7]])
        assert cache.sample([[3, 7]]).item() == logits[0, -1].argmax()
        return
    talk = Conversation(FP32, cache)
    for tokens in (4, 1, 1):
        talk.step(tokens)


@pytest.mark.parametrize("name", ["float32", "bf16", "fp8", "fp8-unscaled", "int4", "longrope"])
def test_real_exports_run_in_sessions_that_read_the_file_itself(name, tmp_path):
    released = Released(RELEASED / name)
    kvfuse.rewrite(released.folder, tmp_path, provider="rocm")
    for library, device in [(False, "cpu"), (True, "cpu"), (False, "gpu"), (True, "gpu")]:
        session = own_session(tmp_path / "model.onnx", library, device)
        assert device == "cpu" or kvfuse.cpu_nodes(session) == {}
        released.check_logits(partial(kvfuse.KVCache, session, capacity=32))


def test_the_cpu_library_still_gets_its_nodes(gathered, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    options.register_custom_ops_library(kvfuse.library_path())
    ort.InferenceSession(gathered, options)
    kept = {node.op_type for node in ir.load(tmp_path / "run.onnx").graph}
    assert {"Locate", "Append", "Attention"} <= kept


def test_the_tools_read_it_as_the_plain_rewrite(gathered, tmp_path):
    assert kvfuse.inspect(gathered) == kvfuse.inspect(FP32.rewritten)
    kvfuse.rewrite(gathered, tmp_path)
    again = ir.load(tmp_path / "model.onnx")
    assert programs.DOMAIN not in again.opset_imports
    assert Summary.read(again.metadata_props) is None
    decode_by_copying(FP32, kvfuse.session(tmp_path, "cpu"))


def test_other_nodes_cut_it_into_programs(tmp_path):
    model = files.load(INTERRUPTED.rewritten)
    assert programs.gather(model, plan) == []
    files.save(model, path := tmp_path / "model.onnx")
    kinds = [node.op_type for node in ir.load(path).graph]
    assert kinds == ["Program", "Atan", "Program_2", "Neg", "Neg", "Program_3"]
    assert Summary.read(model.metadata_props).other_nodes == {"Atan": 1, "Neg": 2}
    decode_by_copying(INTERRUPTED, ort.InferenceSession(path))


def test_too_many_programs(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    with pytest.raises(kvfuse.Error, match="into 3 pieces, and the limit is 2"):
        programs.gather(files.load(INTERRUPTED.rewritten), plan)


def test_a_name_stays_a_name():
    model = files.load(FP32.rewritten)
    for number, node in enumerate(model.graph):
        node.name = node.outputs[0].name = f'" {number} \\" \n é \\'
    plan(programs.describe(list(model.graph)))
    assert programs.gather(model, plan) == []


def test_a_damaged_description_is_refused_or_planned_and_never_crashes():
    words = programs.describe(list(files.load(FP32.rewritten).graph)).split(" ")
    draws, refused = random.Random(0), 0
    for _ in range(1500):
        damaged = list(words)
        damaged[draws.randrange(len(words))] = draws.choice(
            ["", "0", "1", "2", "7", "-1", "99", str(2**31), str(2**62), '"x"', "x"]
        )
        try:
            plan(" ".join(damaged))
        except kvfuse.Error:
            refused += 1
    assert refused > 750


def test_an_unknown_provider_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(kvfuse.Error, match="provider must be rocm or cuda, not 'ROCm'"):
        kvfuse.rewrite(FP32.rewritten, tmp_path / "out", provider="ROCm")
    assert not (tmp_path / "out").exists()


def test_the_gpu_library_in_a_session_on_the_cpu_says_what_to_register(gathered):
    options = ort.SessionOptions()
    options.register_custom_ops_library(kvfuse.provider_path())
    with pytest.raises(Exception, match="For the CPU, register libkvfuse_cpu"):
        ort.InferenceSession(gathered, options, ["CPUExecutionProvider"])
