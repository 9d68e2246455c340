"""The recurrent pass: a layer's state is whatever graph input its op carries to a graph output."""

from collections.abc import Callable

import onnx_ir as ir

from ...format.errors import Declined
from ...format.ops import CONTRIB
from ..editor import Editor
from .convolution import fuse_convolution
from .delta_rule import fuse_delta_rule

# Convolutions first, as the delta rule looks through what they leave.
_FUSERS: dict[str, Callable[[Editor, ir.Node], None]] = {
    "CausalConvWithState": fuse_convolution,
    "LinearAttention": fuse_delta_rule,
}
RECURRENT_OPS = {(domain, name) for domain in ("", CONTRIB) for name in _FUSERS}


def fuse_recurrent(editor: Editor) -> None:
    """Follows `fuse_attention`, whose Locate tells padding from tokens."""
    for name, fuse in _FUSERS.items():
        for node in [n for n in editor.graph if n.op_type == name and n.domain in ("", CONTRIB)]:
            try:
                fuse(editor, node)
            except Declined as refusal:
                editor.decline(node, refusal)
    editor.tidy()
