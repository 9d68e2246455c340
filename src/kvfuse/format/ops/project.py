"""The ops that read weights. Their bodies compute in float32, which every ORT CPU build has."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from ..codes import INT
from .definition import CONTRIB, Kernels, Op, arange, cast, reduce, to_float
from .limits import MOST_PROJECT_OUTPUTS
from .signature import FLOATS, INT64, like, optional, repeated
from .weight_bodies import WEIGHT, WEIGHT_ATTRIBUTES, Layout, dequantised, product

_OPSET_WITH_LAYER_NORM = 17


def normalise(
    op: OpBuilder, x: ir.Value, weight: ir.Value, bias: ir.Value | None, norm: str, epsilon: float
) -> Any:
    gain, shift = to_float(op, weight), bias and to_float(op, bias)
    if norm == "layer" and (op.version or 0) >= _OPSET_WITH_LAYER_NORM:
        return op.LayerNormalization(x, gain, shift, axis=-1, epsilon=epsilon)
    # ORT turns exactly these spellings into its one-pass kernels.
    if norm == "layer":
        x = op.Sub(x, reduce(op, "ReduceMean", x, -1))
    mean_square = reduce(op, "ReduceMean", op.Pow(x, op.Constant(value_float=2.0)), -1)
    y = op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), gain)
    return y if shift is None else op.Add(y, shift)


def _norm(
    op: OpBuilder,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    *,
    norm: str,
    epsilon: float,
) -> Any:
    """x / sqrt(mean(x²) + epsilon) * weight + bias, over the last axis.

    `norm` is "rms", or "layer" to subtract the mean from x first.
    """
    return cast(op, normalise(op, to_float(op, x), weight, bias, norm, epsilon), x.dtype)


def _project(
    op: OpBuilder,
    x: ir.Value,
    weight: ir.Value,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
    bias: ir.Value | None,
    norm_weight: ir.Value | None,
    norm_bias: ir.Value | None,
    *,
    in_features: int,
    out_features: int,
    bits: int,
    block_size: int,
    format: str,
    accuracy_level: int,
    norm: str,
    epsilon: float,
    widths: Sequence[int],
) -> Any:
    """Norm(x) · weightᵀ + bias, the norm and the bias optional.

    The result is split along its last axis into one to three outputs of these `widths`.

    Without `scales`, `weight` is [out_features, in_features]. With them it is uint8
    [out_features, blocks, block_size * bits / 8], low nibble first, `scales` is
    [out_features, blocks], and `format` says what a code stands for:

    - "int", also if the attribute is absent: (code - zero point) * scale, as in MatMulNBits.
      `zero_points` are packed codes, or float32 numbers in the shape of `scales`.
    - "fp8": an e4m3fn number times its scale. `bits` is 8.
    - "mxfp4": an e2m1 number times 2^(scale - 127), with uint8 `scales`. `bits` is 4 and
      `block_size` 32.
    """
    y = to_float(op, x)
    if norm_weight is not None:
        y = normalise(op, y, norm_weight, norm_bias, norm, epsilon)
    layout = Layout(in_features, bits, block_size, format)
    y = product(op, y, weight, scales, zero_points, layout, out_features, accuracy_level)
    if bias is not None:
        y = op.Add(y, to_float(op, bias))
    parts = op.Split(y, list(widths), axis=-1, _outputs=len(widths)) if len(widths) > 1 else [y]
    return [cast(op, part, x.dtype) for part in parts]


def _embed(
    op: OpBuilder,
    ids: ir.Value,
    weight: ir.Value,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
    *,
    in_features: int,
    out_features: int,
    bits: int,
    block_size: int,
    format: str,
    offset: int,
    to: int,
) -> Any:
    """Rows `ids + offset` of a weight in Project's format, as type `to`: a tied head shares it."""
    if offset:
        ids = op.Add(ids, op.Constant(value_int=offset))
    if scales is None:
        return cast(op, op.Gather(weight, ids), ir.DataType(to))
    if format != INT:
        parts = op.Gather(weight, ids), op.Gather(scales, ids)
        layout = Layout(in_features, bits, block_size, format)
        return op.Cast(dequantised(op, *parts, None, layout), to=to)
    rows = op.GatherBlockQuantized(
        op.Reshape(weight, [out_features, -1]),
        op.Gather(arange(op, op.Constant(value_int=out_features)), ids),  # only Gather checks them
        to_float(op, scales),
        zero_points,
        bits=bits,
        block_size=block_size,
        gather_axis=0,
        quantize_axis=1,
        _domain=CONTRIB,
        _version=1,
    )
    return op.Cast(op.Slice(rows, [0], [in_features], [-1]), to=to)


NORM = Op(
    "Norm",
    inputs={"x": FLOATS, "weight": FLOATS, "bias": optional(FLOATS)},
    outputs={"y": like("x")},
    attributes={"norm": "rms", "epsilon": 0.0},
    body=_norm,
    kernels=Kernels.CPU | Kernels.FOLDING_GPU,
)
PROJECT = Op(
    "Project",
    inputs={
        "x": FLOATS,
        **WEIGHT,
        "bias": optional(FLOATS),
        "norm_weight": optional(FLOATS),
        "norm_bias": optional(FLOATS),
    },
    outputs={"y": repeated(like("x"), MOST_PROJECT_OUTPUTS)},
    attributes={
        **WEIGHT_ATTRIBUTES,
        "accuracy_level": 0,
        "norm": "",
        "epsilon": 0.0,
        "widths": (),
    },
    body=_project,
    kernels=Kernels.CPU | Kernels.FOLDING_GPU,
)
EMBED = Op(
    "Embed",
    inputs={"ids": INT64, **WEIGHT},
    outputs={"y": FLOATS},
    attributes={**WEIGHT_ATTRIBUTES, "offset": 0, "to": int(ir.DataType.FLOAT)},
    body=_embed,
    kernels=Kernels.CPU | Kernels.FOLDING_GPU,
)
