"""The peer for whole-model decoding: a plain Llama under torch.compile, in one CUDA graph.

Prints one line of JSON. It has every advantage: its cache is exactly as long as the context, so
attention needs no mask, its logits stay on the device unsampled, and it is timed by device events.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding, linear, scaled_dot_product_attention, silu

from fixtures.seeded import NORM_EPSILON, SHAPES, Shape, rotary_angles

_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
_WARM_UP = 10
_REPEATS = 100


class Block(NamedTuple):
    attention_gain: Tensor
    qkv: Tensor
    output: Tensor
    mlp_gain: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor  # [batch, kv_heads, context, head_size]
    values: Tensor


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    exact = x.float()
    return (exact * torch.rsqrt(exact.square().mean(-1, True) + NORM_EPSILON)).to(x.dtype) * gain


def _before_attention(x: Tensor, block: Block, rotary: Tensor, position: Tensor) -> Tensor:
    """Stores the tokens' keys and values, and returns their queries."""
    batch, kv_heads, _, head_size = block.keys.shape
    qkv = linear(_norm(x, block.attention_gain), block.qkv)
    qkv = qkv.view(batch, len(position), -1, head_size).transpose(1, 2)
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    cos, sin = rotary[:, position].unbind(0)

    def rotate(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin

    block.keys[:, :, position] = rotate(key)
    block.values[:, :, position] = value
    return rotate(query)


def _after_attention(x: Tensor, attended: Tensor, block: Block) -> Tensor:
    x = x + linear(attended, block.output)
    gate, up = linear(_norm(x, block.mlp_gain), block.gate_up).chunk(2, -1)
    return x + linear(silu(gate) * up, block.down)


def _logits(x: Tensor, gain: Tensor, table: Tensor) -> Tensor:
    return linear(_norm(x, gain), table)


class Llama:
    """Seeded random weights, and a cache full of seeded random keys and values."""

    def __init__(
        self,
        shape: Shape,
        batch: int,
        context: int,
        device: str,
        dtype: torch.dtype,
        tokens: int = 1,
    ) -> None:
        torch.manual_seed(0)

        def matrix(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs, device=device, dtype=dtype).mul_(inputs**-0.5)

        def gain() -> Tensor:
            return torch.empty(shape.hidden, device=device, dtype=dtype).uniform_(0.7, 1.3)

        def cache() -> Tensor:
            dims = (batch, shape.kv_heads, context, shape.head_size)
            return torch.randn(dims, device=device, dtype=dtype)

        self.blocks = [
            Block(
                attention_gain=gain(),
                qkv=matrix(shape.qkv_width, shape.hidden),
                output=matrix(shape.hidden, shape.heads * shape.head_size),
                mlp_gain=gain(),
                gate_up=matrix(2 * shape.mlp, shape.hidden),
                down=matrix(shape.hidden, shape.mlp),
                keys=cache(),
                values=cache(),
            )
            for _ in range(shape.layers)
        ]
        self.table, self.final_gain = matrix(shape.vocabulary, shape.hidden), gain()
        angles = torch.from_numpy(rotary_angles(shape, context)).repeat(1, 2)
        self.rotary = torch.stack([angles.cos(), angles.sin()]).to(device, dtype)
        self.position = torch.arange(context - tokens, context, device=device)
        self._before: Callable[..., Tensor] = _before_attention
        self._after: Callable[..., Tensor] = _after_attention
        self._logits: Callable[..., Tensor] = _logits

    def compile(self) -> None:
        """Inductor fuses nothing into attention. Left out, its back end is free to choose."""
        options: dict[str, str | int | bool] = {"coordinate_descent_tuning": True}
        self._before, self._after, self._logits = (
            torch.compile(part, fullgraph=True, dynamic=False, options=dict(options))
            for part in (self._before, self._after, self._logits)
        )

    def step(self, tokens: Tensor) -> Tensor:
        """Logits [batch, vocabulary] after each row's `tokens`: its last one, or all of them."""
        x, count = embedding(tokens, self.table), len(self.position)
        for block in self.blocks:
            query = self._before(x, block, self.rotary, self.position)
            heads = scaled_dot_product_attention(
                query, block.keys, block.values, is_causal=count > 1, enable_gqa=True
            )
            x = self._after(x, heads.transpose(1, 2).reshape(len(x), -1), block)
        return self._logits(x[count - 1 :: count], self.final_gain, self.table)


def replay_microseconds(work: Callable[[], object]) -> float:
    """The median device time of `work`, captured as one graph."""
    for _ in range(3):  # compiles and tunes, which a capture must not
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    event: Callable[..., Any] = torch.cuda.Event  # untyped in torch
    marks = [event(enable_timing=True) for _ in range(_WARM_UP + _REPEATS + 1)]
    marks[0].record()
    for mark in marks[1:]:  # queued back to back, so that no launch latency is counted
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(marks[_WARM_UP:]))


def read_bandwidth() -> float:
    """Bytes a second: the best of several ways to sum 4 GiB."""
    data = torch.rand(1 << 30, device="cuda")
    sums = [partial(data.view(-1, width).sum, 1) for width in (1 << 13, 1 << 16, 1 << 30)]
    return 1e6 * data.nbytes / min(map(replay_microseconds, sums))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=1, help="1, or the whole context")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    model = Llama(SHAPES[args.shape], args.batch, args.context, "cuda", torch.float16, args.tokens)
    tokens = torch.randint(len(model.table), [args.batch * args.tokens], device="cuda")
    expected = model.step(tokens).float()
    model.compile()
    times = {}
    for backend in _BACKENDS:
        with sdpa_kernel(backend):
            try:
                logits = model.step(tokens).float()
                error = float((logits - expected).norm() / expected.norm())
                if not error < 0.05:
                    raise RuntimeError(f"compiled logits differ from eager ones by {error:.2g}")
                times[backend.name] = replay_microseconds(lambda: model.step(tokens))
            except RuntimeError as failure:  # not every GPU has every back end
                print(f"{backend.name}: {failure}", file=sys.stderr)
    if not times:
        sys.exit("no attention back end ran")
    print(json.dumps({"us": min(times.values()), "us_by_attention": times}))


if __name__ == "__main__":
    main()
