"""Edits that make a model round more or less, to tell rounding from a wrong rewrite."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from ...format.graph import optional, producer

_FLOAT = ir.DataType.FLOAT
_SHORT_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "softmax_precision")
_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_SHAKEN_PRODUCTS = (*_PRODUCTS, "FusedMatMul", "GroupQueryAttention", "Attention", "Project")
_FLOAT32_STEP = 2**-23
_EIGHT_BIT_NOISE = 0.0375  # a sine of this size has the variance of a rounding to fp8
_MOST_FREQUENCIES = 256  # a 16-bit export keeps its rotary frequencies in float32


class Inserter:
    """Adds nodes before `node`, or after it. Their names are unique in a subgraph too."""

    def __init__(self, node: ir.Node, purpose: str, is_after: bool = False) -> None:
        self._node, self._is_after, self._count = node, is_after, 0
        self._prefix = f"{node.outputs[0].name}/{purpose}"

    def __call__(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        self._count += 1
        made = ir.Value(name=f"{self._prefix}.{self._count}")
        node = ir.node(op_type, inputs, attributes, outputs=[made])
        if self._is_after:
            self._node.append(node)
            self._node = node
        else:
            self._node.prepend(node)
        return made


def short_floats(model: ir.Model) -> set[ir.DataType]:
    """The 16-bit types of the model's inputs and weights."""
    values = (*model.graph.inputs, *_initializers(model))
    return {value.dtype for value in values if value.dtype in _SHORT_FLOATS}


def widen(model: ir.Model) -> None:
    """Makes the model compute in float32, with the same weights."""
    for value in _initializers(model):
        if value.const_value is not None and value.const_value.dtype in _SHORT_FLOATS:
            value.const_value = _through(value.const_value, _FLOAT)
    for node in all_nodes(model):
        for name, setting in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and setting.value in _SHORT_FLOATS:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif getattr(setting.value, "dtype", None) in _SHORT_FLOATS:
                node.attributes[name] = ir.AttrTensor(name, _through(setting.value, _FLOAT))
        for operand in (*node.inputs, *node.outputs):
            if operand is not None and operand.dtype in _SHORT_FLOATS:
                operand.dtype = _FLOAT


def round_to(model: ir.Model, dtype: ir.DataType, pasts: set[str]) -> None:
    """Makes a float32 model round its weights, products and caches, as one in `dtype` would.

    The types stay float32, because ORT's CPU provider cannot run a bfloat16 model.
    """
    for value in _initializers(model):
        tensor = value.const_value
        if tensor is not None and tensor.dtype == _FLOAT and tensor.size > _MOST_FREQUENCIES:
            value.const_value = _through(tensor, dtype)
    nodes = list(all_nodes(model))
    products = {
        node.outputs[0]
        for node in nodes
        if node.op_type in _PRODUCTS and any(v and v.is_initializer() for v in node.inputs)
    }
    uses = [use for node in nodes for use in _uses(node, products)]
    for node, index in dict.fromkeys([*uses, *_stores(model, pasts)]):
        op = Inserter(node, f"rounded.{index}")
        node.replace_input_with(
            index, op("Cast", op("Cast", node.inputs[index], to=dtype), to=_FLOAT)
        )


def shake_float32(model: ir.Model) -> None:
    """Moves products and rotary angles by as much as another order of operations would."""
    nodes = list(model.graph.all_nodes())
    products = {node.outputs[0] for node in nodes if node.op_type in _SHAKEN_PRODUCTS}
    _shake((use for node in nodes for use in _uses(node, products)), 2 * _FLOAT32_STEP)
    _shake(((node, 0) for node in nodes if node.op_type in ("Cos", "Sin")), _FLOAT32_STEP)


def shake_eight_bits(model: ir.Model, pasts: set[str], quantisers: Iterable[ir.Node]) -> None:
    """Moves what is added to `pasts`, and what `quantisers` read, as a rounding to 8 bits would."""
    _shake([*((node, 0) for node in quantisers), *_stores(model, pasts)], _EIGHT_BIT_NOISE)


def _stores(model: ir.Model, pasts: set[str]) -> Iterator[tuple[ir.Node, int]]:
    for node in model.graph.all_nodes():
        if any(_source(value).name in pasts for value in node.inputs if value is not None):
            yield from ((node, index) for index in _new_rows(node))


def _uses(node: ir.Node, values: set[ir.Value]) -> Iterator[tuple[ir.Node, int]]:
    return ((node, index) for index, value in enumerate(node.inputs) if value in values)


def _source(value: ir.Value) -> ir.Value:
    while (node := producer(value, "Cast", "Identity")) and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _new_rows(node: ir.Node) -> list[int]:
    """Which inputs hold the keys or values that `node` adds to a cache."""
    if node.op_type in ("Concat", "TensorScatter"):
        return [1] if optional(node, 1) else []
    if node.op_type.endswith("Attention") or node.op_type == "Append":
        return [1, 2] if optional(node, 1) and optional(node, 2) else [0]
    return []


def _shake(uses: Iterable[tuple[ir.Node, int]], size: float) -> None:
    """As with rounding, the noise is a function of the number: ORT lacks the later random ops."""
    for node, index in list(uses):
        op, value = Inserter(node, f"shaken.{size}.{index}"), node.inputs[index]
        if value is not None and value.dtype in (None, _FLOAT):
            least, rate, amount = (op("Constant", value_float=x) for x in (1e-30, 1e4, size))
            noise = op("Sin", op("Mul", op("Log", op("Add", op("Abs", value), least)), rate))
            node.replace_input_with(
                index, op("Add", value, op("Mul", value, op("Mul", noise, amount)))
            )


def _through(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """`tensor` in float32, by way of `dtype`. It is computed only as the model is saved."""

    def compute() -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(dtype.numpy()).astype(_FLOAT.numpy()))

    return ir.LazyTensor(compute, _FLOAT, ir.Shape(tensor.shape.numpy()), name=tensor.name)


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()
