"""Matches com.microsoft GroupQueryAttention and PagedAttention, which state what they compute."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ....format.errors import Declined
from ....format.graph import FLOAT_TYPES, attribute, operand, optional, producer
from ...dense.norms import uncast
from ...editor import Editor
from ...probes.made_up_steps import Step, is_past
from ...probes.probe import Probe, Probes
from ..emit.rows import axis_size
from ..layer import (
    HeadNorm,
    Heads,
    Layer,
    Lengths,
    Operand,
    Rotary,
    Table,
    Tables,
    Term,
    Visibility,
    Waves,
)
from ..masks.patterns import blind_queries, match_mask
from ..positions.multi_axis import multi_axis_rotary
from ..positions.rotary import TOLERANCE, rotary_probes, wave_candidates, waves_on, with_switch
from .core import check_allow_list, inputs_from, presents_of
from .operands import RMS_NORMS, Abilities, match_operands
from .output import match_output

_SHARED = (
    "num_heads",
    "kv_num_heads",
    "scale",
    "softcap",
    "local_window_size",
    "do_rotary",
    "rotary_interleaved",
    "qk_norm_epsilon",
)
_QUANTISATIONS = dict.fromkeys(
    ("k_quant_type", "v_quant_type"), ("NONE", "PER_TENSOR", "PER_CHANNEL")
)
_GQA_SETTINGS = _QUANTISATIONS | {
    "causal": (0, 1),
    "smooth_softmax": (-1, 0, 1),
    "sliding_window_cache": (0, 1),
    "qk_output": (0,),
    "kv_cache_bit_width": (0, 8),
}
_PAGED_SETTINGS = _QUANTISATIONS | {
    "is_causal": (0, 1),
    "kv_cache_layout": ("SEPARATE",),
    "rotary_offset": (0,),
    "v_head_size": (0,),
    **dict.fromkeys(
        ("k_cache_dtype", "v_cache_dtype"), ("", "float16", "bfloat16", "int8", "float8e4m3fn")
    ),
}


def match_gqa(editor: Editor, node: ir.Node) -> Layer:
    honoured = (*_SHARED, "q_norm_epsilon", "k_norm_epsilon")
    check_allow_list(node, inputs_from(node, 17), honoured, _GQA_SETTINGS)
    lengths, bias = _lengths(editor, node), optional(node, 10)
    layer = _layer(editor, node, lengths, attribute(node, "causal", 1), norms=14, scales=12)
    if attribute(node, "do_rotary", 0):
        rotary = _rotary(editor, node, 7, optional(node, 9), layer.head_size)
        if rotary.waves.positions is not None and rotary.waves.positions is optional(node, 9):
            lengths = replace(lengths, prompt_from_first=True)
        layer = replace(layer, rotary=rotary, lengths=lengths)
    if layer.sinks is None and attribute(node, "smooth_softmax", 0) == 1:
        layer = replace(layer, sinks=np.zeros(layer.num_heads, np.float32))
    if attribute(node, "sliding_window_cache", 0):
        if not layer.visibility.window:
            raise Declined(node, "sliding_window_cache is set without a window")
        layer = replace(layer, lengths=replace(lengths, evicted=True))
    if bias is not None:
        layer = _with_bias(editor, layer, bias)
    if len(layer.operands) == 3:
        layer = _with_operands(editor, node, layer)
    return layer


def match_paged(editor: Editor, node: ir.Node) -> Layer:
    """attention_metadata only bounds the lengths, for the choice of a kernel."""
    check_allow_list(node, {10: "slot_mapping"} | inputs_from(node, 17), _SHARED, _PAGED_SETTINGS)
    offsets, past_lengths, pages = (_as_int32(operand(node, index)) for index in (5, 6, 7))
    lengths = Lengths(pages=pages, offsets=offsets, past_lengths=past_lengths)
    layer = _layer(editor, node, lengths, attribute(node, "is_causal", 1), norms=12, scales=14)
    if None in layer.presents:
        raise Declined(node, "it has no key_cache_out and value_cache_out to carry the update")
    if attribute(node, "do_rotary", 0):
        layer = replace(layer, rotary=_rotary(editor, node, 8, None, layer.head_size))
    if len(layer.operands) == 3 and not any(layer.norms):
        q, k = (_packed_operand(editor, operand(node, i), layer.head_size) for i in (0, 1))
        layer = replace(layer, operands=(q, k, layer.operands[2]), norms=(q.norm, k.norm))
    return layer


def _packed_operand(editor: Editor, rows: ir.Value, size: int) -> Operand:
    """Takes in Reshape, an RMS norm of each head, and Reshape. No probe has packed tokens."""
    probes, merge = editor.probes, producer(rows, "Reshape")
    norm = producer(merge.inputs[0] if merge else None, *RMS_NORMS)
    split = producer(norm.inputs[0] if norm else None, "Reshape")
    if norm is None or split is None or attribute(norm, "axis", -1) != -1:
        return Operand(Heads(rows))
    source, shape, weight = operand(split, 0), *(probes.fixed(operand(n, 1)) for n in (split, norm))
    is_same = len(source.shape or ()) == 2 and editor.dtype(source) == editor.dtype(rows)
    is_irregular = probes.shapes(rows) is not None and not probes.is_regular(rows)
    if not is_same or is_irregular or (probes.width(source) or 0) != probes.width(rows):
        return Operand(Heads(rows))
    if shape is None or shape[-1] != size or weight is None or weight.shape != (size,):
        return Operand(Heads(rows))
    return Operand(Heads(source), norm=HeadNorm(weight, attribute(norm, "epsilon", 1e-5)))


def _layer(
    editor: Editor, node: ir.Node, lengths: Lengths, causal: int, norms: int, scales: int
) -> Layer:
    """What both ops state alike. `norms` and `scales` say where those pairs of inputs are."""
    past_key, past_value = optional(node, 3), optional(node, 4)
    if past_key is None or past_value is None:
        raise Declined(node, "it has no past_key and past_value")
    if not (past_key.is_graph_input() and past_value.is_graph_input()):
        raise Declined(node, "its past is not a graph input")
    operands = [value for value in node.inputs[:3] if value is not None]
    heads, kv_heads = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
    if len(operands) == 2 or heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise Declined(node, "its operands or head counts are inconsistent")
    width = editor.probes.width(operands[0])
    packed_heads = heads if len(operands) == 3 else heads + 2 * kv_heads
    head_size = width // packed_heads if width else editor.probes.width(past_key)
    if head_size is None:
        raise Declined(node, "the head size is not fixed")
    window = attribute(node, "local_window_size", -1)
    if window == 0 or window < -1:
        raise Declined(node, f"local_window_size is {window}")
    return Layer(
        operands=tuple(Operand(Heads(value)) for value in operands),
        pasts=(past_key, past_value),
        presents=presents_of(node),
        output=Heads(node.outputs[0]),
        dtype=editor.dtype(operands[0]),
        lengths=lengths,
        rotary=None,
        num_heads=heads,
        kv_num_heads=kv_heads,
        head_size=head_size,
        scale=attribute(node, "scale", 0.0) or head_size**-0.5,
        visibility=Visibility(bool(causal), max(window, 0)),
        softcap=max(attribute(node, "softcap", 0.0), 0.0),
        sinks=optional(node, 11),
        norms=(_norm(node, "q", norms), _norm(node, "k", norms + 1)),
        cache_scales=(_cache_scale(node, "k", scales), _cache_scale(node, "v", scales + 1)),
    )


def _norm(node: ir.Node, letter: str, index: int) -> HeadNorm | None:
    epsilon = attribute(node, f"{letter}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6))
    weight = optional(node, index)
    return None if weight is None else HeadNorm(weight, epsilon)


def _cache_scale(node: ir.Node, letter: str, index: int) -> ir.Value | None:
    scale = optional(node, index)
    if (scale is None) != (attribute(node, f"{letter}_quant_type", "NONE") == "NONE"):
        raise Declined(node, f"{letter}_scale and {letter}_quant_type must come together")
    return scale


def _rotary(
    editor: Editor, node: ir.Node, first: int, positions: ir.Value | None, head_size: int
) -> Rotary:
    probes = editor.probes
    cos, sin = optional(node, first), optional(node, first + 1)
    if cos is None or sin is None:
        raise Declined(node, "do_rotary is set without cos_cache and sin_cache")
    total = optional(node, 6) if node.op_type == "GroupQueryAttention" else None
    waves = with_switch(probes, Waves(Tables(Table(cos), Table(sin)), positions), total)
    tables = [
        table.value
        for source in (waves.source, waves.long_source)
        if isinstance(source, Tables)
        for table in (source.cos, source.sin)
    ]
    widths, types = set(map(probes.width, tables)), set(map(editor.dtype, tables))
    pairs = widths.pop()
    if widths or not pairs or 2 * pairs > head_size:
        raise Declined(node, "the width of the rotary tables is not fixed, or exceeds the head")
    if len(types) > 1 or types.pop() not in FLOAT_TYPES:
        raise Declined(node, "the type of the rotary tables is not known")
    rotary = Rotary(waves, 2 * pairs, bool(attribute(node, "rotary_interleaved", 0)))
    if positions is not None and not positions.is_graph_input():
        cos, sin = _without_spare_rows(cos), _without_spare_rows(sin)
        given = waves if waves.switch else Waves(Tables(Table(cos), Table(sin)), positions)
        return _traced(probes, replace(rotary, waves=given), [cos, sin, positions]) or rotary
    return rotary


def _without_spare_rows(table: ir.Value) -> ir.Value:
    """The op wants a row for each slot, so exporters pad a table that has one for each token."""
    concat = producer(table, "Concat")
    return operand(concat, 0) if concat and attribute(concat, "axis") == 0 else table


def _traced(probes: Probes, rotary: Rotary, inputs: list[ir.Value]) -> Rotary | None:
    """The same rotation from the graph's own positions: exporters may build a table each step."""
    # On a prompt of several tokens, the op reads only the first of its positions.
    if any(map(probes.is_activation, inputs)) or any(p.sizes.tokens > 1 for p in probes.short):
        return None
    tolerance = TOLERANCE[probes.short[0][inputs[0]].dtype]

    def agrees(probe: Probe, waves: Waves) -> bool:
        known = all(probe[value].is_known for value in inputs)
        given, ours = waves_on(probe, rotary.waves) if known else None, waves_on(probe, waves)
        if given is None or ours is None or given[0].shape != ours[0].shape:
            return False
        return np.allclose(given, ours, rtol=0, atol=tolerance)

    for waves in wave_candidates(probes, inputs, uses_slots=False):
        candidate = replace(rotary, waves=waves)
        covering = rotary_probes(probes, inputs, candidate)
        if covering and all(agrees(probe, waves) for probe in covering):
            return candidate
    return None


