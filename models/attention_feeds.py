"""Seeded inputs for the layers of attention_layer.py."""

from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .attention_layer import Array, Feed, poisoned

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
_SPARE_PAGES = 3


def heads(
    num_heads: int = 4, kv_num_heads: int = 2, head_size: int = 16, **settings: float
) -> dict[str, Any]:
    sizes = {"num_heads": num_heads, "kv_num_heads": kv_num_heads, "head_size": head_size}
    return {**sizes, "scale": head_size**-0.5, **settings}


def encode(units: Array, dtype: Any) -> Array:
    """Rounds to nearest even; the 8-bit types saturate."""
    if dtype == np.int8:
        units = np.clip(np.rint(np.nan_to_num(units)), -128, 127)
    return (np.clip(units, -448, 448) if dtype == FP8 else units).astype(dtype)


def random_feed(
    settings: dict[str, Any],
    pasts: Sequence[int],
    tokens: int,
    capacity: int = 0,
    dtype: Any = np.float32,
    cache: Any = None,
    packed: bool = False,
    extras: Collection[str] = (),
    period: int = 2**24,
) -> dict[str, Array]:
    """A step of `tokens` after `pasts` cached ones in each row. Unused slots are poisoned.

    The cached tokens repeat after `period`, which makes a long cache quick to draw.
    """
    rng = np.random.default_rng([*pasts, tokens])
    count, kv, size = settings["num_heads"], settings["kv_num_heads"], settings["head_size"]
    batch, total, cache = len(pasts), max(pasts) + tokens, cache or dtype

    def normal(*shape: int) -> Array:
        return rng.normal(size=shape).astype(dtype)

    widths = {"query": count + 2 * kv} if packed else {"query": count, "key": kv, "value": kv}
    feed = {name: normal(batch, tokens, width * size) for name, width in widths.items()}
    for part in ("key", "value"):
        scale: Any = 1
        if cache in (FP8, np.int8):
            shape = (1, kv, 1, size) if "per_channel" in extras else (1,)
            scale = feed[f"{part[0]}_scale"] = rng.uniform(0.02, 0.05, shape).astype(np.float32)
        past = feed[f"past_{part}"] = poisoned((batch, kv, capacity or max(pasts), size), cache)
        for row, length in enumerate(pasts):
            units = rng.standard_normal((1, kv, min(length, period), size), np.float32) / scale
            past[row, :, :length] = encode(units, cache).take(np.arange(length) % period, axis=2)
    feed["seqlens_k"] = np.array(pasts, np.int32) + tokens - 1
    feed["total_sequence_length"] = np.array([total], np.int32)
    if pairs := settings.get("rotary_size", 0) // 2:
        angles = np.outer(np.arange(total + 40), 100.0 ** -(np.arange(pairs) / pairs))
        feed.update(cos_table=np.cos(angles).astype(dtype), sin_table=np.sin(angles).astype(dtype))
        feed["position_limit"] = np.array([len(angles)])
    if "norms" in extras:
        feed.update(q_norm_weight=normal(size), k_norm_weight=normal(size))
    if "sinks" in extras:
        feed["sinks"] = normal(count) * dtype(3)
    if "bias" in extras:
        feed["bias"] = normal(batch, count, tokens, total)
    return feed


def paged(feed: Feed, counts: Sequence[int], page_size: int) -> dict[str, Array]:
    """The same step, of which each row keeps `counts` tokens, over shuffled pages."""
    feed = dict(feed)
    del feed["total_sequence_length"]
    pasts = feed.pop("seqlens_k") + 1 - feed["query"].shape[1]
    for name in {"query", "key", "value"} & set(feed):
        feed[name] = np.concatenate([row[:n] for row, n in zip(feed[name], counts, strict=True)])
        feed[name] = feed[name][None]
    needed = -(-(pasts + counts) // page_size)
    ids = np.random.default_rng(0).permutation(needed.sum() + _SPARE_PAGES)
    table = np.full((len(pasts), needed.max() + 1), -1, np.int32)
    table[np.arange(table.shape[1]) < needed[:, None]] = ids[_SPARE_PAGES:]
    for name in ("past_key", "past_value"):
        dense = feed[name]
        feed[name] = poisoned((len(ids), page_size, dense.shape[1], dense.shape[3]), dense.dtype)
        for row, past in enumerate(pasts):
            slots = np.arange(past)
            feed[name][table[row, slots // page_size], slots % page_size] = dense[row, :, slots]
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    return {**feed, "pages": table, "offsets": offsets, "past_lengths": pasts}
