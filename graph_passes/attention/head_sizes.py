"""onnxruntime-genai declares its caches' head size as a symbol, which probes cannot take."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from ...format.graph import attribute, is_op, operand, optional
from ..editor import Editor
from ..probes.made_up_steps import PAST_INPUTS
from ..probes.probe import Probes


@contextmanager
def stated_head_sizes(editor: Editor) -> Iterator[None]:
    """Meanwhile each such past declares the size that its layer's new tokens have."""
    declared = {}
    for past in editor.probes.interface.pasts:
        if past.shape and not isinstance(past.shape[3], int) and (size := _size(editor, past)):
            declared[past], past.shape = past.shape, ir.Shape([*past.shape[:3], size])
    if declared:
        editor.probes = Probes(editor.model)
    yield
    for past, shape in declared.items():
        past.shape = shape


def _size(editor: Editor, past: ir.Value) -> int | None:
    node, index = next(
        use for use in past.uses() if use.idx in PAST_INPUTS.get(use.node.op_type, ())
    )
    if is_op(node, "Concat", "TensorScatter"):
        return editor.probes.width(operand(node, 1 - index))
    if not node.domain:
        return None
    heads = attribute(node, "num_heads", 0)
    heads += 0 if optional(node, 1) else 2 * attribute(node, "kv_num_heads", heads)
    width = editor.probes.width(operand(node, 0))
    return width // heads if width and heads > 0 else None
