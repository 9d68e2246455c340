"""Chooses the GPU for all tests: the simulator, or with `--gpu` the real one."""

import os
from pathlib import Path

import pytest

import kvfuse
from tests.simulator import rocm, trace
from tests.simulator.building import BUILD

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything loads ONNX Runtime


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real GPU, not the simulator")
    parser.addoption("--amd", action="store_true", help="compile all kernels for every AMD chip")
    parser.addoption("--exhaustive", action="store_true", help="run long checks at full size")
    parser.addoption("--libraries", metavar="FOLDER", help="look here first for native libraries")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator: needs the simulator, so skips with --gpu")
    if config.getoption("numprocesses", None):
        # The workers fill the cores, and a pool's idle threads spin. Tests of threads ask for them.
        os.environ.update(ORT_INTRA_OP_NUM_THREADS="1", OMP_NUM_THREADS="1")
    if folder := config.getoption("--libraries"):
        kvfuse.__path__.insert(0, str(Path(folder).resolve(strict=True)))
    if config.getoption("--gpu"):
        os.environ["KVFUSE_CACHE"] = str(BUILD / "gpu-cache")
    else:
        rocm.activate()
        # Simulating it for each of the tests' models would take minutes; it has tests of its own.
        os.environ.setdefault("KVFUSE_CHECK", "off")


def pytest_generate_tests(metafunc):
    """Provides `gpu`, `device` (the CPU too) and `backend` (the ops' function bodies too)."""
    real = metafunc.config.getoption("--gpu")
    gpus = {"gpu": "gpu:0"} if real else {"wave32": "gpu:0", "wave64": "gpu:1"}
    native = {"cpu": "cpu", **gpus}
    choices = {"gpu": gpus, "device": native, "backend": {"bodies": "bodies", **native}}
    for name, devices in choices.items():
        if name in metafunc.fixturenames and not _is_parametrised(metafunc, name):
            metafunc.parametrize(name, devices.values(), ids=list(devices), scope="session")


def _is_parametrised(metafunc, name):
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0]
        if name in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and item.config.getoption("--gpu"):
        pytest.skip("needs the simulator, and --gpu chose the real GPU")


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    return pytestconfig.getoption("--exhaustive")


@pytest.fixture(autouse=True)
def _no_simulator_errors(request):
    """An overrun that is found when a buffer is freed cannot raise there."""
    yield
    if not request.config.getoption("--gpu"):
        assert trace.take_errors() == []
