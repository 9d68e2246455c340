"""Choosing the device that a session runs on, and reaching its memory."""

import ctypes
import functools
import re
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.errors import Error
from . import runtime
from .libraries import provider_path

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PROVIDER = "kvfuse"


@dataclass(frozen=True)
class Device:
    id: str  # "cpu" or "gpu:N"
    name: str
    ep_device: Any = None  # ORT's handle of a GPU


CPU = Device("cpu", "CPU")


class GpuMemory(NamedTuple):
    ordinal: int
    vendor: int


def choose(device: str) -> Device:
    """The device that "auto", "cpu", "gpu" or "gpu:N" stands for."""
    match = re.fullmatch(r"auto|cpu|gpu(?::([0-9]+))?", str(device))
    if match is None:
        raise Error(f"device must be auto, cpu, gpu or gpu:N, not {device!r}")
    if device == "cpu":
        return CPU
    if device == "auto" and not _probe()[0]:
        return CPU
    try:
        found = gpus()
    except Error as error:
        if device != "auto":
            raise Error(f"no usable GPU: {error}") from error
        warnings.warn(f"running on the CPU, as the GPU is unusable: {error}", stacklevel=3)
        return CPU
    for gpu in found:
        if match[1] is None or gpu.id == f"gpu:{int(match[1])}":
            return gpu
    usable = ", ".join(f"{gpu.id} ({gpu.name})" for gpu in found)
    raise Error(f"there is no {device}; the usable GPUs are {usable}")


def gpus() -> list[Device]:
    """The usable GPUs, or an Error that says what is missing."""
    if missing := _probe()[1]:
        raise Error(missing)
    return _registered_gpus() or _register()


def vendor_software() -> list[tuple[str, bool, str]]:
    """The runtimes, compilers and BLAS: whether each was found, and where, or else what to do."""
    lines = _provider().KvfuseSoftware().decode(errors="replace").splitlines()
    fields = (line.split("\t", 2) for line in lines)
    return [(subject, found == "1", detail) for subject, found, detail in fields]


def input_memories(session: "InferenceSession") -> dict[str, GpuMemory]:
    """The inputs that the session wants on a GPU."""
    if PROVIDER not in session.get_providers():
        return {}
    memories = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return {
        value.name: GpuMemory(memory.device_id, memory.device_vendor_id)
        for value, memory in memories
        if memory.name != "Cpu"
    }


def copy_on(gpu: GpuMemory, copies: NDArray[np.int64]) -> None:
    """Each row of `copies` is a target address, a source address and a size in bytes."""
    if failure := _provider().KvfuseCopy(*gpu, copies.tobytes(), ctypes.c_size_t(len(copies))):
        raise Error(failure.decode(errors="replace"))


@functools.cache
def _provider() -> ctypes.CDLL:
    """For what ORT's interface has no place for."""
    library = ctypes.CDLL(provider_path())
    for function in (library.KvfuseMissingGpu, library.KvfuseSoftware, library.KvfuseCopy):
        function.restype = ctypes.c_char_p
    return library


def _probe() -> tuple[bool, str]:
    """Whether a GPU exists, and what is missing to use one."""
    is_present = ctypes.c_int()
    missing = _provider().KvfuseMissingGpu(ctypes.byref(is_present))
    return bool(is_present.value), missing.decode(errors="replace")


def _registered_gpus() -> list[Device]:
    return [
        Device(f"gpu:{device.ep_metadata['index']}", device.ep_metadata["name"], device)
        for device in runtime.onnxruntime(runtime.PROVIDER_VERSION).get_ep_devices()
        if device.ep_name == PROVIDER
    ]


def _register() -> list[Device]:
    runtime.onnxruntime().register_execution_provider_library(PROVIDER, provider_path())
    return _registered_gpus()
