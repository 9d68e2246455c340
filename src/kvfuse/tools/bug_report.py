"""`kvfuse doctor --report`: one text file with what a bug report about a GPU needs."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from .. import store
from ..format.errors import Error
from ..session import devices, runtime
from .doctor import diagnose, first_of_each_kind
from .self_test import check_gpu
from .self_test.decoder import time_decoder

_TITLE = "kvfuse doctor report\n"
_PACKAGES = re.compile(r"(onnx.*|numpy|torch|rocm.*|nvidia-(cuda-nvrtc|cublas).*) ")
_DRIVERS = (Path("/sys/module/amdgpu/version"), Path("/sys/module/nvidia/version"))
# Only those that are known to hold no secret.
_VARIABLES = (
    "KVFUSE_BLAS KVFUSE_CHECK KVFUSE_COMPILE KVFUSE_GRAPHS KVFUSE_MONOKERNEL LD_LIBRARY_PATH "
    "ROCM_PATH CUDA_PATH HSA_OVERRIDE_GFX_VERSION HSA_XNACK ROCBLAS_TENSILE_LIBPATH "
    "HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES"
)


def write_report(path: Path, announce: Callable[[str], None]) -> bool:
    """Returns whether a GPU was tested and all passed.

    Each line is written at once, so that a kernel that ends the process is the last one named.
    """
    if path.is_file() and (start := _start_of(path)) and start != _TITLE.encode():
        raise Error(f"{path} exists and is no kvfuse report; name another file")
    with path.open("w", buffering=1, encoding="utf-8", errors="replace") as file:

        def write(*lines: object) -> None:
            text = "".join(f"{line}\n" for line in lines)
            file.write(text if Path.home() == Path("/") else text.replace(f"{Path.home()}/", "~/"))

        def start_check(name: str) -> None:
            announce(name)
            write(f"Running {name}")

        write(_TITLE, "## Versions", diagnose(), *_system())
        try:
            gpus = first_of_each_kind()
        except Error as error:
            write("", error)
            return False
        passed = [_test(gpu, write, start_check) for gpu in gpus]
        write("", "## Failed known-answer checks", *(_kept_failures() or ["None"]))
        return all(passed)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_TITLE))


def _test(gpu: devices.Device, write: Callable[..., None], start: Callable[[str], None]) -> bool:
    def self_test() -> bool:
        report = check_gpu(gpu, start)
        verdicts = [result.passed for result in report.results]
        write(report, f"{sum(verdicts)} of {len(verdicts)} cases passed.")
        return all(verdicts)

    def speed() -> bool:
        start(f"{gpu.id}: a seeded decoder")
        write(time_decoder(gpu))
        return True

    passed = True
    for title, part in {"Self-test": self_test, "Speed": speed}.items():
        write("", f"## {title} of {gpu.id}")
        try:
            passed &= part()
        except Exception as error:  # whatever went wrong is what the report is for
            write(f"FAILED: {runtime.cause(error)}")
            passed = False
    return passed


def _system() -> Iterator[str]:
    yield platform.platform()
    yield from (f"{d.parent.name} driver {d.read_text().strip()}" for d in _DRIVERS if d.exists())
    installed = {f"{each.name} {each.version}" for each in metadata.distributions()}
    yield from sorted(package for package in installed if _PACKAGES.match(package))
    yield from (f"{name}={os.environ[name]}" for name in _VARIABLES.split() if name in os.environ)


def _kept_failures() -> list[str]:
    """custom_ops/runtime/trust/kept_verdict.cpp writes the mistake after a line, up to a NUL."""
    verdicts = (path.read_text(errors="replace") for path in store.root().glob("checks/*"))
    return sorted({text.partition("\n")[2].partition("\0")[0] for text in verdicts} - {""})
