"""The names that exporters give a decoder's inputs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

MASK, POSITIONS, CACHE_POSITION = "attention_mask", "position_ids", "cache_position"
TOKENS = ("input_ids", "inputs_embeds")


def role(value: "ir.Value") -> str:
    """A graph input's name, without the prefix that some exporters add."""
    return (value.name or "").rpartition(".")[2]
