"""What a model with Program nodes records of them, as a session cannot show its graph."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from .errors import Error

METADATA_KEY = "kvfuse.programs"


class Summary(NamedTuple):
    inputs: list[str]  # of the model, which a Program reads
    shared_inputs: list[str]  # those of them that another node reads too
    other_nodes: dict[str, int]  # counted by op type

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> "Summary | None":
        if METADATA_KEY not in metadata:
            return None
        try:
            return cls(**json.loads(metadata[METADATA_KEY]))
        except (ValueError, TypeError) as error:
            raise Error(f"the model's {METADATA_KEY} is damaged; rewrite it again") from error
