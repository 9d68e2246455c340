"""The ops of ORT's own that probes must run, which the onnx package has no kernels for."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...format.graph import Array, attribute
from ...format.ops import CONTRIB


def is_ort_op(node: ir.Node) -> bool:
    return node.domain == CONTRIB or node.op_type == "SimplifiedLayerNormalization"


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Turns as many pairs of x's first channels as `cos` has columns."""
    half = cos.shape[-1]
    a, b = (
        (np.s_[: 2 * half : 2], np.s_[1 : 2 * half : 2])
        if interleaved
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    rotated = x.copy()
    rotated[..., a] = x[..., a] * cos - x[..., b] * sin
    rotated[..., b] = x[..., b] * cos + x[..., a] * sin
    return rotated


def _rotary_embedding(node: ir.Node, x: Array, ids: Array, cos: Array, sin: Array) -> list[Array]:
    span, heads = attribute(node, "rotary_embedding_dim", 0), attribute(node, "num_heads", 0)
    if attribute(node, "is_packed_batching", 0) or attribute(node, "scale", 1.0) != 1:
        raise NotImplementedError
    if x.ndim == 4:
        rows = x.transpose(0, 2, 1, 3)
    else:
        rows = x.reshape(*x.shape[:2], -1, x.shape[2] // heads if heads else 2 * cos.shape[1])
    if ids.size == 1:  # the first token's position
        ids = ids.item() + np.arange(rows.shape[1])[None]
    half = (span or rows.shape[-1]) // 2
    if cos.shape[1] != half or ids.min() < 0:
        raise NotImplementedError
    cos, sin = (table[ids][:, :, None].astype(np.float32) for table in (cos, sin))
    y = rotate(rows.astype(np.float32), cos, sin, bool(attribute(node, "interleaved", 0)))
    return [(y.transpose(0, 2, 1, 3) if x.ndim == 4 else y.reshape(x.shape)).astype(x.dtype)]


def _rms_norm(node: ir.Node, x: Array, weight: Array) -> list[Array]:
    axes = tuple(range(attribute(node, "axis", -1) % x.ndim, x.ndim))
    wide = x.astype(np.float32)
    mean = np.mean(wide * wide, axes, keepdims=True) + np.float32(attribute(node, "epsilon", 1e-5))
    y = (wide / np.sqrt(mean) * weight.astype(np.float32)).astype(weight.dtype)
    return [y, *[mean**-0.5] * (len(node.outputs) - 1)]


KERNELS: dict[str, Callable[..., list[Array]]] = {
    "RotaryEmbedding": _rotary_embedding,
    "SimplifiedLayerNormalization": _rms_norm,
}
