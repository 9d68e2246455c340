"""The original model in other precisions: what `verify` measures rounding errors against."""

from collections.abc import Iterator

import onnx_ir as ir

from .graph_passes.graph import attribute, optional

_FLOAT = ir.DataType.FLOAT
_SHORT_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "softmax_precision")
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_MOST_FREQUENCIES = 256  # a 16-bit export keeps its rotary frequencies in float32


def short_floats(model: ir.Model) -> set[ir.DataType]:
    """The 16-bit types of the model's inputs and weights."""
    values = (*model.graph.inputs, *_initializers(model))
    return {value.dtype for value in values if value.dtype in _SHORT_FLOATS}


def is_exact(model: ir.Model) -> bool:
    """Whether the model computes in float32. An accuracy level above 1 rounds activations."""
    levels = (node.attributes.get("accuracy_level") for node in _nodes(model))
    rounds = any(level and (level.value or 0) > 1 for level in levels)
    return not (short_floats(model) or rounds or _dequantisers_scales(model))


def _dequantisers_scales(model: ir.Model) -> set[ir.Value]:
    """While they are constant, ORT makes a MatMulNBits that rounds activations."""
    scales = (node.inputs[1] for node in model.graph if node.op_type == "DequantizeLinear")
    return {v for v in scales if v is not None and v.is_initializer() and not v.is_graph_input()}


def widen(model: ir.Model) -> None:
    """Makes the model compute in float32, with the same weights."""
    model.graph.inputs.extend(_dequantisers_scales(model))
    for value in _initializers(model):
        if value.const_value is not None and value.const_value.dtype in _SHORT_FLOATS:
            value.const_value = _through(value.const_value, _FLOAT)
    for node in _nodes(model):
        node.attributes.pop("accuracy_level", None)
        for name, setting in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and setting.value in _SHORT_FLOATS:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif getattr(setting.value, "dtype", None) in _SHORT_FLOATS:
                node.attributes[name] = ir.AttrTensor(name, _through(setting.value, _FLOAT))
        for operand in (*node.inputs, *node.outputs):
            if operand is not None and operand.dtype in _SHORT_FLOATS:
                operand.dtype = _FLOAT


def head_norm_nodes(model: ir.Model) -> list[ir.Node]:
    """The GroupQueryAttention nodes that normalise Q and K, which ORT's CPU kernel cannot."""
    nodes = (node for node in model.graph if node.op_type == "GroupQueryAttention")
    return [node for node in nodes if all(node.inputs[:2]) and any(node.inputs[14:16])]


def spell_out_head_norms(model: ir.Model) -> None:
    for node in head_norm_nodes(model):
        tape = ir.tape.Tape()
        for index, letter in enumerate("qk"):
            if (weight := optional(node, 14 + index)) is None:
                continue
            heads = attribute(node, "kv_num_heads" if index else "num_heads")
            by_head, by_row = (
                tape.op("Constant", [], {"value_ints": shape})
                for shape in ([0, 0, heads, -1], [0, 0, -1])
            )
            epsilon = attribute(
                node, f"{letter}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6)
            )
            x = tape.op("Reshape", [node.inputs[index], by_head])
            x = tape.op("SimplifiedLayerNormalization", [x, weight], {"epsilon": epsilon})
            node.replace_input_with(index, tape.op("Reshape", [x, by_row]))
            node.replace_input_with(14 + index, None)
        model.graph.insert_before(node, tape.nodes)


def round_to(model: ir.Model, dtype: ir.DataType) -> None:
    """Makes a float32 model round its weights and matrix products, as an export in `dtype` would.

    The types stay float32, because ORT's CPU provider cannot run a bfloat16 model.
    """
    for value in _initializers(model):
        tensor = value.const_value
        if tensor is not None and tensor.dtype == _FLOAT and tensor.size > _MOST_FREQUENCIES:
            value.const_value = _through(tensor, dtype)
    for node in list(_nodes(model)):
        product = node.outputs[0]
        weights = [value for value in node.inputs if value is not None and value.is_initializer()]
        if node.op_type in _PRODUCTS and weights and node.graph is not None:
            name = f"{product.name}/rounded"
            readers = list(product.uses())
            down = ir.node("Cast", [product], {"to": dtype}, outputs=[ir.Value(name=f"{name}.0")])
            up = ir.node("Cast", down.outputs, {"to": _FLOAT}, outputs=[ir.Value(name=name)])
            node.graph.insert_after(node, [down, up])
            for reader, index in readers:
                reader.replace_input_with(index, up.outputs[0])


def _through(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """`tensor` in float32, by way of `dtype`. It is computed only as the model is saved."""

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(dtype.numpy()).astype(_FLOAT.numpy()))

    return ir.LazyTensor(compute, _FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()
