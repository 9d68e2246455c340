"""Takes the rounding to 8 bits out of a model, so that two can be compared closely.

Such a rounding turns the least difference into a whole step, which then flips further ones.
"""

import onnx_ir as ir

from ...format.graph import is_constant, is_op, operand, optional, scalar
from ...format.ops import attach_functions
from .rounding import Inserter, all_nodes

_FLOAT = ir.DataType.FLOAT
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul")


def eight_bit_inputs(model: ir.Model) -> set[str]:
    """The caches among the inputs that have 8 bits."""
    types = ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN
    inputs = (value for value in model.graph.inputs if value.dtype in types)
    return {name for value in inputs if not (name := value.name or "").endswith("mask")}


def rounds_activations(model: ir.Model) -> bool:
    """An accuracy level above 1 does so too, within a product."""
    return bool(_accuracy_levels(model) or _dequantisers_scales(model) or _quantisers(model))


def lasting_quantisers(model: ir.Model) -> list[ir.Node]:
    """The nodes that round activations, and that `unround_activations` leaves."""
    return [node for node in _quantisers(model) if not _is_removable(node)]


def unround_activations(model: ir.Model) -> None:
    """Scales, zero points and saturation stay."""
    for node in _accuracy_levels(model):
        node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", 0)
    codes = {
        node.outputs[0]: _unrounded_codes(node)
        for node in _quantisers(model)
        if _is_removable(node)
    }
    for node in dict.fromkeys(reader for value in codes for reader in value.consumers()):
        op = Inserter(node, "unrounded")
        if is_op(node, "MatMulInteger"):
            result = op("MatMul", *(_centred(op, node, index, codes) for index in (0, 1)))
        else:
            scale = operand(node, 1)
            result = op("Mul", _centred(op, node, 0, codes), op("Cast", scale, to=_FLOAT))
            result = op("Cast", result, to=scale.dtype or _FLOAT)
        assert node.graph is not None
        result.name, result.shape = node.outputs[0].name, node.outputs[0].shape
        result.dtype = _FLOAT if is_op(node, "MatMulInteger") else node.outputs[0].dtype or _FLOAT
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
    model.graph.inputs.extend(_dequantisers_scales(model))


def unround_caches(model: ir.Model, pasts: set[str]) -> None:
    """A rewritten model's function bodies still apply the scales and offsets."""
    for value in model.graph.inputs:
        if value.name in pasts:
            presents = (made for node in value.consumers() for made in node.outputs)
            for cache in (value, *[made for made in presents if made.dtype == value.dtype]):
                cache.type = ir.TensorType(_FLOAT)
    if pasts:
        attach_functions(model)


def _accuracy_levels(model: ir.Model) -> list[ir.Node]:
    levels = ((node, node.attributes.get("accuracy_level")) for node in all_nodes(model))
    return [node for node, level in levels if level and (level.value or 0) > 1]


def _dequantisers_scales(model: ir.Model) -> list[ir.Value]:
    """While they are constant, ORT makes a MatMulNBits that rounds activations."""
    scales = (node.inputs[1] for node in model.graph if node.op_type == "DequantizeLinear")
    return [v for v in dict.fromkeys(scales) if v and v.is_initializer() and not v.is_graph_input()]


def _quantisers(model: ir.Model) -> list[ir.Node]:
    nodes = (node for node in model.graph.all_nodes() if node.op_type in _QUANTISERS)
    return [node for node in nodes if not is_constant(node.inputs[0])]


def _is_removable(quantiser: ir.Node) -> bool:
    def takes_floats(reader: ir.Node) -> bool:
        if is_op(reader, "MatMulInteger"):
            return all(is_op(each, "Cast") for each in reader.outputs[0].consumers())
        return reader.op_type == "DequantizeLinear"

    zero = optional(quantiser, 2)
    is_plain = is_op(quantiser, "DynamicQuantizeLinear") or (
        quantiser.op_type == "QuantizeLinear"
        and scalar(quantiser.inputs[1]) is not None
        and (zero is None or (zero.dtype is not None and zero.dtype.is_integer()))
    )
    return is_plain and all(map(takes_floats, quantiser.outputs[0].consumers()))


def _unrounded_codes(quantiser: ir.Node) -> ir.Value:
    op = Inserter(quantiser, "codes", is_after=True)
    is_dynamic = is_op(quantiser, "DynamicQuantizeLinear")
    scale, zero = quantiser.outputs[1:] if is_dynamic else (optional(quantiser, i) for i in (1, 2))
    codes = op("Div", op("Cast", quantiser.inputs[0], to=_FLOAT), op("Cast", scale, to=_FLOAT))
    if zero is not None:
        codes = op("Add", codes, op("Cast", zero, to=_FLOAT))
    if is_dynamic:
        return codes
    dtype = (zero or quantiser.outputs[0]).dtype or ir.DataType.UINT8
    return op(
        "Clip", codes, *(op("Constant", value_float=float(x)) for x in (dtype.min, dtype.max))
    )


def _centred(op: Inserter, node: ir.Node, index: int, codes: dict[ir.Value, ir.Value]) -> ir.Value:
    """An operand of DequantizeLinear or MatMulInteger, less its zero point."""
    given, zero = operand(node, index), optional(node, index + 2)
    value = codes.get(given) or op("Cast", given, to=_FLOAT)
    return value if zero is None else op("Sub", value, op("Cast", zero, to=_FLOAT))
