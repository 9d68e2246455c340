"""What a rewrite found of the nodes that it left. It travels in the model's metadata."""

import json
from dataclasses import dataclass

from .errors import Error

FINDINGS_KEY = "kvfuse.findings"


@dataclass(frozen=True)
class Findings:
    refusal: str | None = None  # why the first layer that did not fuse was left
    changes_above: int | None = None  # the length above which a token's rotation is another one
    changes_once: bool = False  # whether it is the same at all greater lengths
    counts_slots: bool = False  # whether something takes slots, padding and all, for positions

    @classmethod
    def read(cls, metadata: dict[str, str]) -> "Findings":
        try:
            return cls(**json.loads(metadata.get(FINDINGS_KEY, "{}")))
        except (ValueError, TypeError) as error:
            raise Error(
                f"the model's {FINDINGS_KEY} is unreadable; rewrite the original"
            ) from error
