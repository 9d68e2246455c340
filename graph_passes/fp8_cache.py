"""Stores the fused layers' keys and values in fp8."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnxscript import version_converter

from .editor import Editor
from .errors import Error
from .graph import Array, is_op, operand
from .ops import APPEND, ATTENTION, LOCATE, LOCATE_PAGES, Op, detach_functions

FP8 = ir.DataType.FLOAT8E4M3FN

_OPSET_WITH_FP8 = 21  # ONNX has it from 19 on, but ORT's Shape does not
_SIDES = (("past_key", "k_scale"), ("past_value", "v_scale"))


def check_caches(editor: Editor) -> None:
    """Raises unless every cache can become fp8. It is quick, and calibration is not."""
    report = editor.report
    if unfused := [layer for layer in report.details if not layer.fused]:
        raise Error(
            f"cannot make the cache fp8: {len(unfused)} of {report.layers} attention layers "
            f"did not fuse; at {unfused[0].node!r}, {unfused[0].reason}"
        )
    for _, past, present, _ in _caches(editor):
        if is_quantised(past):
            raise Error(f"cannot make the cache fp8: {past.name!r} is already {past.dtype}")
        for cache in (past, present):
            if not all(map(_takes_fp8, cache.consumers())):
                raise Error(f"cannot make the cache fp8: {cache.name!r} is read outside attention")


def convert_caches(editor: Editor, scales: Mapping[str, Array] | None) -> None:
    """`scales` holds one number for each channel of each past, by its name. Without, all are 1."""
    one = editor.initializer("scale", np.ones(1, np.float32))
    for append, past, present, scale_name in _caches(editor):
        scale = one if scales is None else editor.initializer("scale", scales[past.name or ""])
        _set_input(APPEND, append, scale_name, scale)
        for attention in filter(ATTENTION.matches, present.consumers()):
            _set_input(ATTENTION, attention, scale_name, scale)
        past.type, present.type = ir.TensorType(FP8), ir.TensorType(FP8)
    editor.report.details[:] = [layer.with_cache(FP8) for layer in editor.report.details]
    editor.tidy()


def raise_opset(model: ir.Model) -> None:
    """Lets an fp8 cache's function bodies run: they share the model's opset."""
    opset = model.opset_imports.get("", _OPSET_WITH_FP8)
    appends = filter(APPEND.matches, model.graph)
    if opset >= _OPSET_WITH_FP8 or all(node.outputs[1].dtype != FP8 for node in appends):
        return
    detach_functions(model)  # the converter would inline them
    version_converter.convert_version(model, _OPSET_WITH_FP8, fallback=True)
    if model.opset_imports.get("") != _OPSET_WITH_FP8:
        raise Error(
            f"an fp8 cache needs opset {_OPSET_WITH_FP8}, and ONNX cannot convert this model "
            f"from {opset}; export it at a later opset"
        )


def is_quantised(cache: ir.Value) -> bool:
    return cache.dtype in (FP8, ir.DataType.INT8)


def _caches(editor: Editor) -> Iterator[tuple[ir.Node, ir.Value, ir.Value, str]]:
    for node in editor.nodes(APPEND):
        for (past, scale_name), present in zip(_SIDES, node.outputs[1:], strict=True):
            yield node, operand(node, APPEND.inputs.index(past)), present, scale_name


def _takes_fp8(node: ir.Node) -> bool:
    cache_ops = LOCATE, LOCATE_PAGES, APPEND, ATTENTION
    return is_op(node, "Shape") or any(op.matches(node) for op in cache_ops)


def _set_input(op: Op, node: ir.Node, name: str, value: ir.Value) -> None:
    index = op.inputs.index(name)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
