"""ORT saves a Softmax that it has no kernel for, as in fp16, as the op's function body."""

import onnx_ir as ir

from ....format.graph import FLOAT_TYPES, attribute, is_op, operand, optional, producer, scalar
from ...editor import Editor


def gather_softmaxes(editor: Editor) -> None:
    """exp(x - max(x)) / sum(exp(x - max(x))) becomes Softmax(x) again."""
    divisions = [n for n in editor.graph if is_op(n, "Div") and producer(n.inputs[0], "Exp")]
    for node in divisions:
        weights = operand(node, 0)
        power = weights.producer()
        shift = power and producer(operand(power, 0), "Sub")
        if shift is None:
            continue
        scores = operand(shift, 0)
        axis = _axis(operand(shift, 1), "ReduceMax", scores)
        if axis is not None and axis == _axis(operand(node, 1), "ReduceSum", weights):
            softmax = editor.standard("Softmax", editor.dtype(scores), scores, axis=axis)
            editor.replace(node.outputs[0], softmax)
            _test_for_nan_directly(softmax)
    if divisions:
        editor.tidy()


def _test_for_nan_directly(weights: ir.Value) -> None:
    """ORT casts them back to fp16 for the IsNaN of the guard that follows."""
    for cast in weights.consumers():
        if is_op(cast, "Cast") and attribute(cast, "to") in FLOAT_TYPES:
            for test in (node for node in cast.outputs[0].consumers() if is_op(node, "IsNaN")):
                test.replace_input_with(0, weights)


def _axis(value: ir.Value, op_type: str, source: ir.Value) -> int | None:
    """The one axis along which `value` reduces `source`."""
    node = producer(value, op_type)
    if node is None or node.inputs[0] is not source or not attribute(node, "keepdims", 1):
        return None
    axis, *others = attribute(node, "axes") or [scalar(optional(node, 1))]
    return None if axis is None or others else int(axis)
