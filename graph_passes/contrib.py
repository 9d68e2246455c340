"""What the probes need to know of ORT's own ops, which the onnx package has no schemas for."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .graph import Array, attribute, optional
from .ops import CONTRIB

Type = tuple[ir.DataType | None, tuple[int, ...] | None]

_KEEP_SHAPE = (
    "BiasGelu",
    "FastGelu",
    "Gelu",
    "MoE",
    "QMoE",
    "QuickGelu",
    "RotaryEmbedding",
    "SimplifiedLayerNormalization",
)
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def is_ort_op(node: ir.Node) -> bool:
    return node.domain == CONTRIB or node.op_type == "SimplifiedLayerNormalization"


def output_types(node: ir.Node, inputs: Sequence[Type]) -> dict[int, Type]:
    """The outputs whose types are known, by index. `inputs` leaves out the omitted ones."""
    dtype, shape = first = inputs[0]
    if node.op_type in _KEEP_SHAPE:
        return {0: first}
    if node.op_type in _SKIP_NORMS:
        return {0: first, 3: first}
    if node.op_type == "MatMulNBits":
        return {0: (dtype, shape and (*shape[:-1], attribute(node, "N")))}
    if node.op_type == "FusedMatMul" and shape and len(weight := inputs[1][1] or ()) == 2:
        is_plain = not any(attribute(node, name) for name in ("transA", "transBatchA"))
        width = weight[0 if attribute(node, "transB") else 1]
        return {0: (dtype, (*shape[:-1], width) if is_plain else None)}
    if node.op_type == "MultiHeadAttention" and shape and len(shape) == 3:
        return {0: first}
    if node.op_type in ("GroupQueryAttention", "PagedAttention"):
        if shape and optional(node, 1) is None:
            heads, kv_heads = attribute(node, "num_heads", 1), attribute(node, "kv_num_heads", 1)
            shape = (*shape[:-1], shape[-1] * heads // max(heads + 2 * kv_heads, 1))
        return {0: (dtype, shape)}
    if node.op_type == "GatherBlockQuantized":
        (_, ids), (scale_type, _) = inputs[1:3]
        if not shape or ids is None or attribute(node, "gather_axis", 0):
            return {0: (scale_type, None)}
        packed = 8 // attribute(node, "bits", 4) if dtype == ir.DataType.UINT8 else 1
        return {0: (scale_type, (*ids, *shape[1:-1], shape[-1] * packed))}
    return {}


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
