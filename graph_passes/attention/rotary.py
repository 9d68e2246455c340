"""Recognises the path from a projection to its heads, rotary embedding included, by its values."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..errors import Declined
from ..graph import Array, is_op, operand, producer, upstream
from ..ops import CONTRIB
from ..probe import POSITIONS, Probe, Probes
from .chain import moves
from .layer import Angles, Rotary

_FAR_POSITION = 5000  # far enough for a slightly different frequency to show
_TOLERANCE = {ir.DataType.FLOAT: 1e-5, ir.DataType.FLOAT16: 1e-2, ir.DataType.BFLOAT16: 1e-1}


def match_heads(editor: Editor, heads: ir.Value) -> tuple[ir.Value, Rotary | None]:
    """The [B,S,heads*size] value that `heads` [B,heads,S,size] is made from, and its rotation."""
    probes = editor.probes
    source, side_inputs = _linear_region(probes, heads)
    if is_op(source.producer(), "RotaryEmbedding", domain=CONTRIB):
        raise Declined(source.producer(), "this rotary embedding stays outside the fused op")
    trigonometry = [
        node
        for value in upstream(side_inputs, lambda v: producer(v, "Shape", "Cos") is not None)
        if (node := producer(value, "Cos"))
    ]
    covering = probes.covering(side_inputs, also=[_FAR_POSITION] if trigonometry else [])
    candidates = _candidates(editor, trigonometry[0], source, heads) if trigonometry else [None]
    for rotary in candidates:
        if all(_agrees(probe, source, heads, rotary) for probe in covering):
            return source, rotary
    raise Declined(
        heads.producer(),
        "this is not a projection's heads with a plain rotary embedding, "
        "so it stays outside the fused op",
    )


def _linear_region(probes: Probes, end: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Walks back over nodes that are linear in the activations, to the one value they come from."""

    def is_inside(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or not probes.is_activation(value) or _is_token_rows(probes, value):
            return False
        activations = [v for v in node.inputs if v is not None and probes.is_activation(v)]
        if is_op(node, "Add", "Sub", "Concat"):
            return len(activations) == len(node.inputs)
        linear = moves(node) or is_op(node, "Mul", "Neg", "Slice", "Split", "RotaryEmbedding")
        return linear and len(activations) == 1

    boundary = [
        value for value in upstream([end], lambda v: not is_inside(v)) if not is_inside(value)
    ]
    sources = [value for value in boundary if probes.is_activation(value)]
    if len(sources) != 1 or not _is_token_rows(probes, sources[0]):
        culprit = sources[0].producer() if sources else None
        raise Declined(culprit, "the heads and their rotary embedding stay outside the fused op")
    return sources[0], [value for value in boundary if value is not sources[0]]


def _is_token_rows(probes: Probes, value: ir.Value) -> bool:
    return all(
        (shape := probe[value].shape) is not None and shape[:-1] == probe.sizes[:2]
        for probe in probes.short
    )


def _candidates(
    editor: Editor, cos: ir.Node, source: ir.Value, heads: ir.Value
) -> Iterator[Rotary]:
    """Reads the frequencies off the angles at position 1, and the amplitude off position 0."""
    position_ids = editor.graph_input(POSITIONS)
    at_zero, at_one = editor.probes.at_position(0), editor.probes.at_position(1)
    angles, shape = at_one[operand(cos, 0)].array, at_zero[source].shape
    dtype = at_zero[source].dtype
    if angles is None or shape is None or dtype is None or angles.dtype != np.float32:
        return
    unrotated = at_zero.run(heads, {source: np.ones(shape, dtype.numpy())})
    if unrotated is None:
        return
    row = angles.reshape(at_one.sizes.batch * at_one.sizes.tokens, -1)[0]
    for frequencies in (row[: len(row) // 2], row, row[::2]):
        for ids in dict.fromkeys([position_ids, None]):
            for interleaved in (False, True):
                source_of = Angles(tuple(frequencies.tolist()), float(unrotated.flat[0]), ids)
                if 0 < 2 * len(frequencies) <= unrotated.shape[-1]:
                    yield Rotary(source_of, 2 * len(frequencies), interleaved)


def _agrees(probe: Probe, source: ir.Value, heads: ir.Value, rotary: Rotary | None) -> bool:
    dtype, shape = probe[source].dtype, probe[source].shape
    if dtype not in _TOLERANCE or dtype is None or shape is None:
        return False
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype.numpy())
    actual = probe.run(heads, {source: x})
    if actual is None or actual.size != x.size:
        return False
    expected = x.astype(np.float32).reshape(*shape[:2], -1, actual.shape[-1])
    if rotary is not None:
        expected = _rotate(probe, expected, rotary)
    expected = expected.transpose(0, 2, 1, 3)
    return actual.shape == expected.shape and np.allclose(
        actual.astype(np.float32), expected, rtol=0, atol=_TOLERANCE[dtype] if rotary else 0
    )


def _rotate(probe: Probe, x: Array, rotary: Rotary) -> Array:
    source = rotary.source
    assert isinstance(source, Angles)
    positions = probe.slots if source.position_ids is None else probe.positions
    angles = positions.astype(np.float32)[..., None, None] * np.array(
        source.frequencies, np.float32
    )
    cos, sin = source.amplitude * np.cos(angles), source.amplitude * np.sin(angles)
    size, half = rotary.size, rotary.size // 2
    a, b = (
        (np.s_[:size:2], np.s_[1:size:2])
        if rotary.interleaved
        else (np.s_[:half], np.s_[half:size])
    )
    rotated = x.copy()
    rotated[..., a] = x[..., a] * cos - x[..., b] * sin
    rotated[..., b] = x[..., b] * cos + x[..., a] * sin
    return rotated
