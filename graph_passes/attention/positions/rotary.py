"""Proposes the rotary embeddings that some values could stand for, and computes them on probes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import FLOAT_TYPES, Array, operand, producer
from ....format.names import CACHE_POSITION, POSITIONS, role
from ...probes.contrib import rotate
from ...probes.dependence import STEADY, Form, origin
from ...probes.probe import Probe, Probes
from ..layer import Angles, Rotary, Table, Tables, Waves
from .switch import alternatives, holds, match_switch, positions_on

TOLERANCE: dict[ir.DataType | None, float] = {
    ir.DataType.FLOAT: 1e-5,
    ir.DataType.FLOAT16: 4e-3,
    ir.DataType.BFLOAT16: 3e-2,
}

_FAR_POSITION = 5000  # far enough for a slightly different frequency to show
_ANGLE_ROUNDING = 3e-7


def rotary_candidates(
    probes: Probes, side_inputs: Sequence[ir.Value], head_size: int, uses_slots: bool
) -> Iterator[Rotary]:
    for waves in wave_candidates(probes, side_inputs, uses_slots):
        size = 2 * _pairs(probes, waves.source)
        if 0 < size <= head_size:
            yield from (Rotary(waves, size, interleaved) for interleaved in (False, True))


def wave_candidates(
    probes: Probes, side_inputs: Sequence[ir.Value], uses_slots: bool
) -> Iterator[Waves]:
    behind = probes.behind(side_inputs)
    given = [v for v in behind if v.is_graph_input() and role(v) in (POSITIONS, CACHE_POSITION)]
    if not given and not uses_slots:
        return
    positions = given[0] if given else None
    cosines = [node for v in behind if (node := producer(v, "Cos")) and not probes.is_static(v)]
    if cosines:
        yield from _computed(probes, operand(cosines[0], 0), side_inputs, positions)
    elif any(not probes.is_static(value) for value in side_inputs):
        yield from _looked_up(probes, behind, positions)


def rotary_probes(
    probes: Probes,
    side_inputs: Sequence[ir.Value],
    rotary: Rotary | None,
    op_tables: Iterable[ir.Value] = (),
) -> list[Probe]:
    """Probes that tell this rotation from any other, where it is defined; none, if none can.

    `op_tables` are the side inputs in which an op looks up rows by itself.
    """
    waves = rotary.waves if rotary else None
    found = [probes.dependence[value] for value in side_inputs]
    kept = _kept_tables(probes, side_inputs, waves) if waves else []
    constant = (v for v in op_tables if probes.dependence[v].form in STEADY)
    if any(origin(probes, table) not in kept for table in constant):
        return []
    if any(x.form is Form.FLAGS for x in found):
        return []
    if not all(_turns_as(probes, angles, waves) for x in found for angles in x.angles):
        return []
    try:
        if waves is None:
            return probes.covering(side_inputs)
        condition = waves.switch.condition if waves.switch else None
        covering = probes.covering(side_inputs, [_FAR_POSITION], condition, kept)
    except Declined:
        return []
    if isinstance(waves.source, Angles):
        return covering
    sources = [source for source in (waves.source, waves.long_source) if isinstance(source, Tables)]
    lasts = [probes.at_position(_rows(probes.short[0], s.cos).shape[0] - 1) for s in sources]
    longer = [probe for probe in (*covering, *lasts) if _is_inside(probe, waves)]
    return [*probes.short, *longer]


def _kept_tables(probes: Probes, side_inputs: Sequence[ir.Value], waves: Waves) -> list[ir.Value]:
    """The tables that the fused op would read, and the choices between them that it would make."""
    sources = (source for source in (waves.source, waves.long_source) if isinstance(source, Tables))
    tables = [table.value for source in sources for table in (source.cos, source.sin)]
    choices = (v for v in probes.behind(side_inputs) if alternatives(v))
    return tables + [v for v in choices if (x := alternatives(v)) and set(x.values) <= set(tables)]


def _turns_as(probes: Probes, angles: ir.Value, waves: Waves | None) -> bool:
    """Whether these linear angles have only the rotation's frequencies: a slow one would hide."""
    if waves is None:
        return False
    for position in (1, max(_FAR_POSITION, waves.switch.above if waves.switch else 0)):
        probe = probes.at_position(position)
        source, found = _chosen(probe, waves), probe[angles].array
        if not isinstance(source, Angles):
            return False
        if found is not None:
            expected = np.unique(np.abs(np.outer(probe.step.slots, source.frequencies)))
            found = np.unique(np.abs(found))[:, None]
            if not np.isclose(found, expected, 2 * _ANGLE_ROUNDING, 0).any(axis=1).all():
                return False
    return True


