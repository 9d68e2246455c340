"""Runs an AttentionModel step by step, and checks every output and cache byte after each."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.buffers import Buffers, bits, poison
from tests.support.graphs import TOLERANCES, TYPES, assert_close, typed

KINDS = ("key", "value")

both_ways = pytest.mark.parametrize("in_place", [True, False], ids=["in_place", "copying"])


@dataclass
class Step:
    """Where a step's tokens go. `held` [B,T] marks the real slots after it."""

    tokens: int
    starts: np.ndarray
    held: np.ndarray
    feeds: dict

    @property
    def slots(self):
        return self.starts[:, None] + np.arange(self.tokens)

    @property
    def real(self):
        held = np.pad(self.held, [(0, 0), (0, self.tokens)])
        return np.take_along_axis(held, self.slots, 1)


def start(model, backend, lengths, capacity=16, in_place=True):
    return Sequences(model, model.session(backend), lengths, capacity if in_place else None)


def attend_to_a_sink_and_its_tail(model, backend):
    """Slot 0 scores 11 above 2000 others, which alone have values."""

    def held(kind, shape):
        is_sink = np.arange(shape[1])[:, None] == 0
        return np.broadcast_to(is_sink * 11 / shape[2] ** 0.5 if kind == "key" else ~is_sink, shape)

    rows = start(model, backend, [2001], 2100)
    rows.fill(held)
    for tokens in (1, 70):
        rows.step(tokens, sample=lambda name, shape: name != "k")


