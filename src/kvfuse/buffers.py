"""A cache's tensors, on the device that the session wants them on, and copies of their slots."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir

from . import devices, runtime
from .graph_passes import Error
from .graph_passes.layout import CacheTensor
from .slots import Integers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOST_ROWS, _MOST_SLOTS = 2**16, 2**24


class Kind(NamedTuple):
    """What a buffer is, whatever its batch and capacity."""

    tensor: CacheTensor
    type: ir.DataType
    gpu: devices.GpuMemory | None

    @property
    def slot_bytes(self) -> int:
        """Of one head."""
        return self.tensor.head_size * self.type.bitwidth // 8


class Run(NamedTuple):
    """`size` neighbouring slots of a row."""

    row: int
    start: int
    size: int


def kinds_of(
    session: "InferenceSession", tensors: Sequence[CacheTensor], types: Sequence[ir.DataType]
) -> list[Kind]:
    gpus = devices.input_memories(session)
    return [Kind(t, dtype, gpus.get(t.past)) for t, dtype in zip(tensors, types, strict=True)]


class Buffers:
    """One [batch, heads, capacity, head size] tensor of each kind."""

    def __init__(self, kinds: list[Kind], batch: int, capacity: int) -> None:
        if batch > _MOST_ROWS or capacity > _MOST_SLOTS:
            raise Error(
                f"cannot allocate a cache with batch {batch} and capacity {capacity}; "
                f"the limits are {_MOST_ROWS} and {_MOST_SLOTS}"
            )
        self.kinds, self.batch, self.capacity = kinds, batch, capacity
        allocate = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type
        try:
            self._values = [
                allocate(
                    [batch, tensor.heads, capacity, tensor.head_size],
                    int(dtype),
                    *(("gpu", *gpu) if gpu else ()),
                )
                for tensor, dtype, gpu in kinds
            ]
        except Exception as error:  # ORT's exceptions share no narrower base
            size = batch * capacity * bytes_per_token(kinds) / 1e9
            raise Error(f"cannot allocate a cache of {size:.1f} GB: {error}") from error

    def binding(self, session: "InferenceSession") -> Any:
        """An I/O binding in which each buffer is both a past and its present."""
        binding = session.io_binding()
        for kind, value in zip(self.kinds, self._values, strict=True):
            binding.bind_ortvalue_input(kind.tensor.past, value)
            binding.bind_ortvalue_output(kind.tensor.present, value)
        return binding

    def copy(self, runs: Sequence[Run], source: "Buffers", source_runs: Sequence[Run]) -> None:
        """Fills `runs` from `source_runs`, which are as long and do not overlap them."""
        to, origin = (np.array(r, np.int64).reshape(-1, 3) for r in (runs, source_runs))
        to, origin = to[to[:, 2] > 0], origin[to[:, 2] > 0]
        for index, kind in enumerate(self.kinds if len(to) else ()):
            ends = self._addresses(index, to), source._addresses(index, origin)
            columns = np.broadcast_arrays(*ends, to[:, 2:] * kind.slot_bytes)
            copies = np.stack(columns, axis=-1).reshape(-1, 3)
            if kind.gpu:
                devices.copy_on(kind.gpu, copies)
            else:
                for copy in copies.tolist():
                    ctypes.memmove(*copy)

    def _addresses(self, index: int, runs: Integers) -> Integers:
        """[runs, heads]: where each run starts."""
        rows, starts, counts = runs.T[:, :, None]
        is_inside = (rows < self.batch) & (starts + counts <= self.capacity)
        assert is_inside.all(), "nothing else checks a copy by address"
        kind, heads = self.kinds[index], self.kinds[index].tensor.heads
        slots = (rows * heads + np.arange(heads)) * self.capacity + starts
        addresses: Integers = self._values[index].data_ptr() + slots * kind.slot_bytes
        return addresses


def bytes_per_token(kinds: list[Kind]) -> int:
    return sum(kind.tensor.heads * kind.slot_bytes for kind in kinds)
