"""Runs a rewritten model beside its original, which stock ONNX Runtime runs."""

import functools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

import kvfuse
from kvfuse.format import files
from tests.support.buffers import Buffers, bits, poison
from tests.support.graphs import assert_close, open_session

from .decoders import VOCABULARY

_SPARE_SLOTS = 3


@dataclass
class Step:
    """`mask` [B,T] marks the real slots after the step. The new tokens go to `starts` on."""

    tokens: int
    mask: np.ndarray
    starts: np.ndarray
    feeds: dict = field(default_factory=dict)

    @property
    def slots(self):
        return self.starts[:, None] + np.arange(self.tokens)

    @property
    def real(self):
        return np.take_along_axis(np.pad(self.mask, [(0, 0), (0, self.tokens)]), self.slots, 1) > 0


def padded(tokens, *rows, **feeds):
    """Rows of a Concat model, each as its mask: "0011"."""
    mask = np.array([list(map(int, row)) for row in rows])
    return Step(tokens, mask, np.full(len(rows), mask.shape[1] - tokens), feeds)


def after(past, tokens=1, batch=1, **feeds):
    return padded(tokens, *["1" * (past + tokens)] * batch, **feeds)


def ragged(tokens, starts, real=None, **feeds):
    """Rows of different lengths, of which the step adds `real` tokens each."""
    totals = np.add(starts, tokens if real is None else real)
    mask = np.arange(max(starts) + tokens) < totals[:, None]
    return Step(tokens, mask.astype(np.int64), np.array(starts), feeds)


PLAIN = (after(0, 9), after(9), after(5, 3), after(0), after(20, batch=2))
PADDED = (
    *PLAIN,
    padded(4, "1111", "0011", "1011", "1100"),
    padded(1, "0000111111", "1100101101", "1111000001"),
    padded(3, "00111111011", "11100000111"),
)


class Rewritten:
    """`source` is a Decoder class, or anything else with a `save`."""

    def __init__(self, source):
        self._scratch = tempfile.TemporaryDirectory(prefix="kvfuse-test-")
        self.original, self.path = (Path(self._scratch.name, f"{n}.onnx") for n in ("old", "new"))
        (source() if isinstance(source, type) else source).save(self.original)
        self.report = kvfuse.rewrite(self.original, self.path)
        self.graph = files.load(self.path).graph
        self.session = functools.cache(functools.partial(open_session, self.path))

    @functools.cached_property
    def stock(self):
        return open_session(self.original, "bodies")

    @property
    def leftovers(self):
        """The types of the nodes that are not kvfuse's."""
        return {node.op_type for node in self.graph.all_nodes() if node.domain != "ai.kvfuse"}

    @property
    def reasons(self):
        return "\n".join(map(str, self.report.declined))

    def assert_fused(self, wholly=True):
        assert self.report.fused_layers == self.report.layers > 0, str(self.report)
        assert not wholly or self.leftovers == set(), str(self.report)
        return self

    def assert_declined(self, op_type, reason):
        """The report names a node of the original, and the model still runs as it did."""
        (detail,) = self.report.details
        assert (detail.fused, detail.op_type) == (False, op_type), str(self.report)
        assert reason in detail.reason
        assert detail.node
        assert f"{op_type} {detail.node!r}: {detail.reason}" in str(self.report)
        return self

    def check(self, steps=PADDED, backends=("cpu", "bodies"), in_place=True, tolerance=2e-4):
        """Copying; and, if every layer fused, with one poisoned buffer as past and present."""
        shares = in_place and self.report.fused_layers == self.report.layers
        for step in steps:
            feeds = self.feeds(step)
            names = [output.name for output in self.stock.get_outputs()]
            expected = dict(zip(names, self.stock.run(names, feeds), strict=True))
            for backend in backends:
                results = dict(zip(names, self.session(backend).run(names, feeds), strict=True))
                assert [x.shape for x in results.values()] == [x.shape for x in expected.values()]
                _compare(step, results, expected, tolerance, f"{backend}, copying")
                if shares:
                    results = self._in_place(backend, step, feeds, expected)
                    _compare(step, results, expected, tolerance, f"{backend}, in place")
        return self

    def feeds(self, step):
        random, (batch, total) = np.random.default_rng(0), step.mask.shape
        counts = np.pad(step.mask, [(0, 0), (0, step.tokens)]).cumsum(axis=1)
        known = {
            "input_ids": random.integers(VOCABULARY, size=(batch, step.tokens)),
            "attention_mask": step.mask,
            "position_ids": np.maximum(np.take_along_axis(counts, step.slots, 1) - 1, 0),
            "cache_position": step.slots[0],
            "write_indices": step.starts,
            "nonpad_kv_seqlen": step.mask.sum(axis=1),
            "seqlens_k": step.mask.sum(axis=1) - 1,
            "total_sequence_length": total,
            "query_seqlens": step.real.sum(axis=1),
            "use_cache_branch": [total > step.tokens],
        }
        sizes = {"batch": batch, "tokens": step.tokens, "total": total, "frames": 5}
        sizes |= {"past": total - step.tokens, "capacity": total + _SPARE_SLOTS}
        feeds = {}
        for value in self.stock.get_inputs():
            array = (known | step.feeds).get(value.name)
            if array is None:
                array = random.standard_normal([sizes.get(size, size) for size in value.shape])
            feeds[value.name] = np.asarray(array, ir.DataType[value.type[7:-1].upper()].numpy())
        return feeds

    def _in_place(self, backend, step, feeds, expected):
        buffers, pasts = Buffers(self.session(backend)), {}
        for name, array in feeds.items():
            if name.startswith("past_key_values"):
                capacity = max(array.shape[2], step.mask.shape[1] + _SPARE_SLOTS)
                buffer = poison((*array.shape[:2], capacity, array.shape[3]), array.dtype)
                for row, start in enumerate(step.starts):
                    buffer[row, :, :start] = array[row, :, :start]
                array = pasts[name.replace("past_key_values", "present")] = buffer
            buffers.feed(name, array)
        for name, array in expected.items():
            if name in pasts:
                buffers.share(name, name.replace("present", "past_key_values"))
            else:
                buffers.expect(name, array.shape, array.dtype)
        buffers.run()
        for name, before in pasts.items():
            for row, start in enumerate(step.starts):
                kept = np.delete(np.arange(before.shape[2]), start + np.arange(step.tokens))
                assert np.array_equal(*(bits(x[row][:, kept]) for x in (buffers[name], before)))
        return {name: buffers[name] for name in expected}


rewritten = functools.cache(Rewritten)  # for a model that several tests use


def _compare(step, results, expected, tolerance, how):
    for name, wanted in expected.items():
        found, what = results[name], f"{name}, {how}, {step.tokens} tokens from {step.starts}"
        if name == "logits":
            assert np.isfinite(found[np.isfinite(wanted)]).all(), what
            found, wanted = found[step.real], wanted[step.real]
        elif name.startswith("present") and "encoder" not in name:
            rows, slots = np.nonzero(step.mask)
            found, wanted = found[rows, :, slots], wanted[rows, :, slots]
        if wanted.size:
            assert_close(found, wanted, tolerance, what)
