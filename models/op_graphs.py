"""Models made of kvfuse's own ops, node by node."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from kvfuse.graph_passes import ops
from kvfuse.graph_passes.ops import variants


class OpGraph:
    """Values go by their names. The inputs take any shape."""

    def __init__(self, opset: int = 21, /, **inputs: DTypeLike) -> None:
        self._values = {name: _typed(name, dtype) for name, dtype in inputs.items()}
        self._graph = ir.Graph(
            list(self._values.values()), [], nodes=[], opset_imports={"": opset}, name="ops"
        )

    def constant(self, name: str, array: NDArray[Any]) -> None:
        tensor = ir.tensor(array, name=name)
        self._values[name] = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(self._values[name])

    def add(
        self, op: ops.Op, inputs: Sequence[str], outputs: Mapping[str, DTypeLike], **settings: Any
    ) -> None:
        """An empty name omits an input. Only results named _something stay inside the model."""
        settings = {**op.attributes, **settings, "version": ops.VERSION}
        self._add(ops.DOMAIN, op.name, inputs, outputs, settings)

    def standard(
        self, op_type: str, inputs: Sequence[str], output: str, dtype: DTypeLike, **settings: Any
    ) -> None:
        self._add("", op_type, inputs, {output: dtype}, settings)

    def declare(self, name: str, *shape: int | str) -> None:
        self._values[name].shape = ir.Shape(shape)

    def model(self) -> ir.Model:
        model = ir.Model(self._graph, ir_version=10)
        ops.attach_functions(model)
        return model

    def save(self, path: Path) -> Path:
        model = self.model()
        with variants.numbered(model):
            ir.save(model, path)
        return path

    def _add(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[str],
        outputs: Mapping[str, DTypeLike],
        settings: Mapping[str, Any],
    ) -> None:
        results = {name: _typed(name, dtype) for name, dtype in outputs.items()}
        operands = [self._values[name] if name else None for name in inputs]
        self._graph.append(
            ir.node(op_type, operands, settings, domain=domain, outputs=list(results.values()))
        )
        self._graph.outputs.extend(v for name, v in results.items() if not name.startswith("_"))
        self._values |= results


def _typed(name: str, dtype: DTypeLike) -> ir.Value:
    return ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)))
