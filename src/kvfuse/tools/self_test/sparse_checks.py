"""The checks of the ops for sparse attention and for drafts."""

from functools import partial

import numpy as np
import onnx_ir as ir

from ...format import ops
from .graphs import Array, Case, Check, Graph, Sizes, normal

_Type = ir.DataType
_FP32, _FP16, _FP8 = _Type.FLOAT, _Type.FLOAT16, _Type.FLOAT8E4M3FN
_INT32, _INT64 = _Type.INT32, _Type.INT64
_ROWS, _PAGE, _BLOCK, _SELECTED, _WINDOW = 6, 16, 8, 512, 128
_MANY_ROWS = 260  # PackSlots counts these in a kernel of its own
_DRAFT_TOKENS = 3


def sparse_checks(sizes: Sizes) -> list[Check]:
    return [
        _select(sizes),
        _indexer(sizes),
        _slot_lists(sizes),
        _slot_attention(sizes),
        _markov(sizes),
    ]


def _select(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        given = graph.input("scores", _FP32, 2), graph.input("ends", _INT32, 1)
        values, indices = graph.node(ops.SELECT_TOP, [_FP32, _INT64], *given, k=_SELECTED)
        (blocks,) = graph.node(ops.CANDIDATE_BLOCKS, [_INT32], *given, block_size=_BLOCK, count=32)
        graph.output(values=values, indices=indices, blocks=blocks)

    def cases() -> list[Case]:
        width = sizes.vocabulary
        feed = {"scores": normal(_FP32, _ROWS, width), "ends": _ends(width)}
        return [Case(f"{_ROWS} rows of {width}", feed)]

    return Check("SelectTop, CandidateBlocks", 0, build, cases)


def _indexer(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        (logits,) = graph.node(
            ops.INDEXER_LOGITS,
            [_FP32],
            graph.input("query", _FP16, 2),
            graph.input("weights", _FP32, 2),
            graph.input("keys", _FP8, 4),
            graph.input("ends", _INT32, 1),
            num_heads=sizes.heads,
            head_size=sizes.head_size,
        )
        graph.output(logits=logits)

    def cases() -> list[Case]:
        feed = {
            "query": normal(_FP16, _ROWS, sizes.heads * sizes.head_size),
            "weights": normal(_FP32, _ROWS, sizes.heads),
            "keys": normal(_FP8, _ROWS, 1, sizes.context, sizes.head_size),
            "ends": _ends(sizes.context),
        }
        return [Case(f"{_ROWS} rows of {sizes.context}", feed)]

    return Check("IndexerLogits fp8", 1e-4, build, cases)


def _slot_lists(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        table = (
            graph.input("requests", _INT32, 1),
            graph.input("pages", _INT32, 2),
            graph.input("cache", _FP16, 4),
        )
        indices, positions = graph.input("indices", _INT64, 2), graph.input("positions", _INT64, 1)
        packed = graph.node(ops.PACK_SLOTS, [_INT32] * 3, indices, *table)
        windows = graph.node(
            ops.WINDOW_SLOTS, [_INT32] * 4, *table, positions=positions, window=_WINDOW
        )
        graph.output(**{f"list_{index}": each for index, each in enumerate([*packed, *windows])})

    def case(rows: int) -> Case:
        random, pages = np.random.default_rng(0), 2 * sizes.context // _PAGE
        feed: dict[str, Array] = {
            "requests": random.integers(2, size=rows, dtype=np.int32),
            "pages": random.permutation(pages).astype(np.int32).reshape(2, -1),
            "cache": np.zeros((pages, _PAGE, 1, 1), np.float16),
            "indices": random.integers(-sizes.context // 4, sizes.context, (rows, _SELECTED)),
            "positions": random.integers(sizes.context, size=rows),
        }
        return Case(f"{rows} rows", feed, feed["cache"].nbytes)

    return Check("PackSlots, WindowSlots", 0, build, lambda: [case(_ROWS), case(_MANY_ROWS)])


def _slot_attention(sizes: Sizes) -> Check:
    widths = {"": min(_SELECTED, sizes.context // 2), "window_": _WINDOW}

    def build(graph: Graph) -> None:
        (y,) = graph.node(
            ops.SLOT_ATTENTION,
            [_FP16],
            graph.input("query", _FP16, 2),
            *(graph.input(name, _FP16, 4) for name in ("keys", "values")),
            *(graph.input(p + name, _INT32, 1) for p in widths for name in ("slots", "offsets")),
            scale=sizes.head_size**-0.5,
            **sizes.head_settings,
        )
        graph.output(y=y)

    def cases() -> list[Case]:
        random = np.random.default_rng(0)
        cache = sizes.context // _PAGE, _PAGE, sizes.kv_heads, sizes.head_size
        feed = {"keys": normal(_FP16, *cache), "values": normal(_FP16, *cache, seed=1)}
        feed["query"] = normal(_FP16, _ROWS, sizes.qkv_widths[0], spread=2)
        for prefix, width in widths.items():
            rows = [random.permutation(sizes.context)[:width] for _ in range(_ROWS)]
            feed[prefix + "slots"] = np.concatenate(rows, dtype=np.int32)
            feed[prefix + "offsets"] = np.arange(_ROWS + 1, dtype=np.int32) * width
        unlisted = sizes.context - len(np.union1d(feed["slots"], feed["window_slots"]))
        return [Case(f"{_ROWS} rows", feed, 2 * feed["keys"].nbytes * unlisted // sizes.context)]

    return Check("SlotAttention fp16", 4e-3, build, cases)


def _markov(sizes: Sizes) -> Check:
    """The matrices hold few bits, so that every sum is exact and no rounding decides a token."""

    def eighths(seed: int) -> Array:
        codes = np.random.default_rng(seed).integers(-2, 3, (sizes.vocabulary, 64), dtype=np.int8)
        return codes.astype(np.float16) / 8

    def build(graph: Graph) -> None:
        tokens, logits = graph.node(
            ops.MARKOV_SAMPLE,
            [_INT64, _FP16],
            graph.input("base", _FP16, 3),
            graph.input("anchors", _INT64, 1),
            graph.weight("embedding", partial(eighths, 0)),
            graph.weight("projection", partial(eighths, 1)),
            graph.input("temperatures", _FP32, 1),
            graph.input("seeds", _INT64, 1),
            graph.input("positions", _INT64, 1),
            steps=_DRAFT_TOKENS,
        )
        graph.output(tokens=tokens, logits=logits)

    def cases() -> list[Case]:
        feed = {name: np.array([3, 5]) for name in ("anchors", "seeds", "positions")}
        feed["base"] = normal(_FP16, 2, _DRAFT_TOKENS, sizes.vocabulary)
        feed["temperatures"] = np.array([0, 1], np.float32)
        return [Case(f"{_DRAFT_TOKENS} steps", feed, eighths(0).nbytes)]

    return Check("MarkovSample fp16", 0, build, cases)


def _ends(width: int) -> Array:
    return width - np.arange(_ROWS, dtype=np.int32) * 3
