"""Models whose caches have another float type than their layers, with a Cast on each side.

The attention pass sees such a model without the Casts. The fused ops take a cache of any float
type, so afterwards only what else reads a cache gets its Casts back.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ...format.graph import FLOAT_TYPES, attribute, is_op, operand, producer
from ...format.names import MASK, role
from ...format.ops import APPEND, DOMAIN
from ..probes.made_up_steps import is_past
from ..report import Report


@dataclass(frozen=True)
class _Cast:
    name: str | None
    inner_name: str | None  # of its value on the layers' side
    to: ir.DataType


@dataclass(frozen=True)
class LiftedCasts:
    """The Casts taken off each past, and off each output by its index, in the order they ran."""

    cache_type: ir.DataType = ir.DataType.UNDEFINED
    pasts: dict[ir.Value, list[_Cast]] = field(default_factory=dict)
    outputs: dict[int, list[_Cast]] = field(default_factory=dict)


def lift_cache_casts(graph: ir.Graph) -> LiftedCasts:
    """Gives the pasts and the outputs the types that the layers work in."""
    pasts = [v for v in graph.inputs if is_past(v) and role(v) != MASK and not v.is_initializer()]
    presents = [value for value in graph.outputs if value.shape is None or len(value.shape) == 4]
    types = {value.dtype for value in (*pasts, *presents)} & {*FLOAT_TYPES}
    if len(types) != 1:  # no buffer could be both past and present
        return LiftedCasts()
    (dtype,) = types
    lifted = {past: casts for past in pasts if past.dtype == dtype and (casts := _lift_past(past))}
    if not lifted or dtype is None:
        return LiftedCasts()
    # The logits too: a merged decoder is known by its If making every output.
    outputs = {index: _lift_output(graph, index) for index in range(len(graph.outputs))}
    return LiftedCasts(dtype, lifted, outputs)


def restore_cache_casts(graph: ir.Graph, lifted: LiftedCasts, report: Report) -> None:
    """Gives the inputs and outputs their own types again."""
    if not lifted.pasts:
        return
    dtype, appends = lifted.cache_type, list(filter(APPEND.matches, graph))
    fused = {APPEND.input(node, name) for node in appends for name in ("past_key", "past_value")}
    for past, casts in lifted.pasts.items():
        _retype(graph, past, dtype, casts, is_fused=past in fused)
    for present in (value for node in appends for value in node.outputs[1:]):
        if present.dtype is not None and present.dtype in FLOAT_TYPES and present.dtype != dtype:
            name = f"kvfuse/{present.name}"
            _retype(graph, present, dtype, [_Cast(name, name, present.dtype)], is_fused=True)
    for index, casts in lifted.outputs.items():
        if graph.outputs[index].producer() not in appends:
            _cast_output(graph, index, casts)
    names = {past.name for past in lifted.pasts}
    report.details[:] = [d.with_cache(dtype) if d.past_key in names else d for d in report.details]
    graph.sort()


def _lift_past(past: ir.Value) -> list[_Cast]:
    casts: list[_Cast] = []
    while True:
        readers = _readers(past)
        targets = {attribute(node, "to") if is_op(node, "Cast") else None for node in readers}
        is_seen = any(v.is_graph_output() for v in (past, *(node.outputs[0] for node in readers)))
        if len(targets) != 1 or (to := targets.pop()) not in FLOAT_TYPES or is_seen:
            return casts
        casts.append(_Cast(readers[0].name, readers[0].outputs[0].name, ir.DataType(to)))
        past.type = ir.TensorType(casts[-1].to)
        for node in readers:
            node.outputs[0].replace_all_uses_with(past)
            _remove(node)


def _lift_output(graph: ir.Graph, index: int) -> list[_Cast]:
    casts: list[_Cast] = []
    while node := producer(outer := graph.outputs[index], "Cast"):
        inner, to = operand(node, 0), attribute(node, "to")
        is_only_put_out = not _readers(outer) and graph.outputs.count(outer) == 1
        can_be_put_out = inner.producer() is not None and not inner.is_graph_output()
        if to not in FLOAT_TYPES or not is_only_put_out or not can_be_put_out:
            break
        casts.insert(0, _Cast(node.name, inner.name, ir.DataType(to)))
        outer.replace_all_uses_with(inner, replace_graph_outputs=True)
        _remove(node)
        inner.name, inner.shape = outer.name, outer.shape
    return casts


def _readers(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if not is_op(node, "Shape")]


def _remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _retype(
    graph: ir.Graph, cache: ir.Value, dtype: ir.DataType, casts: Iterable[_Cast], is_fused: bool
) -> None:
    """The readers that need the layers' type get it through `casts`."""
    uses = [
        use
        for use in cache.uses()
        if not is_op(use.node, "Shape") and not (is_fused and use.node.domain == DOMAIN)
    ]
    cache.type, value = ir.TensorType(dtype), cache
    for cast in casts if uses else ():
        value = _append(graph, value, cast, cast.inner_name)
    for node, index in uses:
        node.replace_input_with(index, value)


def _cast_output(graph: ir.Graph, index: int, casts: Sequence[_Cast]) -> None:
    value = graph.outputs[index]
    name = value.name
    for cast in casts:
        inner, value = value, _append(graph, value, cast, name)
        inner.name, inner.shape = cast.inner_name, inner.shape if inner.type else None
    graph.outputs[index] = value


def _append(graph: ir.Graph, value: ir.Value, cast: _Cast, name: str | None) -> ir.Value:
    result = ir.Value(name=name, type=ir.TensorType(cast.to), shape=value.shape)
    graph.append(ir.node("Cast", [value], {"to": cast.to}, outputs=[result], name=cast.name))
    return result
