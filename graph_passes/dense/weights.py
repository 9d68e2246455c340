"""Weights in Project's format, as initializers that are computed only while they are saved."""

from collections.abc import Sequence

import onnx_ir as ir

from ...format import streamed
from ...format.graph import FLOAT_TYPES, Array, attribute, constant, is_constant, operand, producer
from ..editor import Editor

_LARGEST_LOADED = 64 << 10  # bytes


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return tuple(tensor_of(value).shape.numpy())


def load_small_tensors(model: ir.Model) -> None:
    """Passes read them, and each one read in place would hold a file open."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes <= _LARGEST_LOADED:
                (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])


def reshaped(editor: Editor, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    tensor = tensor_of(value)
    if shape_of(value) == tuple(shape):
        return value
    if isinstance(tensor, ir.ExternalTensor):
        return editor.initializer("weight", streamed.view(tensor, shape))
    lazy = ir.LazyTensor(
        lambda: ir.Tensor(constant(value).reshape(shape), tensor.dtype),
        tensor.dtype,
        ir.Shape(shape),
    )
    return editor.initializer("weight", lazy)


def stacked(editor: Editor, values: Sequence[ir.Value]) -> ir.Value:
    return editor.initializer("weight", streamed.stacked([tensor_of(value) for value in values]))


def taken(editor: Editor, value: ir.Value, rows: Array) -> ir.Value:
    return editor.initializer("weight", streamed.taken(tensor_of(value), rows))


class Matrices:
    """Finds constant matrices behind Transposes and widening Casts; stores each way round once."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._transposes: dict[ir.Value, ir.Value] = {}
        self._embeddings: list[ir.Value] = []

    def embedding(self, value: ir.Value) -> ir.Value | None:
        table = self._find(value, transposed=False)
        self._embeddings += [table] if table else []
        return table

    def projection(self, value: ir.Value) -> ir.Value | None:
        """The transpose of `value`; an equal embedding if there is one, as optimum unties them."""
        weight = self._find(value, transposed=True)
        for table in self._embeddings:
            if weight and (
                table is weight or streamed.are_equal(tensor_of(table), tensor_of(weight))
            ):
                return table
        return weight

    def _find(self, value: ir.Value, transposed: bool) -> ir.Value | None:
        while node := producer(value, "Transpose", "Cast"):
            if node.op_type == "Transpose" and tuple(attribute(node, "perm", (1, 0))) == (1, 0):
                transposed = not transposed
            elif attribute(node, "to") != ir.DataType.FLOAT:
                break
            value = operand(node, 0)
        if not is_constant(value) or len(shape_of(value)) != 2 or not tensor_of(value).size:
            return None
        if tensor_of(value).dtype not in FLOAT_TYPES:
            return None
        if transposed and value not in self._transposes:
            tensor = streamed.transposed(tensor_of(value))
            self._transposes[value] = self._editor.initializer("weight", tensor)
        return self._transposes[value] if transposed else value
