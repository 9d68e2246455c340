"""The attention arithmetic of one layer, and how the Attention ops state it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import Array, attribute, operand, optional
from ...editor import Editor
from ..layer import Heads, Term, Visibility
from ..masks.patterns import HIDING_BIAS

_ATTENTION_ATTRIBUTES = (
    "scale",
    "softcap",
    "is_causal",
    "q_num_heads",
    "kv_num_heads",
    "qk_matmul_output_mode",
    "softmax_precision",
    "left_window_size",
    "right_window_size",
)
_MULTI_HEAD_ATTRIBUTES = ("num_heads", "scale", "unidirectional", "mask_filter_value")


@dataclass(frozen=True, eq=False)
class Core:
    """softmax(cap(scale * query · key) + terms) · value."""

    query: Heads
    key: Heads
    value: Heads
    output: Heads
    terms: tuple[Term, ...]
    scale: float | None  # None is 1 / sqrt(head size)
    softcap: float = 0.0
    sinks: Array | None = None
    is_op: bool = True  # an op transposes K and repeats the KV heads itself
    built_in: Visibility = field(default_factory=lambda: Visibility(causal=False))
    num_heads: int = 0  # stated by an op whose operands are [B,S,H*D]
    pasts: tuple[ir.Value | None, ir.Value | None] = (None, None)
    presents: tuple[ir.Value | None, ir.Value | None] = (None, None)
    key_lengths: ir.Value | None = None
    offsets: Array | None = None  # added to Q, K and V side by side


def check_allow_list(
    node: ir.Node,
    inputs: Mapping[int, str],
    honoured: Collection[str],
    harmless: Mapping[str, tuple[object, ...]] | None = None,
) -> None:
    """Declines any of `inputs`, any attribute not accounted for, and any fourth output."""
    for index, name in inputs.items():
        if optional(node, index) is not None:
            raise Declined(node, f"input {name} is not supported")
    for name, setting in node.attributes.items():
        if name not in honoured and setting.value not in (harmless or {}).get(name, ()):
            raise Declined(node, f"attribute {name}={setting.value!r} is not supported")
    if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
        raise Declined(node, "its output of the scores (output_qk) is not supported")


def inputs_from(node: ir.Node, first: int) -> dict[int, str]:
    """Inputs that a later release may have added."""
    return {index: str(index) for index in range(first, len(node.inputs))}


def presents_of(node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    key, value, *_ = (*(v if v.name else None for v in node.outputs[1:3]), None, None)
    return key, value


def attention_core(editor: Editor, node: ir.Node) -> Core:
    """ONNX's Attention, from opset 23 on."""
    check_allow_list(node, inputs_from(node, 7), _ATTENTION_ATTRIBUTES)
    left, right = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    causal = bool(attribute(node, "is_causal", 0)) or right == 0
    if not causal and (left >= 0 or right > 0):
        raise Declined(node, "a window that is not causal is not supported")
    query, key, value = (_heads(editor, node, index) for index in range(3))
    mask = optional(node, 3)
    is_boolean = mask is not None and editor.dtype(mask) == ir.DataType.BOOL
    return Core(
        query,
        key,
        value,
        Heads(node.outputs[0], query.heads_first),
        terms=() if mask is None else (Term(mask, "shows" if is_boolean else "adds"),),
        scale=attribute(node, "scale"),
        softcap=max(attribute(node, "softcap", 0.0), 0.0),
        built_in=Visibility(causal, max(left + 1, 0)),
        num_heads=attribute(node, "q_num_heads", 0),
        pasts=(optional(node, 4), optional(node, 5)),
        presents=presents_of(node),
        key_lengths=optional(node, 6),
    )


def multi_head_core(editor: Editor, node: ir.Node) -> Core:
    """com.microsoft MultiHeadAttention."""
    unsupported = {8: "past_sequence_length", 9: "cache_indirection"} | inputs_from(node, 10)
    check_allow_list(node, unsupported, _MULTI_HEAD_ATTRIBUTES)
    if optional(node, 1) is None or optional(node, 2) is None:
        raise Declined(node, "packed queries, keys or values are not supported")
    query, key, value = (_heads(editor, node, index) for index in range(3))
    bias, padding, added = (optional(node, index) for index in (3, 4, 5))
    offsets = None if bias is None else editor.probes.fixed(bias)
    if bias is not None and (offsets is None or key.heads_first):
        raise Declined(node, "its bias is not constant, or goes with keys that are already heads")
    terms = [] if added is None else [Term(added)]
    if padding is not None:
        shapes = editor.probes.shapes(padding)
        rank = len(shapes[0]) if shapes else None
        if rank != 2 or attribute(node, "mask_filter_value", HIDING_BIAS) > HIDING_BIAS:
            raise Declined(node, "key_padding_mask is not [batch, keys], or does not hide keys")
        terms.append(Term(padding, "shows", layout="keys"))
    return Core(
        query,
        key,
        value,
        Heads(node.outputs[0]),
        tuple(terms),
        scale=attribute(node, "scale", 0.0) or None,
        built_in=Visibility(causal=bool(attribute(node, "unidirectional", 0))),
        num_heads=attribute(node, "num_heads", 0),
        pasts=(optional(node, 6), optional(node, 7)),
        presents=presents_of(node),
        offsets=offsets,
    )


def _heads(editor: Editor, node: ir.Node, index: int) -> Heads:
    value = operand(node, index)
    shapes = editor.probes.shapes(value)
    if shapes is None or len(shapes[0]) not in (3, 4):
        raise Declined(node, f"the shape of input {index} is not known, or has not 3 or 4 axes")
    return Heads(value, heads_first=len(shapes[0]) == 4)
