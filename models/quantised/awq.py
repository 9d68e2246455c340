"""AutoAWQ's GEMM layout: a word holds the codes of eight outputs, for one input."""

import numpy as np

from ...format import streamed
from ...format.graph import Array
from ...format.weights import Tensor
from ..checkpoint import Checkpoint
from ..config import Config
from .blocks import UINT8, WORDS, Coded, Groups, group_size

_NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class Awq:
    skipped = ()

    def __init__(self, settings: Config) -> None:
        settings.default(group_size=128)
        for name in ("version", "format"):
            if settings.word(name, "gemm").lower() != "gemm":
                raise settings.unimplemented(name, "it has gemm")
        if settings.get("backend") == "llm-awq":
            raise settings.unimplemented("backend")
        settings.one_of("zero_point", [True], True)
        self._groups = Groups(settings.one_of("bits", [4], 4), group_size(settings))

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded:
        groups, words = self._groups, self._groups.words(rows)
        count, outputs = groups.count(columns), np.arange(rows)
        nibbles = outputs - outputs % 8 + _NIBBLE_OF_OUTPUT[outputs % 8]

        def by_output(tensor: Tensor) -> Tensor:
            return streamed.taken(streamed.transposed(tensor), nibbles)

        packed = _paired(checkpoint.take(f"{module}.qweight", [columns, words], WORDS))
        zeros = checkpoint.take(f"{module}.qzeros", [count, words], WORDS)
        scales = streamed.transposed(checkpoint.take(f"{module}.scales", [count, rows]))
        zero_points = by_output(groups.unpacked(zeros, 8 * words))
        return groups.coded(by_output(packed), columns, scales, zero_points)


def _paired(words: Tensor) -> Tensor:
    """[inputs / 2, nibbles]: a byte holds one output's codes for two neighbouring inputs."""
    inputs, width = words.shape.numpy()

    def start() -> streamed.Reader:
        read = streamed.reader(words)

        def band(first: int, stop: int) -> Array:
            data = read(2 * first, 2 * stop).view(np.uint8)
            even, odd = data[::2], data[1::2]
            halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 240)
            return np.stack(halves, -1).reshape(stop - first, -1)

        return band

    return streamed.Banded(UINT8, [inputs // 2, 8 * width], start)
