"""Running a decoder as its exporter meant it to be run: each present is the next step's past."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..format.errors import Error
from ..format.layout import Layout
from ..session import runtime
from .signature import Signature, Tensor
from .slots import Flags, Step, empty_slots

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_MADE_UP_SIZE = 7
_STATIC_LENGTHS = {"write_indices", "nonpad_kv_seqlen"}  # as ONNX's ops name them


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
        self.signature = signature = Signature(session)
        self.presents = signature.presents(layout)
        self.slots = empty_slots(padding_of(signature, layout), batch)
        self.static_length = _static_length(signature, layout, capacity)
        self.fixed_length = _static_length(signature, layout, 0) or None
        others = further_inputs(signature, layout)
        self._others = [tensor for tensor in others if tensor.name not in _STATIC_LENGTHS]
        sizes = {cache.past: (cache.heads, cache.head_size) for cache in layout.caches}
        states = {state.past: state.shape for state in layout.states}
        # Replaced, never changed, so that a shallow copy is a cache of its own.
        self.pasts: dict[str, Any] = {}
        for name in self.presents:
            # genai leaves the head size open, and then all layers have the same one.
            heads, head_size = sizes.get(name, next(iter(sizes.values()), (1, 1)))
            shape = batch, *states.get(name, (heads, self.static_length or 0, head_size))
            self.pasts[name] = _zeros(signature.inputs[name], shape)

    def step(self, tokens: NDArray[Any], real: Flags | None = None) -> NDArray[Any]:
        """`tokens` are ids or embeddings. A pruned head gives only the last slot's logits."""
        step = self.slots.plan(tokens, real)
        logits = self.run(step)
        return logits if self.signature.last_only else step.as_given(logits)

    def run(self, step: Step) -> NDArray[Any]:
        """The logits as the model gives them, padding included."""
        outputs = [self.signature.logits.name, *self.presents.values()]
        try:
            logits, *presents = self._session.run_with_ort_values(
                outputs, self.pasts | self.feed(step), runtime.run_options()
            )
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(runtime.cause(error)) from error
        self.pasts = dict(zip(self.presents, presents, strict=True))
        self.slots = step.after
        array = view_of(logits).copy()
        return array[:, None] if array.ndim == 2 else array

    def feed(self, step: Step) -> dict[str, Any]:
        """Every input but the pasts."""
        signature = self.signature
        feed = signature.feed(step) | made_up_inputs(signature, self._others, step.input_ids.shape)
        for name in _STATIC_LENGTHS & signature.inputs.keys():
            length = step.past if name == "write_indices" else step.total
            feed[name] = np.full(len(step.input_ids), length, signature.inputs[name].type.numpy())
        if mask := signature.step_inputs.get("attention_mask"):
            feed[mask.name] = self._mask(step, mask)
        return {name: to_value(array) for name, array in feed.items()}

    def contents(self, past: str) -> NDArray[Any]:
        """What the next step would be given as this input."""
        return view_of(self.pasts[past]).copy()

    def _mask(self, step: Step, tensor: Tensor) -> NDArray[Any]:
        width, dtype = self.static_length or step.total, tensor.type.numpy()
        if step.total > width:
            raise Error(f"its static cache has {width} slots, and {step.total} are needed")
        mask = np.pad(step.attention_mask, [(0, 0), (0, width - step.total)])
        if not self.signature.has_full_mask:
            return mask.astype(dtype)
        keys, queries = np.arange(width), np.arange(step.past, step.total)[:, None]
        seen = (mask[:, None, None] == 1) & (keys < queries) | (keys == queries)
        if tensor.type.is_floating_point():
            return np.where(seen, 0, ir.DataType(tensor.type).min).astype(dtype)
        return np.asarray(seen, dtype)


def padding_of(signature: Signature, layout: Layout) -> str:
    """Rows may differ in length only if the model counts each row's tokens."""
    is_counted = layout.in_place and not signature.has_full_mask
    return layout.padding if is_counted else "anywhere"


