"""The attention pass: finds every cached layer, and fuses those that it can show to be equal."""

from ...format.errors import Declined
from ...format.graph import is_op
from ...format.ops import CONTRIB, OLDEST_ONNX_OPSET
from ..editor import Editor
from .anchors import Anchor, find_anchors
from .details import declined_detail, earlier_details, fused_detail
from .emit.layers import emit_layers
from .forms.cached import match_cached
from .forms.core import attention_core, multi_head_core
from .forms.gqa import match_gqa, match_paged
from .forms.softmax import softmax_core
from .forms.spelled_softmax import gather_softmaxes
from .head_sizes import stated_head_sizes
from .layer import Layer
from .positions.learned import find_learned_positions
from .widening import widen_angles


def fuse_attention(editor: Editor, is_branch: bool = False) -> None:
    """Needs `simplify`. Matches every layer before it changes any: probes read the original."""
    gather_softmaxes(editor)
    editor.probes.notice_inputs()
    with stated_head_sizes(editor):
        _fuse_layers(editor, is_branch)


def _fuse_layers(editor: Editor, is_branch: bool) -> None:
    if anchors := find_anchors(editor.graph):
        widen_angles(editor)
    report = editor.report
    report.details += earlier_details(editor)
    layers: list[Layer] = []
    for anchor in anchors:
        try:
            layer = _match(editor, anchor)
            if is_branch and layer.lengths.evicted:
                raise Declined(None, "it would keep every token, and the other branch may evict")
            layers.append(layer)
            report.details.append(fused_detail(anchor.node, layer))
        except Declined as refusal:
            editor.decline(anchor.node, refusal)
            report.details.append(declined_detail(anchor, refusal))
    emit_layers(editor, layers, find_learned_positions(editor) if layers else [])
    editor.tidy()
    report.layers = len(report.details)
    report.fused_layers = sum(detail.fused for detail in report.details)


def _match(editor: Editor, anchor: Anchor) -> Layer:
    node = anchor.node
    if is_op(anchor.update, "ScatterND", "ScatterElements"):
        raise Declined(
            anchor.update, "it may write any slots; only TensorScatter is known to append"
        )
    opset = editor.model.opset_imports.get("", OLDEST_ONNX_OPSET)
    if opset < OLDEST_ONNX_OPSET:
        raise Declined(node, f"opset {opset} is too old; export at {OLDEST_ONNX_OPSET} or later")
    if is_op(node, "GroupQueryAttention", domain=CONTRIB):
        return match_gqa(editor, node)
    if is_op(node, "PagedAttention", domain=CONTRIB):
        return match_paged(editor, node)
    if is_op(node, "MultiHeadAttention", domain=CONTRIB):
        return match_cached(editor, node, multi_head_core(editor, node))
    if is_op(node, "Attention"):
        return match_cached(editor, node, attention_core(editor, node))
    if is_op(node, "Softmax"):
        return match_cached(editor, node, softmax_core(editor.probes, node))
    if node.domain:
        raise Declined(node, "this op is not supported")
    raise Declined(node, "this cache reaches no Softmax or attention op")
