"""GPTQ: a word holds the codes of neighbouring inputs, for one output."""

import numpy as np

from ...format import streamed
from ...format.errors import Error
from ..checkpoint import Checkpoint
from ..config import Config
from .blocks import WORDS, Coded, Groups, group_size

_FIRST, _SECOND = "gptq", "gptq_v2"


class Gptq:
    skipped = ()

    def __init__(self, settings: Config) -> None:
        settings.default(group_size=128)
        for name in filter(settings.get, ("is_marlin_format", "rotation", "adapter")):
            raise settings.unimplemented(name)
        self._groups = Groups(settings.one_of("bits", [4, 8]), group_size(settings))
        name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self._version = settings.one_of(name, [_FIRST, _SECOND], _FIRST)
        self._is_shuffled = settings.flag("desc_act") and not settings.flag("static_groups")

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}.qweight" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded:
        groups, count = self._groups, self._groups.count(columns)
        if self._is_shuffled and count > 1 and f"{module}.g_idx" not in checkpoint:
            raise Error(f"{checkpoint.folder}: desc_act is set, but {module} has no g_idx")
        words = checkpoint.take(f"{module}.qweight", [groups.words(columns), rows], WORDS)
        scales = checkpoint.take(f"{module}.scales", [count, rows])
        zeros = checkpoint.take(f"{module}.qzeros", [count, groups.words(rows)], WORDS)
        ones = np.uint32(0xFFFFFFFF // ((1 << groups.bits) - 1))  # a one in each code of a word
        if self._version == _FIRST:  # it stores them less one, and borrows across the whole word
            zeros = streamed.mapped(zeros, zeros.dtype, lambda z: z + ones.view(np.int32))
        middles = ones << np.uint32(groups.bits - 1)
        is_symmetric = (streamed.reader(zeros)(0, count).view(np.uint32) == middles).all()
        return groups.coded(
            streamed.transposed(words),
            columns,
            streamed.transposed(scales),
            None if is_symmetric else streamed.transposed(groups.unpacked(zeros, rows)),
            groups.order(checkpoint, f"{module}.g_idx", columns),
        )
