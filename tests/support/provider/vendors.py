"""Compiles a rewritten model's kernels with hipRTC or NVRTC, on a machine with no GPU.

    python -m tests.support.provider.vendors MODEL gfx942 gfx1100 sm_90 [--out FOLDER]

The provider itself writes the source and calls the compiler; only the driver is a stand-in.
FOLDER/ARCHITECTURE/kernels gets the source (.hip) and the code object (.bin).
"""

import argparse
import asyncio
import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.building import BUILD, ROOT, build_once, compile_cxx, digest

HIP_VERSION = "6.3.3"
OLDEST_NVRTC_13 = "13.0"

_DRIVER = Path(__file__).with_name("idle_gpu.cpp")
_IDLE_COMPILER = """
int nvrtcGetNumSupportedArchs(int* count) { return *count = 200, 0; }
int nvrtcGetSupportedArchs(int* known) { for (int i = 0; i < 200; ++i) known[i] = i; return 0; }
""" + "".join(
    f"int {vendor}rtc{name}() {{ return 0; }}\n"
    for vendor, code in [("hip", "Code"), ("nv", "CUBIN")]
    for name in ("Version", "CreateProgram", "CompileProgram", f"Get{code}Size", "DestroyProgram")
)
# The first model also gets the monokernel, and samples.
_OPEN_SESSIONS = """
import sys, kvfuse, onnxruntime
for index, model in enumerate(sys.argv[1:]):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.kvfuse.monokernel", "off" if index else "on")
    kvfuse.session(model, "gpu", options, samples=not index)
"""


def _is_installed(library):
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


without_drivers = pytest.mark.skipif(
    Path("/opt/rocm").exists() or any(map(_is_installed, ["libcuda.so.1", "libhiprtc.so.6"])),
    reason="the provider would find this machine's own driver",
)


def idle_driver():
    """A folder that poses as ROCM_PATH and as CUDA_PATH, and holds no compiler."""
    callers = sorted((ROOT / "custom_ops" / "runtime" / "device").glob("backend*"))
    words = {word for path in callers for word in re.findall(r'"(\w+)"', path.read_text())}
    names = {
        name + version
        for word in words
        for name in ([word] if word.startswith(("hip", "cu")) else ["hip" + word, "cu" + word])
        for version in ("", "_v2")
    }

    def make(folder):
        rest = folder / "rest.cpp"
        definition = 'extern "C" __attribute__((weak)) int {}() {{ return 0; }}\n'
        rest.write_text("".join(map(definition.format, sorted(names))))
        library = folder / "lib" / "libamdhip64.so"
        library.parent.mkdir()
        compile_cxx("-fPIC", "-shared", _DRIVER, rest, "-o", library)
        library.with_name("libcuda.so.1").symlink_to(library.name)

    return build_once(f"idle-gpu/{digest([_DRIVER], *sorted(names))}", make)


def idle_compiler():
    """A folder with a hipRTC, and in lib/ an NVRTC, that make empty code objects."""
    source = f'extern "C" {{ {_IDLE_COMPILER} }}'

    def make(folder):
        (folder / "idle.cpp").write_text(source)
        compile_cxx("-fPIC", "-shared", folder / "idle.cpp", "-o", folder / "libhiprtc.so")
        (folder / "lib").mkdir()
        (folder / "lib/libnvrtc.so.13").symlink_to("../libhiprtc.so")

    return build_once(f"idle-compiler/{digest([Path(__file__)])}", make)


def idle_gpu_environment(architecture):
    driver = str(idle_driver())
    paths = {"ROCM_PATH": driver, "CUDA_PATH": driver}
    options = {"KVFUSE_CHECK": "off", "KVFUSE_COMPILE": "all"}  # it cannot run a step
    return os.environ | paths | options | {"IDLE_GPU": architecture}


def conda_packages(name, *specifications):
    async def install(folder):
        import rattler

        records = await rattler.solve(
            ["conda-forge"], specifications, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, folder, show_progress=False)

    return build_once(name, lambda folder: asyncio.run(install(folder)))


def hiprtc_libraries():
    folder = conda_packages(f"hip-{HIP_VERSION}", f"hip-runtime-amd ={HIP_VERSION}") / "lib"
    return [folder / "libstdc++.so.6", folder / "libhiprtc.so.6"]


def nvrtc_libraries():
    wheels = importlib.util.find_spec("nvidia")
    for root in wheels.submodule_search_locations if wheels else []:
        if found := sorted(Path(root).glob("*/lib/libnvrtc.so.*")):
            return found[-1:]
    raise RuntimeError("NVRTC is missing: pip install nvidia-cuda-nvrtc")


def oldest_nvrtc_libraries():
    specification = f"cuda-nvrtc ={OLDEST_NVRTC_13}"
    folder = conda_packages(f"nvrtc-{OLDEST_NVRTC_13}", specification) / "lib"
    return [folder / f"libnvrtc-builtins.so.{OLDEST_NVRTC_13}", folder / "libnvrtc.so.13"]


def compile_kernels(models, architecture, cache, libraries=None):
    """Returns the code objects in `cache`. A failure's text holds the compiler's log."""
    if not libraries:
        libraries = hiprtc_libraries() if architecture.startswith("gfx") else nvrtc_libraries()
    variables = {"KVFUSE_CACHE": str(cache), "LD_PRELOAD": ":".join(map(str, libraries))}
    result = subprocess.run(
        [sys.executable, "-c", _OPEN_SESSIONS, *map(str, models)],
        env=idle_gpu_environment(architecture) | variables,
        stderr=subprocess.PIPE,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"{architecture}: exit status {result.returncode}\n{result.stderr}")
    return sorted(Path(cache, "kernels").glob("*.bin"), key=os.path.getmtime)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("architectures", nargs="+")
    parser.add_argument("--out", type=Path, default=BUILD / "compiled")
    arguments = parser.parse_args()
    for architecture in arguments.architectures:
        cache = arguments.out / architecture
        print(*compile_kernels([arguments.model], architecture, cache))


if __name__ == "__main__":
    main()
