"""OCP's MXFP4, in which gpt-oss's experts are published."""

from ...format import codes
from ...format.weights import Weight
from ..checkpoint import Checkpoint
from .blocks import UINT8, Coded

_BLOCK = 32


class Mxfp4:
    """A module is all of a layer's experts, and its rows are each one's in turn."""

    skipped = ()

    def holds(self, checkpoint: Checkpoint, module: str) -> bool:
        return f"{module}_blocks" in checkpoint

    def read(self, checkpoint: Checkpoint, module: str, rows: int, columns: int) -> Coded:
        stored = checkpoint.shape(f"{module}_blocks")
        experts = stored[0] if stored and stored[0] and rows % stored[0] == 0 else 1
        shape = [experts, rows // experts, -(-columns // _BLOCK)]
        data = checkpoint.take(f"{module}_blocks", [*shape, _BLOCK // 2], [UINT8])
        scales = checkpoint.take(f"{module}_scales", shape, [UINT8])
        return Coded(Weight.from_parts([data, scales, None], columns, 4, _BLOCK, codes.MXFP4))
