"""e4m3 weights, with a scale for each tile, each row or the whole matrix."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from ...format import codes, streamed
from ..checkpoint import Checkpoint
from ..config import Config
from .blocks import Coded, Groups, group_size

_FP8 = ir.DataType.FLOAT8E4M3FN


@dataclass(frozen=True)
class Fp8:
    tile_rows: int
    tile_columns: int
    skipped = (r".*\.(input|activation)_scale",)  # activations are never rounded to fp8

    @classmethod
    def of(cls, settings: Config, name: str = "weight_block_size") -> Self:
        settings.one_of("fmt", ["e4m3"], "e4m3")
        tile = settings.sides(name, "rows", "columns")
        tile.default(rows=128, columns=128)
        return cls(tile.integer("rows"), group_size(tile, "columns"))

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.dtype(f"{module}.weight") == _FP8

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded:
        name = f"{module}.weight_scale"
        name = name if name in checkpoint else f"{name}_inv"  # which multiplies all the same
        groups, shape = Groups(8, format=codes.FP8), checkpoint.shape(name)
        if math.prod(shape) == 1:
            height = rows
        elif shape == [rows, 1]:
            height = 1
        else:
            groups, height = Groups(8, self.tile_columns, codes.FP8), self.tile_rows
            shape = [-(-rows // height), groups.count(columns)]
        scales = streamed.reshaped(
            checkpoint.take(name, shape), [-(-rows // height), groups.count(columns)]
        )
        data = checkpoint.take(f"{module}.weight", [rows, columns], [_FP8])
        return groups.coded(data, columns, streamed.taken(scales, np.arange(rows) // height))
