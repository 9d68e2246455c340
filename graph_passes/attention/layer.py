"""An attention layer as the matchers describe it, whatever its spelling was."""

from dataclasses import dataclass

import onnx_ir as ir

from ..errors import Declined
from ..graph import FLOAT_TYPES

HEAD_SIZE_STEP = 8
LARGEST_HEAD_SIZE = 512


@dataclass(frozen=True)
class Lengths:
    """Where Locate gets the lengths. Layers with equal Lengths share one Locate."""

    attention_mask: ir.Value | None = None
    mask_counts: bool = False
    seqlens_k: ir.Value | None = None
    total_sequence_length: ir.Value | None = None
    position_ids: ir.Value | None = None

    @property
    def is_mask_width(self) -> bool:
        """True of a Concat model: all rows are as long as the mask, which marks their padding."""
        return self.attention_mask is not None and not self.mask_counts


@dataclass(frozen=True)
class Angles:
    """Cosines and sines computed from positions; without `position_ids`, from the slots."""

    frequencies: tuple[float, ...]
    amplitude: float
    position_ids: ir.Value | None


@dataclass(frozen=True)
class Tables:
    cos: ir.Value
    sin: ir.Value


@dataclass(frozen=True)
class Rotary:
    source: Angles | Tables
    size: int
    interleaved: bool


@dataclass(frozen=True)
class Operand:
    """Q, K or V: [B,S,heads*size], or [B,heads,S,size] if `heads_first`."""

    value: ir.Value
    heads_first: bool = False


@dataclass(frozen=True)
class Layer:
    operands: tuple[Operand, ...]  # Q, K and V, or all three packed in one
    pasts: tuple[ir.Value, ir.Value]
    presents: tuple[ir.Value | None, ir.Value | None]
    output: ir.Value  # [B,S,heads*size]
    dtype: ir.DataType | None
    lengths: Lengths
    rotary: Rotary | None
    num_heads: int
    kv_num_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0.0

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_TYPES or any(past.dtype != self.dtype for past in self.pasts):
            types = ", ".join(str(past.dtype) for past in self.pasts)
            raise Declined(None, f"{self.dtype} queries with a cache of {types} are not supported")
        if self.head_size % HEAD_SIZE_STEP or not 0 < self.head_size <= LARGEST_HEAD_SIZE:
            raise Declined(
                None,
                f"head size {self.head_size} is not a multiple of {HEAD_SIZE_STEP} "
                f"up to {LARGEST_HEAD_SIZE}",
            )
