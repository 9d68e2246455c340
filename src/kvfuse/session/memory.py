"""Tensors that outlive a run, on the host or on a GPU, and are bound to it."""

import ctypes
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.errors import Error
from ..format.types import DataType
from . import libraries, runtime


class GpuMemory(NamedTuple):
    """Under kvfuse's provider, whose work all follows kvfuse's copies."""

    ordinal: int
    vendor: int

    def publish(self) -> None:
        """Makes what kvfuse has copied there visible to the next run."""


class HostedMemory(GpuMemory):
    """Under a GPU provider of ORT's own, whose streams do not wait for kvfuse's."""

    __slots__ = ()

    def publish(self) -> None:
        libraries.call("KvfuseWait", *self)


class Buffer(ABC):
    """What it holds at first is not defined. Keep it for as long as it is bound."""

    address: int

    def __init__(self, shape: Sequence[int], dtype: DataType, gpu: GpuMemory | None) -> None:
        self.shape, self.type, self.gpu = tuple(map(int, shape)), dtype, gpu
        self.nbytes = math.prod(self.shape) * dtype.bitwidth // 8

    @abstractmethod
    def bind_input(self, binding: Any, name: str) -> None: ...

    @abstractmethod
    def bind_output(self, binding: Any, name: str) -> None: ...

    def write(self, array: NDArray[Any]) -> None:
        if self.gpu is None:
            self.read()[...] = array
            return
        whole = np.ascontiguousarray(np.broadcast_to(array, self.shape), self.type.numpy())
        self._copy(self.gpu, "KvfuseUpload", self.address, whole.ctypes.data)

    def read(self) -> NDArray[Any]:
        """A copy of a GPU's memory, or the host's memory itself."""
        if self.gpu is None and self.nbytes:
            memory = {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1"}
            flat = np.asarray(SimpleNamespace(__array_interface__=memory, owner=self))
            return flat.view(self.type.numpy()).reshape(self.shape)
        array = np.empty(self.shape, self.type.numpy())
        if self.gpu:
            self._copy(self.gpu, "KvfuseDownload", array.ctypes.data, self.address)
        return array

    def on(self, gpu: GpuMemory | None) -> "Buffer":
        """Itself if it is there, or else a copy."""
        if gpu == self.gpu:
            return self
        copy = allocate(self.shape, self.type, gpu)
        copy.write(self.read())
        return copy

    def _copy(self, gpu: GpuMemory, function: str, target: int, source: int) -> None:
        ends = ctypes.c_void_p(target), ctypes.c_void_p(source)
        libraries.call(function, *gpu, *ends, ctypes.c_size_t(self.nbytes))
        gpu.publish()


class _OrtBuffer(Buffer):
    def __init__(self, shape: Sequence[int], dtype: DataType, gpu: GpuMemory | None) -> None:
        super().__init__(shape, dtype, gpu)
        create = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type
        try:
            self._value = create(self.shape, int(dtype), *(("gpu", *gpu) if gpu else ()))
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(str(error)) from error
        self.address = self._value.data_ptr()

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_input(name, self._value)

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_output(name, self._value)


class _OwnBuffer(Buffer):
    """onnxruntime-rocm allocates only from an arena, which rounds up and gives nothing back."""

    def __init__(self, shape: Sequence[int], dtype: DataType, gpu: HostedMemory) -> None:
        super().__init__(shape, dtype, gpu)
        if self.nbytes >= 2**63:
            raise Error(f"no memory has {self.nbytes} bytes")
        memory = ctypes.c_void_p()
        libraries.call("KvfuseAllocate", *gpu, ctypes.c_size_t(self.nbytes), ctypes.byref(memory))
        weakref.finalize(self, libraries.call, "KvfuseFree", *gpu, memory).atexit = False
        self.address = memory.value or 0
        # The ROCm provider calls its device "cuda" too.
        self._bound = "cuda", gpu.ordinal, int(dtype), self.shape, self.address

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_input(name, *self._bound)

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_output(name, *self._bound)


def allocate(shape: Sequence[int], dtype: DataType, gpu: GpuMemory | None) -> Buffer:
    """On `gpu`, or with None on the host."""
    if isinstance(gpu, HostedMemory):
        return _OwnBuffer(shape, dtype, gpu)
    return _OrtBuffer(shape, dtype, gpu)
