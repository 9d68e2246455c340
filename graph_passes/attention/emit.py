"""Writes matched layers as Locate, the rotary ops, Append and Attention."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..graph import attribute, is_op
from ..ops import APPEND, ATTENTION, LOCATE, ROTARY_ANGLES, ROTARY_LOOKUP
from .layer import Angles, Layer, Lengths, Operand, Tables

_INT64 = ir.DataType.INT64


def emit_layers(editor: Editor, layers: Sequence[Layer]) -> None:
    groups: dict[tuple[Lengths, ir.Value | None], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.lengths, _token_input(editor, layer)), []).append(layer)
    replacements: list[tuple[ir.Value, ir.Value]] = []
    for (lengths, tokens), group in groups.items():
        # With no graph input to count the tokens on, each layer counts its own queries.
        for members in [group] if tokens else [[layer] for layer in group]:
            replacements += _emit_group(editor, lengths, tokens, members)
    # Last, because one layer's output can be the next one's operand.
    for old, new in replacements:
        editor.replace(old, new)


def _token_input(editor: Editor, layer: Layer) -> ir.Value | None:
    """A graph input whose first axes are the layer's [B,S]."""
    steps = [probe.sizes[:2] for probe in editor.probes.short]

    def has_token_axes(value: ir.Value) -> bool:
        return [shape[:2] for shape in editor.probes.shapes(value) or []] == steps

    candidates = filter(has_token_axes, editor.graph.inputs) if has_token_axes(layer.output) else ()
    return next((v for v in candidates if v.name in ("input_ids", "inputs_embeds")), None)


def _emit_group(
    editor: Editor, lengths: Lengths, tokens: ir.Value | None, layers: Sequence[Layer]
) -> list[tuple[ir.Value, ir.Value]]:
    operands = [[_token_rows(editor, operand) for operand in layer.operands] for layer in layers]
    tokens = tokens or operands[0][0]
    sources = list(dict.fromkeys(layer.rotary.source for layer in layers if layer.rotary))
    spans, positions, occupied = editor.fused(
        LOCATE,
        [
            tokens,
            lengths.attention_mask and editor.cast(lengths.attention_mask, _INT64),
            lengths.seqlens_k,
            lengths.total_sequence_length,
            lengths.position_ids,
            _position_limit(editor, [source for source in sources if isinstance(source, Tables)]),
            *[None] * 4,
            *(past for layer in layers for past in layer.pasts),
        ],
        [ir.DataType.INT32, _INT64, ir.DataType.BOOL],
        mask_counts=int(lengths.mask_counts),
    )
    rotations = {source: _emit_rotation(editor, source, positions) for source in sources}

    replacements = []
    for layer, qkv in zip(layers, operands, strict=True):
        heads = {
            "num_heads": layer.num_heads,
            "kv_num_heads": layer.kv_num_heads,
            "head_size": layer.head_size,
        }
        rotary = layer.rotary
        rotation = rotations[rotary.source] if rotary else ()
        query, *presents = editor.fused(
            APPEND,
            [*[*qkv, None, None][:3], *layer.pasts, spans, occupied, *rotation],
            [layer.dtype] * 3,
            **heads,
            rotary_size=rotary.size if rotary else 0,
            interleaved=int(rotary.interleaved) if rotary else 0,
        )
        (output,) = editor.fused(
            ATTENTION,
            [query, *presents, spans, occupied if lengths.is_mask_width else None],
            [layer.dtype],
            **heads,
            scale=float(np.float32(layer.scale)),
            window=layer.window,
            softcap=layer.softcap,
        )
        if tokens.shape is not None:
            query.shape = ir.Shape([*tokens.shape[:2], layer.num_heads * layer.head_size])
            output.shape = query.shape.copy()
        olds, news = [layer.output, *layer.presents], [output, *presents]
        replacements += [
            (old, new) for old, new in zip(olds, news, strict=True) if old and old.name
        ]
        if lengths.attention_mask is not None and lengths.is_mask_width:
            _rewire_shapes(editor, layer, lengths.attention_mask, tokens)
    return replacements


def _token_rows(editor: Editor, operand: Operand) -> ir.Value:
    if not operand.heads_first:
        return operand.value
    dtype = editor.dtype(operand.value)
    tokens_first = editor.standard("Transpose", dtype, operand.value, perm=[0, 2, 1, 3])
    return editor.standard("Reshape", dtype, tokens_first, _integers(editor, [0, 0, -1]))


def _position_limit(editor: Editor, tables: Sequence[Tables]) -> ir.Value | None:
    """The number of rows in the shortest rotary table."""
    values = [value for table in tables for value in (table.cos, table.sin)]
    if not values:
        return None
    fixed = [rows for value in values if value.shape and isinstance(rows := value.shape[0], int)]
    if len(fixed) == len(values):
        return _integers(editor, [min(fixed)])
    return editor.standard("Min", _INT64, *(_axis(editor, value, 0) for value in values))


def _emit_rotation(editor: Editor, source: Angles | Tables, slots: ir.Value) -> Sequence[ir.Value]:
    types = [ir.DataType.FLOAT] * 2
    if isinstance(source, Tables):
        return editor.fused(ROTARY_LOOKUP, [slots, source.cos, source.sin], types)
    positions = editor.cast(source.position_ids, _INT64) if source.position_ids else slots
    frequencies = editor.initializer("frequencies", np.array(source.frequencies, np.float32))
    return editor.fused(ROTARY_ANGLES, [positions, frequencies], types, amplitude=source.amplitude)


def _rewire_shapes(editor: Editor, layer: Layer, mask: ir.Value, tokens: ir.Value) -> None:
    """Shape(past) and Shape(present) meant the length; in place they would give the capacity."""
    for cache in (*layer.pasts, *layer.presents):
        readers = [node for node in cache.consumers() if is_op(node, "Shape")] if cache else []
        if not readers:
            continue
        length = _axis(editor, mask, 1)
        if cache in layer.pasts:
            length = editor.standard("Sub", _INT64, length, _axis(editor, tokens, 1))
        axes = [
            _axis(editor, tokens, 0),
            _integers(editor, [layer.kv_num_heads]),
            length,
            _integers(editor, [layer.head_size]),
        ]
        for node in readers:
            if wanted := axes[attribute(node, "start") : attribute(node, "end")]:
                shape = editor.standard("Concat", _INT64, *wanted, axis=0)
                editor.replace(node.outputs[0], shape)


def _axis(editor: Editor, value: ir.Value, axis: int) -> ir.Value:
    shape = editor.standard("Shape", _INT64, value)
    return editor.standard("Gather", _INT64, shape, _integers(editor, [axis]))


def _integers(editor: Editor, values: list[int]) -> ir.Value:
    return editor.initializer("constant", np.array(values, dtype=np.int64))