class Sequences:
    """Rows that begin with `lengths` random tokens; every other slot is poisoned.

    With a `capacity`, one buffer is past and present. Without, each step copies an exact past.
    """

    padding_is_finite = True

    def __init__(self, model, session, lengths, capacity=None):
        self.model, self.buffers, self.in_place = model, Buffers(session), capacity is not None
        self.random, self.capacity = np.random.default_rng(0), capacity
        self.restart(lengths)

    def restart(self, lengths):
        """New contents for the same buffers."""
        self.lengths = np.array(lengths)
        self.held = np.arange(max(lengths)) < self.lengths[:, None]
        self.caches = {}
        for index, layer in enumerate(self.model.layers):
            shape = (len(lengths), layer.kv_heads, self.capacity or max(lengths), layer.size)
            for kind in KINDS:
                self.caches[index, kind] = poison(shape, TYPES[layer.cache_type].numpy())
        self.fill(lambda kind, shape: self.random.standard_normal(shape, np.float32))

    def fill(self, sample):
        """Sets the tokens held so far to `sample(kind, [kv_heads, length, size])`."""
        for (index, kind), cache in self.caches.items():
            layer = self.model.layers[index]
            for row, length in enumerate(self.lengths):
                values = sample(kind, (layer.kv_heads, length, layer.size))
                cache[row, :, :length] = layer.stored(values, KINDS.index(kind))

    def plan(self, tokens, real=None, **overrides):
        """`real` is each row's count of real tokens, or for a Concat model this step's mask."""
        batch = len(self.lengths)
        if self.model.lengths == "width":
            starts = self.lengths
            held = np.hstack([self.held, np.ones((batch, tokens)) if real is None else real]) > 0
        else:
            starts, counts = self.lengths, np.broadcast_to(tokens if real is None else real, batch)
            held = np.arange(starts.max() + tokens) < (starts + counts)[:, None]
        feeds = {
            "seqlens_k": held.sum(1) - 1,
            "total_sequence_length": held.shape[1],
            "query_seqlens": held.sum(1) - starts,
            "attention_mask": held,
            "input_ids": np.zeros((batch, tokens)),
            "position_ids": starts[:, None] + np.arange(tokens),
        }
        return Step(tokens, starts, held, feeds | overrides)

    def step(self, tokens, real=None, sample=None, **overrides):
        """Returns each layer's output. `sample(name, shape)` chooses "q", "k" and "v"."""
        step = self.plan(tokens, real, **overrides)
        drawn = self._bind(step, sample)
        self.buffers.run()
        outputs = [self._check(index, step, *parts) for index, parts in enumerate(drawn)]
        self.held = step.held
        is_width = self.model.lengths == "width"
        self.lengths = self.lengths + tokens if is_width else step.held.sum(1)
        return outputs

    def run(self, tokens):
        """Returns each layer's output, unchecked."""
        self._bind(self.plan(tokens), None)
        self.buffers.run()
        return [self.buffers[f"output.{index}"] for index in range(len(self.model.layers))]

    def refuse(self, tokens, **overrides):
        """Returns the error's text, having checked that no cache changed."""
        self._bind(self.plan(tokens, **overrides), None)
        with pytest.raises(RuntimeError) as error:
            self.buffers.run()
        for (index, kind), cache in self.caches.items():
            after = self.buffers[f"past.{index}.{kind}"]
            assert np.array_equal(bits(after), bits(cache)), f"layer {index}'s {kind} changed"
        return str(error.value)

    def _bind(self, step, sample):
        model, buffers = self.model, self.buffers
        by_mask = model.lengths != "seqlens_k"
        names = ["attention_mask"] if by_mask else ["seqlens_k", "total_sequence_length"]
        for name in (*names, *model.extras):
            dtype = "int64" if name.endswith(("_ids", "_mask")) else "int32"
            buffers.feed(name, typed(step.feeds[name], dtype))
        total = np.shape(step.feeds["attention_mask"])[1] if by_mask else step.feeds[names[1]]
        for (index, kind), cache in self.caches.items():
            past, present = f"past.{index}.{kind}", f"present.{index}.{kind}"
            buffers.feed(past, cache)
            if self.in_place:
                buffers.share(present, past)
            else:
                shape = (*cache.shape[:2], max(cache.shape[2], total), cache.shape[3])
                buffers.expect(present, shape, cache.dtype)
        return [self._bind_layer(index, step, sample) for index in range(len(model.layers))]

    def _bind_layer(self, index, step, sample):
        layer, shape = self.model.layers[index], (len(self.lengths), step.tokens)

        def draw(name, shape):
            if sample and (chosen := sample(name, shape)) is not None:
                return typed(np.broadcast_to(chosen, shape), layer.dtype)
            gain = 1.5 if name == "q" else 1  # sharp enough for a wrong key to show
            return typed(gain * self.random.standard_normal(shape, np.float32), layer.dtype)

        feeds, qkv = self.model.draw(index, layer, shape, draw)
        bias = None
        if layer.bias:
            rows, heads = np.where(layer.bias, (shape[0], layer.heads), 1)
            width = step.feeds.get("bias_width", step.held.shape[1])
            bias_shape = step.feeds.get(f"bias_shape.{index}", (rows, heads, step.tokens, width))
            bias = feeds[f"bias.{index}"] = draw("bias", bias_shape)
        for name, array in feeds.items():
            self.buffers.feed(name, array)
        dtype = TYPES[layer.dtype].numpy()
        self.buffers.expect(f"output.{index}", (*shape, layer.heads * layer.size), dtype)
        return qkv, bias

    def _check(self, index, step, qkv, bias):
        layer, real = self.model.layers[index], step.real
        what = f"{layer}, {step.tokens} tokens from {step.starts}"
        positions = (
            step.feeds["position_ids"] if "position_ids" in self.model.extras else step.slots
        )
        q, *new = layer.split_heads(*qkv, np.where(real, positions, 0))
        for kind, values in zip(KINDS, new, strict=True):
            self._check_cache(index, kind, step, values, f"{kind} of {what}")
        output = self.buffers[f"output.{index}"]
        if self.padding_is_finite:
            assert np.isfinite(output[~real].astype(np.float32)).all(), f"the padding of {what}"
        # A GPU multiplies an 8-bit cache as fp16, whatever the query's type.
        tolerance = max(TOLERANCES[layer.dtype], TOLERANCES["fp16"] if layer.cache else 0)
        for row, tokens in enumerate(real):
            # From the cache as stored, so that a coarse cache needs no coarse tolerance.
            expected = layer.attend(
                q[row][:, tokens],
                *(self.caches[index, kind][row] for kind in KINDS),
                step.slots[row, tokens],
                step.held[row],
                None if bias is None else bias[row % len(bias)][:, tokens],
            )
            assert_close(output[row, tokens], expected, tolerance, f"row {row} of {what}")
        return output

    def _check_cache(self, index, kind, step, new, what):
        layer, before = self.model.layers[index], self.caches[index, kind]
        after = self.caches[index, kind] = self.buffers[f"present.{index}.{kind}"]
        for row, (start, tokens) in enumerate(zip(step.starts, step.real, strict=True)):
            expected = layer.stored(new[row][:, tokens], KINDS.index(kind))
            assert_stored(layer, after[row][:, step.slots[row, tokens]], expected, what)
            end = start + step.tokens
            for part in [slice(start), slice(end, None)][: 1 + self.in_place]:
                same = np.array_equal(bits(after[row, :, part]), bits(before[row, :, part]))
                assert same, f"{what}: row {row} changed outside slots {start} to {end - 1}"


def assert_stored(layer, actual, expected, what):
    """A quantised value may be off by half a step, besides the error of computing it."""
    actual = actual.astype(np.float64)
    if layer.cache:
        exponent = np.floor(np.log2(np.maximum(np.abs(expected), 2.0**-6)))
        half_step = 0.5 if layer.cache == "int8" else 2 ** (exponent - 4)
        actual = actual - np.clip(actual - expected, -half_step, half_step)
    assert_close(actual, expected, TOLERANCES[layer.dtype], what)
