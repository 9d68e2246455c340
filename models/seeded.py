"""Seeded random Llamas in the form that onnxruntime-genai's builder writes."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
NORM_EPSILON = 1e-5

_CONTRIB = "com.microsoft"
_CHUNK = 1 << 18  # elements drawn by one thread at a time
_QKV_GAIN = 1.5  # attention sharp enough for a wrong key to show


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    vocabulary: int
    positions: int
    rotary_base: float

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def elements_per_step(self, batch: int, context: int) -> int:
        """The matrix and cache elements that one decode step must read."""
        columns = self.qkv_width + self.heads * self.head_size + 3 * self.mlp
        cache = 2 * batch * self.kv_heads * context * self.head_size
        return self.layers * (self.hidden * columns + cache) + self.hidden * self.vocabulary


SHAPES = {
    "tiny": Shape(2, 128, 4, 2, 32, 192, 256, 4096, 1e4),
    "smollm2-135m": Shape(30, 576, 9, 3, 64, 1536, 49152, 8192, 1e5),
    "llama-3.2-1b": Shape(16, 2048, 32, 8, 64, 8192, 128256, 131072, 5e5),
    "llama-3.1-8b": Shape(32, 4096, 32, 8, 128, 14336, 128256, 131072, 5e5),
}


def write_llama(
    folder: str | Path,
    shape: Shape | str,
    dtype: str = "fp32",
    seed: int = 0,
    bits: int = 0,
    block_size: int = 32,
    zero_points: bool = False,
) -> Path:
    """Writes `folder`/model.onnx and returns that path. `bits` is 0 (dense), 4 or 8.

    One seed gives the same weights in every `dtype`, up to rounding.
    """
    if bits not in (0, 4, 8):
        raise ValueError(f"bits must be 0, 4 or 8, not {bits}")
    shape = SHAPES[shape] if isinstance(shape, str) else shape
    path = Path(folder, "model.onnx")
    path.parent.mkdir(parents=True, exist_ok=True)
    model = _Llama(shape, DTYPES[dtype], seed, bits, block_size, zero_points).build()
    ir.save(model, path, external_data="model.onnx.data", size_threshold_bytes=4096)
    return path


def rotary_angles(shape: Shape, positions: int) -> Array:
    """[positions, head_size / 2]"""
    frequencies = shape.rotary_base ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
    return np.outer(np.arange(positions), frequencies)


def _draw(palette: Array, dims: Sequence[int], seed: Sequence[int]) -> Array:
    """Picks from 65536 ready values, which is many times faster than sampling and rounding."""
    result = np.empty(math.prod(dims), f"u{palette.itemsize}")

    def fill(start: int) -> None:
        chunk = result[start : start + _CHUNK]
        picks = np.random.default_rng([*seed, start]).integers(0, 1 << 16, len(chunk), np.uint16)
        np.take(palette.view(result.dtype), picks, out=chunk, mode="wrap")

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, len(result), _CHUNK)))
    return result.view(palette.dtype).reshape(dims)


@dataclass
class _Llama:
    shape: Shape
    dtype: ir.DataType
    seed: int
    bits: int
    block_size: int
    zero_points: bool

    def __post_init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 22, _CONTRIB: 1}, name="llama")

    def build(self) -> ir.Model:
        shape = self.shape
        ids = ir.val("input_ids", ir.DataType.INT64, ["batch_size", "sequence_length"])
        mask = ir.val("attention_mask", ir.DataType.INT64, ["batch_size", "total_sequence_length"])
        past = self.caches("past_key_values", "past_sequence_length")
        present = self.caches("present", "total_sequence_length")
        shared = [*self.lengths(mask), *self.rotary_tables()]

        table = self.matrix(shape.hidden, shape.vocabulary, is_embedding=True)
        residual = self.embed(table, ids)
        normed = self.op(
            "SimplifiedLayerNormalization", residual, self.gain(), epsilon=NORM_EPSILON, axis=-1
        )
        for layer in range(shape.layers):
            update = self.attention(normed, past[layer], present[layer], shared)
            normed, residual = self.add_and_norm(residual, update)
            normed, residual = self.add_and_norm(residual, self.mlp(normed))
        logits = self.multiply(normed, table if self.bits else [self.op("Transpose", *table)])
        logits.name, logits.dtype = "logits", self.dtype
        logits.shape = ir.Shape(["batch_size", "sequence_length", shape.vocabulary])

        self.graph.inputs.extend([ids, mask, *(pair[kind] for kind in (0, 1) for pair in past)])
        self.graph.outputs.extend([logits, *(pair[kind] for kind in (0, 1) for pair in present)])
        return ir.Model(self.graph, ir_version=10)

    def caches(self, prefix: str, length: str) -> list[list[ir.Value]]:
        dims: list[int | str] = ["batch_size", self.shape.kv_heads, length, self.shape.head_size]
        return [
            [ir.val(f"{prefix}.{layer}.{kind}", self.dtype, dims) for kind in ("key", "value")]
            for layer in range(self.shape.layers)
        ]

    def lengths(self, mask: ir.Value) -> list[ir.Value]:
        one = self.integers([1])
        last = self.op("Sub", self.op("ReduceSum", mask, one, keepdims=0), one)
        total = self.op("Gather", self.op("Shape", mask), self.integers(1), axis=0)
        return [self.op("Cast", value, to=int(ir.DataType.INT32)) for value in (last, total)]

    def rotary_tables(self) -> list[ir.Value]:
        angles = rotary_angles(self.shape, self.shape.positions)
        tables = (wave(angles).astype(self.dtype.numpy()) for wave in (np.cos, np.sin))
        return [self.initializer(ir.Tensor(table, self.dtype)) for table in tables]

    def embed(self, table: list[ir.Value], ids: ir.Value) -> ir.Value:
        if not self.bits:
            return self.op("Gather", *table, ids)
        if self.shape.hidden % self.block_size:
            raise ValueError("a tied, quantised embedding needs a whole number of blocks a row")
        rows = self.op("Reshape", table[0], self.integers([self.shape.vocabulary, -1]))
        blocks: dict[str, Any] = {"bits": self.bits, "block_size": self.block_size}
        axes: dict[str, Any] = {"gather_axis": 0, "quantize_axis": 1}
        return self.op(f"{_CONTRIB}:GatherBlockQuantized", rows, ids, *table[1:], **blocks, **axes)

    def attention(
        self, x: ir.Value, past: list[ir.Value], present: list[ir.Value], shared: list[ir.Value]
    ) -> ir.Value:
        shape = self.shape
        qkv = self.multiply(x, self.matrix(shape.hidden, shape.qkv_width, _QKV_GAIN))
        attended = self.op(
            f"{_CONTRIB}:GroupQueryAttention",
            *(qkv, None, None, *past, *shared),
            more_outputs=present,
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            scale=shape.head_size**-0.5,
            do_rotary=1,
        )
        return self.multiply(attended, self.matrix(shape.heads * shape.head_size, shape.hidden))

    def mlp(self, x: ir.Value) -> ir.Value:
        hidden, width = self.shape.hidden, self.shape.mlp
        gate, up = (self.multiply(x, self.matrix(hidden, width)) for _ in range(2))
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.multiply(gated, self.matrix(width, hidden))

    def add_and_norm(self, residual: ir.Value, update: ir.Value) -> tuple[ir.Value, ir.Value]:
        total = ir.Value()
        normed = self.op(
            f"{_CONTRIB}:SkipSimplifiedLayerNormalization",
            *(residual, update, self.gain()),
            more_outputs=[ir.Value(name=""), ir.Value(name=""), total],
            epsilon=NORM_EPSILON,
        )
        return normed, total

    def multiply(self, x: ir.Value, matrix: list[ir.Value]) -> ir.Value:
        if not self.bits:
            return self.op("MatMul", x, *matrix)
        sizes = matrix[0].meta["sizes"]
        blocks: dict[str, Any] = {"bits": self.bits, "block_size": self.block_size}
        return self.op(f"{_CONTRIB}:MatMulNBits", x, *matrix, **sizes, **blocks)

    def matrix(
        self, inputs: int, outputs: int, gain: float = 1.0, is_embedding: bool = False
    ) -> list[ir.Value]:
        """The operands of a projection that turns unit variance into `gain` squared."""
        deviation = gain / math.sqrt(inputs)
        if not self.bits:
            dims = (outputs, inputs) if is_embedding else (inputs, outputs)
            return [self.random(self.dtype, dims, lambda rng, n: rng.normal(0, deviation, n))]
        blocks, levels = math.ceil(inputs / self.block_size), 1 << self.bits
        step = deviation * math.sqrt(12) / levels
        operands = [
            self.codes((outputs, blocks, self.block_size * self.bits // 8), levels // 2 - 1),
            self.random(self.dtype, (outputs, blocks), lambda r, n: step * r.uniform(0.5, 1.5, n)),
        ]
        if self.zero_points:
            operands.append(self.codes((outputs, math.ceil(blocks * self.bits / 8)), levels // 8))
        operands[0].meta["sizes"] = {"K": inputs, "N": outputs}
        return operands

    def codes(self, dims: Sequence[int], spread: int) -> ir.Value:
        """Packed codes, even about the default zero point so that the weights have no mean."""

        def sample(rng: np.random.Generator, count: int) -> Array:
            codes = (1 << self.bits - 1) + rng.integers(-spread, spread + 1, (2, count))
            return np.asarray(codes[0] if self.bits == 8 else codes[0] | codes[1] << 4)

        return self.random(ir.DataType.UINT8, dims, sample)

    def gain(self) -> ir.Value:
        return self.random(self.dtype, [self.shape.hidden], lambda rng, n: rng.uniform(0.7, 1.3, n))

    def random(
        self,
        dtype: ir.DataType,
        dims: Sequence[int],
        sample: Callable[[np.random.Generator, int], Array],
    ) -> ir.Value:
        seed = (self.seed, len(self.graph.initializers))

        def compute() -> ir.TensorProtocol:
            palette = sample(np.random.default_rng(seed), 1 << 16).astype(dtype.numpy())
            return ir.Tensor(_draw(palette, dims, (*seed, 1)), dtype)

        return self.initializer(ir.LazyTensor(compute, dtype, ir.Shape(dims)))

    def integers(self, values: int | list[int]) -> ir.Value:
        return self.initializer(ir.Tensor(np.array(values, np.int64)))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = f"weight_{len(self.graph.initializers)}"
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def op(
        self,
        name: str,
        *inputs: ir.Value | None,
        more_outputs: Sequence[ir.Value] = (),
        **attributes: Any,
    ) -> ir.Value:
        domain, _, op_type = name.rpartition(":")
        outputs = [ir.Value(), *more_outputs]
        self.graph.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs))
        return outputs[0]
