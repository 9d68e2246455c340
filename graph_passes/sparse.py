"""Finds the sparse ops in a graph: TopK on long rows, and the logits of DeepSeek's indexer."""

import numpy as np
import onnx_ir as ir

from ..format.errors import Declined
from ..format.graph import (
    attribute,
    both_orders,
    is_op,
    only_reader,
    operand,
    optional,
    producer,
    scalar,
)
from ..format.ops import INDEXER_LOGITS, OLDEST_ONNX_OPSET, SELECT_TOP
from ..format.ops.limits import LARGEST_GPU_K, LARGEST_HEAD_SIZE, MOST_AXES, MOST_HEADS
from .editor import Editor

_FLOAT, _LONG = ir.DataType.FLOAT, ir.DataType.INT64

# Below these, ORT's own kernels can be faster.
_NARROWEST_ROW = 1024
_FEWEST_OF_ANY_ROW = 16  # a symbolic width may turn out narrow
_HEADS_A_VECTOR, _FEWEST_CHANNELS = 16, 4096


def fuse_sparse(editor: Editor) -> int:
    """Returns the number of kvfuse nodes that it made."""
    if editor.model.opset_imports.get("", 0) < OLDEST_ONNX_OPSET:
        return 0
    made = 0
    for node in list(editor.graph):
        try:
            made += is_op(node, "TopK") and _fuse_top_k(editor, node)
            made += is_op(node, "Relu") and _fuse_indexer(editor, node)
        except Declined as refusal:
            editor.decline(node, refusal)
    if made:
        editor.tidy()
    return made


def _fuse_top_k(editor: Editor, node: ir.Node) -> bool:
    scores, count = operand(node, 0), operand(node, 1)
    shape, dtype = scores.shape or editor.probes.short[0][scores].shape, editor.dtype(scores)
    if not shape or attribute(node, "axis", -1) not in (-1, len(shape) - 1):
        return False
    width = shape[-1] if scores.shape else editor.probes.width(scores)
    if isinstance(width, int) and width < _NARROWEST_ROW:
        return False
    k = scalar(count) or _cap(count)
    if k is None or k < 1:
        raise Declined(node, "its k is not a positive constant, nor capped by one")
    if k > LARGEST_GPU_K:  # and a cap's worth of results is made for every row
        raise Declined(node, f"its k may be above {LARGEST_GPU_K}")
    if not isinstance(width, int) and k < _FEWEST_OF_ANY_ROW:
        raise Declined(node, f"ORT selects {k:.0f} faster if the rows turn out narrow")
    if not attribute(node, "largest", 1):
        raise Declined(node, "it selects the smallest")
    if not attribute(node, "sorted", 1):
        raise Declined(node, "with sorted=0, its readers see an order that is ORT's own")
    if len(shape) > MOST_AXES or dtype not in (_FLOAT, ir.DataType.FLOAT16):
        raise Declined(node, f"it is not float32 or float16 with up to {MOST_AXES} axes")

    ends = None if scalar(count) else _ends(editor, scores, count)
    results = editor.fused(SELECT_TOP, {"scores": scores, "ends": ends}, [dtype, _LONG], k=int(k))
    for old, new in zip(node.outputs, results, strict=True):
        editor.replace(old, new if ends is None else _slice(editor, new, _ints(editor, 0), count))
    return True


def _cap(count: ir.Value) -> float | None:
    """The constant in `min(constant, anything)`."""
    while move := producer(count, "Reshape", "Unsqueeze"):
        count = operand(move, 0)
    lesser = producer(count, "Min")
    return next(filter(None, map(scalar, lesser.inputs)), None) if lesser else None


def _ends(editor: Editor, scores: ir.Value, count: ir.Value) -> ir.Value:
    """The rows' width; or a `count` above it or below 0, which stays an error."""
    shape, last = editor.standard("Shape", _LONG, scores), _ints(editor, -1)
    end = editor.standard("Max", _LONG, editor.standard("Gather", _LONG, shape, last), count)
    is_negative = editor.standard("Less", ir.DataType.BOOL, count, _ints(editor, 0))
    end = editor.standard("Where", _LONG, is_negative, last, end)
    rows = _slice(editor, shape, _ints(editor, 0), last)
    return editor.cast(editor.standard("Expand", _LONG, end, rows), ir.DataType.INT32)


def _fuse_indexer(editor: Editor, relu: ir.Node) -> bool:
    """weights [B,S,1,H] @ Relu(scale * query [B,S,H,D] @ keys [B,1,D,T])."""
    total, scale, dots = only_reader(relu.outputs[0]), 1.0, operand(relu, 0)
    if scaling := producer(dots, "Mul"):
        for factor, other in both_orders(scaling):
            if (number := scalar(factor)) is not None:
                scale, dots = number, other
    product = producer(dots, "MatMul")
    if not (total and is_op(total, "MatMul") and total.inputs[1] is relu.outputs[0] and product):
        return False
    weights, query, keys = operand(total, 0), operand(product, 0), _keys(operand(product, 1))
    if not (keys and keys.shape and query.shape and weights.shape and total.outputs[0].shape):
        return False
    if len(query.shape) != 4 or len(total.outputs[0].shape) != 4 or query.dtype != _FLOAT:
        return False
    batch, tokens, heads, size = query.shape
    if query.shape.has_unknown_dim() or weights.shape != ir.Shape([batch, tokens, 1, heads]):
        return False
    if keys.shape[0] != batch or not (isinstance(heads, int) and isinstance(size, int)):
        return False
    if size > LARGEST_HEAD_SIZE or heads > MOST_HEADS:
        raise Declined(relu, f"an indexer may have up to {MOST_HEADS} heads of {LARGEST_HEAD_SIZE}")
    if heads % _HEADS_A_VECTOR or heads * size < _FEWEST_CHANNELS:
        raise Declined(relu, f"ORT can be faster on an indexer with {heads} heads of {size}")

    inputs = {
        "query": editor.standard("Reshape", _FLOAT, query, _ints(editor, 0, 0, heads * size)),
        "weights": editor.standard("Squeeze", _FLOAT, weights, _ints(editor, 2)),
        "keys": editor.standard("Unsqueeze", _FLOAT, keys, _ints(editor, 1)),
        "key_scale": editor.initializer("key_scale", np.array([scale], np.float32)),
    }
    (logits,) = editor.fused(INDEXER_LOGITS, inputs, [_FLOAT], num_heads=heads, head_size=size)
    editor.replace(total.outputs[0], editor.standard("Unsqueeze", _FLOAT, logits, _ints(editor, 2)))
    return True


def _keys(transposed: ir.Value) -> ir.Value | None:
    """The keys [B,T,D] that were turned into [B,1,D,T]."""
    widening = producer(transposed, "Unsqueeze")
    if widening is None or scalar(optional(widening, 1)) not in (1, -3):
        return None
    turn = producer(operand(widening, 0), "Transpose")
    return operand(turn, 0) if turn and tuple(attribute(turn, "perm", ())) == (0, 2, 1) else None


def _ints(editor: Editor, *numbers: int) -> ir.Value:
    return editor.initializer("constant", np.array(numbers, np.int64))


def _slice(editor: Editor, x: ir.Value, start: ir.Value, end: ir.Value) -> ir.Value:
    return editor.standard("Slice", x.dtype, x, start, end, _ints(editor, -1))
