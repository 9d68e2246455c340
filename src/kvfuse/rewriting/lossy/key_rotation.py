"""How a rewritten model turns its keys, at all of the positions that it accepts."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...format import ops
from ...format.graph import Array, attribute, constant, is_constant
from ...format.names import TOKENS, role
from ...format.ops import APPEND, ROTARY_ANGLES, ROTARY_LOOKUP

_LONGEST_ASSUMED = 1 << 17
_WIDEST_ASSUMED_ANGLE = 2
_SAMPLED_POSITIONS = 1024
# Every text has the first position and few reach the last, which counts this much less.
_DECLINE = 0.5
_SIZE_READERS = ("Shape", "Size", ops.LOCATE.name, ops.LOCATE_PAGES.name, ops.LOCATE_WHOLE.name)
_TURNS = ("Mul", "RotaryEmbedding", ops.POINTWISE.name)
_PROJECTIONS = (ops.PROJECT.name, "MatMul", "MatMulNBits", "MatMulInteger", "Gemm")


class Rotation:
    """An Append's. A pair of channels is a complex number, and a turn is cos + i sin."""

    def __init__(self, append: ir.Node) -> None:
        self._cos = APPEND.input(append, "cos")
        pairs = attribute(append, "rotary_size") // 2 if self._cos else 0
        is_interleaved = attribute(append, "interleaved")
        self.real = np.arange(pairs) * (2 if is_interleaved else 1)
        self.imaginary = self.real + (1 if is_interleaved else pairs)

    def pairs(self, heads: Array) -> Array:
        return np.asarray(heads[..., self.real] + 1j * heads[..., self.imaginary])

    def with_pairs(self, heads: Array, pairs: Array) -> Array:
        heads = np.broadcast_to(heads, (*pairs.shape[:-1], heads.shape[-1])).copy()
        heads[..., self.real], heads[..., self.imaginary] = pairs.real, pairs.imag
        return heads

    def turned(self, heads: Array, turns: Array) -> Array:
        return self.with_pairs(heads, self.pairs(heads) * turns)

    def turns(self, positions: int) -> Array:
        """[samples, 1, pairs]. Tables that the model computes or is given may hold any angle."""
        node = self._cos.producer() if self._cos else None
        parts = list(_constant_turns(node, positions)) if node and has_constant_turns(node) else []
        circle = np.exp(1j * np.linspace(0, 2 * np.pi, _SAMPLED_POSITIONS, endpoint=False))
        return np.concatenate(parts or [circle[:, None]])[:, None]


def assumed_positions(graph: ir.Graph) -> int:
    """For a model that states no limit. Its slowest channels tell distances only in one turn."""
    nodes = [n for n in filter(ROTARY_ANGLES.matches, graph) if has_constant_turns(n)]
    frequencies = (np.abs(constant(v)) for node in nodes for v in filter(None, node.inputs[1:3]))
    slowest = min((each[each > 0].min(initial=1) for each in frequencies), default=0)
    return int(_WIDEST_ASSUMED_ANGLE / max(slowest, _WIDEST_ASSUMED_ANGLE / _LONGEST_ASSUMED))


def spread(count: int, end: int, decline: float = _DECLINE) -> Array:
    """Places below `end`, ever sparser. Each is seeded within its stretch, to follow no period."""
    shares = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    places = shares * (2 - decline) / (1 + np.sqrt(1 - shares * decline * (2 - decline)))
    return np.asarray(places * end, np.int64)


def has_constant_turns(node: ir.Node) -> bool:
    """Whether it is a rotary op whose frequencies or tables are constants."""
    for op, count in ((ROTARY_ANGLES, 2), (ROTARY_LOOKUP, 4)):
        if op.matches(node):
            return all(map(is_constant, filter(None, node.inputs[1 : 1 + count])))
    return False


def _constant_turns(node: ir.Node, positions: int) -> Iterator[Array]:
    """A long text may have a rotation of its own, at all of its positions."""
    short = min(attribute(node, "switch_above") or positions, positions)
    for prefix, count in (("", short), ("long_", positions)):
        if ROTARY_LOOKUP.matches(node):
            tables = (ROTARY_LOOKUP.input(node, f"{prefix}{w}_table") for w in ("cos", "sin"))
            if waves := [constant(table) for table in filter(None, tables)]:
                rows = spread(_SAMPLED_POSITIONS, min(count, len(waves[0])))
                yield waves[0][rows].astype(float) + 1j * waves[1][rows].astype(float)
        elif frequencies := ROTARY_ANGLES.input(node, f"{prefix}frequencies"):
            angles = np.outer(spread(_SAMPLED_POSITIONS, count), constant(frequencies))
            yield attribute(node, f"{prefix}amplitude") * np.exp(1j * angles)


def turned_outside(graph: ir.Graph) -> set[ir.Node]:
    """The Appends whose keys were scaled or turned by position since their projection."""
    of_tokens = {value for value in graph.inputs if role(value) in TOKENS}
    of_places = {value for value in graph.inputs if value.const_value is None} - of_tokens
    turned: set[ir.Value] = set()
    for node in graph:
        reads = set(filter(None, node.inputs))
        if node.op_type in _SIZE_READERS or not reads & of_tokens:
            if reads & of_places or reads & of_tokens:
                of_places.update(node.outputs)
            continue
        of_tokens.update(node.outputs)
        is_turning = node.op_type in _TURNS and reads & of_places
        if is_turning or (reads & turned and node.op_type not in _PROJECTIONS):
            turned.update(node.outputs)
    appends = filter(APPEND.matches, graph)
    return {node for node in appends if (APPEND.input(node, "key") or node.inputs[0]) in turned}
