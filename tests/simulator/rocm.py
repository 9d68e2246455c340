"""Builds the simulator as a ROCm installation. Run as a module, it prints the variables to set."""

import json
import os
import shlex
import shutil
from pathlib import Path

from .building import BUILD, CXX, build_once, compile_cxx, digest

NATIVE = Path(__file__).parent / "native"
LIBRARIES = ("libamdhip64.so", "libhiprtc.so", "libhipblas.so")


def _kernel_command():
    has_f16c = "f16c" in Path("/proc/cpuinfo").read_text().split()
    flags = "-std=c++17 -O1 -fno-strict-aliasing -fno-exceptions -fno-math-errno -fPIC -pipe"
    flags += " -Wno-psabi -fvisibility=hidden -fwhole-program -ffunction-sections -fdata-sections"
    flags += " -fno-asynchronous-unwind-tables" + " -mf16c" * has_f16c
    return shlex.join([*CXX, *flags.split()])


def rocm_path():
    command = _kernel_command()

    def make(folder):
        library = folder / "lib" / "libsimulator.so"
        library.parent.mkdir()
        sources = shutil.copytree(NATIVE, folder / "native")  # checkouts may share one build/
        texts = {"COMPILE": command, "PRELUDE": sources / "prelude.h", "STORE": folder / "objects"}
        lines = [f"#define SIMULATOR_{name} {json.dumps(str(t))}" for name, t in texts.items()]
        # One translation unit parses the standard library once.
        lines += [f'#include "{path}"' for path in sorted(sources.glob("*.cpp"))]
        unity = folder / "simulator.cpp"
        unity.write_text("\n".join(lines))
        flags = ["-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete"]
        # A fortified longjmp refuses to change stacks.
        compile_cxx(*flags, "-U_FORTIFY_SOURCE", "-Wno-subobject-linkage", unity, "-o", library)
        for name in LIBRARIES:
            library.with_name(name).symlink_to(library.name)

    key = digest([*NATIVE.iterdir(), Path(__file__)], command, BUILD)
    return build_once(f"simulator/{key}", make)


def activate():
    """Makes the provider find the simulator, in this process and its children."""
    folder = rocm_path()
    variables = {"ROCM_PATH": str(folder), "KVFUSE_CACHE": str(folder / "cache")}
    os.environ.update(variables)
    return variables


def simulates(device):
    is_active = Path(os.environ.get("ROCM_PATH", "")).parent == BUILD / "simulator"
    return is_active and device.startswith("gpu")


if __name__ == "__main__":
    for name, value in activate().items():
        print(f"export {name}={shlex.quote(value)}")
