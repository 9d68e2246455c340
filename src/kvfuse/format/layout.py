"""What a caller must know to run a rewritten model in place. It travels in the model's metadata."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from .errors import Error
from .findings import Findings

METADATA_KEY = "kvfuse.layout"
STATES = "draft_states"  # an optional output [batch, tokens, width], which a draft head reads


@dataclass(frozen=True)
class CacheTensor:
    past: str
    present: str
    heads: int
    head_size: int
    window: int = 0  # if it need hold only that many tokens; see LocateWhole
    ratio: int = 1  # of the tokens to the slots; see LocateGroups
    most_read: int = 0  # if a token reads only that many slots, on average


@dataclass(frozen=True)
class StateTensor:
    """What a recurrent layer has made of all its tokens. It starts as zeros."""

    past: str
    present: str
    shape: list[int]  # of one row


@dataclass(frozen=True)
class Layout:
    caches: list[CacheTensor]
    padding: Literal["anywhere", "right"]  # where attention_mask may hold zeros
    unfused_layers: int
    weight_bytes: int  # read by every step; of experts, those that one token chooses
    positions: int | None = None  # the config's limit, or the rows of a shorter table
    takes_row_ends: bool = False  # whether the mask may say where each row ends; see Locate
    causal: bool = True  # whether no token attends to a later one
    in_place: bool = True  # whether nothing would take a buffer's capacity for the length
    rotary_switch: int | None = None  # the length above which the rotation changes
    idle_inputs: list[str] = field(default_factory=list)  # scalars that are only handed back
    steady_length: int | None = None  # above it, every length may have a rotation of its own
    mixes_rows: bool = False  # whether a row's logits depend on the other rows, or on padding
    lengths_from_positions: bool = False  # whether position_ids say how long each row is
    has_fp16: bool = True  # whether something may be computed in float16
    states: list[StateTensor] = field(default_factory=list)
    takes_marks: bool = False  # whether only Locate reads the mask, so that it may mark padding
    takes_picks: bool = True  # whether all ops would follow a mask that picks rows; see Locate

    @property
    def tensors(self) -> list[CacheTensor | StateTensor]:
        """All that a step hands on to the next."""
        return [*self.caches, *self.states]

    @property
    def longest(self) -> int | None:
        """The length that a row can be decoded to."""
        return min(filter(None, (self.positions, self.steady_length)), default=None)

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        fields = json.loads(text)
        caches = [CacheTensor(**cache) for cache in fields["caches"]]
        states = [StateTensor(**state) for state in fields.get("states", [])]
        return cls(**fields | {"caches": caches, "states": states})

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def read_layout(metadata: dict[str, str]) -> Layout:
    if METADATA_KEY not in metadata:
        if refusal := Findings.read(metadata).refusal:
            raise Error(
                "none of the model's attention layers fused, so its cache cannot be written in "
                f"place; {refusal}"
            )
        raise Error("the model has not been rewritten; run `kvfuse rewrite` on it first")
    try:
        return Layout.from_json(metadata[METADATA_KEY])
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"the model's {METADATA_KEY} is unreadable; rewrite the original") from error
