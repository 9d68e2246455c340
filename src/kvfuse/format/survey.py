"""Works out a model's layout from its graph."""

from collections.abc import Iterator

import onnx_ir as ir

from .findings import Findings
from .graph import attribute, is_constant, is_op, operand, producer, scalar, upstream
from .layout import CacheTensor, Layout, StateTensor
from .names import CACHE_POSITION, MASK, POSITIONS, TOKENS, role
from .ops import (
    APPEND_GROUPS,
    ATTENTION,
    DOMAIN,
    EMBED,
    LATENT_ATTENTION,
    LOCATE,
    LOCATE_WHOLE,
    MIX_EXPERTS,
    OPS,
    PACK_SLOTS,
    PROJECT,
    PROJECT_EXPERTS,
    PROJECT_HEADS,
    ROTARY_ANGLES,
    ROTARY_LOOKUP,
    ROUTE,
    SELECT_TOP,
    SLOT_ATTENTION,
    WINDOW_SLOTS,
)
from .ops.recurrent import GATED_DELTA, SHORT_CONV
from .stores import caches_of, is_store, slot_shape, tokens_a_slot


def layout_of(model: ir.Model, unfused_layers: int, positions: int | None = None) -> Layout:
    nodes = [node for node in model.graph if node.domain == DOMAIN]
    windows = dict(_windows(nodes))
    caches = [
        CacheTensor(
            past.name or "",
            present.name or "",
            *slot_shape(present),
            windows.get(past, 0),
            tokens_a_slot(present),
            _most_read(present),
        )
        for node in filter(is_store, nodes)
        for past, present in caches_of(node)
    ]
    locates = list(filter(LOCATE.matches, nodes))
    by_mask = all(LOCATE.input(node, "attention_mask") for node in locates)
    by_width = by_mask and not any(attribute(node, "mask_counts") for node in locates)
    found = Findings.read(model.metadata_props)
    changes = {attribute(node, "switch_above") for node in nodes} | {found.changes_above}
    first_change, *later_changes = sorted(filter(None, changes)) or [None]
    is_switch = not later_changes and (found.changes_above is None or found.changes_once)
    takes_marks = by_mask and _only_locate_knows_slots(model.graph)
    takes_row_ends = by_width and takes_marks
    pads_in_slots = by_width and not takes_row_ends
    return Layout(
        caches,
        "anywhere" if by_width else "right",
        unfused_layers,
        sum(map(_bytes_read, nodes)),
        positions=min(filter(None, [positions, *_position_limits(model.graph)]), default=None),
        takes_row_ends=takes_row_ends,
        causal=all(attribute(node, "causal") for node in filter(ATTENTION.matches, nodes)),
        in_place=all(map(_ignores_capacity, nodes)),
        rotary_switch=first_change if is_switch else None,
        idle_inputs=[value.name or "" for value in filter(_is_idle, model.graph.inputs)],
        steady_length=None if is_switch else first_change,
        mixes_rows=found.counts_slots
        or any(map(_pools_rows, model.graph.all_nodes()))
        or (pads_in_slots and any(map(_misreads_padding, nodes))),
        lengths_from_positions=any(POSITIONS in _length_sources(node) for node in nodes),
        has_fp16=any(v.dtype == ir.DataType.FLOAT16 for n in model.graph for v in n.outputs),
        states=list(_states(nodes)),
        takes_marks=takes_marks,
        takes_picks=all(map(_follows_picks, nodes)),
    )


def _follows_picks(node: ir.Node) -> bool:
    if SHORT_CONV.matches(node) or GATED_DELTA.matches(node):
        return len(operand(node, 1).consumers()) == 1 and not node.outputs[1].uses()
    following = ("Append", "Attention", "AppendLatent", "LatentAttention")
    return node.op_type in following or "spans" not in OPS[node.op_type].inputs


def _bytes_read(node: ir.Node) -> int:
    """Of a product's constants, for one token."""
    if not any(op.matches(node) for op in (PROJECT, PROJECT_HEADS, PROJECT_EXPERTS, MIX_EXPERTS)):
        return 0
    tensors = [
        v.const_value for v in node.inputs if v and v.const_value is not None and is_constant(v)
    ]
    if PROJECT.matches(node) or PROJECT_HEADS.matches(node):
        return sum(tensor.nbytes for tensor in tensors)
    experts = OPS[node.op_type].input(node, "experts")
    route = experts.producer() if experts else None
    is_routed = route is not None and ROUTE.matches(route)
    chosen = attribute(route, "k") + attribute(route, "shared", 0) if route and is_routed else 1
    return sum(
        tensor.nbytes // tensor.shape.numpy()[0] * chosen
        if len(tensor.shape) > 1
        else tensor.nbytes
        for tensor in tensors
    )


def _most_read(present: ir.Value) -> int:
    store = present.producer()
    if store is not None and APPEND_GROUPS.matches(store) and present is store.outputs[0]:
        return 1  # each token is pooled once
    counts = []
    for reader, index in present.uses():
        if LATENT_ATTENTION.matches(reader):
            counts.append(_most_listed(LATENT_ATTENTION.input(reader, "selected")))
        elif SLOT_ATTENTION.matches(reader):
            is_window = SLOT_ATTENTION.inputs[index] == "window_cache"
            slots = SLOT_ATTENTION.input(reader, "window_slots" if is_window else "slots")
            counts.append(_most_listed(slots))
        elif not PACK_SLOTS.matches(reader) and not WINDOW_SLOTS.matches(reader):
            return 0
    return sum(counts) if all(counts) else 0


