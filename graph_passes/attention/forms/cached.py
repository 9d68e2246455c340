"""Matches attention over a cache that grows by Concat, inside the op, or by TensorScatter."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import Array, attribute, is_op, operand, optional
from ....format.names import MASK
from ...editor import Editor
from ...probes.made_up_steps import is_past, kept_tokens
from ...probes.probe import Probes
from ..emit.lengths import axes_of
from ..layer import Heads, Layer, Lengths, Operand, Visibility
from ..masks.patterns import blind_queries, match_mask
from .chain import Chain, readers, rearranges_as, trace_back
from .core import Core
from .operands import match_operands
from .output import match_output


@dataclass(frozen=True)
class _Cache:
    """The keys or the values."""

    node: ir.Node  # adds the new tokens
    past: ir.Value
    new: Heads
    whole: ir.Value | None  # the past and the new tokens
    present: ir.Value | None  # the same, or its last tokens
    chain: Chain | None = None  # from `whole` to the attention


def match_cached(editor: Editor, anchor: ir.Node, core: Core) -> Layer:
    probes = editor.probes
    keys, values = (_cache(probes, anchor, core, index) for index in (0, 1))
    dtype = _row_type(editor, core, values)
    heads, kv_heads, head_size, value_size = _head_counts(probes, anchor, core, keys, values)
    scale = head_size**-0.5 if core.scale is None else core.scale
    if keys.chain and values.chain:
        if values.chain.factor != 1:
            raise Declined(anchor, "the cached values are scaled")
        scale *= keys.chain.factor
        group = heads // kv_heads
        _check_repeat(probes, keys.chain, core.key, group, core.is_op, not core.is_op)
        _check_repeat(probes, values.chain, core.value, group, core.is_op, transposed=False)

    is_aligned = keys.chain is None or core.key_lengths is not None
    visibility = match_mask(probes, core.terms, core.built_in, keys.past, not is_aligned)
    if is_op(keys.node, "TensorScatter"):
        lengths, visible_lengths = _scattered_lengths(probes, core, keys, values, visibility)
    else:
        lengths, visible_lengths = _grown_lengths(probes, core, keys, values, visibility), None
    output = match_output(
        editor, core.output, dtype, lambda probe: blind_queries(probe, visibility, keys.past)
    )
    rank = len(probes.short[0][output.value].shape or ())
    if editor.dtype(output.value) not in (dtype, ir.DataType.FLOAT) or rank != (
        4 if output.heads_first else 3
    ):
        raise Declined(output.value.producer(), "its output is not heads of its input's type")
    views = _views(probes, keys) | _views(probes, values)
    for cache in (keys, values):
        _check_contained(cache, output.value, [term.value for term in visibility.bias], views)

    ends = (core.query, keys.new, values.new)
    if core.offsets is None:
        operands, rotary, gain = match_operands(
            editor, anchor, ends, head_size, dtype, value_size=value_size
        )
    else:
        operands, rotary, gain = (
            _with_offsets(anchor, ends, core.offsets, heads * head_size),
            None,
            1,
        )
    return Layer(
        operands=operands,
        pasts=(keys.past, values.past),
        presents=(keys.present, values.present),
        output=output,
        dtype=dtype,
        lengths=lengths,
        rotary=rotary,
        num_heads=heads,
        kv_num_heads=kv_heads,
        head_size=head_size,
        value_size=0 if value_size == head_size else value_size,
        scale=scale * gain,
        visibility=visibility,
        softcap=core.softcap,
        sinks=core.sinks,
        norms=(operands[0].norm, operands[1].norm),
        visible_lengths=visible_lengths,
        views=views,
    )


def _cache(probes: Probes, anchor: ir.Node, core: Core, index: int) -> _Cache:
    read = (core.key, core.value)[index]
    if any(core.pasts):
        past, present = core.pasts[index], core.presents[index]
        if past is None or not is_past(past):
            raise Declined(anchor, "its past is not a pair of graph inputs")
        return _Cache(anchor, past, read, present, present)
    if any(p is not None and (p.uses() or p.is_graph_output()) for p in core.presents):
        raise Declined(anchor, "it has a present and no past")
    chain = trace_back(probes, read.value)
    node = chain.source.producer()
    is_concat = node is not None and is_op(node, "Concat") and len(node.inputs) == 2
    if node is None or not (is_concat or is_op(node, "TensorScatter")):
        raise Declined(node, "the cache is not updated by Concat(past, new) or TensorScatter")
    if not is_past(node.inputs[0]) or attribute(node, "axis", -2) not in (2, -2):
        raise Declined(node, "it does not extend a graph input along its third axis")
    whole = node.outputs[0]
    cuts = [n.outputs[0] for n in whole.consumers() if is_concat and kept_tokens(n)]
    present = next((value for value in (whole, *cuts) if value.is_graph_output()), None)
    if present is None:
        raise Declined(node, "its result is not a graph output")
    return _Cache(node, operand(node, 0), Heads(operand(node, 1), True), whole, present, chain)


def _row_type(editor: Editor, core: Core, values: _Cache) -> ir.DataType | None:
    """That of the cache, unless the layer works in another and casts what it stores."""
    queries, projected = (
        editor.dtype(trace_back(editor.probes, heads.value).source)
        for heads in (core.query, values.new)
    )
    return projected if projected == queries else values.past.dtype


def _head_counts(
    probes: Probes, anchor: ir.Node, core: Core, keys: _Cache, values: _Cache
) -> tuple[int, int, int, int]:
    """The query heads, the KV heads, and the sizes of a key's and of a value's."""
    pasts = [{shape[1::2] for shape in probes.shapes(c.past) or [()]} for c in (keys, values)]
    if any(len(shapes) != 1 or len(min(shapes)) != 2 for shapes in pasts):
        raise Declined(anchor, "the cached keys or values do not fix their heads and head size")
    (kv_heads, size), (value_heads, value_size) = map(min, pasts)
    asked, stored = (_tokens(probes, each) for each in (core.query, keys.new))
    if asked and stored and asked != stored:
        raise Declined(anchor, f"a step has {asked} queries but {stored} new keys")
    heads = _count(probes, core.query, size)
    counts = value_heads, _count(probes, keys.new, size), _count(probes, values.new, value_size)
    if {*counts} != {kv_heads}:
        raise Declined(anchor, "the new keys or values do not have the cache's heads")
    if heads % kv_heads or core.num_heads not in (0, heads):
        raise Declined(anchor, "the query heads do not form a group for each KV head")
    return heads, kv_heads, size, value_size


def _tokens(probes: Probes, heads: Heads) -> int:
    """In the first probe, or 0 if that is not known."""
    shape, rank = (probes.shapes(heads.value) or [()])[0], 3 + heads.heads_first
    return shape[-2] if len(shape) == rank else 0


def _count(probes: Probes, heads: Heads, size: int) -> int:
    shapes = probes.shapes(heads.value) or [()] * len(probes.short)
    first = shapes[0]
    count = 0 if len(first) < 3 else first[1] if heads.heads_first else first[2] // size
    for shape, probe in zip(shapes, probes.short, strict=True):
        batch, tokens, _ = probe.sizes
        wanted = (count, tokens, size) if heads.heads_first else (tokens, count * size)
        if not count or shape != (batch, *wanted):
            raise Declined(heads.value.producer(), f"its output is not the step's heads of {size}")
    return count


def _check_repeat(
    probes: Probes, chain: Chain, read: Heads, group: int, optional: bool, transposed: bool
) -> None:
    shape = probes.short[0][chain.source].shape
    end = probes.short[0][chain.nodes[-1].outputs[0]].shape if chain.nodes else shape
    is_merged = len(end or ()) == 3

    def repeats(count: int) -> bool:
        def expected(x: Array) -> Array:
            x = np.repeat(x, count, axis=1)
            if not read.heads_first:
                return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
            x = x.swapaxes(2, 3) if transposed else x
            return x.reshape(-1, *x.shape[2:]) if is_merged else x

        return rearranges_as(probes, chain, expected)

    broadcasts = optional or (shape is not None and shape[1] == 1 and not is_merged)
    if not repeats(group) and not (broadcasts and repeats(1)):
        culprit = chain.nodes[-1] if chain.nodes else None
        raise Declined(culprit, "each KV head is not repeated for adjacent query heads")


def _grown_lengths(
    probes: Probes, core: Core, keys: _Cache, values: _Cache, visibility: Visibility
) -> Lengths:
    interface = probes.interface
    if core.key_lengths or is_op(values.node, "TensorScatter") or interface.write_indices:
        raise Declined(keys.node, "a growing cache is mixed with one of fixed size")
    kept = {interface.pasts.get(cache.past) for cache in (keys, values)}
    mask = probes.mask_behind(term.value for term in core.terms) or interface.length_mask
    if kept == {None}:
        return Lengths(mask)
    if mask is None or visibility.bias:
        raise Declined(keys.node, f"a cache that evicts needs {MASK}, and can have no bias")
    if len(kept) > 1 or not 0 < visibility.window <= (kept.pop() or 0) + 1:
        raise Declined(keys.node, "it evicts tokens that the mask would still show")
    return Lengths(mask, evicted=True)


def _scattered_lengths(
    probes: Probes, core: Core, keys: _Cache, values: _Cache, visibility: Visibility
) -> tuple[Lengths, ir.Value | None]:
    """Also where the queries end, unless that is known to be where the new tokens do."""
    starts, ends = optional(keys.node, 2), core.key_lengths
    if starts is None or not is_op(values.node, "TensorScatter"):
        raise Declined(keys.node, "keys and values are not both stored at write_indices")
    for node in (keys.node, values.node):
        if attribute(node, "mode", "linear") != "linear":
            raise Declined(node, "a circular cache is not supported")
        if not _is_slot(probes, optional(node, 2), 0, 0):
            raise Declined(node, "its write_indices cannot be evaluated, or differ between caches")
    shared = probes.interface.write_indices
    if ends is None or _is_slot(probes, ends, -1, 1):
        if not visibility.causal and ends is None:
            raise Declined(None, "nothing shows that it ignores the slots past the new tokens")
        return Lengths(write_indices=shared), None
    if core.terms and visibility != replace(core.built_in, bias=core.terms):
        raise Declined(None, "it has both a mask and a nonpad_kv_seqlen of unknown values")
    if all(probe.sizes.tokens == 1 for probe in probes.short) and not visibility.window:
        return Lengths(write_indices=shared, nonpad_kv_seqlen=ends), None
    return Lengths(write_indices=shared), ends


def _is_slot(probes: Probes, value: ir.Value | None, token: int, offset: int) -> bool:
    return value is not None and all(
        (array := probe[value].array) is not None
        and np.array_equal(array, probe.step.slots[:, token] + offset)
        for probe in probes.covering([value])
    )


def _views(probes: Probes, cache: _Cache) -> dict[ir.Value, ir.Value]:
    """Those whose shapes can be had without them."""
    if cache.chain is None:
        return {}
    whole = cache.chain.source
    views = (whole, *(node.outputs[0] for node in cache.chain.nodes))
    return {view: whole for view in views if axes_of(probes, view, whole)}


def _check_contained(
    cache: _Cache, output: ir.Value, kept: list[ir.Value], views: Collection[ir.Value]
) -> None:
    """In place, past and present hold spare slots, so only the fused op may read their contents."""
    for value in dict.fromkeys(filter(None, (cache.past, cache.whole, cache.present))):
        for reader in readers(value):
            if reader is cache.node or reader.outputs[0] is cache.present:
                continue
            frontier, seen = [reader], {reader}
            for node in frontier:
                for result in (result for result in node.outputs if result is not output):
                    if result.is_graph_output() or result in kept or node.graph is not value.graph:
                        raise Declined(
                            reader, f"it reads the cache {value.name!r} outside attention"
                        )
                    following = readers(result) if result in views else result.consumers()
                    frontier.extend(n for n in following if n not in seen)
                    seen.update(following)


def _with_offsets(
    anchor: ir.Node, ends: tuple[Heads, ...], offsets: Array, width: int
) -> tuple[Operand, ...]:
    if offsets.shape != (3 * width,):
        raise Declined(anchor, "its bias is not as long as Q, K and V together")
    parts = np.split(offsets, 3)
    return tuple(Operand(end, offset=part) for end, part in zip(ends, parts, strict=True))
