"""What is checked: every kernel, in each form that uses other instructions."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ...format import ops
from ...format.sizes import PICKED_MARK, SLID_MARK
from .compressed_checks import compressed_checks
from .expert_checks import expert_checks
from .graphs import Array, Case, Check, Graph, Sizes, normal
from .latent_checks import latent_checks
from .recurrent_checks import recurrent_checks
from .sampling_checks import sampling_checks
from .sparse_checks import sparse_checks

_Type = ir.DataType
_FP32, _FP16, _BF16, _FP8 = _Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16, _Type.FLOAT8E4M3FN
_INT8, _INT32, _INT64, _BOOL = _Type.INT8, _Type.INT32, _Type.INT64, _Type.BOOL
_NAMES = {_FP32: "fp32", _FP16: "fp16", _BF16: "bf16", _FP8: "fp8", _INT8: "int8"}
_TOLERANCES = {_FP32: 1e-4, _FP16: 4e-3, _BF16: 3e-2}
_LAYER_TOLERANCE = 1e-2  # through several roundings to fp16
_BLOCK, _PAGE = 32, 16
GATE = "Sigmoid x0;Mul x0 t0;Mul t1 x1"


def all_checks(sizes: Sizes) -> list[Check]:
    product, layer = _project(sizes, _FP32), _layer(sizes)
    # Its attention leaves the splits for the projection to merge.
    small = replace(sizes, width=min(sizes.width, 256), heads=4, kv_heads=2, head_size=64)
    converted = _attention(replace(sizes, head_size=min(sizes.head_size, 64)), _FP32, _FP16)
    return [
        _locate(sizes),
        _locate_whole(sizes),
        _locate_pages(sizes),
        _rotary(sizes),
        _embed(sizes),
        _norm(sizes),
        _pointwise(sizes),
        _permute(sizes),
        product,
        replace(
            product,
            name=f"{product.name}, no BLAS",
            cases=lambda: product.cases()[-1:],
            options={"blas": "off"},
        ),
        *(_project(sizes, dtype) for dtype in (_FP16, _BF16)),
        *(_project(sizes, _FP16, bits) for bits in (4, 8)),
        _deep_project(sizes),
        *expert_checks(sizes),
        *(_append(sizes, cache) for cache in (_BF16, _FP8)),
        _rotate_heads(sizes),
        *(_attention(sizes, dtype, dtype) for dtype in (_FP16, _BF16, _FP32)),
        replace(converted, name="Attention fp16, fp32 query", tolerance=_TOLERANCES[_FP16]),
        _attention(sizes, _FP16, _FP8),
        _attention(sizes, _FP16, _INT8, paged=True),
        *sampling_checks(sizes),
        *recurrent_checks(sizes),
        *sparse_checks(sizes),
        *latent_checks(sizes),
        *compressed_checks(sizes),
        layer,
        replace(_layer(small), name=f"{layer.name}, small"),
        replace(layer, name=f"{layer.name}, monokernel", options={"monokernel": "on"}),
    ]


def _locate(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        spans, positions, occupied = graph.node(
            ops.LOCATE,
            [_INT32, _INT64, _BOOL],
            graph.input("ids", _INT64, 2),
            graph.input("mask", _INT64, 2),
            caches=graph.input("cache", _FP16, 4),
            mask_counts=1,
        )
        graph.output(spans=spans, positions=positions, occupied=occupied)

    def cases() -> list[Case]:
        lengths = np.array([[sizes.context], [5]])
        ids, cache = np.zeros((2, 3), np.int64), np.zeros((2, 1, sizes.context, 1), np.float16)
        mask = (np.arange(sizes.context) < lengths).astype(np.int64)
        picking = mask[1:] + 2 * PICKED_MARK * (np.arange(sizes.context) == 0)
        expected: dict[str, Array] = {
            "spans": np.array([[2, 5], [1, 1]], np.int32),
            "positions": np.array([[2, 3, 4]]),
            "occupied": mask[1:] == 1,
        }
        second = {"ids": ids[1:], "mask": picking, "cache": cache}
        return [
            Case("2 rows", {"ids": ids, "mask": mask, "cache": cache}, cache.nbytes),
            Case("the second of 2 rows", second, cache.nbytes, expected=expected),
        ]

    return Check("Locate", 0, build, cases)


def _locate_whole(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        ids, mask = (graph.input(name, _INT64, 2) for name in ("ids", "mask"))
        caches = [graph.input(name, _FP16, 4) for name in ("window", "whole")]
        own = graph.input("own_spans", _INT32, 2), graph.input("own_occupied", _BOOL, 2)
        types = [_INT32, _INT32, _INT64, _BOOL]
        outputs = graph.node(ops.LOCATE_WHOLE, types, ids, mask, *own, caches=caches, window=4)
        graph.output(**dict(zip(ops.LOCATE_WHOLE.outputs, outputs, strict=True)))

    def cases() -> list[Case]:
        feed: dict[str, Array] = {
            "ids": np.zeros((2, 3), np.int64),
            "mask": SLID_MARK + np.array([[sizes.context - 8], [0]]),
            "own_spans": np.array([[5, 8], [0, 3]], np.int32),
            "own_occupied": np.arange(8) < np.array([[8], [2]]),
            "window": np.zeros((2, 1, 8, 1), np.float16),
            "whole": np.zeros((2, 1, sizes.context, 1), np.float16),
        }
        return [Case("2 rows", feed, feed["whole"].nbytes)]

    return Check("LocateWhole", 0, build, cases)


def _locate_pages(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        spans, positions = graph.node(
            ops.LOCATE_PAGES,
            [_INT32, _INT64],
            graph.input("ids", _INT64, 2),
            graph.input("offsets", _INT32, 1),
            graph.input("lengths", _INT32, 1),
            graph.input("pages", _INT32, 2),
            caches=graph.input("cache", _FP16, 4),
        )
        graph.output(spans=spans, positions=positions)

    def cases() -> list[Case]:
        pages = _page_table(2 * sizes.context).reshape(2, -1)
        feed: dict[str, Array] = {
            "ids": np.zeros((1, 4), np.int64),
            "offsets": np.array([0, 1, 4], np.int32),
            "lengths": np.array([sizes.context - 1, sizes.context - 7], np.int32),
            "pages": pages,
            "cache": np.zeros((pages.size, _PAGE, 1, 1), np.float16),
        }
        return [Case("2 rows", feed, feed["cache"].nbytes)]

    return Check("LocatePages", 0, build, cases)


def _rotary(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        positions = graph.input("positions", _INT64, 2)
        tables = (graph.normal(name, _FP16, sizes.context, sizes.head_size // 2) for name in "ab")
        cos, sin = angles_of(graph, sizes, positions)
        read_cos, read_sin = graph.node(ops.ROTARY_LOOKUP, [_FP32] * 2, positions, *tables)
        graph.output(cos=cos, sin=sin, read_cos=read_cos, read_sin=read_sin)

    def cases() -> list[Case]:
        return [Case(f"{sizes.context} tokens", {"positions": _shuffled(sizes.context)[None]})]

    return Check("RotaryAngles, RotaryLookup", _TOLERANCES[_FP32], build, cases)


def _embed(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        weights = weights_of(graph, "table", _FP16, sizes.width, sizes.prompt)
        (y,) = graph.node(ops.EMBED, [_FP16], graph.input("ids", _INT64, 2), to=_FP16, **weights)
        graph.output(y=y)

    def cases() -> list[Case]:
        return [Case(f"{sizes.prompt} tokens", {"ids": _shuffled(sizes.prompt)[None]})]

    return Check("Embed fp16", 0, build, cases)


def _norm(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        gain, bias = (graph.normal(name, _FP16, sizes.width) for name in ("gain", "bias"))
        x = graph.input("x", _FP16, 3)
        graph.output(y=graph.node(ops.NORM, [_FP16], x, gain, bias, norm="layer", epsilon=1e-5)[0])

    return Check("Norm fp16", _TOLERANCES[_FP16], build, partial(_rows, sizes, _FP16, sizes.prompt))


def _pointwise(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        x, gain = graph.input("x", _FP16, 3), graph.normal("gain", _FP16, sizes.width)
        formula = f"{GATE};Erf x0;Tanh t2;Add t3 t4"
        graph.output(y=graph.node(ops.POINTWISE, [_FP16], x, gain, formula=formula, to=_FP16)[0])

    cases = partial(_rows, sizes, _FP16, sizes.prompt)
    return Check("Pointwise fp16", _TOLERANCES[_FP16], build, cases)


def _permute(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        order = graph.weight("order", lambda: _shuffled(sizes.width).astype(np.int32))
        graph.output(y=graph.node(ops.PERMUTE, [_FP32], graph.input("x", _FP32, 3), order)[0])

    return Check("Permute", _TOLERANCES[_FP32], build, partial(_rows, sizes, _FP32, sizes.prompt))


def _project(sizes: Sizes, dtype: ir.DataType, bits: int = 0) -> Check:
    """Each count of rows has a kernel of its own, or goes to the BLAS."""

    def build(graph: Graph) -> None:
        x, bias = graph.input("x", dtype, 3), graph.normal("bias", dtype, sizes.width)
        weights = weights_of(graph, "weight", dtype, sizes.width, sizes.width, bits)
        weights |= rms_norm(graph, "gain", dtype, sizes.width)
        (y,) = graph.node(ops.PROJECT, [dtype], x, bias=bias, widths=(sizes.width,), **weights)
        graph.output(y=y)

    rows = (1, 2, 4, 8, 40) if dtype == _FP32 else (1, 8, 16, 32, 40, 64, 80, 128)
    name = f"Project int{bits}" if bits else f"Project {_NAMES[dtype]}"
    return Check(name, _TOLERANCES[dtype], build, partial(_rows, sizes, dtype, *rows))


def _deep_project(sizes: Sizes) -> Check:
    """One tile, which is cut into stripes on any GPU. It ends in another kernel before a norm."""
    deep, outputs = replace(sizes, width=16384), 64

    def build(graph: Graph) -> None:
        def project(x: ir.Value, weights: dict[str, Any]) -> ir.Value:
            return graph.node(ops.PROJECT, [_FP16], x, widths=(outputs,), **weights)[0]

        x = graph.input("x", _FP16, 3)
        first = weights_of(graph, "weight", _FP16, deep.width, outputs, 4)
        second = weights_of(graph, "second", _FP16, outputs, outputs, 4)
        second |= rms_norm(graph, "gain", _FP16, outputs)
        graph.output(y=project(x, first), z=project(project(x, first), second))

    return Check("Project int4, deep", _TOLERANCES[_FP16], build, partial(_rows, deep, _FP16, 20))


def _append(sizes: Sizes, cache: ir.DataType) -> Check:
    """An 8-bit cache gets no norm: the least difference before it could round to another code."""
    dtype = _FP16 if cache == _FP8 else cache

    def build(graph: Graph) -> None:
        gain = partial(graph.normal, "gain", dtype, sizes.head_size)
        offset = partial(graph.normal, "k_offset", _FP32, sizes.qkv_widths[1])
        scales = _scales(graph, cache)
        extra = scales | {"k_offset": offset()} if scales else {"k_norm_weight": gain()}
        query, keys, values = graph.node(
            ops.APPEND,
            [dtype, cache, cache],
            graph.input("qkv", dtype, 3),
            past_key=graph.input("past_key", cache, 4),
            past_value=graph.input("past_value", cache, 4),
            spans=graph.input("spans", _INT32, 2),
            occupied=graph.input("occupied", _BOOL, 2),
            **extra,
            **sizes.head_settings,
        )
        graph.output(query=query, present_key=keys, present_value=values)

    def case(name: str, past: int, tokens: int) -> Case:
        """The present has `prompt` slots, and the tokens are its last."""
        feed = _caches(sizes, cache, past) | {
            "qkv": normal(dtype, 1, tokens, sum(sizes.qkv_widths)),
            "spans": np.array([[sizes.prompt - tokens, sizes.prompt]], np.int32),
            "occupied": np.ones((1, sizes.prompt), np.bool_),
        }
        return Case(name, feed, in_place=past == sizes.prompt)

    def cases() -> list[Case]:
        whole = case(f"{sizes.prompt} tokens", sizes.prompt, sizes.prompt)
        return [whole, case("1 token, copying", sizes.prompt - 1, 1)]

    return Check(
        f"Append {_NAMES[cache]}", 0 if cache == _FP8 else _TOLERANCES[dtype], build, cases
    )


def _rotate_heads(sizes: Sizes) -> Check:
    def build(graph: Graph) -> None:
        waves = angles_of(graph, sizes, graph.input("positions", _INT64, 2))
        x, gain = graph.input("x", _FP16, 3), graph.normal("gain", _FP16, sizes.head_size)
        settings = dict.fromkeys(("head_size", "rotary_size"), sizes.head_size)
        (y,) = graph.node(
            ops.ROTATE_HEADS, [_FP16], x, *waves, gain, num_heads=sizes.heads, **settings
        )
        graph.output(y=y)

    def cases() -> list[Case]:
        x = normal(_FP16, 1, sizes.prompt, sizes.qkv_widths[0])
        return [
            Case(f"{sizes.prompt} tokens", {"x": x, "positions": _shuffled(sizes.prompt)[None]})
        ]

    return Check("RotateHeads fp16", _TOLERANCES[_FP16], build, cases)


def _attention(sizes: Sizes, dtype: ir.DataType, cache: ir.DataType, paged: bool = False) -> Check:
    def build(graph: Graph) -> None:
        ranks = {"pages": 2, "offsets": 1} if paged else {}
        (y,) = graph.node(
            ops.ATTENTION,
            [dtype],
            graph.input("query", dtype, 3),
            graph.input("past_key", cache, 4),
            graph.input("past_value", cache, 4),
            graph.input("spans", _INT32, 2),
            scale=sizes.head_size**-0.5,
            **{name: graph.input(name, _INT32, rank) for name, rank in ranks.items()},
            **_scales(graph, cache),
            **sizes.head_settings,
        )
        graph.output(y=y)

    def case(name: str, slots: int, tokens: int) -> Case:
        feed = _caches(sizes, cache, slots, paged) | {
            "query": normal(dtype, 1, tokens, sizes.qkv_widths[0], spread=2),
            "spans": np.array([[slots - tokens, slots]], np.int32),
        }
        if paged:
            feed |= {"pages": _page_table(slots)[None], "offsets": np.array([0, tokens], np.int32)}
        return Case(name, feed)

    def mixed(slots: int, prompt: int) -> Case:
        """The rows share their first pages."""
        spans = np.array([[slots - 1, slots], [4, 5], [0, prompt]], np.int32)
        feed = case("", slots, prompt + 2).feed
        rows = {"pages": feed["pages"].repeat(3, axis=0), "spans": spans}
        offsets = np.array([0, 1, 2, prompt + 2], np.int32)
        return Case("a long row, a short one and a prompt", {**feed, **rows, "offsets": offsets})

    def cases() -> list[Case]:
        return [
            *([mixed(sizes.context, sizes.prompt // 4)] if paged else []),
            case(f"1 token of {sizes.context}", sizes.context, 1),
            case(f"4 tokens of {sizes.context}", sizes.context, 4),
            case(f"prompt of {sizes.prompt}", sizes.prompt, sizes.prompt),
        ]

    return Check(f"Attention {_NAMES[cache]}{', paged' * paged}", _TOLERANCES[dtype], build, cases)


def _layer(sizes: Sizes) -> Check:
    """Stages that wait for each other, and the epilogues: the store into the cache, and a gate."""

    def build(graph: Graph) -> None:
        x, mask = graph.input("x", _FP16, 3), graph.input("mask", _INT64, 2)
        pasts = [graph.input(name, _FP16, 4) for name in ("past_key", "past_value")]
        spans, positions, occupied = graph.node(
            ops.LOCATE, [_INT32, _INT64, _BOOL], x, mask, caches=pasts[0]
        )
        angles, widths = angles_of(graph, sizes, positions), sizes.qkv_widths
        weights = weights_of(graph, "qkv", _FP16, sizes.width, sum(widths))
        weights |= rms_norm(graph, "gain", _FP16, sizes.width)
        qkv = graph.node(ops.PROJECT, [_FP16] * 3, x, widths=widths, **weights)
        operands = *qkv, *pasts, spans, occupied, *angles
        heads = sizes.head_settings
        stored = graph.node(
            ops.APPEND, [_FP16] * 3, *operands, rotary_size=sizes.head_size, **heads
        )
        mixed = graph.node(
            ops.ATTENTION, [_FP16], *stored, spans, occupied, scale=sizes.head_size**-0.5, **heads
        )
        half = sizes.width // 2
        weights = weights_of(graph, "gate", _FP16, widths[0], sizes.width)
        parts = graph.node(ops.PROJECT, [_FP16] * 2, *mixed, widths=(half, half), **weights)
        (y,) = graph.node(ops.POINTWISE, [_FP32], *parts, formula=GATE)
        graph.output(y=y, present_key=stored[1], present_value=stored[2])

    def cases() -> list[Case]:
        mask = (np.arange(sizes.prompt)[None] >= 3).astype(np.int64)
        feed = {"x": normal(_FP16, 1, 1, sizes.width), "mask": mask}
        return [Case(f"1 token of {sizes.prompt}", feed | _caches(sizes, _FP16, sizes.prompt))]

    return Check("Layer fp16", _LAYER_TOLERANCE, build, cases)


def weights_of(
    graph: Graph, name: str, dtype: ir.DataType, inputs: int, outputs: int, bits: int = 0
) -> dict[str, Any]:
    """A Project's or an Embed's operands and settings. They keep the input's spread."""
    features, spread = {"in_features": inputs, "out_features": outputs}, inputs**-0.5
    if not bits:
        return features | {"weight": graph.normal(name, dtype, outputs, inputs, spread=spread)}

    def codes(*shape: int) -> Array:
        return np.random.default_rng(shape).integers(256, size=(outputs, *shape), dtype=np.uint8)

    blocks, step = inputs // _BLOCK, 2.5 * spread / 2**bits
    return features | {
        "weight": graph.weight(name, partial(codes, blocks, _BLOCK * bits // 8)),
        "scales": graph.normal(f"{name}_scales", dtype, outputs, blocks, spread=step),
        "zero_points": graph.weight(f"{name}_zero_points", partial(codes, blocks * bits // 8)),
        "bits": bits,
        "block_size": _BLOCK,
    }


def rms_norm(graph: Graph, name: str, dtype: ir.DataType, width: int) -> dict[str, Any]:
    return {"norm_weight": graph.normal(name, dtype, width), "norm": "rms", "epsilon": 1e-5}


def angles_of(graph: Graph, sizes: Sizes, positions: ir.Value) -> list[ir.Value]:
    spaced = partial(np.geomspace, 1, 1e-4, sizes.head_size // 2, dtype=np.float32)
    frequencies = graph.weight("frequencies", spaced)
    return list(graph.node(ops.ROTARY_ANGLES, [_FP32] * 2, positions, frequencies))


def _spread_of(cache: ir.DataType) -> float:
    """An 8-bit cache uses most of its codes. A power of two, so that scaling is exact."""
    return 16 if cache.itemsize == 1 else 1


def _scales(graph: Graph, cache: ir.DataType) -> dict[str, ir.Value]:
    scale = partial(np.full, 1, 1 / _spread_of(cache), np.float32)
    names = ("k_scale", "v_scale") if cache.itemsize == 1 else ()
    return {name: graph.weight(name, scale) for name in names}


def _caches(sizes: Sizes, dtype: ir.DataType, slots: int, paged: bool = False) -> dict[str, Array]:
    shape = (slots // _PAGE, _PAGE, sizes.kv_heads) if paged else (1, sizes.kv_heads, slots)
    return {
        name: normal(dtype, *shape, sizes.head_size, spread=_spread_of(dtype), seed=seed)
        for seed, name in enumerate(("past_key", "past_value"))
    }


def _rows(sizes: Sizes, dtype: ir.DataType, *counts: int) -> list[Case]:
    return [
        Case(f"{n} row{'s' * (n > 1)}", {"x": normal(dtype, 1, n, sizes.width)}) for n in counts
    ]


def _shuffled(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)


def _page_table(slots: int) -> Array:
    return _shuffled(slots // _PAGE).astype(np.int32)
