"""Whole seeded decoders, and stock ORT's logits for them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fixtures.seeded import SHAPES, write_llama
from tests.support.graphs import Model, assert_close

SHAPE = SHAPES["tiny"]
# Through two layers, and against weights that were not rounded.
_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}


class Decoder(Model):
    """`edit(graph)` changes the model before it is rewritten."""

    def __init__(self, dtype, edit=None, left_on_cpu=(), shape=SHAPE, **quantisation):
        super().__init__()
        self.dtype, self.edit, self.quantisation = dtype, edit, quantisation
        self.left_on_cpu, self.shape = frozenset(left_on_cpu), shape

    def write(self, folder, widened):
        path = write_llama(
            folder, self.shape, "fp32" if widened else self.dtype, **self.quantisation
        )
        if self.edit is None:
            return path
        model = ir.load(path)
        self.edit(model.graph)
        ir.save(model, folder / "edited.onnx")
        return folder / "edited.onnx"

    def check(self, logits, ids):
        """`logits` [tokens, vocabulary] belong to the last tokens of one row's `ids`."""
        empty = np.zeros((1, self.shape.kv_heads, 0, self.shape.head_size), np.float32)
        feeds = {value.name: empty for value in self.stock.get_inputs()}
        feeds |= {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        (expected,) = self.stock.run(["logits"], feeds)
        assert_close(logits, expected[0, -len(logits) :], _TOLERANCES[self.dtype], "logits")


DECODERS = {
    "fp16": Decoder("fp16"),
    "fp32": Decoder("fp32"),
    "bf16": Decoder("bf16"),
    "int4": Decoder("fp16", bits=4, zero_points=True),
}
# The widest attention whose splits the next projection merges.
MERGING = Decoder("fp16", shape=replace(SHAPE, hidden=64, heads=16, kv_heads=2, head_size=64))


class Conversation:
    """Feeds a KVCache random tokens, and holds each row to a run of that row alone."""

    def __init__(self, decoder, cache, seed=0):
        self.decoder, self.cache = decoder, cache
        self.random = np.random.default_rng(seed)
        self.rows = [[] for _ in range(cache.batch)]

    def step(self, tokens, real=None):
        """`real` is each row's count of real tokens; the rest is left padding."""
        ids = self.random.integers(SHAPE.vocabulary, size=(self.cache.batch, tokens))
        counts = np.broadcast_to(tokens if real is None else real, len(ids))
        mask = np.arange(tokens) >= tokens - counts[:, None]
        logits = self.cache.step(ids, None if real is None else mask.astype(np.int64))
        for row, history in enumerate(self.rows):
            history.extend(ids[row, mask[row]])
            self.decoder.check(logits[row, mask[row]], history)
