"""The provider's kernels compile with AMD's and NVIDIA's own compilers. They are not run here."""

import os
import struct
import subprocess
import sys

import pytest

from tests.simulator.building import ROOT
from tests.support.ops.attention_models import AttentionModel
from tests.support.ops.layers import Layer
from tests.support.provider.decoders import DECODERS, MERGING
from tests.support.provider.vendors import compile_kernels, nvrtc_libraries, oldest_nvrtc_libraries

MODELS = [*DECODERS.values()]
# Hopper's own prefill kernel copies one of these caches, and converts the other.
PIPELINED = AttentionModel(
    [Layer("fp16", size=128), Layer("bf16", size=80, cache="fp8", scales="tensor")]
)

_AMDGPU, _CUDA = 224, 190  # ELF machines
_PARSE_EACH_HEADER = """
import ctypes, pathlib, sys
from tests.amd.compile_with import run_time_compiler
options = b"-arch=sm_90a -std=c++17 -default-device -fdevice-syntax-only -Icustom_ops"
for header in pathlib.Path("custom_ops/hip").rglob("*.h"):
    if "KVFUSE_DEVICE void" in header.read_text():
        source = f'#define KVFUSE_WAVE 32\\n#include "{header.relative_to("custom_ops")}"'
        run_time_compiler("nvrtc", ctypes.CDLL(sys.argv[1]), source.encode(), options.split())
"""


@pytest.mark.parametrize(
    ("architecture", "machine"), [("gfx942", _AMDGPU), ("gfx1100", _AMDGPU), ("sm_90", _CUDA)]
)
def test_the_kernels_compile(architecture, machine, tmp_path, pytestconfig):
    if pytestconfig.getoption("--gpu"):
        pytest.skip("with --gpu, every other test uses the real compiler")
    is_hopper = architecture == "sm_90"
    models = MODELS + [PIPELINED] * is_hopper
    binaries = compile_kernels([model.rewritten for model in models], architecture, tmp_path)
    codes = [binary.read_bytes() for binary in binaries]
    assert {struct.unpack_from("<4s14xH", code) for code in codes} == {(b"\x7fELF", machine)}
    assert sum(b"decode_" in code for code in codes) >= len(MODELS) - 1  # int4 shares fp16's
    assert sum(b"monokernel_" in code for code in codes) == 1
    assert any(b"prefill_pipelined_" in code for code in codes) == is_hopper


@pytest.mark.simulator
def test_the_kernels_compile_with_the_nvrtc_that_pytorch_brings(tmp_path):
    """It is older than the wheel here, and has faults of its own."""
    models = [DECODERS["int4"].rewritten, PIPELINED.rewritten]
    binaries = compile_kernels(models, "sm_90", tmp_path, oldest_nvrtc_libraries())
    assert any(b"prefill_pipelined_" in binary.read_bytes() for binary in binaries)


@pytest.mark.simulator
def test_the_monokernel_fits_shared_memory_before_hopper(tmp_path):
    binaries = compile_kernels([MERGING.rewritten], "sm_80", tmp_path)
    assert any(b"monokernel_" in binary.read_bytes() for binary in binaries)


def test_each_header_includes_what_it_needs(pytestconfig):
    """NVRTC is given only some of them, and which depends on the number of cores."""
    if pytestconfig.getoption("--gpu"):
        pytest.skip("it needs NVRTC's wheel, and no GPU")
    (nvrtc,) = nvrtc_libraries()
    command = [sys.executable, "-c", _PARSE_EACH_HEADER, nvrtc]
    subprocess.run(
        command, env=os.environ | {"LD_LIBRARY_PATH": nvrtc.parent}, cwd=ROOT, check=True
    )
