"""What the attention pass leaves behind that `KVCache` must know, noted while probes can see it.

A cache holds each key as it was rotated when it was written. A rotation that stays outside the
fused ops may depend on the whole step, as LongRoPE's and dynamic NTK's do on its length.
"""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import onnx_ir as ir

from ...format.errors import Declined
from ...format.findings import FINDINGS_KEY, Findings
from ...format.graph import is_op, producer, upstream
from ...format.names import MASK, POSITIONS, role
from ...format.ops import ATTENTION, DOMAIN, LOCATE, ROTARY_ANGLES, ROTARY_LOOKUP
from ..editor import Editor
from ..probes.made_up_steps import Sizes
from ..probes.probe import Probe, Probes
from ..report import Refusal

_LENGTHS = [2**power for power in range(22)]
_LONGEST_PROMPT = 512  # its mask may be evaluated on the way
_LEFT_PADDING = 2  # of a probe's second row
_HIDDEN = -1000
# These make positions or shapes of a length, and do not hand it on as a number.
_TAKE_LENGTHS = (
    *("Add", "Sub", "Range", "Slice", "Split"),
    *("Reshape", "Expand", "Tile", "ConstantOfShape"),
)


def record_findings(editor: Editor) -> None:
    """Follows `fuse_attention`."""
    report, probes, metadata = editor.report, editor.probes, editor.model.metadata_props
    left = (Refusal(d.node, d.op_type, d.reason) for d in report.details if not d.fused)
    reasons = (f"the rewrite left {refusal}" for refusal in left)
    findings = Findings(next(reasons, None if report.layers else "it has none with a KV cache"))
    if findings.refusal is None:
        sides = list(dict.fromkeys(_side_inputs(editor)))
        change = _first_change(probes, list(_step_wide(probes, sides)))
        biases = {ATTENTION.input(node, "bias") for node in editor.nodes(ATTENTION)}
        counts_slots = any(_counts_slots(probes, side) for side in sides) or any(
            _counts_padding(probes, bias) for bias in filter(None, biases)
        )
        findings = Findings(None, *change, counts_slots)
    if findings != Findings():
        metadata[FINDINGS_KEY] = json.dumps(asdict(findings))


def _side_inputs(editor: Editor) -> Iterator[ir.Value]:
    """What the model computes from positions and lengths, and then applies to its activations."""
    probes = editor.probes
    for node in editor.graph:
        if LOCATE.matches(node):
            values = [LOCATE.input(node, "position_ids")]
        elif ATTENTION.matches(node) or not any(map(probes.is_activation, node.outputs)):
            continue
        elif ROTARY_ANGLES.matches(node) or ROTARY_LOOKUP.matches(node):
            values = list(node.inputs[:1]) + [v for v in node.inputs if _is_float(editor, v)]
        elif node.op_type == "RotaryEmbedding":
            values = list(node.inputs)
        else:
            values = [value for value in node.inputs if _is_float(editor, value)]
        for value in filter(None, values):
            if value.producer() and not probes.is_static(value) and not probes.is_activation(value):
                yield value


def _is_float(editor: Editor, value: ir.Value | None) -> bool:
    dtype = None if value is None else editor.dtype(value)
    return dtype is not None and dtype.is_floating_point()


def _step_wide(probes: Probes, sides: list[ir.Value]) -> Iterator[ir.Value]:
    """The values behind `sides` that are one for a whole step or row, and act on each token."""
    batches = [probe.sizes.batch for probe in probes.short]
    tokens_vary = len({probe.sizes.tokens for probe in probes.short}) > 1

    def is_wide(value: ir.Value) -> bool:
        shapes = probes.shapes(value) or []
        if tokens_vary and [shape[0] for shape in shapes if shape] == batches:
            shapes = [shape[1:] for shape in shapes]
        return len(set(shapes)) == 1 and (tokens_vary or len(set(batches)) > 1)

    behind = probes.behind(sides)
    among = set(behind)
    for value in behind:
        if probes.is_static(value) or probes.is_activation(value):
            continue
        if probes.short[0][value].dtype == ir.DataType.BOOL:
            is_suspect = is_wide(value) or len(set(probes.shapes(value) or ())) == 1
        else:
            is_suspect = is_wide(value) and (
                value in sides
                or any(
                    output in among and not is_wide(output) and not is_op(reader, *_TAKE_LENGTHS)
                    for reader in value.consumers()
                    for output in reader.outputs
                )
            )
        if is_suspect:
            yield value


def _first_change(probes: Probes, values: list[ir.Value]) -> tuple[int | None, bool]:
    """The greatest length at which `values` are as for one token, and if they change only once."""
    if not values:
        return None, False

    def state(length: int) -> set[tuple[bytes | None, ...]]:
        """On a step of one token, and on one of several."""
        counts = {1, length} if length <= _LONGEST_PROMPT else {1, 2}
        steps = (probes.interface.fit(Sizes(1, count, length - count)) for count in counts)
        alike = (Probe(probes, s, in_order=True) for s in steps if s.tokens + s.past == length)
        return {tuple(_bytes(probe, value) for value in values) for probe in alike}

    near: Iterable[int] = ()
    with suppress(Declined):
        near = [limit + shift for limit in probes.thresholds(values) for shift in (-1, 0, 1, 2)]
    lengths = sorted({length for length in (*_LENGTHS, *near) if length > 0})
    first = state(1)
    index = next((index for index, n in enumerate(lengths) if not state(n) <= first), None)
    if index is None or not first:
        return None, False
    between = range(lengths[index - 1] + 1, lengths[index] + 1)
    changed = between[bisect_left(between, True, key=lambda length: state(length) != first)]
    second = state(changed)
    return changed - 1, len(second) == 1 and all(state(n) == second for n in lengths[index:])


def _bytes(probe: Probe, value: ir.Value) -> bytes | None:
    array = probe[value].contents()
    return None if array is None else np.ascontiguousarray(array).tobytes()


def _counts_slots(probes: Probes, side: ir.Value) -> bool:
    """Whether it changes with the past, though it reads neither position_ids nor the mask."""
    sources = upstream([side], lambda v: producer(v, "Shape") is not None, into_branches=True)
    if any(value.is_graph_input() and role(value) in (MASK, POSITIONS) for value in sources):
        return False
    if any((node := value.producer()) and node.domain == DOMAIN for value in sources):
        return False
    early, late = (_bytes(probes.at_position(position), side) for position in (1, 2))
    return early != late


def _counts_padding(probes: Probes, bias: ir.Value) -> bool:
    """Whether left padding changes how a row's keys are weighted, as chunks of slots would."""
    if probes.is_activation(bias) or probes.interface.named(POSITIONS, 2) in probes.behind([bias]):
        return False
    pasts = {10}
    with suppress(Declined):
        pasts |= {limit + 2 * _LEFT_PADDING for limit in probes.thresholds([bias])}
    for past in pasts:
        padded = probes.at(Sizes(2, 3, past))
        alone = probes.at(Sizes(1, 3, past - _LEFT_PADDING), in_order=True)
        first, second = padded[bias].array, alone[bias].array
        if first is None or second is None or padded.sizes.batch != 2:
            continue
        first, second = first[-1, ..., _LEFT_PADDING:], second[0]
        if first.shape == second.shape:
            ours, theirs = (np.maximum(x.astype(np.float64), -1e30) for x in (first, second))
            ours, theirs = (
                np.maximum(x - x.max(-1, keepdims=True), _HIDDEN) for x in (ours, theirs)
            )
            if not np.allclose(ours, theirs, rtol=0.02, atol=0.02):
                return True
    return False
