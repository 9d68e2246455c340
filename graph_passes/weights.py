"""Weights in Project's format. New tensors are lazy: each is computed only while it is saved."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .editor import Editor
from .graph import Array, attribute, constant, is_constant, operand, producer

_TRANSPOSE_BAND = 64  # rows; a plain transposed copy misses the cache on every element


def shape_of(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return value.const_value.shape.numpy()


def derived(
    editor: Editor, dtype: ir.DataType | None, shape: Sequence[int], compute: Callable[[], Array]
) -> ir.Value:
    assert dtype is not None
    tensor = ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, ir.Shape(shape))
    return editor.initializer("weight", tensor)


def reshaped(editor: Editor, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if shape_of(value) == tuple(shape):
        return value
    return derived(editor, editor.dtype(value), shape, lambda: constant(value).reshape(shape))


def stacked(editor: Editor, values: Sequence[ir.Value]) -> ir.Value:
    shape = (sum(shape_of(value)[0] for value in values), *shape_of(values[0])[1:])
    dtype = editor.dtype(values[0])
    return derived(editor, dtype, shape, lambda: np.concatenate([constant(v) for v in values]))


class Matrices:
    """Finds constant matrices behind Transpose nodes, and stores each orientation once."""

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
        for table in self._embeddings if weight else []:
            assert weight is not None
            alike = shape_of(table) == shape_of(weight) and table.dtype == weight.dtype
            if table is weight or (alike and np.array_equal(constant(table), constant(weight))):
                return table
        return weight

    def _find(self, value: ir.Value, transposed: bool) -> ir.Value | None:
        while (node := producer(value, "Transpose")) and tuple(attribute(node, "perm", (1, 0))) == (
            1,
            0,
        ):
            value, transposed = operand(node, 0), not transposed
        if not is_constant(value) or len(shape_of(value)) != 2:
            return None
        if transposed and value not in self._transposes:
            self._transposes[value] = derived(
                self._editor,
                self._editor.dtype(value),
                shape_of(value)[::-1],
                lambda: _transpose(constant(value)),
            )
        return self._transposes[value] if transposed else value


def _transpose(matrix: Array) -> Array:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, len(matrix), _TRANSPOSE_BAND):
        result[:, row : row + _TRANSPOSE_BAND] = matrix[row : row + _TRANSPOSE_BAND].T
    return result
