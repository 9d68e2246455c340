"""Computes rotary angles in float32, as the fused ops do, where a converter made them 16-bit.

In fp16 the angles are off by a tenth of a radian at position 300, which no model was trained for.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from ....format.graph import (
    FLOAT_TYPES,
    constant,
    is_constant,
    is_op,
    operand,
    producer,
    scalar,
    upstream,
)
from ...editor import Editor

_FLOAT = ir.DataType.FLOAT
_SHORT_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# These give the type that they take.
_WIDENED = (
    *("MatMul", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Where", "Concat"),
    *("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile", "Slice", "Gather"),
)


def widen_angles(editor: Editor) -> None:
    probes = editor.probes

    @cache
    def wide(value: ir.Value) -> ir.Value:
        node = value.producer()
        if editor.dtype(value) not in FLOAT_TYPES:
            return value
        if is_constant(value):
            return editor.initializer("constant", constant(value).astype(np.float32))
        if node is not None and is_op(node, "Cast"):
            return editor.cast(wide(operand(node, 0)), _FLOAT)
        if node is not None and is_op(node, *_WIDENED):
            return editor.copy(node, [v and wide(v) for v in node.inputs], _FLOAT)
        return editor.cast(value, _FLOAT)

    for node in [node for node in editor.graph if is_op(node, "Cos", "Sin")]:
        angles, dtype = operand(node, 0), editor.dtype(node.outputs[0])
        if dtype is None or probes.is_activation(angles) or probes.is_static(angles):
            continue
        if any(map(_is_short_vector, upstream([angles], lambda v: bool(producer(v, "Shape"))))):
            waves = editor.copy(node, [wide(angles)], _FLOAT)
            editor.substitute(node.outputs[0], editor.cast(waves, dtype))
    if wide.cache_info().currsize:
        editor.tidy()


def _is_short_vector(value: ir.Value) -> bool:
    """16-bit frequencies show that the whole model was converted. Other rounding may be meant."""
    return is_constant(value) and value.dtype in _SHORT_FLOATS and scalar(value) is None
