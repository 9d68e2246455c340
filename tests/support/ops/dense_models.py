"""Models of independent dense blocks. Stock ORT on their float32 twin gives the expected values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.buffers import Buffers
from tests.support.graphs import TOLERANCES, TYPES, assert_close, typed

from .attention_models import AttentionModel
from .layers import Layer


class Weights:
    """Adds layers with seeded weights of one type to a graph."""

    def __init__(self, graph, dtype):
        self.graph, self.op, self.dtype = graph, graph.op, dtype
        self.random = np.random.default_rng(0)

    def constant(self, values):
        return self.graph.constant(values, self.dtype)

    def vector(self, width, mean=0.0):
        return self.constant(self.random.normal(mean, 0.3, width))

    def project(self, x, inputs, outputs, bias=False, bits=0, block=32, zero_points=False):
        if not bits:
            matrix = self.random.normal(0, inputs**-0.5, (inputs, outputs))
            y = self.op("MatMul", x, self.constant(matrix))
            return self.op("Add", y, self.vector(outputs)) if bias else y
        blocks = -(-inputs // block)
        step = (12 / inputs) ** 0.5 / 2**bits
        # Quantisers write scales of either sign.
        scales = step * self.random.uniform(0.5, 1.5, (outputs, blocks))
        scales *= self.random.choice([-1, 1], scales.shape)
        return self.op(
            "com.microsoft:MatMulNBits",
            x,
            self._bytes(outputs, blocks, block * bits // 8),
            self.constant(scales),
            self._bytes(outputs, -(-blocks * bits // 8)) if zero_points else None,
            None,
            self.vector(outputs) if bias else None,
            K=inputs,
            N=outputs,
            bits=bits,
            block_size=block,
        )

    def _bytes(self, *shape):
        return self.random.integers(0, 256, shape, np.uint8)

    def rms_norm(self, x, width):
        gain = self.vector(width, 1)
        return self.op("SimplifiedLayerNormalization", x, gain, epsilon=0.05, axis=-1)

    def layer_norm(self, x, width, bias=True):
        parts = self.vector(width, 1), self.vector(width) if bias else None
        return self.op("LayerNormalization", x, *parts, epsilon=0.05, axis=-1)

    def silu(self, x):
        return self.op("Mul", x, self.op("Sigmoid", x))


@dataclass(frozen=True)
class Block:
    """`build(weights, x)` maps [batch, tokens, inputs] to [batch, tokens, outputs]."""

    name: str
    dtype: str
    inputs: int
    outputs: int
    build: Callable
    launches: int = 1  # on a GPU, for one row


def projection(dtype, inputs, outputs, **settings):
    name = f"{dtype} {inputs}x{outputs} {settings}"
    return Block(
        name, dtype, inputs, outputs, lambda w, x: w.project(x, inputs, outputs, **settings)
    )


class DenseModel(AttentionModel):
    """The smallest attention layer runs beside the blocks: without one, nothing is rewritten."""

    def __init__(self, blocks):
        super().__init__([Layer("fp32", heads=1, kv_heads=1, size=8, packed=True)], extras=())
        self.blocks = blocks

    def build(self, graph):
        super().build(graph)
        for index, block in enumerate(self.blocks):
            x = graph.input(f"x.{index}", block.dtype, ["rows", "columns", block.inputs])
            y = block.build(Weights(graph, block.dtype), x)
            graph.output(y, f"y.{index}", block.dtype, ["rows", "columns", block.outputs])

    def check(self, session, shape, runs=1, spread=1.0):
        """Runs `session` on [*shape, width] inputs. A GPU replays from the second run on."""
        idle = {
            "qkv.0": np.zeros((1, 1, 24), np.float32),
            "past.0.key": np.zeros((1, 1, 1, 8), np.float32),
            "past.0.value": np.zeros((1, 1, 1, 8), np.float32),
            "seqlens_k": np.zeros(1, np.int32),
            "total_sequence_length": np.ones((), np.int32),
        }
        buffers, random = Buffers(session), np.random.default_rng(shape)
        for name, array in idle.items():
            buffers.feed(name, array)
        for kind in ("key", "value"):
            buffers.share(f"present.0.{kind}", f"past.0.{kind}")
        for _ in range(runs):
            feeds = dict(idle)
            for index, block in enumerate(self.blocks):
                x = typed(random.normal(0.3, spread, (*shape, block.inputs)), block.dtype)
                feeds[f"x.{index}"] = x.astype(np.float32)
                buffers.feed(f"x.{index}", x)
                buffers.expect(f"y.{index}", (*shape, block.outputs), TYPES[block.dtype].numpy())
            buffers.run()
            names = [f"y.{index}" for index in range(len(self.blocks))]
            for name, block, y in zip(
                names, self.blocks, self.stock.run(names, feeds), strict=True
            ):
                assert_close(buffers[name], y, TOLERANCES[block.dtype], block.name)