def _static_length(signature: Signature, layout: Layout, capacity: int) -> int | None:
    """The length of a cache that does not grow. Other state may have a fixed size too."""
    presents = {cache.past: cache.present for cache in layout.caches} or signature.presents(layout)
    is_told_slots = signature.has_full_mask or "cache_position" in signature.step_inputs
    is_told_slots |= not _STATIC_LENGTHS.isdisjoint(signature.inputs)
    for name, present_name in presents.items():
        past, present = signature.inputs[name], signature.outputs[present_name]
        is_same = len(past.axes) == 4 and past.axes[2:3] == present.axes[2:3] != (None,)
        if is_same and (past.shape[2] or is_told_slots):
            return past.shape[2] or capacity
    return None


def _zeros(tensor: Tensor, cache_shape: tuple[int, ...]) -> Any:
    """An empty cache, or the start of other state, such as a static cache's counter."""
    rank = len(tensor.shape)
    defaults = cache_shape if rank == len(cache_shape) else cache_shape[:1] * rank
    shape = [size or default for size, default in zip(tensor.shape, defaults, strict=True)]
    return to_value(np.zeros(shape, tensor.type.numpy()))


def further_inputs(signature: Signature, layout: Layout) -> list[Tensor]:
    """With adapters that have a default: it is usually empty, and so would show nothing."""
    defaults = (tensor for tensor in signature.defaults.values() if None in tensor.shape)
    adapters = [each for each in defaults if each.type.is_floating_point() and len(each.shape) == 2]
    return signature.other_inputs(layout) + adapters


def made_up_inputs(
    signature: Signature, tensors: Sequence[Tensor], step_shape: Sequence[int]
) -> dict[str, NDArray[Any]]:
    """Seeded values, which every row and token has alike."""
    axes = signature.tokens.axes[:2]
    sizes = {
        axis: size for axis, size in zip(axes, step_shape, strict=False) if isinstance(axis, str)
    }
    return {tensor.name: _made_up(tensor, sizes, step_shape[0]) for tensor in tensors}


def _made_up(tensor: Tensor, step_sizes: dict[str, int], batch: int) -> NDArray[Any]:
    repeats = [step_sizes.get(str(axis)) for axis in tensor.axes]
    is_mask = tensor.name.endswith("mask")
    if tensor.shape[:1] == (None,) and (is_mask or len(tensor.shape) > 2):
        repeats[0] = batch  # whatever the axis is called; a matrix is an adapter's weight
    own = [1 if n else size or _MADE_UP_SIZE for n, size in zip(repeats, tensor.shape, strict=True)]
    if is_mask:
        values = np.ones(own)
    elif tensor.type.is_floating_point():
        # Eighths are exact in every float type, and a weight must not swamp what it is added to.
        random = np.random.default_rng(list(tensor.name.encode()))
        values = random.choice([-1, 1], own) * random.integers(1, 9, own) / 8
        if len(own) == 2 and not any(repeats):
            values /= 2 ** np.ceil(np.log2(own[0]) / 2)
    elif any(repeats[1:]):
        values = np.zeros(own)  # such as each token's type
    else:
        raise Error(f"kvfuse does not know what to feed the model's input {tensor.name}")
    shape = [n or size for n, size in zip(repeats, own, strict=True)]
    return np.array(np.broadcast_to(values, shape), tensor.type.numpy(), order="C")


# ORT's own conversions know only NumPy's types: not bfloat16 or fp8.
def to_value(array: NDArray[Any]) -> Any:
    dtype = ir.DataType.from_numpy(array.dtype)
    value = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type(array.shape, int(dtype))
    view_of(value)[...] = array
    return value


def view_of(value: Any) -> NDArray[Any]:
    """The memory of an OrtValue on the host, which must outlive it."""
    dtype, shape = ir.DataType(value.element_type()).numpy(), value.shape()
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    memory = (ctypes.c_byte * size).from_address(value.data_ptr())
    return np.ndarray(shape, dtype, memoryview(memory))
