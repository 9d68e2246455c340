"""What a rewrite did."""

from dataclasses import dataclass, field

import onnx_ir as ir


@dataclass(frozen=True)
class Refusal:
    """A node that was left as it was, and why."""

    node: str
    op_type: str
    reason: str

    @classmethod
    def of(cls, node: ir.Node, reason: str) -> "Refusal":
        return cls(node.name or node.outputs[0].name or "", node.op_type, reason)

    def __str__(self) -> str:
        return f"{self.op_type} {self.node!r}: {self.reason}"


@dataclass
class Report:
    """The attention layers found and fused, and everything that was declined."""

    layers: int = 0
    fused_layers: int = 0
    nodes_before: int = 0
    nodes_after: int = 0
    declined: list[Refusal] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.layers:
            return "Nothing to fuse: the model has no attention layer with a KV cache."
        summary = (
            f"Fused {self.fused_layers} of {self.layers} attention layers; "
            f"{self.nodes_before} nodes became {self.nodes_after}."
        )
        return "\n".join([summary, *(f"  left {refusal}" for refusal in self.declined)])
