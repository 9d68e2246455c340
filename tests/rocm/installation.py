"""The real wheels, and a ROCm for their providers to load: the simulator, with a stand-in."""

import ctypes
import re
import subprocess
from pathlib import Path

from fixtures.exports import packages
from tests.simulator import rocm
from tests.simulator.building import build_once, compile_cxx, digest

ROCM_WHEEL, MIGRAPHX_WHEEL = "onnxruntime-rocm==1.22.2.post3", "onnxruntime-migraphx==1.27.1"
RUNTIME = "libamdhip64.so.7"

_SOURCE = Path(__file__).with_name("stand_in.cpp")
_PROVIDERS = {ROCM_WHEEL: "rocm", MIGRAPHX_WHEEL: "migraphx"}
_AMDS_FUNCTION = r"\b(?:_*hip|miopen|rocblas_|rsmi_|migraphx_)\w+"
_AMDS_LIBRARY = r"\blib(?:amd|hip|MIOpen|roc|migraphx)[\w.]+"


def wheel_folder(wheel):
    return packages(wheel.replace("==", "-"), wheel)


def _found(pattern, *command):
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return set(re.findall(pattern, output))


def stand_in():
    """A folder with one library under every name that the providers ask for."""
    simulator = rocm.rocm_path() / "lib" / "libsimulator.so"

    def make(folder):
        wanted, names = set(), set()
        for wheel, name in _PROVIDERS.items():
            provider = wheel_folder(wheel) / f"onnxruntime/capi/libonnxruntime_providers_{name}.so"
            wanted |= _found(_AMDS_FUNCTION, "nm", "-Du", provider)
            names |= _found(_AMDS_LIBRARY, "readelf", "-d", provider)
        compile_cxx("-c", "-fPIC", _SOURCE, "-o", written := folder / "stand_in.o")
        wanted -= _found(_AMDS_FUNCTION, "nm", "--defined-only", written, simulator)
        idle = folder / "idle.cpp"
        idle.write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in wanted))
        flags = "-shared", "-fPIC", f"-Wl,-soname,{RUNTIME}"
        compile_cxx(*flags, written, idle, simulator, "-o", folder / RUNTIME)
        for name in (names | set(rocm.LIBRARIES)) - {RUNTIME}:
            (folder / name).symlink_to(RUNTIME)

    key = digest([_SOURCE, Path(__file__)], simulator)
    return build_once(f"rocm-stand-in/{key}", make)


def counter(name):
    """Of the ROCm provider's own kernels: `negations` ran, and `lost_kernels` could not."""
    return ctypes.c_long.in_dll(ctypes.CDLL(RUNTIME), name).value
