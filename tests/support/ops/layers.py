"""An attention layer: its settings, and its meaning in float64."""

import functools
import zlib
from dataclasses import dataclass, fields

import numpy as np

from tests.support.graphs import typed

HEAD_NORM_EPSILON = 1e-2  # large enough to show


@dataclass(frozen=True)
class Layer:
    dtype: str = "fp16"
    heads: int = 4
    kv_heads: int = 2
    size: int = 64
    packed: bool = False
    rotary: int = 0  # channels
    interleaved: bool = False
    table_rows: int = 4200
    scale: float = 0.0
    window: int = 0
    softcap: float = 0.0
    head_norm: bool = False
    sinks: str = ""  # "learned" or "smooth"
    bias: tuple = ()  # whether it differs by row, and by head
    cache: str = ""  # "fp8" or "int8"
    scales: str = ""  # "unit", "tensor" or "channel"
    offset: bool = False  # of the keys in an 8-bit cache; only a rewrite gives one

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        changed = (f"{field.name}={value}" for field, value in values if value != field.default)
        return f"Layer({', '.join(changed)})"

    @property
    def cache_type(self):
        return self.cache or self.dtype

    @property
    def widths(self):
        return [count * self.size for count in (self.heads, self.kv_heads, self.kv_heads)]

    @property
    def operand_widths(self):
        if self.packed:
            return {"qkv": sum(self.widths)}
        return dict(zip("qkv", self.widths, strict=True))

    def operands(self, qkv):
        arrays = [np.concatenate(qkv, -1)] if self.packed else qkv
        return dict(zip(self.operand_widths, arrays, strict=True))

    def _uniform(self, name, low, high, shape):
        return np.random.default_rng(zlib.crc32(name.encode())).uniform(low, high, shape)

    @functools.cached_property
    def tables(self):
        frequencies = 1e4 ** -(np.arange(0, self.rotary, 2) / self.rotary)
        angles = np.outer(np.arange(self.table_rows), frequencies)
        return [typed(wave(angles), self.dtype) for wave in (np.cos, np.sin)]

    @functools.cached_property
    def norm_weights(self):
        return [typed(self._uniform(name, 0.5, 1.5, self.size), self.dtype) for name in "qk"]

    @functools.cached_property
    def sink_logits(self):
        learned = self._uniform("sinks", -1, 4, self.heads)
        return typed(learned * (self.sinks == "learned"), self.dtype)

    @functools.cached_property
    def cache_scales(self):
        """For K and V; each broadcasts to [kv_heads, slots, size]."""
        if self.scales in ("", "unit"):
            return [np.ones(1, np.float32)] * 2
        shape = (self.kv_heads, 1, self.size) if self.scales == "channel" else 1
        step = 0.03 if self.cache == "int8" else 0.01
        return [typed(step * self._uniform(name, 0.5, 2, shape), "fp32") for name in "kv"]

    @functools.cached_property
    def cache_offsets(self):
        shape = self.kv_heads, 1, self.size
        return [typed(self.offset * self._uniform("offset", -1, 1, shape), "fp32"), 0]

    def stored(self, values, kind):
        """K (`kind` 0) or V (1) in the cache's units, saturated but not rounded."""
        limits = {"fp8": (-448, 448), "int8": (-128, 127)}.get(self.cache, (None, np.inf))
        return np.clip((values - self.cache_offsets[kind]) / self.cache_scales[kind], *limits)

    def split_heads(self, q, k, v, positions):
        """[B,S,width] to [B,heads,S,size], with Q and K normed and rotated."""
        q, k, v = (
            x.astype(np.float64).reshape(*x.shape[:2], -1, self.size).swapaxes(1, 2)
            for x in (q, k, v)
        )
        if self.head_norm:
            q, k = (
                x / np.sqrt((x * x).mean(-1, keepdims=True) + HEAD_NORM_EPSILON) * w.astype(float)
                for x, w in zip((q, k), self.norm_weights, strict=True)
            )
        return self._rotate(q, positions), self._rotate(k, positions), v

    def _rotate(self, x, positions):
        if not self.rotary:
            return x
        cos, sin = (table[positions].astype(np.float64)[:, None] for table in self.tables)
        channels = np.arange(self.rotary)
        first, second = channels.reshape(-1, 2).T if self.interleaved else channels.reshape(2, -1)
        rotated = x.copy()
        rotated[..., first] = x[..., first] * cos - x[..., second] * sin
        rotated[..., second] = x[..., second] * cos + x[..., first] * sin
        return rotated

    def attend(self, q, keys, values, slots, held, bias=None):
        """One row. `q` [heads,S,size] is at `slots` [S]; `held` [T] marks the real cache slots."""
        columns = np.flatnonzero(held)
        keys, values = (
            np.repeat(cache[:, columns].astype(np.float64) * scale, self.heads // self.kv_heads, 0)
            for cache, scale in zip((keys, values), self.cache_scales, strict=True)
        )
        keys = keys + np.repeat(self.cache_offsets[0], self.heads // self.kv_heads, 0)
        scores = q @ keys.swapaxes(1, 2) * (self.scale or self.size**-0.5)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if bias is not None:
            scores = scores + bias[..., columns].astype(np.float64)
        distance = slots[:, None] - columns
        scores = np.where((distance >= 0) & (distance < (self.window or np.inf)), scores, -np.inf)
        sink = self.sink_logits.astype(np.float64)[:, None, None] if self.sinks else -np.inf
        largest = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
        weights = np.exp(scores - largest)
        mixed = weights @ values / (weights.sum(-1, keepdims=True) + np.exp(sink - largest))
        return mixed.swapaxes(0, 1).reshape(len(slots), self.heads * self.size)
