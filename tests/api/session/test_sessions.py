"""Opening sessions and choosing devices."""

import os
import shutil
import subprocess
import sys

import onnxruntime as ort
import pytest

import kvfuse
from kvfuse.session import devices


def test_a_file_or_a_folder_gives_a_plain_session(rewritten, device):
    for path in (rewritten(), str(rewritten() / "model.onnx")):
        session = kvfuse.session(path, device)
        assert type(session) is ort.InferenceSession
        assert ("kvfuse" in session.get_providers()) == (device != "cpu")


def test_options_are_used_and_cannot_be_used_twice(rewritten):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = kvfuse.session(rewritten(), "cpu", options)
    assert session.get_session_options().intra_op_num_threads == 1
    with pytest.raises(kvfuse.Error, match="pass new ones"):
        kvfuse.session(rewritten(), "cpu", options)


@pytest.mark.parametrize("name", ["cuda", "gpu:", "gpu:-1", "", None, 0])
def test_an_unknown_device(rewritten, name):
    with pytest.raises(kvfuse.Error, match="device must be auto, cpu, gpu or gpu:N"):
        kvfuse.session(rewritten(), name)


@pytest.mark.parametrize("argument", [{"samples": "Host"}, {"options": {"threads": 1}}])
def test_an_argument_of_the_wrong_kind(rewritten, argument):
    with pytest.raises(kvfuse.Error, match=f"{next(iter(argument))} must be"):
        kvfuse.session(rewritten(), "cpu", **argument)


def test_a_gpu_that_is_not_there(rewritten):
    with pytest.raises(kvfuse.Error, match="there is no gpu:99; the usable GPUs are gpu:0"):
        kvfuse.session(rewritten(), "gpu:99")


def test_cpu_nodes_needs_a_gpu_session(opened):
    with pytest.raises(kvfuse.Error, match="does not run on a GPU"):
        kvfuse.cpu_nodes(opened())
    with pytest.raises(kvfuse.Error, match="needs a session"):
        kvfuse.cpu_nodes(None)


def test_cpu_nodes_of_a_session_that_kept_no_record(rewritten, gpu):
    options = ort.SessionOptions()
    options.register_custom_ops_library(kvfuse.library_path())
    options.add_provider_for_devices([devices.choose(gpu).ep_device], {})
    with pytest.raises(kvfuse.Error, match=r"open the session with kvfuse\.session"):
        kvfuse.cpu_nodes(ort.InferenceSession(rewritten() / "model.onnx", options))


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.onnx", "is empty|cut off"), ("model.onnx.data", "is cut off")],
)
@pytest.mark.parametrize("kept", [0, 1000])
def test_a_file_that_is_cut_off(rewritten, tmp_path, name, message, kept):
    folder = shutil.copytree(rewritten(), tmp_path / "model")
    os.truncate(folder / name, kept)
    with pytest.raises(kvfuse.Error, match=message):
        kvfuse.session(folder, "cpu")


def test_no_model(tmp_path):
    with pytest.raises(kvfuse.Error, match=r"holds no \.onnx file"):
        kvfuse.session(tmp_path)
    with pytest.raises(kvfuse.Error, match="no such file or folder"):
        kvfuse.session(tmp_path / "absent.onnx")


def test_an_old_or_missing_onnxruntime_says_what_to_install(rewritten, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.21.0")
    with pytest.raises(kvfuse.Error, match=r"1\.21\.0 is too old: pip install"):
        kvfuse.session(rewritten(), "cpu")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(kvfuse.Error, match=r"cannot be imported.*pip install"):
        kvfuse.session(rewritten(), "cpu")


def test_importing_kvfuse_loads_no_runtime_and_no_torch():
    code = "import sys, kvfuse.cli; print({'onnxruntime', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("file", "named", "message"),
    [
        ("pytorch_model.bin", "", "and no safetensors. kvfuse loads no pickles"),
        ("model.safetensors", "model.safetensors", "name its folder"),
        ("model.gguf", "model.gguf", "reads no GGUF"),
    ],
)
def test_weights_in_another_format(tmp_path, file, named, message):
    (tmp_path / file).write_bytes(b"weights")
    with pytest.raises(kvfuse.Error, match=message):
        kvfuse.session(tmp_path / named, "cpu")
