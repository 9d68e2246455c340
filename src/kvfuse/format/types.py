"""ONNX's element types, for code that only runs a model: importing onnx-ir takes a second."""

from enum import IntEnum
from typing import Any

import numpy as np

_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "object"}


class DataType(IntEnum):
    """Each equals its `onnx_ir.DataType`. Those of under a byte are left out."""

    FLOAT, UINT8, INT8, UINT16, INT16, INT32, INT64 = range(1, 8)
    STRING, BOOL, FLOAT16, DOUBLE, UINT32, UINT64 = range(8, 14)
    BFLOAT16, FLOAT8E4M3FN, FLOAT8E4M3FNUZ, FLOAT8E5M2, FLOAT8E5M2FNUZ = range(16, 21)

    @classmethod
    def from_numpy(cls, dtype: np.dtype[Any]) -> "DataType":
        return next(each for each in cls if each.numpy() == dtype)

    def numpy(self) -> np.dtype[Any]:
        if self >= DataType.BFLOAT16:
            import ml_dtypes  # noqa: F401  (slow; it teaches NumPy these names)
        name = _NUMPY_NAMES.get(self.name, self.name.lower())
        return np.dtype(name.replace("float8", "float8_"))

    @property
    def bitwidth(self) -> int:
        if self >= DataType.BFLOAT16:
            return 16 if self == DataType.BFLOAT16 else 8
        return self.numpy().itemsize * 8

    def is_floating_point(self) -> bool:
        return "FLOAT" in self.name or self == DataType.DOUBLE
