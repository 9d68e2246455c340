"""Seeded weights in every format, and models of dense ops that take them as inputs."""

import numpy as np
import onnx_ir as ir

from fixtures.attention_layer import bind, poisoned, session
from fixtures.op_graphs import OpGraph
from kvfuse.format import codes
from kvfuse.format.ops import variants
from tests.support.graphs import typed


class SeededWeight:
    """`parts` are a node's inputs, `settings` its attributes, and `numbers` the float64 matrix."""

    def __init__(self, rows, width, dtype, format=None, bits=0, block=0, zeros=None):
        random = np.random.default_rng([rows, width, bits, block])
        self.settings = {"in_features": width, "out_features": rows}
        if format is None:
            self.parts = [typed(random.normal(0, width**-0.5, (rows, width)), dtype)]
            self.numbers = self.parts[0].astype(float)
            return
        self.settings |= {"format": format, "bits": bits, "block_size": block}
        blocks = -(-width // block)
        held = random.integers(0, 2**bits, (rows, blocks, block), np.uint8)
        if format == codes.FP8:
            held[held & 127 == 127] = 1  # not NaN
        numbers = held if format == codes.INT else codes.NUMBERS[format][held]
        if format == codes.MXFP4:
            scales = random.integers(120, 124, (rows, blocks), np.uint8)
            factors = 2.0 ** (scales - 127.0)
        else:
            sizes = random.uniform(0.5, 1.5, (rows, blocks)) * width**-0.5 / 2**bits
            scales = typed(sizes * random.choice([-1, 1], sizes.shape), dtype)
            factors = scales.astype(float)
        self.parts = [_packed(held, bits), scales]
        points = np.full((rows, blocks), 2 ** (bits - 1) * (format == codes.INT))
        if zeros == "codes":
            points = random.integers(0, 2**bits, points.shape, np.uint8)
            self.parts.append(_packed(points, bits))
        elif zeros == "floats":
            points = random.uniform(0, 2**bits, points.shape).astype(np.float32)
            self.parts.append(points)
        exact = (numbers.astype(float) - points[..., None]) * factors[..., None]
        self.numbers = exact.reshape(rows, -1)[:, :width]


def _packed(held, bits):
    each = 8 // bits
    padded = np.pad(held, [(0, 0)] * (held.ndim - 1) + [(0, -held.shape[-1] % each)])
    shifted = padded.reshape(*held.shape[:-1], -1, each) << np.arange(0, 8, bits)
    return shifted.sum(-1).astype(np.uint8)


class OneNode:
    """Every operand is an input, so the sanitizers see each read past its end."""

    def __init__(self, op, operands, types, back_end, threads=1, **settings):
        self._names = ["" if each is None else f"in{i}" for i, each in enumerate(operands)]
        self._types = {f"out{i}": dtype for i, dtype in enumerate(types)}
        graph = OpGraph(**{name: each.dtype for name, each in self._feed(operands).items()})
        graph.add(op, self._names, self._types, **settings)
        model = graph.model()
        with variants.numbered(model):
            self._session = session(ir.to_proto(model).SerializeToString(), back_end, threads)

    def run(self, operands, *shapes):
        pairs = zip(self._types.items(), shapes, strict=True)
        outputs = {name: poisoned(shape, dtype) for (name, dtype), shape in pairs}
        feed = self._feed(operands)
        self._session.run_with_iobinding(bind(self._session, feed, outputs))
        return list(outputs.values())

    def _feed(self, operands):
        return {name: each.copy() for name, each in zip(self._names, operands, strict=True) if name}
