"""The sparse ops at DeepSeek-V4.1's sizes, each with PyTorch code that does the same."""

import ctypes
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from numpy.typing import NDArray

import kvfuse
from fixtures.op_graphs import OpGraph
from kvfuse.format import ops
from kvfuse.session.opening import stock_session

_FP8 = ir.DataType.FLOAT8E4M3FN.numpy()
_FEWEST_AGREEING = 0.95  # of the chosen ids: PyTorch rounds its products to float16


@dataclass(frozen=True)
class Sizes:
    rows: int = 6
    heads: int = 32
    head_size: int = 128
    top: int = 512
    blocks: int = 2048
    block_size: int = 8
    page_size: int = 64
    window: int = 128
    draft_tokens: int = 5
    rank: int = 256
    vocabulary: int = 129280
    contexts: tuple[int, int, int] = (1 << 14, 1 << 15, 1 << 17)


@dataclass(frozen=True)
class Case:
    """`add(graph, n)` adds the n-th copy of the nodes; `peer` returns its output `ids{n}`."""

    name: str
    feed: dict[str, NDArray[Any]]
    add: Callable[[OpGraph, int], None]
    peer: Callable[..., torch.Tensor]
    constants: tuple[str, ...] = ()

    def save(self, path: Path, copies: int = 1) -> Path:
        graph = OpGraph(**{n: x.dtype for n, x in self.feed.items() if n not in self.constants})
        for name in self.constants:
            graph.constant(name, self.feed[name])
        for copy in range(copies):
            self.add(graph, copy)
        return graph.save(path)

    def ours(
        self, device: str, copies: int = 1, options: ort.SessionOptions | None = None
    ) -> Callable[[], object]:
        """A run on fixed buffers, checked against the peer. The device may be "bodies"."""
        with tempfile.TemporaryDirectory() as folder:
            path = self.save(Path(folder, "model.onnx"), copies)
            is_plain = device == "bodies"
            session = (
                stock_session(path, options) if is_plain else kvfuse.session(path, device, options)
            )
        values = {n: _value(x, session) for n, x in self.feed.items() if n not in self.constants}
        names = [output.name for output in session.get_outputs()]
        results = dict(zip(names, session.run_with_ort_values(names, values), strict=True))
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name, result in results.items():
            binding.bind_ortvalue_output(name, _value(result.numpy(), session))
        ids = results["ids0"].numpy()
        expected = self.theirs("cuda" if torch.cuda.is_available() else "cpu")().cpu().numpy()
        agreeing = np.mean([*map(np.isin, np.atleast_2d(ids), np.atleast_2d(expected))])
        if agreeing < _FEWEST_AGREEING:
            raise RuntimeError(f"{self.name}: only {agreeing:.0%} of the ids are PyTorch's")
        return lambda: session.run_with_iobinding(binding)

    def theirs(self, device: str) -> Callable[[], torch.Tensor]:
        tensors = {name: _tensor(array).to(device) for name, array in self.feed.items()}
        return lambda: self.peer(**tensors)


def _value(array: NDArray[Any], session: ort.InferenceSession) -> Any:
    """A copy on the session's device."""
    dtype, bits = int(ir.DataType.from_numpy(array.dtype)), array.view(f"u{array.itemsize}")
    memory = session.get_output_memory_infos()[0]
    is_on_gpu = memory.name != "Cpu"
    place = ("gpu", memory.device_id, memory.device_vendor_id) if is_on_gpu else ("cpu",)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), dtype, *place)
    if is_on_gpu:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype)], [value])
    else:
        ctypes.memmove(value.data_ptr(), bits.tobytes(), bits.nbytes)
    return value


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == _FP8:
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array)


def cases(sizes: Sizes) -> Iterator[Case]:
    random, (short, middle, long) = np.random.default_rng(0), sizes.contexts
    yield _top_k(random, sizes, short, is_masked=False)
    yield _top_k(random, sizes, long, is_masked=False)
    yield _top_k(random, sizes, long, is_masked=True)
    yield _source_layer(random, sizes, long)
    yield _consumer_layer(random, sizes, middle)
    yield _consumer_layer(random, sizes, long)
    yield _pack(random, sizes, long)
    yield _window(random, sizes, long)
    yield _markov(random, sizes)