def _lengths(editor: Editor, node: ir.Node) -> Lengths:
    """The mask or the past's length, if the node's lengths follow from those; else its inputs."""
    probes = editor.probes
    seqlens_k, total, fresh = operand(node, 5), operand(node, 6), optional(node, 16)
    read = filter(None, (seqlens_k, total, optional(node, 10)))
    mask = probes.mask_behind(read) or probes.interface.length_mask
    if _always_is(probes, total, lambda step: [step.columns]):
        if not fresh and mask and _always_is(probes, seqlens_k, lambda s: s.mask.sum(axis=1) - 1):
            return Lengths(mask, mask_counts=True)
        if not fresh and _always_is(probes, seqlens_k, lambda s: [s.columns - 1] * s.sizes.batch):
            return Lengths(mask)
        if mask is not None:  # the model may have it from the past's shape, which will not do
            total = probes.once("the mask's width", lambda: _width(editor, mask))

    def shared(value: ir.Value) -> ir.Value:  # some exporters compute them again for each layer
        return _as_int32(probes.once(("length", probes.spelling(value)), lambda: value))

    return Lengths(
        seqlens_k=shared(seqlens_k),
        total_sequence_length=shared(total),
        query_seqlens=fresh and shared(fresh),
    )


def _always_is(probes: Probes, value: ir.Value, expected: Callable[[Step], ArrayLike]) -> bool:
    """Whether a value holds these numbers, in any shape, on every step."""
    try:
        covering = probes.covering([value])
    except Declined:
        return False
    return all(
        (array := probe[value].array) is not None
        and np.array_equal(array.ravel(), expected(probe.step))
        for probe in covering
    )


