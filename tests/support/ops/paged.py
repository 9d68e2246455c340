"""PagedAttention models, and a runner that checks each step against float64."""

import numpy as np
import pytest

from tests.support.buffers import Buffers, bits, poison
from tests.support.graphs import TOLERANCES, TYPES, Model, assert_close, typed

from .attention_models import constants, settings_of
from .sequences import KINDS, assert_stored


class PagedModel(Model):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def build(self, graph):
        shared = [
            graph.input("offsets", "int32", ["rows_and_one"]),
            graph.input("past_lengths", "int32", ["rows"]),
            graph.input("pages", "int32", ["rows", "most_pages"]),
        ]
        for index, layer in enumerate(self.layers):
            shape = ["page_count", "page_size", layer.kv_heads, layer.size]
            operands = [
                graph.input(f"{name}.{index}", layer.dtype, ["tokens", width])
                for name, width in layer.operand_widths.items()
            ]
            output, *presents = graph.op(
                "com.microsoft:PagedAttention",
                *[*operands, None, None][:3],
                *(graph.input(f"past.{index}.{kind}", layer.cache_type, shape) for kind in KINDS),
                *shared,
                *constants(graph, layer.tables, layer.dtype, layer.rotary),
                None,
                *constants(graph, [layer.sink_logits], layer.dtype, layer.sinks),
                *constants(graph, layer.norm_weights, layer.dtype, layer.head_norm),
                *constants(graph, layer.cache_scales, "fp32", layer.cache),
                outputs=3,
                **settings_of(layer),
            )
            output = self.result(graph, layer, output)
            graph.output(output, f"output.{index}", layer.dtype, ["tokens", layer.widths[0]])
            for kind, present in zip(KINDS, presents, strict=True):
                graph.output(present, f"present.{index}.{kind}", layer.cache_type, shape)

    def result(self, graph, layer, output):
        return output


class PagedSequences:
    """Rows that begin with `lengths` random tokens, on shuffled pages of a poisoned pool."""

    def __init__(self, model, backend, lengths, page_size, most_pages, in_place=True):
        self.model, self.buffers = model, Buffers(model.session(backend))
        self.page_size, self.in_place = page_size, in_place
        self.random, self.lengths = np.random.default_rng(0), np.array(lengths)
        self.page_count = len(lengths) * most_pages
        self.pages = self.random.permutation(self.page_count).reshape(len(lengths), most_pages)
        self.caches = {}
        for index, layer in enumerate(model.layers):
            shape = (self.page_count, page_size, layer.kv_heads, layer.size)
            for kind in KINDS:
                cache = self.caches[index, kind] = poison(shape, TYPES[layer.cache_type].numpy())
                for row, length in enumerate(lengths):
                    values = self.random.standard_normal((layer.kv_heads, length, layer.size))
                    stored = layer.stored(values, KINDS.index(kind))
                    cache[self._places(row, np.arange(length))] = stored.swapaxes(0, 1)

    def _places(self, row, slots):
        return self.pages[row, slots // self.page_size], slots % self.page_size

    def table(self, counts):
        """The pages in use after a step of `counts` tokens a row, and -1 for the rest."""
        first_slots = np.arange(self.pages.shape[1]) * self.page_size
        return np.where(first_slots < (self.lengths + counts)[:, None], self.pages, -1)

    def step(self, counts):
        drawn = self._bind(counts)
        self.buffers.run()
        for index, qkv in enumerate(drawn):
            self._check(index, counts, qkv)
        self.lengths = self.lengths + counts

    def refuse(self, counts, **overrides):
        """Returns the error's text, having checked that no cache changed."""
        self._bind(counts, **overrides)
        with pytest.raises(RuntimeError) as error:
            self.buffers.run()
        for (index, kind), cache in self.caches.items():
            assert np.array_equal(bits(self.buffers[f"past.{index}.{kind}"]), bits(cache))
        return str(error.value)

    def _bind(self, counts, **overrides):
        buffers, tokens = self.buffers, sum(counts)
        offsets = np.cumsum([0, *counts])
        feeds = {"offsets": offsets, "past_lengths": self.lengths, "pages": self.table(counts)}
        for name, array in (feeds | overrides).items():
            buffers.feed(name, typed(array, "int32"))
        for (index, kind), cache in self.caches.items():
            buffers.feed(f"past.{index}.{kind}", cache)
            if self.in_place:
                buffers.share(f"present.{index}.{kind}", f"past.{index}.{kind}")
            else:
                buffers.expect(f"present.{index}.{kind}", cache.shape, cache.dtype)
        drawn = []
        for index, layer in enumerate(self.model.layers):
            qkv = [
                typed(self.random.normal(0, 1.2, (tokens, w)), layer.dtype) for w in layer.widths
            ]
            for name, array in layer.operands(qkv).items():
                buffers.feed(f"{name}.{index}", array)
            buffers.expect(f"output.{index}", qkv[0].shape, qkv[0].dtype)
            drawn.append(qkv)
        return drawn

    def _check(self, index, counts, qkv):
        layer, output = self.model.layers[index], self.buffers[f"output.{index}"]
        what = f"{layer}, {counts} tokens from {self.lengths}"
        rows = np.repeat(np.arange(len(counts)), counts)
        slots = np.concatenate(
            [n + np.arange(c) for n, c in zip(self.lengths, counts, strict=True)]
        )
        q, *new = (x[0] for x in layer.split_heads(*(x[None] for x in qkv), slots[None]))
        written = self._places(rows, slots)
        for kind, values in zip(KINDS, new, strict=True):
            cache, after = self.caches[index, kind], self.buffers[f"present.{index}.{kind}"]
            expected = layer.stored(values, KINDS.index(kind))
            assert_stored(layer, after[written].swapaxes(0, 1), expected, f"{kind} of {what}")
            cache[written] = after[written]
            assert np.array_equal(bits(after), bits(cache)), f"{kind} of {what}: a stray store"
        for row, total in enumerate(self.lengths + counts):
            held, own = self._places(row, np.arange(total)), rows == row
            caches = (self.caches[index, kind][held].swapaxes(0, 1) for kind in KINDS)
            expected = layer.attend(q[:, own], *caches, slots[own], np.ones(total, bool))
            assert_close(output[own], expected, TOLERANCES[layer.dtype], f"row {row} of {what}")