def _most_listed(slots: ir.Value | None) -> int:
    """For one token, or 0 if there is no limit."""
    node = slots.producer() if slots else None
    if node is None:
        return 0
    if PACK_SLOTS.matches(node):
        return _most_listed(PACK_SLOTS.input(node, "indices"))
    if WINDOW_SLOTS.matches(node):
        return int(attribute(node, "window"))
    return int(attribute(node, "k")) if SELECT_TOP.matches(node) else 0


def _windows(nodes: list[ir.Node]) -> Iterator[tuple[ir.Value | None, int]]:
    for node in filter(LOCATE_WHOLE.matches, nodes):
        locate = operand(node, LOCATE_WHOLE.inputs.index("window_spans")).producer()
        for past in locate.inputs[LOCATE.inputs.index("caches") :] if locate else ():
            yield past, attribute(node, "window")


def _states(nodes: list[ir.Node]) -> Iterator[StateTensor]:
    for node in nodes:
        if SHORT_CONV.matches(node):
            shape = [attribute(node, "channels"), attribute(node, "kernel_size") - 1]
        elif GATED_DELTA.matches(node):
            shape = [attribute(node, side) for side in ("value_heads", "key_size", "value_size")]
        else:
            continue
        yield StateTensor(operand(node, 1).name or "", node.outputs[1].name or "", shape)


def _position_limits(graph: ir.Graph) -> Iterator[int]:
    for node in graph:
        if LOCATE.matches(node) and (limit := scalar(LOCATE.input(node, "position_limit"))):
            yield int(limit)
        elif EMBED.matches(node) and _are_positions(operand(node, 0)):
            yield attribute(node, "out_features") - attribute(node, "offset")
        elif is_op(node, "Gather") and _are_positions(operand(node, 1)):
            yield from _size(node.inputs[0], attribute(node, "axis", 0))
        elif ROTARY_LOOKUP.matches(node):
            yield from _size(ROTARY_LOOKUP.input(node, "long_cos_table"), 0)


def _size(table: ir.Value | None, axis: int) -> Iterator[int]:
    if table is not None and table.shape and isinstance(size := table.shape[axis], int):
        yield size


def _are_positions(value: ir.Value) -> bool:
    return value.name == POSITIONS or any(
        op.matches(value.producer()) for op in (LOCATE, LOCATE_WHOLE)
    )


def _only_locate_knows_slots(graph: ir.Graph) -> bool:
    """Whether the mask, negative entries and all, reaches kvfuse's ops and nothing else."""

    def is_passed_on(value: ir.Value) -> bool:
        is_signed = value.dtype in (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT)
        return is_signed and all(
            any(op.matches(reader) for op in (LOCATE, LOCATE_WHOLE, ROTARY_ANGLES, ROTARY_LOOKUP))
            or (is_op(reader, "Cast") and is_passed_on(reader.outputs[0]))
            for reader in value.consumers()
        )

    inputs = {role(value): value for value in graph.inputs}
    has_slots = CACHE_POSITION in inputs and inputs[CACHE_POSITION].consumers()
    return MASK in inputs and is_passed_on(inputs[MASK]) and not has_slots


def _is_idle(value: ir.Value) -> bool:
    is_scalar = value.shape is not None and len(value.shape) == 0
    readers = value.consumers()
    is_handed_back = all(is_op(r, "Identity") and not r.outputs[0].uses() for r in readers)
    return is_scalar and bool(readers) and is_handed_back


def _pools_rows(node: ir.Node) -> bool:
    """Dynamic quantisation takes one scale from all of a step's tokens."""
    if node.op_type in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul"):
        return not is_constant(node.inputs[0])
    if not is_op(node, "ReduceMax", "ReduceMin") or any(node.inputs[1:]) or attribute(node, "axes"):
        return False
    behind = upstream([operand(node, 0)], _is_shape)
    return any(value.is_graph_input() and role(value) in TOKENS for value in behind)


def _misreads_padding(node: ir.Node) -> bool:
    """Whether it attends to padding, or looks up learned positions by slots that count it."""
    if ATTENTION.matches(node):
        return not any(ATTENTION.input(node, name) for name in ("occupied", "bias"))
    source = operand(node, 0).producer() if EMBED.matches(node) else None
    return source is not None and LOCATE.matches(source) and not LOCATE.input(source, POSITIONS)


def _length_sources(node: ir.Node) -> set[str]:
    """The graph inputs from whose contents a Locate's seqlens_k is computed."""
    lengths = LOCATE.input(node, "seqlens_k") if LOCATE.matches(node) else None
    return {role(v) for v in upstream(filter(None, [lengths]), _is_shape) if v.is_graph_input()}


def _is_shape(value: ir.Value) -> bool:
    return producer(value, "Shape") is not None


def _ignores_capacity(node: ir.Node) -> bool:
    if LOCATE.matches(node):
        lengths = [LOCATE.input(node, name) for name in ("seqlens_k", "total_sequence_length")]
        are_given = all(value is not None and value.is_graph_input() for value in lengths)
        are_counted = bool(_length_sources(node) & {MASK, POSITIONS})
        return are_given or are_counted or LOCATE.input(node, "attention_mask") is not None
    if is_store(node):
        caches = [cache for pair in caches_of(node) for cache in pair]
        return all(r.domain == DOMAIN for cache in caches for r in cache.consumers())
    return True
