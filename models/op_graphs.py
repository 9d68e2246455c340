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
        tensor = ir.tensor(array)
        self._values[name] = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(self._values[name])

    def add(
        self, op: ops.Op, inputs: Sequence[str], outputs: Mapping[str, DTypeLike], **settings: Any
    ) -> None:
        """An empty name omits an input. Only results named _something stay inside the model."""
        results = {name: _typed(name, dtype) for name, dtype in outputs.items()}
        operands = [self._values[name] if name else None for name in inputs]
        settings = {**op.attributes, **settings, "version": ops.VERSION}
        self._graph.append(
            ir.node(op.name, operands, settings, domain=ops.DOMAIN, outputs=list(results.values()))
        )
        self._graph.outputs.extend(v for name, v in results.items() if not name.startswith("_"))
        self._values |= results

    def save(self, path: Path) -> Path:
        model = ir.Model(self._graph, ir_version=10)
        ops.attach_functions(model)
        with variants.numbered(model):
            ir.save(model, path)
        return path


def _typed(name: str, dtype: DTypeLike) -> ir.Value:
    return ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)))
