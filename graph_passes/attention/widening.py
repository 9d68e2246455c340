"""Computes in float32 what grows with the position, where a converter made it 16-bit.

In fp16, rotary angles are off by a tenth of a radian at position 300, and an ALiBi bias by 1 at
position 5000. No model was trained for that.
"""

import numpy as np
import onnx_ir as ir

from ...format.graph import (
    FLOAT_TYPES,
    constant,
    is_constant,
    is_op,
    operand,
    producer,
    scalar,
    upstream,
)
from ..editor import Editor

_FLOAT = ir.DataType.FLOAT
_SHORT_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# These give the type that they take.
_WIDENED = (
    *("MatMul", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Where", "Concat"),
    *("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile", "Slice", "Gather"),
)


def widen_angles(editor: Editor) -> None:
    probes, has_changed = editor.probes, False
    for node in [node for node in editor.graph if is_op(node, "Cos", "Sin")]:
        angles, dtype = operand(node, 0), editor.dtype(node.outputs[0])
        if dtype is None or probes.is_activation(angles) or probes.is_static(angles):
            continue
        if _is_converted(angles):
            waves = editor.copy(node, [_wide(editor, angles)], _FLOAT)
            editor.substitute(node.outputs[0], editor.cast(waves, dtype))
            has_changed = True
    if has_changed:
        editor.tidy()


def widened_bias(editor: Editor, bias: ir.Value) -> ir.Value:
    """In float32."""
    is_rounded = not editor.probes.is_activation(bias) and _is_converted(bias)
    return editor.cast(_wide(editor, bias) if is_rounded else bias, _FLOAT)


def _is_converted(value: ir.Value) -> bool:
    """16-bit frequencies or slopes show that the whole model was. Other rounding may be meant."""
    sources = upstream([value], lambda v: producer(v, "Shape") is not None)
    return any(is_constant(v) and v.dtype in _SHORT_FLOATS and scalar(v) is None for v in sources)


def _wide(editor: Editor, value: ir.Value) -> ir.Value:
    def make() -> ir.Value:
        node = value.producer()
        if is_constant(value):
            return editor.initializer("constant", constant(value).astype(np.float32))
        if node is not None and is_op(node, "Cast"):
            return editor.cast(_wide(editor, operand(node, 0)), _FLOAT)
        if node is not None and is_op(node, *_WIDENED):
            return editor.copy(node, [v and _wide(editor, v) for v in node.inputs], _FLOAT)
        return editor.cast(value, _FLOAT)

    is_float = editor.dtype(value) in FLOAT_TYPES
    return editor.probes.once(("in float32", value), make) if is_float else value
