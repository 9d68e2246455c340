"""Runs rows of tokens through a rewritten decoder that is not saved yet, in few passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from ...format import ops
from ...format.graph import Array, attribute, is_constant, is_op, operand, optional, scalar
from ...format.layout import read_layout
from ...format.names import role
from ...graph_passes.probes.made_up_steps import fixed_size
from .key_rotation import assumed_positions, has_constant_turns, turned_outside
from .piecewise import Piecewise, Watchers
from .trial_feeds import Feeds, Step, origin

_PASS_TOKENS = 512  # bounds the memory that activations and logits take
_MOST_STEPS = 32  # for a model that fixes its number of tokens
_HEAD_OPS = ("Cast", "MatMul", ops.PROJECT.name, ops.NORM.name, ops.POINTWISE.name)


class Trial:
    """Attention reads every key and value from the cache, so one step already exercises it."""

    def __init__(self, model: ir.Model) -> None:
        self.model, graph = model, model.graph
        self._layout = layout = read_layout(model.metadata_props)
        self.positions = layout.positions or assumed_positions(graph)
        self._feeds = feeds = Feeds(model)
        self._logits = next((value for value in graph.outputs if role(value) == "logits"), None)
        self.takes_ids, self.has_logits = feeds.takes_ids, self._logits is not None
        self.turned_outside = turned_outside(graph)
        # Only position_ids can take a rotation outside the fused ops far away.
        self.moves_positions = bool(
            self.turned_outside and feeds.takes_positions and layout.positions
        )
        self._batch = None if feeds.is_paged else fixed_size(feeds.tokens, 0)
        is_free = feeds.is_paged or _takes_any_count(graph)
        self._step_tokens = None if is_free else fixed_size(feeds.tokens, 1)

    def row_length(self, wanted: int) -> int:
        """The longest row, up to `wanted`, that the model can take in a few steps."""
        length = min(filter(None, (wanted, self._layout.positions, self._feeds.capacity)))
        count = self._step_tokens
        return count * max(min(_MOST_STEPS, length // count), 1) if count else length

    def vocabulary(self) -> int | None:
        """How many ids the model takes, if its graph says."""
        sizes = [fixed_size(self._logits, -1)] if self._logits else []
        for node in self.model.graph:
            if ops.EMBED.matches(node) and origin(operand(node, 0)) is self._feeds.tokens:
                sizes.append(attribute(node, "out_features"))
            elif is_op(node, "Gather") and origin(operand(node, 1)) is self._feeds.tokens:
                sizes.append(fixed_size(operand(node, 0), 0))
        return min(filter(None, sizes), default=None)

    def logits(self, rows: Array) -> Array:
        """[tokens, vocabulary], after each token for which the model can give them.

        Every second row is rotated as if it ended at the model's last position. That changes no
        exact score, but it does change what a cache holds.
        """
        logits = self._logits
        assert logits is not None
        end = min(filter(None, (self.positions, self._layout.rotary_switch)))
        starts = np.arange(len(rows)) % 2 * max(end - rows.shape[1], 0)
        rotary = dict.fromkeys(filter(has_constant_turns, self.model.graph), self._feeds.angles)
        with _first_operands(rotary | _uncut_head(logits)):
            parts = [each[logits] for each in self.run([logits], rows, starts)]
        return np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])

    def watch(self, watchers: Watchers, rows: Array) -> None:
        """Shows each watcher its value, for a few of `rows` at a time."""
        for _ in self.run([], rows, np.zeros(len(rows), np.int64), watchers):
            pass

    def run(
        self,
        wanted: Sequence[ir.Value],
        rows: Array,
        starts: Array,
        watchers: Watchers | None = None,
    ) -> Iterator[dict[ir.Value, Array]]:
        """`wanted` as [rows, tokens, width], for a few of `rows` at a time, from an empty cache."""
        length = rows.shape[1]
        count, batch = self._step_tokens or length, self._batch or max(_PASS_TOKENS // length, 1)
        carried = self._feeds.carried if count < length else {}
        pieces = Piecewise(self.model, [*wanted, *carried.values()], watchers)
        for top in range(0, len(rows), batch):
            real = min(batch, len(rows) - top)
            chosen = np.arange(top, top + (self._batch or real)) % len(rows)
            firsts = starts[chosen, None], starts[chosen, None] * self.moves_positions
            steps: list[dict[ir.Value, Array]] = []
            caches: dict[ir.Value, Array] = {}
            for past in range(0, length, count):
                step = Step(rows[chosen, past : past + count], past, length, *firsts)
                results = pieces.run(self._feeds.of(pieces.inputs, step) | caches)
                caches = {cache: results[present] for cache, present in carried.items()}
                steps.append({v: _by_row(results[v], len(chosen))[:real] for v in wanted})
            yield {v: np.concatenate([each[v] for each in steps], axis=1) for v in wanted}


def _takes_any_count(graph: ir.Graph) -> bool:
    """Whether nothing is left that could rely on a declared number of tokens."""
    is_causal = all(attribute(node, "causal") for node in filter(ops.ATTENTION.matches, graph))
    return is_causal and all(node.domain == ops.DOMAIN or is_op(node, "Cast") for node in graph)


@contextmanager
def _first_operands(operands: dict[ir.Node, ir.Value]) -> Iterator[None]:
    """These nodes read other values for a while."""
    before = {node: operand(node, 0) for node in operands}
    try:
        for node, value in operands.items():
            node.replace_input_with(0, value)
        yield
    finally:
        for node, value in before.items():
            node.replace_input_with(0, value)


def _uncut_head(logits: ir.Value) -> dict[ir.Node, ir.Value]:
    """If a head sees only each row's last token: the node that reads it, and all the tokens."""
    reader = logits.producer()
    while reader is not None and reader.op_type in _HEAD_OPS:
        if not all(value is None or is_constant(value) for value in reader.inputs[1:]):
            break
        cut = origin(operand(reader, 0)).producer()
        if cut is not None and is_op(cut, "Gather", "Slice"):
            axis = attribute(cut, "axis") or scalar(optional(cut, 3))
            return {reader: operand(cut, 0)} if (axis, scalar(cut.inputs[1])) == (1, -1) else {}
        reader = operand(reader, 0).producer()
    return {}


def _by_row(array: Array, batch: int) -> Array:
    """A paged model packs its rows."""
    return array.reshape(batch, -1, array.shape[-1])