def _select(graph: OpGraph, inputs: list[str], copy: int, sizes: Sizes) -> None:
    outputs = {f"_values{copy}": np.float32, f"ids{copy}": np.int64}
    graph.add(ops.SELECT_TOP, inputs, outputs, k=sizes.top, sorted=0)


def _top_k(random: np.random.Generator, sizes: Sizes, context: int, is_masked: bool) -> Case:
    scores = random.standard_normal((sizes.rows, context), np.float32)
    if is_masked:
        scores[:, : context * 7 // 8] = -np.inf
    return Case(
        f"top-{sizes.top} of {context}" + ", mostly -inf" * is_masked,
        {"scores": scores},
        lambda graph, copy: _select(graph, ["scores"], copy, sizes),
        lambda scores: scores.topk(sizes.top, sorted=False).indices,
    )


def _paged_keys(random: np.random.Generator, sizes: Sizes, context: int) -> dict[str, Any]:
    shape = (context // sizes.page_size, sizes.page_size, 1, sizes.head_size)
    return {
        "keys": random.standard_normal(shape, np.float32).astype(_FP8),
        "table": random.permutation(shape[0]).astype(np.int32)[None],
    }


def _indexer_feed(random: np.random.Generator, sizes: Sizes, context: int) -> dict[str, Any]:
    return {
        "query": np.float16(random.normal(size=(sizes.rows, sizes.heads * sizes.head_size))),
        "weights": np.float16(random.normal(size=(sizes.rows, sizes.heads))),
        "ends": np.arange(context - sizes.rows, context, dtype=np.int32) + 1,
        "scales": np.float32(random.uniform(0.5, 1, context)),
        **_paged_keys(random, sizes, context),
    }


_INDEXER_INPUTS = ["query", "weights", "keys", "ends", "scales", "table", ""]


def _slots(table: torch.Tensor, tokens: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    return table[0, tokens // sizes.page_size] * sizes.page_size + tokens % sizes.page_size


def _logits(given: dict[str, torch.Tensor], tokens: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    slots, keys = _slots(given["table"], tokens, sizes), given["keys"].view(-1, sizes.head_size)
    keys = keys.view(torch.uint8)[slots].view(keys.dtype).half()
    scores = (given["query"].view(sizes.rows, sizes.heads, -1) @ keys.mT).relu_()
    logits = (given["weights"][:, None] @ scores)[:, 0] * given["scales"][slots]
    return logits.masked_fill_(tokens >= given["ends"][:, None], -torch.inf)


def _source_layer(random: np.random.Generator, sizes: Sizes, context: int) -> Case:
    def add(graph: OpGraph, copy: int) -> None:
        logits, shape = f"_logits{copy}", {"num_heads": sizes.heads, "head_size": sizes.head_size}
        graph.add(ops.INDEXER_LOGITS, _INDEXER_INPUTS, {logits: np.float32}, **shape)
        _select(graph, [logits, "ends"], copy, sizes)
        blocks = {"block_size": sizes.block_size, "count": sizes.blocks}
        graph.add(ops.CANDIDATE_BLOCKS, [logits, "ends"], {f"blocks{copy}": np.int32}, **blocks)

    def peer(**given: torch.Tensor) -> torch.Tensor:
        logits = _logits(given, torch.arange(context, device=given["ends"].device), sizes)
        scores = logits.view(sizes.rows, -1, sizes.block_size).amax(2)
        scores.scatter_(1, (given["ends"][:, None].long() - 1) // sizes.block_size, torch.inf)
        scores.topk(sizes.blocks, sorted=False)
        return logits.topk(sizes.top, sorted=False).indices

    return Case(f"source layer at {context}", _indexer_feed(random, sizes, context), add, peer)


def _consumer_layer(random: np.random.Generator, sizes: Sizes, context: int) -> Case:
    def add(graph: OpGraph, copy: int) -> None:
        outputs = {f"_logits{copy}": np.float32, f"_tokens{copy}": np.int32}
        shape = {"num_heads": sizes.heads, "head_size": sizes.head_size}
        inputs = [*_INDEXER_INPUTS, "candidates"]
        graph.add(ops.CANDIDATE_LOGITS, inputs, outputs, **shape, block_size=sizes.block_size)
        _select(graph, [f"_logits{copy}", "", f"_tokens{copy}"], copy, sizes)

    def peer(candidates: torch.Tensor, **given: torch.Tensor) -> torch.Tensor:
        within = torch.arange(sizes.block_size, device=candidates.device)
        tokens = (candidates[..., None] * sizes.block_size + within).flatten(1)
        return tokens.gather(1, _logits(given, tokens, sizes).topk(sizes.top, sorted=False).indices)

    ids = np.tile(np.arange(context // sizes.block_size, dtype=np.int32), (sizes.rows, 1))
    candidates = np.sort(random.permuted(ids, axis=1)[:, : sizes.blocks])
    feed = _indexer_feed(random, sizes, context) | {"candidates": candidates}
    return Case(f"consumer layer at {context}", feed, add, peer)


def _lists(copy: int) -> dict[str, Any]:
    return dict.fromkeys([f"ids{copy}", f"counts{copy}", f"offsets{copy}"], np.int32)


def _ragged(slots: torch.Tensor, is_kept: torch.Tensor) -> torch.Tensor:
    """With fixed shapes, so that it can be captured. Holes go to a spare place at the front."""
    is_kept.sum(1).cumsum(0)
    places = is_kept.flatten().cumsum(0) * is_kept.flatten()
    return slots.new_full((slots.numel() + 1,), -1).scatter_(0, places, slots.flatten())[1:]


def _pack(random: np.random.Generator, sizes: Sizes, context: int) -> Case:
    feed = _paged_keys(random, sizes, context) | {"requests": np.zeros(sizes.rows, np.int32)}
    feed["indices"] = random.integers(-context // 8, context, (sizes.rows, sizes.top))

    def add(graph: OpGraph, copy: int) -> None:
        graph.add(ops.PACK_SLOTS, ["indices", "requests", "table", "keys"], _lists(copy))

    def peer(indices: torch.Tensor, table: torch.Tensor, **_: torch.Tensor) -> torch.Tensor:
        return _ragged(_slots(table, indices.clamp_min(0), sizes), indices >= 0)

    return Case("pack", feed, add, peer)


def _window(random: np.random.Generator, sizes: Sizes, context: int) -> Case:
    feed = _paged_keys(random, sizes, context) | {"requests": np.zeros(sizes.rows, np.int32)}
    feed["positions"] = np.arange(context - sizes.rows, context)

    def add(graph: OpGraph, copy: int) -> None:
        inputs = ["requests", "table", "keys", "", "positions"]
        outputs = _lists(copy) | {f"dense{copy}": np.int32}
        graph.add(ops.WINDOW_SLOTS, inputs, outputs, window=sizes.window)

    def peer(positions: torch.Tensor, table: torch.Tensor, **_: torch.Tensor) -> torch.Tensor:
        first = (positions[:, None] - sizes.window + 1).clamp_min(0)
        tokens = first + torch.arange(sizes.window, device=table.device)
        is_seen = tokens <= positions[:, None]
        return _ragged(_slots(table, tokens, sizes).masked_fill_(~is_seen, -1), is_seen)

    return Case("window", feed, add, peer)


def _markov(random: np.random.Generator, sizes: Sizes) -> Case:
    matrices = random.standard_normal((2, sizes.vocabulary, sizes.rank), np.float32) / 4
    feed: dict[str, Any] = {
        "base": np.float16(random.normal(size=(1, sizes.draft_tokens, sizes.vocabulary))),
        "anchors": np.ones(1, np.int64),
        "embedding": np.float16(matrices[0]),
        "projection": np.float16(matrices[1]),
        "temperatures": np.zeros(1, np.float32),
        **dict.fromkeys(["seeds", "positions"], np.zeros(1, np.int64)),
    }

    def add(graph: OpGraph, copy: int) -> None:
        outputs = {f"ids{copy}": np.int64, f"logits{copy}": np.float16}
        graph.add(ops.MARKOV_SAMPLE, list(feed), outputs, steps=sizes.draft_tokens)

    def peer(**given: torch.Tensor) -> torch.Tensor:
        tokens = [given["anchors"]]
        for base in given["base"].unbind(1):
            tokens.append((base + given["embedding"][tokens[-1]] @ given["projection"].T).argmax(1))
        return torch.stack(tokens[1:], 1)

    name = f"Markov sampling, {sizes.draft_tokens} steps"
    return Case(name, feed, add, peer, constants=("embedding", "projection"))
