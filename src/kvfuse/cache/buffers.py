"""A cache's tensors, on the device that the session wants them on, and copies of their slots."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..format.errors import Error
from ..format.layout import CacheTensor, StateTensor
from ..format.sizes import LONGEST_CACHE
from ..format.types import DataType
from ..session import devices, memory
from .slots import Integers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MOST_ROWS = 2**16
_BLOCK = 2048  # slots that are copied at a time on the host


class Kind(NamedTuple):
    """What a buffer is, whatever its batch and capacity. A state is one slot of one head."""

    tensor: CacheTensor | StateTensor
    type: DataType
    gpu: memory.GpuMemory | None
    is_copied: bool = False  # whether ORT may copy it when it is bound

    @property
    def heads(self) -> int:
        return self.tensor.heads if isinstance(self.tensor, CacheTensor) else 1

    @property
    def ratio(self) -> int:
        return self.tensor.ratio if isinstance(self.tensor, CacheTensor) else 1

    @property
    def slot_bytes(self) -> int:
        """Of one head."""
        return math.prod(self.shape(1, 1)) // self.heads * self.type.bitwidth // 8

    def shape(self, batch: int, capacity: int) -> list[int]:
        if isinstance(tensor := self.tensor, StateTensor):
            return [batch, *tensor.shape]
        return [batch, tensor.heads, capacity, tensor.head_size]


class Places(NamedTuple):
    """Where some runs of neighbouring slots start."""

    rows: Integers
    starts: Integers | int = 0


def kinds_of(
    session: "InferenceSession",
    tensors: Sequence[CacheTensor | StateTensor],
    types: Sequence[DataType],
) -> list[Kind]:
    gpus = devices.input_memories(session)
    copied = devices.copied_when_bound(session, [tensor.past for tensor in tensors])
    if copied and not gpus:
        warnings.warn(
            f"kvfuse's GPU kernels are not in this session's {session.get_providers()[0]}, so the "
            "cache stays in host memory; open the model with kvfuse.session",
            stacklevel=2,
        )
    return [
        Kind(tensor, dtype, gpus.get(tensor.past), tensor.past in copied)
        for tensor, dtype in zip(tensors, types, strict=True)
    ]


class Bindable(Protocol):
    """Pasts, whose presents are of their own type."""

    copied: list[tuple[str, memory.Buffer]]

    def bind(self, binding: Any, presents: Any) -> None: ...


class Buffers:
    """One tensor of each kind."""

    def __init__(self, kinds: list[Kind], batch: int, capacity: int) -> None:
        if batch > _MOST_ROWS or capacity > LONGEST_CACHE:
            raise Error(
                f"cannot allocate a cache with batch {batch} and capacity {capacity}; "
                f"the limits are {_MOST_ROWS} and {LONGEST_CACHE}"
            )
        self.kinds, self.batch, self.capacity = kinds, batch, capacity
        self.nbytes = batch * capacity * sum(kind.heads * kind.slot_bytes for kind in kinds)
        try:
            self._values = [
                memory.allocate(kind.shape(batch, capacity), kind.type, kind.gpu) for kind in kinds
            ]
        except Error as error:
            size = self.nbytes / 1e9
            raise Error(f"cannot allocate a cache of {size:.1f} GB: {error}") from error
        pairs = zip(kinds, self._values, strict=True)
        self.copied = [(kind.tensor.past, value) for kind, value in pairs if kind.is_copied]
        self._spare: Buffers | None = None

    def bind(self, binding: Any, presents: "Buffers") -> None:
        """Binds these as the pasts."""
        for kind, past, present in zip(self.kinds, self._values, presents._values, strict=True):
            past.bind_input(binding, kind.tensor.past)
            present.bind_output(binding, kind.tensor.present)

    def copy(self, to: Places, source: "Buffers", origin: Places, sizes: Integers) -> None:
        """Copies runs of `sizes` slots, of which none overlaps another."""
        *ends, sizes = (array[sizes > 0] for array in np.broadcast_arrays(*to, *origin, sizes))
        to, origin = Places(*ends[:2]), Places(*ends[2:])
        for (gpu, _, slot_bytes), indices in self._alike_on_gpu.items() if len(sizes) else ():
            addresses = (
                self._addresses_in_each(indices, to, sizes),
                source._addresses_in_each(indices, origin, sizes),
            )
            columns = np.broadcast_arrays(*addresses, sizes[:, None] * slot_bytes)
            devices.copy_on(gpu, np.stack(columns, axis=-1).reshape(-1, 3))
        if self._host_arrays:
            self._copy_on_host(to, source, origin, sizes)

    def move(self, rows: Integers, starts: Integers, ends: Integers) -> None:
        """Gives row i these slots of row `rows[i]`. All go through a spare: a row may be both."""
        if len(moved := np.flatnonzero(sizes := ends - starts)):
            starts, sizes, staged = starts[moved], sizes[moved], Places(np.arange(len(moved)))
            spare = Buffers(self.kinds, len(moved), int(sizes.max()))
            spare.copy(staged, self, Places(rows[moved], starts), sizes)
            self.copy(Places(moved, starts), spare, staged, sizes)

    def slide(self, rows: Integers, distances: Integers, sizes: Integers) -> None:
        """Moves `sizes` slots to their rows' starts. The slots after them may get anything."""
        for array in self._host_arrays:
            for row, distance, size in zip(rows, distances, sizes, strict=True):
                for head in array[row]:
                    head[:size] = head[distance : distance + size]
        for index, kind in enumerate(self.kinds):
            if not kind.gpu:
                continue
            # All of a row's heads move as one, and through a spare, as the two places overlap.
            source = self._addresses(index, Places(rows, distances), sizes)[:, 0]
            target = source - distances * kind.slot_bytes
            size = ((kind.heads - 1) * self.capacity + sizes) * kind.slot_bytes
            spare = np.full_like(source, self._spare_row.address)
            copies = np.stack([spare, source, size, target, spare, size], axis=-1)
            devices.copy_on(kind.gpu, copies.reshape(-1, 3))

    def clear(self) -> None:
        for value in self._values:
            value.write(np.zeros((), value.type.numpy()))

    def repeat(self, held: int, length: int) -> None:
        """Fills each row's first `length` slots with its first `held`."""
        rows = np.arange(self.batch)
        while (size := min(held, length - held)) > 0:
            self.copy(Places(rows, held), self, Places(rows), np.full(self.batch, size))
            held += size

    @contextmanager
    def first_slots_kept(self, sizes: Integers) -> Iterator[None]:
        """Puts them back afterwards. `sizes` has a number for each row."""
        if self._spare is None or self._spare.capacity < sizes.max():
            self._spare = Buffers(self.kinds, self.batch, max(int(sizes.max()), 1))
        places = Places(np.arange(self.batch))
        self._spare.copy(places, self, places, sizes)
        try:
            yield
        finally:
            self.copy(places, self._spare, places, sizes)

    def _copy_on_host(self, to: Places, source: "Buffers", origin: Places, sizes: Integers) -> None:
        ends, total = sizes.cumsum(), int(sizes.sum())
        for first in range(0, total, _BLOCK):
            slots = np.arange(first, min(first + _BLOCK, total))
            runs = np.searchsorted(ends, slots, side="right")
            offsets = slots - ends[runs] + sizes[runs]
            targets, sources = (
                (rows[runs], slice(None), np.take(starts, runs) + offsets)
                for rows, starts in (to, origin)
            )
            for array, other in zip(self._host_arrays, source._host_arrays, strict=True):
                array[targets] = other[sources]

    @cached_property
    def _spare_row(self) -> memory.Buffer:
        """On the GPU, and large enough for a row of any kind."""
        size = self.capacity * max(kind.heads * kind.slot_bytes for kind in self.kinds)
        gpu = next(kind.gpu for kind in self.kinds if kind.gpu)
        return memory.allocate([size], DataType.UINT8, gpu)

    @cached_property
    def _host_arrays(self) -> list[NDArray[np.uint8]]:
        """[batch, heads, capacity, bytes] views of the buffers that are not on a GPU."""
        return [
            value.read().view(np.uint8).reshape(self.batch, kind.heads, -1, kind.slot_bytes)
            for kind, value in zip(self.kinds, self._values, strict=True)
            if not value.gpu
        ]

    @cached_property
    def _alike_on_gpu(self) -> dict[tuple[memory.GpuMemory, int, int], list[int]]:
        """The buffers of each shape, which one call copies: a call for each takes milliseconds."""
        groups: dict[tuple[memory.GpuMemory, int, int], list[int]] = {}
        for index, kind in enumerate(self.kinds):
            if kind.gpu:
                groups.setdefault((kind.gpu, kind.heads, kind.slot_bytes), []).append(index)
        return groups

    def _addresses_in_each(self, indices: list[int], places: Places, sizes: Integers) -> Integers:
        """[buffers, runs, heads], in buffers of one shape."""
        starts = np.array([self._values[index].address for index in indices]).reshape(-1, 1, 1)
        addresses: Integers = self._addresses(indices[0], places, sizes) + (starts - starts[0])
        return addresses

    def _addresses(self, index: int, places: Places, sizes: Integers) -> Integers:
        """[runs, heads]: where each run starts."""
        rows, starts = (np.reshape(numbers, (-1, 1)) for numbers in places)
        is_inside = (rows < self.batch) & (starts + sizes[:, None] <= self.capacity)
        assert is_inside.all(), "nothing else checks a copy by address"
        kind, heads = self.kinds[index], self.kinds[index].heads
        slots = (rows * heads + np.arange(heads)) * self.capacity + starts
        addresses: Integers = self._values[index].address + slots * kind.slot_bytes
        return addresses


def empty(what: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """An array on the host."""
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        size = math.prod(shape) * np.dtype(dtype).itemsize / 1e9
        raise Error(f"cannot allocate {size:.1f} GB for {what}, of the shape {shape}") from error


def bytes_per_token(kinds: list[Kind]) -> int:
    return sum(kind.heads * kind.slot_bytes // kind.ratio for kind in kinds)


def bytes_a_step(kinds: list[Kind], length: int) -> int:
    """What a row of that length moves for its next token. A state is read and written."""

    def slots(tensor: CacheTensor | StateTensor) -> int:
        if isinstance(tensor, StateTensor):
            return 2
        return min(length // tensor.ratio, tensor.window or length, tensor.most_read or length)

    return sum(kind.heads * kind.slot_bytes * slots(kind.tensor) for kind in kinds)
