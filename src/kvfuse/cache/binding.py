"""ORT's binding, for one run after another. Each bind is slow, so it skips what is as before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..session import memory

_MOST_COMPARED = 4096  # bytes


class Binding:
    """Whatever goes through it by a name must always do so, and not straight to `io`."""

    def __init__(self, io: Any, copied: Sequence[tuple[str, memory.Buffer]] = ()) -> None:
        """`copied` are inputs that ORT copies, but only when they are bound."""
        self.io, self.copied = io, copied
        self._keys: dict[str, object] = {}
        self._arrays: dict[str, NDArray[Any]] = {}  # on the CPU, ORT borrows them

    def give(self, name: str, array: NDArray[Any]) -> None:
        """An input that is often the same as in the run before."""
        key = (array.shape, array.tobytes()) if array.nbytes <= _MOST_COMPARED else object()
        if self._keys.pop(name, None) != key:
            self._arrays[name] = own = array.copy() if isinstance(key, tuple) else array
            self.io.bind_cpu_input(name, own)
        self._keys[name] = key

    def share(self, past: str, present: str, buffer: memory.Buffer) -> None:
        """An input that is also an output."""
        if self._keys.pop(past, None) is not buffer or not buffer.gpu:  # ORT may copy the host's
            buffer.bind_input(self.io, past)
            buffer.bind_output(self.io, present)
        self._keys[past] = buffer

    def room(self, name: str, like: NDArray[Any]) -> NDArray[Any]:
        """Where the run puts an output of that shape and type. The next run overwrites it."""
        if self._keys.pop(name, None) != like.shape:
            self._arrays[name] = room = np.empty_like(like)
            self.io.bind_output(name, "cpu", 0, room.dtype.type, room.shape, room.ctypes.data)
        self._keys[name] = like.shape
        return self._arrays[name]