def waves_on(probe: Probe, waves: Waves) -> tuple[Array, Array] | None:
    """The cosines and sines, [B or 1, S, pairs]."""
    positions, source = positions_on(probe, waves.positions), _chosen(probe, waves)
    if isinstance(source, Angles):
        frequencies = np.array(source.frequencies, np.float32)
        angles = positions.astype(np.float32)[..., None] * frequencies
        return source.amplitude * np.cos(angles), source.amplitude * np.sin(angles)
    cos, sin = _rows(probe, source.cos), _rows(probe, source.sin)
    if positions.max() >= min(len(cos), len(sin)):
        return None
    return cos[positions].astype(np.float32), sin[positions].astype(np.float32)


def rotated(probe: Probe, x: Array, rotary: Rotary | None) -> Array | None:
    """x is [B,S,H,D]."""
    if rotary is None:
        return x
    waves = waves_on(probe, rotary.waves)
    if waves is None:
        return None
    return rotate(x, waves[0][:, :, None], waves[1][:, :, None], rotary.interleaved)


def slack(probe: Probe, rotary: Rotary | None) -> float:
    """How far apart two orders of computing the same angles in float32 can be."""
    source = rotary and _chosen(probe, rotary.waves)
    if not isinstance(source, Angles):
        return 0.0
    return _ANGLE_ROUNDING * probe.step.columns * max(map(abs, source.frequencies))


def with_switch(probes: Probes, waves: Waves, total: ir.Value | None = None) -> Waves:
    """The same tables, with the choice between two constant pairs made by the fused op."""
    assert isinstance(waves.source, Tables)
    cos, sin = waves.source.cos, waves.source.sin
    first, second = alternatives(cos.value), alternatives(sin.value)
    if first is None or second is None or first.condition is not second.condition:
        return waves
    found = match_switch(probes, first.condition, waves.positions, total)
    if found is None or not all(map(probes.is_static, (*first.values, *second.values))):
        return waves
    switch, is_true_when_long = found
    short, long = (
        Tables(replace(cos, value=first.values[index]), replace(sin, value=second.values[index]))
        for index in ((1, 0) if is_true_when_long else (0, 1))
    )
    return Waves(short, waves.positions, switch, long)


def _chosen(probe: Probe, waves: Waves) -> Angles | Tables:
    is_long = waves.switch and holds(waves.switch, probe, positions_on(probe, waves.positions))
    return waves.long_source if is_long and waves.long_source else waves.source


def _is_inside(probe: Probe, waves: Waves) -> bool:
    source = _chosen(probe, waves)
    return isinstance(source, Angles) or probe.step.columns <= len(_rows(probe, source.cos))


def _rows(probe: Probe, table: Table) -> Array:
    array = probe[table.value].contents()
    assert array is not None
    array = array.reshape(-1, array.shape[-1])
    columns = table.columns or range(array.shape[1])
    return array[:, columns.start : columns.stop : columns.step]


def _pairs(probes: Probes, source: Angles | Tables) -> int:
    if isinstance(source, Angles):
        return len(source.frequencies)
    return int(_rows(probes.short[0], source.cos).shape[1])


