"""Has the operands that a caller gives checked before any layer stores its tokens."""

from collections.abc import Mapping

import onnx_ir as ir

from ....format.graph import is_constant, upstream
from ....format.nodes import by_name
from ....format.ops import CHECK_OPERANDS
from ...editor import Editor
from ..layer import Layer


def is_given(editor: Editor, value: ir.Value | None) -> bool:
    """Whether it comes from inputs other than the caches, and so is there before any store."""
    inputs = {source for source in upstream(filter(None, [value])) if source.is_graph_input()}
    return bool(inputs) and inputs.isdisjoint(editor.probes.interface.pasts)


def emit_checks(
    editor: Editor,
    tokens: ir.Value,
    biases: Mapping[Layer, ir.Value | None],
    located_bias: ir.Value | None,
) -> ir.Value:
    """What stands for `tokens` once the operands of all these layers have passed."""
    checks = dict.fromkeys(
        (
            _unsure_operands(editor, layer, bias),
            layer.num_heads,
            layer.kv_num_heads,
            layer.head_size,
        )
        for layer, bias in biases.items()
    )
    for (bias, *vectors), *sizes in checks:
        if bias or any(vectors):
            (tokens,) = editor.fused(
                CHECK_OPERANDS,
                by_name(CHECK_OPERANDS, tokens, bias, bias and located_bias, *vectors),
                [ir.DataType.FLOAT],
                **dict(zip(CHECK_OPERANDS.attributes, sizes, strict=True)),
            )
    return tokens


def _unsure_operands(
    editor: Editor, layer: Layer, bias: ir.Value | None
) -> tuple[ir.Value | None, ...]:
    def unsure(value: object, *sizes: int) -> ir.Value | None:
        if not isinstance(value, ir.Value):
            return None
        if is_constant(value) and value.const_value is not None:
            return None if value.const_value.size in sizes else value
        return value if is_given(editor, value) else None

    return (
        bias,
        unsure(layer.sinks, layer.num_heads),
        *(unsure(norm and norm.weight, layer.head_size) for norm in layer.norms),
        *(unsure(scale, 1, layer.kv_num_heads * layer.head_size) for scale in layer.cache_scales),
    )
