"""Removes the spellings that differ between exporters and change no value."""

from onnx_ir.passes import common

from .editor import Editor
from .graph import attribute, is_op, operand


def simplify(editor: Editor) -> None:
    """Leaves constants as initializers, and no Identity or Cast that does nothing."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editor.model)
    editor.tidy()
    for node in list(editor.graph):
        if not is_op(node, "Identity", "Cast"):
            continue
        source, result = operand(node, 0), node.outputs[0]
        if is_op(node, "Cast") and attribute(node, "to") != editor.dtype(source):
            continue
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
        elif source.producer() is not None and not source.is_graph_output():
            editor.replace(result, source)
        else:
            continue
        editor.graph.remove(node, safe=True)
