"""Large intermediate results, kept on disk in a file that has no name and so leaves no trace."""

import math
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ...format.graph import Array
from ...format.streamed import Banded

_ALIGNMENT = 64


class Scratch:
    """On the disk that will hold `near`, as /tmp may be memory. It lasts as long as its tensors."""

    def __init__(self, near: Path) -> None:
        folder = next(each for each in (near.absolute(), *near.absolute().parents) if each.is_dir())
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self.file.close)

    def zeros(self, dtype: ir.DataType, shape: Sequence[int]) -> "Stored":
        start = -(-self._size // _ALIGNMENT) * _ALIGNMENT
        self._size = start + math.prod(shape) * dtype.numpy().itemsize
        self.file.truncate(self._size)
        return Stored(self, start, dtype, shape)


class Stored(Banded):
    """Each band is mapped afresh, so that it leaves memory once dropped."""

    def __init__(
        self, scratch: Scratch, start: int, dtype: ir.DataType, shape: Sequence[int]
    ) -> None:
        row_bytes = math.prod(shape[1:]) * dtype.numpy().itemsize

        def read(first: int, stop: int) -> Array:
            offset, size = start + first * row_bytes, (stop - first) * row_bytes
            mapped = np.asarray(np.memmap(scratch.file, np.uint8, "r", offset, size))
            return mapped.view(dtype.numpy()).reshape(-1, *shape[1:])

        super().__init__(dtype, shape, lambda: read)
        self._scratch, self._start, self._row_bytes = scratch, start, row_bytes

    def write(self, first: int, rows: Array) -> None:
        """Not through a map, where a full disk would kill the process."""
        file = self._scratch.file
        file.seek(self._start + first * self._row_bytes)
        file.write(np.ascontiguousarray(rows, self.dtype.numpy()).view(np.uint8).data)
        file.flush()
