"""What a caller must know to run a rewritten model in place. It travels in the model's metadata."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

import onnx_ir as ir

from .graph import attribute, is_constant, operand
from .ops import APPEND, DOMAIN, LOCATE, PROJECT

METADATA_KEY = "kvfuse.layout"


@dataclass(frozen=True)
class CacheTensor:
    past: str
    present: str
    heads: int
    head_size: int


@dataclass(frozen=True)
class Layout:
    caches: list[CacheTensor]
    padding: Literal["anywhere", "right"]  # where attention_mask may hold zeros
    unfused_layers: int
    weight_bytes: int  # read by every step

    @classmethod
    def of(cls, model: ir.Model, unfused_layers: int) -> "Layout":
        nodes = [node for node in model.graph if node.domain == DOMAIN]
        caches = [
            CacheTensor(
                operand(node, APPEND.inputs.index(name)).name or "",
                present.name or "",
                attribute(node, "kv_num_heads"),
                attribute(node, "head_size"),
            )
            for node in filter(APPEND.matches, nodes)
            for name, present in zip(("past_key", "past_value"), node.outputs[1:], strict=True)
        ]
        by_width = all(
            LOCATE.input(node, "attention_mask") and not attribute(node, "mask_counts")
            for node in filter(LOCATE.matches, nodes)
        )
        weight_bytes = sum(
            value.const_value.nbytes
            for node in filter(PROJECT.matches, nodes)
            for value in node.inputs
            if value is not None and value.const_value is not None and is_constant(value)
        )
        return cls(caches, "anywhere" if by_width else "right", unfused_layers, weight_bytes)

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        fields = json.loads(text)
        return cls(**fields | {"caches": [CacheTensor(**cache) for cache in fields["caches"]]})

    def to_json(self) -> str:
        return json.dumps(asdict(self))