def _width(editor: Editor, mask: ir.Value) -> ir.Value:
    return editor.cast(axis_size(editor, mask, 1), ir.DataType.INT32)


def _as_int32(value: ir.Value) -> ir.Value:
    """The op's schema fixes the type, which the graph need not state."""
    value.dtype = ir.DataType.INT32
    return value


def _with_bias(editor: Editor, layer: Layer, bias: ir.Value) -> Layer:
    past = layer.pasts[0]
    if not layer.lengths.follows_past or not is_past(past):
        visibility = replace(layer.visibility, bias=(Term(bias),))
        return replace(layer, visibility=visibility, lengths=replace(layer.lengths, bias=bias))
    visibility = match_mask(editor.probes, [Term(bias)], layer.visibility, past)
    output = match_output(
        editor, layer.output, layer.dtype, lambda probe: blind_queries(probe, visibility, past)
    )
    return replace(layer, visibility=visibility, output=output)


def _with_operands(editor: Editor, node: ir.Node, layer: Layer) -> Layer:
    """Takes in the head norms and the rotation in front of the node, if it has none itself."""
    ends = [Heads(operand(node, index)) for index in range(3)]
    steps = [probe.sizes[:2] for probe in editor.probes.short]
    if any([s[:-1] for s in editor.probes.shapes(end.value) or []] != steps for end in ends):
        return layer
    is_bare = not any(layer.norms)
    rotated = [uncast(end.value) for end in ends[:2]]  # genai rotates 16 bits in float32
    q, k = (multi_axis_rotary(editor.probes, value, layer.head_size) for value in rotated)
    if q is not None and q == k and is_bare and layer.rotary is None:
        rows = [uncast(operand(n, 0)) for n in filter(None, (v.producer() for v in rotated))]
        if all(editor.dtype(value) == layer.dtype for value in rows):
            ends[:2], layer = map(Heads, rows), replace(layer, rotary=q)
    abilities = Abilities(is_bare and layer.rotary is None, is_bare, layer.lengths.follows_past)
    operands, rotary, gain = match_operands(
        editor, node, ends, layer.head_size, layer.dtype, abilities
    )
    return replace(
        layer,
        operands=operands,
        rotary=layer.rotary or rotary,
        scale=layer.scale * gain,
        norms=(operands[0].norm, operands[1].norm) if is_bare else layer.norms,
    )
