"""Builds the simulator as a ROCm installation. Run as a module, it prints the variables to set."""

import json
import os
import shlex
from pathlib import Path

from .building import CXX, build_once, compile_cxx, digest

NATIVE = Path(__file__).parent / "native"
LIBRARIES = ("libamdhip64.so", "libhiprtc.so", "libhipblas.so")


def _kernel_command():
    has_f16c = "f16c" in Path("/proc/cpuinfo").read_text().split()
    flags = "-std=c++17 -O1 -fno-strict-aliasing -fno-exceptions -fno-math-errno -fPIC -shared"
    flags += " -pipe -Wno-psabi -fvisibility=hidden" + " -mf16c" * has_f16c
    return shlex.join([*CXX, *flags.split(), "-include", str(NATIVE / "prelude.h")])


def rocm_path():
    command = _kernel_command()

    def make(folder):
        library = folder / "lib" / "libsimulator.so"
        library.parent.mkdir()
        # One translation unit parses the standard library once.
        unity = folder / "simulator.cpp"
        includes = "".join(f'#include "{path}"\n' for path in sorted(NATIVE.glob("*.cpp")))
        unity.write_text(f"#define SIMULATOR_COMPILE {json.dumps(command)}\n{includes}")
        flags = ["-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete"]
        # A fortified longjmp refuses to change stacks.
        compile_cxx(*flags, "-U_FORTIFY_SOURCE", "-Wno-subobject-linkage", unity, "-o", library)
        for name in LIBRARIES:
            library.with_name(name).symlink_to(library.name)

    return build_once(f"simulator/{digest([*NATIVE.iterdir(), Path(__file__)], command)}", make)


def activate():
    """Makes the provider find the simulator, in this process and its children."""
    folder = rocm_path()
    variables = {"ROCM_PATH": str(folder), "KVFUSE_CACHE": str(folder / "cache")}
    variables["SIMULATOR_LAUNCHES"] = str(folder / "launches")
    os.environ.update(variables)
    return variables


if __name__ == "__main__":
    for name, value in activate().items():
        print(f"export {name}={shlex.quote(value)}")
