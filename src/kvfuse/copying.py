"""Running a decoder as its exporter meant it to be run: each present is the next step's past."""

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from . import runtime
from .graph_passes import Error
from .graph_passes.layout import Layout
from .signature import Signature, Tensor
from .slots import Flags, Integers, Step, empty_slots

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MADE_UP_SIZE = 7


class CopyingCache:
    """Steps like `KVCache`, but with a plain `run`, so it takes originals too.

    `layout` is that of the model's rewritten form. Inputs that are neither a step's nor a cache,
    such as an encoder's states, get made-up values: the same ones for every row and model.
    `capacity` is the length of a static cache that does not fix one.
    """

    def __init__(
        self, session: "InferenceSession", layout: Layout, batch: int = 1, capacity: int = 64
    ) -> None:
        self._session = session
        self._signature = signature = Signature(session)
        self._presents = signature.presents(layout)
        self._slots = empty_slots(padding_of(signature, layout), batch)
        self.static_length = _static_length(signature, self._presents, capacity)
        self._values = {
            tensor.name: _made_up(tensor, batch) for tensor in signature.other_inputs(layout)
        }
        sizes = {cache.past: (cache.heads, cache.head_size) for cache in layout.caches}
        for name in self._presents:
            # genai leaves the head size open, and then all layers have the same one.
            heads, head_size = sizes.get(name, next(iter(sizes.values()), (1, 1)))
            shape = batch, heads, self.static_length or 0, head_size
            self._values[name] = _zeros(signature.inputs[name], shape)

    def step(self, input_ids: Integers, real: Flags | None = None) -> NDArray[Any]:
        ort = runtime.onnxruntime()
        step = self._slots.plan(input_ids, real)
        feed = self._signature.feed(step)
        if mask := self._signature.step_inputs.get("attention_mask"):
            feed[mask.name] = self._mask(step, mask)
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
        outputs = [self._signature.logits.name, *self._presents.values()]
        try:
            logits, *presents = self._session.run_with_ort_values(
                outputs, self._values | values, runtime.run_options()
            )
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(runtime.cause(error)) from error
        self._values.update(zip(self._presents, presents, strict=True))
        self._slots = step.after
        return step.as_given(_array(logits))

    def contents(self, past: str) -> NDArray[Any]:
        """What the next step would be given as this input."""
        return _array(self._values[past])

    def _mask(self, step: Step, tensor: Tensor) -> NDArray[Any]:
        width, dtype = self.static_length or step.total, tensor.type.numpy()
        if step.total > width:
            raise Error(f"its static cache has {width} slots, and {step.total} are needed")
        mask = np.pad(step.attention_mask, [(0, 0), (0, width - step.total)])
        if not self._signature.has_full_mask:
            return mask.astype(dtype)
        keys, queries = np.arange(width), np.arange(step.past, step.total)[:, None]
        seen = (mask[:, None, None] == 1) & (keys < queries) | (keys == queries)
        if tensor.type.is_floating_point():
            return np.where(seen, 0, tensor.type.min).astype(dtype)
        return np.asarray(seen, dtype)


def padding_of(signature: Signature, layout: Layout) -> str:
    """Rows may differ in length only if the model counts each row's tokens."""
    is_counted = layout.in_place and not signature.has_full_mask
    return layout.padding if is_counted else "anywhere"


def _static_length(signature: Signature, presents: dict[str, str], capacity: int) -> int | None:
    """The length of a cache that does not grow."""
    is_told_slots = signature.has_full_mask or "cache_position" in signature.step_inputs
    for name, present_name in presents.items():
        past, present = signature.inputs[name], signature.outputs[present_name]
        is_same = len(past.axes) == 4 and past.axes[2:3] == present.axes[2:3] != (None,)
        if is_same and (past.shape[2] or is_told_slots):
            return past.shape[2] or capacity
    return None


def _zeros(tensor: Tensor, cache_shape: tuple[int, ...]) -> Any:
    """An empty cache, or the start of other state, such as a static cache's counter."""
    defaults = cache_shape if len(tensor.shape) == 4 else cache_shape[:1] * len(tensor.shape)
    shape = [size or default for size, default in zip(tensor.shape, defaults, strict=True)]
    return _value(np.zeros(shape, tensor.type.numpy()), tensor.type)


def _made_up(tensor: Tensor, batch: int) -> Any:
    shape = [size or _MADE_UP_SIZE for size in tensor.shape]
    is_batched = bool(shape) and tensor.shape[0] is None
    row_shape = [1, *shape[1:]] if is_batched else shape
    if tensor.name.endswith("mask"):
        row = np.ones(row_shape)
    elif tensor.type.is_floating_point():
        # Eighths are exact in every float type.
        row = np.random.default_rng(list(tensor.name.encode())).integers(-8, 9, row_shape) / 8
    else:
        raise Error(f"kvfuse does not know what to feed the model's input {tensor.name}")
    array = row.repeat(batch, axis=0) if is_batched else row
    return _value(np.asarray(array, tensor.type.numpy()), tensor.type)


# ORT's own conversions know only NumPy's types: not bfloat16 or fp8.
def _value(array: NDArray[Any], dtype: ir.DataType) -> Any:
    value = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type(array.shape, int(dtype))
    if array.size:
        ctypes.memmove(value.data_ptr(), array.ctypes.data, array.nbytes)
    return value


def _array(value: Any) -> NDArray[Any]:
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
