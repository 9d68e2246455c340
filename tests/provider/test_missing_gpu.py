"""Without a usable GPU, the error says what is missing. Each case needs a process of its own."""

import os
import subprocess
import sys

import pytest

import kvfuse
from tests.support.graphs import open_session
from tests.support.ops.catalogue import BARE
from tests.support.provider.vendors import idle_gpu_environment, without_drivers

_OPEN = """
import kvfuse, sys
try:
    kvfuse.session(sys.argv[1], "gpu")
except kvfuse.Error as error:
    print(error)
print(kvfuse.session(sys.argv[1], "auto").get_providers())
"""


def open_with(environment):
    """The error of device="gpu", and the warnings of device="auto", which must choose the CPU."""
    command = [sys.executable, "-c", _OPEN, str(BARE.rewritten)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    error, providers = result.stdout.splitlines()
    assert providers == "['CPUExecutionProvider']"
    return error, result.stderr


@without_drivers
def test_no_driver(tmp_path):
    error, warnings = open_with(os.environ | dict.fromkeys(["ROCM_PATH", "CUDA_PATH"], tmp_path))
    assert "libamdhip64.so was not found" in error
    assert "ROCM_PATH" in error
    assert "libcuda.so.1 was not found" in error
    assert "GPU" not in warnings


@without_drivers
def test_a_gpu_without_its_compiler():
    error, warnings = open_with(idle_gpu_environment("gfx942"))
    assert "libhiprtc.so was not found (idle GPU needs it" in error
    assert "NVIDIA: the runtime sees no GPU" in error
    assert "running on the CPU" in warnings


def test_a_gpu_that_does_not_exist():
    with pytest.raises(kvfuse.Error, match="there is no gpu:99; the usable GPUs are gpu:0"):
        kvfuse.session(BARE.rewritten, "gpu:99")


def test_an_unknown_setting_of_the_blas_option(gpu):
    with pytest.raises(kvfuse.Error, match="blas is auto or off, not on"):
        open_session(BARE.rewritten, gpu, {"ep.kvfuse.blas": "on"})
