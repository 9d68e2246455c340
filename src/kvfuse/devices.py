"""Choosing the device that a session runs on."""

import ctypes
import re
import warnings
from dataclasses import dataclass
from typing import Any

from . import runtime
from .graph_passes import Error
from .libraries import provider_path

PROVIDER = "kvfuse"


@dataclass(frozen=True)
class Device:
    id: str  # "cpu" or "gpu:N"
    name: str
    ep_device: Any = None  # ORT's handle of a GPU


CPU = Device("cpu", "CPU")


def choose(device: str) -> Device:
    """The device that "auto", "cpu", "gpu" or "gpu:N" stands for."""
    match = re.fullmatch(r"auto|cpu|gpu(?::([0-9]+))?", str(device))
    if match is None:
        raise Error(f"device must be auto, cpu, gpu or gpu:N, not {device!r}")
    if device == "cpu":
        return CPU
    is_present, missing = _probe()
    if device == "auto" and missing and not is_present:
        return CPU
    try:
        if missing:
            raise Error(missing)
        gpus = _registered_gpus() or _register()
    except Error as error:
        if device != "auto":
            raise Error(f"no usable GPU: {error}") from error
        warnings.warn(f"running on the CPU, as the GPU is unusable: {error}", stacklevel=3)
        return CPU
    for gpu in gpus:
        if match[1] is None or gpu.id == f"gpu:{int(match[1])}":
            return gpu
    usable = ", ".join(f"{gpu.id} ({gpu.name})" for gpu in gpus)
    raise Error(f"there is no {device}; the usable GPUs are {usable}")


def _probe() -> tuple[bool, str]:
    """Whether a GPU exists, and what is missing to use one."""
    missing_gpu = ctypes.CDLL(provider_path()).KvfuseMissingGpu
    missing_gpu.restype = ctypes.c_char_p
    is_present = ctypes.c_int()
    missing = missing_gpu(ctypes.byref(is_present))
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
