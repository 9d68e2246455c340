"""The ops that read weights. Their bodies compute in float32, which every ORT CPU build has."""

from typing import Any

import onnx_ir as ir
from onnxscript import OpBuilder

from .definition import CONTRIB, Op, cast, reduce, to_float

# A weight is [out_features, in_features], or MatMulNBits' blocks when `bits` is not 0.
_WEIGHT_ATTRIBUTES = {"in_features": 0, "out_features": 0, "bits": 0, "block_size": 0}


def _normalise(op: OpBuilder, x: ir.Value, weight: ir.Value, epsilon: float) -> Any:
    # ORT turns exactly this spelling into its one-pass kernel.
    mean_square = reduce(op, "ReduceMean", op.Pow(x, op.Constant(value_float=2.0)), -1)
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, epsilon))), to_float(op, weight))


def _rms_norm(op: OpBuilder, x: ir.Value, weight: ir.Value, *, epsilon: float) -> Any:
    """x / sqrt(mean(x²) + epsilon) * weight, over the last axis."""
    return cast(op, _normalise(op, to_float(op, x), weight, epsilon), x.dtype)


def _project(
    op: OpBuilder,
    x: ir.Value,
    weight: ir.Value,
    scales: ir.Value | None,
    zero_points: ir.Value | None,
    bias: ir.Value | None,
    norm_weight: ir.Value | None,
    residual: ir.Value | None,
    *,
    in_features: int,
    out_features: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
    epsilon: float,
    gate: str,
) -> Any:
    """residual + gate(RmsNorm(x) · weightᵀ + bias), each part but the product optional.

    With `gate="silu"` the result is half as wide: silu(first half) * second half.
    """
    y = to_float(op, x)
    if norm_weight is not None:
        y = _normalise(op, y, norm_weight, epsilon)
    if scales is None:
        y = op.MatMul(y, op.Transpose(to_float(op, weight), perm=[1, 0]))
    else:
        y = op.MatMulNBits(
            y,
            weight,
            to_float(op, scales),
            zero_points,
            K=in_features,
            N=out_features,
            bits=bits,
            block_size=block_size,
            accuracy_level=accuracy_level,
            _domain=CONTRIB,
            _version=1,
        )
    if bias is not None:
        y = op.Add(y, to_float(op, bias))
    if gate:
        gates, ups = op.Split(y, [out_features // 2] * 2, axis=-1, _outputs=2)
        y = op.Mul(op.Mul(gates, op.Sigmoid(gates)), ups)
    if residual is not None:
        y = op.Add(y, to_float(op, residual))
    return cast(op, y, x.dtype)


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
    to: int,
) -> Any:
    """The rows `ids` of a weight in Project's format, as type `to`: a tied head shares it."""
    if scales is None:
        return cast(op, op.Gather(weight, ids), ir.DataType(to))
    rows = op.GatherBlockQuantized(
        op.Reshape(weight, [out_features, -1]),
        ids,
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


RMS_NORM = Op("RmsNorm", ("x", "weight"), ("y",), {"epsilon": 0.0}, _rms_norm)
PROJECT = Op(
    "Project",
    inputs=("x", "weight", "scales", "zero_points", "bias", "norm_weight", "residual"),
    outputs=("y",),
    attributes={**_WEIGHT_ATTRIBUTES, "accuracy_level": 0, "epsilon": 0.0, "gate": ""},
    body=_project,
)
EMBED = Op(
    "Embed",
    inputs=("ids", "weight", "scales", "zero_points"),
    outputs=("y",),
    attributes={**_WEIGHT_ATTRIBUTES, "to": int(ir.DataType.FLOAT)},
    body=_embed,
)