def _distinct_columns(array: Array) -> range:
    """Exporters repeat each pair's number: in both halves, or twice in a row."""
    width = array.shape[-1]
    if width % 2 == 0 and np.array_equal(array[..., : width // 2], array[..., width // 2 :]):
        return range(width // 2)
    if width % 2 == 0 and np.array_equal(array[..., ::2], array[..., 1::2]):
        return range(0, width, 2)
    return range(width)


def _computed(
    probes: Probes,
    angles: ir.Value,
    side_inputs: Sequence[ir.Value],
    positions: ir.Value | None,
) -> Iterator[Waves]:
    short = _angles(probes, probes.at_position(1), angles, side_inputs)
    if short is None:
        return
    yield Waves(short, positions)
    choices = filter(None, map(alternatives, probes.behind(side_inputs)))
    for condition in dict.fromkeys(choice.condition for choice in choices):
        if found := match_switch(probes, condition, positions):
            switch = found[0]
            if long := _angles(probes, probes.at_position(switch.above), angles, side_inputs):
                yield Waves(short, positions, switch, long)


def _angles(
    probes: Probes, probe: Probe, angles: ir.Value, side_inputs: Sequence[ir.Value]
) -> Angles | None:
    """Reads the frequencies off one token's angles, and the amplitude off what Cos turns into."""
    array = probe[angles].array
    position = np.float32(probe.step.slots[-1, -1])
    if array is None or array.dtype != np.float32 or not array.ndim or not position:
        return None
    row = array.reshape(-1, array.shape[-1])[-1]
    row = row[list(_distinct_columns(row))]
    floats = {
        value: other.ravel()
        for value in probes.behind(side_inputs)
        if probe[value].dtype in FLOAT_TYPES and (other := probe[value].array) is not None
    }
    # Division does not undo rounding, and an error of one bit grows with the position.
    exact = (other for other in floats.values() if np.array_equal(other * position, row))
    frequencies = next(exact, row / position)
    numbers = [1.0, *(float(other.item()) for other in floats.values() if other.size == 1)]
    waves = [floats[v] for v in side_inputs if v in floats and not probes.is_static(v)]
    lasts = np.array([wave[wave != 0][-1] for wave in waves if wave.any()] or [0], np.float32)
    amplitude = min(numbers, key=lambda number: np.abs(number * np.cos(row[-1]) - lasts).min())
    return Angles(tuple(frequencies.tolist()), amplitude)


def _looked_up(
    probes: Probes, behind: Sequence[ir.Value], positions: ir.Value | None
) -> Iterator[Waves]:
    first = probes.at_position(0)
    choices = [value for value in behind if alternatives(value)]
    inside = {v for value in choices if (found := alternatives(value)) for v in found.values}
    cosines: list[Table] = []
    sines: list[Table] = []
    for value in behind:
        fact = first[value]
        is_table = value in choices or (probes.is_static(value) and value not in inside)
        is_matrix = sum(size > 1 for size in fact.shape or ()) == 2 and (fact.shape or ())[-1] > 1
        if not (is_table and is_matrix and fact.is_known and fact.dtype in FLOAT_TYPES):
            continue
        whole = _rows(first, Table(value))
        width = whole.shape[1]
        parts = [_distinct_columns(whole)]
        if whole[0].any() and not whole[0].all():  # sines and cosines side by side
            parts = [range(width // 2), range(width // 2, width)]
        for columns in parts:
            table = Table(value, None if columns == range(width) else columns)
            (cosines if _rows(first, table)[0].any() else sines).append(table)
    for cos, sin in itertools.product(cosines, sines):
        if _rows(first, cos).shape == _rows(first, sin).shape:
            waves = with_switch(probes, Waves(Tables(cos, sin), positions))
            is_chosen = waves.switch or not {cos.value, sin.value} & set(choices)
            if is_chosen and _repeat_alike(first, waves):
                yield waves


def _repeat_alike(probe: Probe, waves: Waves) -> bool:
    """Whether the long tables repeat the columns that the short ones do."""
    short, long = waves.source, waves.long_source
    if not (isinstance(short, Tables) and isinstance(long, Tables)):
        return True
    return all(
        len({_distinct_columns(_rows(probe, Table(table.value))) for table in pair}) == 1
        for pair in ((short.cos, long.cos), (short.sin, long.sin))
    )
