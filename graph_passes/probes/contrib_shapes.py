"""The types and shapes that ORT's own ops give, which the onnx package has no schemas for.

An op that is not here gets what the graph declares for its outputs.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ...format.graph import attribute, optional

Shape = tuple[int, ...] | None
Type = tuple[ir.DataType | None, Shape]
Rule = Callable[[ir.Node, Sequence[Type]], dict[int, Type]]

_OMITTED: Type = (None, None)


def output_types(node: ir.Node, inputs: Sequence[Type]) -> dict[int, Type]:
    """The outputs whose types are known, by index."""
    rule = _RULES.get(node.op_type)
    return rule(node, [*inputs, *[_OMITTED] * 8]) if rule else {}


def _rows_of(rows: Type, width: int | None) -> Type:
    dtype, shape = rows
    return dtype, (*shape[:-1], width) if shape and width is not None else None


def _product(a: Shape, b: Shape) -> Shape:
    if not a or not b or min(len(a), len(b)) < 2:
        return None
    return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])


def _flipped_product(node: ir.Node, a: Shape, b: Shape) -> Shape:
    """With the Transposes that Gemm and FusedMatMul have as attributes."""
    shapes = []
    for shape, side in ((a, "A"), (b, "B")):
        if shape and len(shape) > 1 and attribute(node, f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if shape and len(shape) > 1 and attribute(node, f"trans{side}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        shapes.append(shape)
    return _product(*shapes)


def _same(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    return {0: x[0]}


def _float_product(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    return {0: (x[0][0], _flipped_product(node, x[0][1], x[1][1]))}


def _packed_product(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    return {0: _rows_of(x[0], attribute(node, "N"))}


def _scaled_product(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    """The weight has a row for each output feature."""
    return {0: _rows_of(x[0], x[1][1][0] if x[1][1] else None)}


def _quantised_gemm(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    return {0: (x[8][0] or ir.DataType.FLOAT, _flipped_product(node, x[0][1], x[3][1]))}


def _quantised_pair(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    a, b = x[0][1], x[3][1]
    return {0: (x[0][0], None if a is None or b is None else np.broadcast_shapes(a, b))}


def _three_projections(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    q, kv = (_rows_of(x[0], attribute(node, name)) for name in ("Nq", "Nkv"))
    return {0: q, 1: kv, 2: kv, 3: x[0]}


def _gated_half(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    is_packed = node.op_type != "SwiGLU" or optional(node, 1) is None
    return {0: _rows_of(x[0], x[0][1][-1] // 2) if is_packed and x[0][1] else x[0]}


def _grouped_attention(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    if not (shape := x[0][1]) or optional(node, 1) is not None:
        return {0: x[0]}
    heads, kv_heads = attribute(node, "num_heads", 1), attribute(node, "kv_num_heads", 1)
    return {0: _rows_of(x[0], shape[-1] * heads // max(heads + 2 * kv_heads, 1))}


def _quantised_rows(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    (dtype, table), (_, ids), (scale_type, _) = x[:3]
    if not table or ids is None or attribute(node, "gather_axis", 0):
        return {0: (scale_type, None)}
    packed = 8 // attribute(node, "bits", 4) if dtype == ir.DataType.UINT8 else 1
    return {0: (scale_type, (*ids, *table[1:-1], table[-1] * packed))}


def _packed_rows(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    dtype, ids = ir.DataType(attribute(node, "output_dtype", ir.DataType.FLOAT)), x[1][1]
    return {0: (dtype, None if ids is None else (*ids, attribute(node, "K")))}


def _normed_embedding(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    (_, ids), (dtype, table) = x[0], x[2]
    rows = dtype, (*ids, table[-1]) if ids and table else None
    return {0: rows, 2: rows}


def _linear_attention(node: ir.Node, x: Sequence[Type]) -> dict[int, Type]:
    queries, states = attribute(node, "q_num_heads", 1), attribute(node, "kv_num_heads", 1)
    width = x[2][1][-1] * max(queries // states, 1) if x[2][1] else None
    return {0: _rows_of(x[0], width), 1: x[3]}


_KINDS: dict[tuple[str, ...], Rule] = {
    (
        *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "ScaledSiLU", "BiasAdd", "GatedAdd"),
        *("SimplifiedLayerNormalization", "GatedRMSNorm", "BranchwiseRMSNorm", "BiasSoftmax"),
        *("MoE", "QMoE", "MoEPacked", "RotaryEmbedding", "MRotaryEmbedding"),
        *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
    ): _same,
    ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"): lambda _, x: {0: x[0], 3: x[0]},
    (
        *("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "FusedGemm", "GemmFastGelu"),
        "DynamicQuantizeMatMul",
    ): _float_product,
    ("MatMulNBits", "MatMulNBitsQLoRA", "MatMulPacked"): _packed_product,
    ("MatMulBnb4",): lambda node, x: {
        0: _rows_of(x[0], attribute(node, "N" if attribute(node, "transB", 1) else "K"))
    },
    ("MatMulNBitsMlp",): lambda node, x: _packed_product(node, x) | {1: x[0]},
    ("MatMulNBitsQkv",): _three_projections,
    ("MatMulBlockQuantizedFp8Weight", "MatMulBlockQuantizedFp4Weight"): _scaled_product,
    ("MatMulIntegerToFloat",): lambda _, x: {0: (x[2][0], _product(x[0][1], x[1][1]))},
    ("MatMulInteger16",): lambda _, x: {0: (ir.DataType.INT32, _product(x[0][1], x[1][1]))},
    ("QGemm",): _quantised_gemm,
    ("QLinearAdd", "QLinearMul"): _quantised_pair,
    ("QuantizeLinear",): lambda _, x: {0: (x[2][0] or ir.DataType.UINT8, x[0][1])},
    ("DequantizeLinear",): lambda _, x: {0: (x[1][0], x[0][1])},
    ("SwiGLU", "BiasSplitGelu"): _gated_half,
    ("MultiHeadAttention",): lambda _, x: {0: x[0]} if len(x[0][1] or ()) == 3 else {},
    ("GroupQueryAttention", "PagedAttention", "SparseAttention"): _grouped_attention,
    ("GatherBlockQuantized",): _quantised_rows,
    ("CausalConvWithState",): lambda _, x: {0: x[0], 1: x[3]},
    ("LinearAttention",): _linear_attention,
    ("LinearAttentionGate",): lambda _, x: {0: x[0], 1: x[3]},
    ("GatherPacked",): _packed_rows,
    ("EmbedLayerNormalization",): _normed_embedding,
}
_RULES = {name: rule for names, rule in _KINDS.items() for name in names}
