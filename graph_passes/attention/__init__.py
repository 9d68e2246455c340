"""The attention pass: finds every cached layer, and fuses those that it can show to be equal."""

from ..editor import Editor
from ..errors import Declined
from ..graph import is_op
from ..ops import APPEND, CONTRIB, OLDEST_ONNX_OPSET
from .concat import find_anchors, match_concat
from .emit import emit_layers
from .gqa import match_gqa
from .layer import Layer


def fuse_attention(editor: Editor) -> None:
    """Needs `simplify`. Matches every layer before it changes any: probes read the original."""
    candidates = [
        *((match_gqa, n) for n in editor.graph if is_op(n, "GroupQueryAttention", domain=CONTRIB)),
        *((match_concat, anchor) for anchor in find_anchors(editor.graph)),
    ]
    opset = editor.model.opset_imports.get("", OLDEST_ONNX_OPSET)
    layers: list[Layer] = []
    for match, node in candidates:
        try:
            if opset < OLDEST_ONNX_OPSET:
                raise Declined(
                    node, f"opset {opset} is too old; export at {OLDEST_ONNX_OPSET} or later"
                )
            layers.append(match(editor, node))
        except Declined as refusal:
            editor.decline(node, refusal)
    emit_layers(editor, layers)
    editor.tidy()
    editor.report.fused_layers = len(list(editor.nodes(APPEND)))
    editor.report.layers = editor.report.fused_layers + len(candidates) - len(layers)
