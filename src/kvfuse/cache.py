"""A KV cache that a rewritten model writes in place."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from . import devices, runtime
from .graph_passes import Error
from .signature import Signature
from .slots import Flags, Integers, empty_slots

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_FATAL_ONLY = 4  # ORT's log severity


class KVCache:
    """The buffers, bindings and lengths of `batch` sequences of up to `capacity` tokens."""

    def __init__(self, session: "InferenceSession", batch: int = 1, capacity: int = 4096) -> None:
        for name, value in (("batch", batch), ("capacity", capacity)):
            if not isinstance(value, Integral) or value < 1:
                raise Error(f"{name} must be a positive integer, not {value!r}")
        signature = Signature.of(session)
        self.session = session
        self.batch, self.capacity = int(batch), int(capacity)
        self.layout = signature.layout
        self.vocabulary = signature.vocabulary
        self.bytes_per_token = sum(
            cache.heads * cache.head_size * signature.input_types[cache.past].bitwidth // 8
            for cache in self.layout.caches
        )
        self._takes_positions = "position_ids" in signature.input_types
        self._logit_type = int(signature.logit_type)
        self._logit_dtype = signature.logit_type.numpy()
        self._widens_logits = signature.logit_type == ir.DataType.BFLOAT16
        self._binding = session.io_binding()
        self._bind_caches(signature)
        self._run_options = runtime.onnxruntime().RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY  # a failure is raised instead
        self._run_options.add_run_config_entry("gpu_graph_id", "-1")  # its absence costs 60 µs
        self.reset()

    @property
    def lengths(self) -> Integers:
        """The number of real tokens that each row holds."""
        return self._slots.lengths.flatten()

    def reset(self) -> None:
        """Empties every row."""
        self._slots = empty_slots(self.layout.padding, self.batch)

    def step(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None
    ) -> NDArray[np.floating[Any]]:
        """Appends `input_ids` [batch, tokens] and returns their logits [batch, tokens, vocabulary].

        `attention_mask` [batch, tokens] is 1 at this step's real tokens and 0 at its padding, whose
        logits mean nothing. A step that raises leaves the cache as it was.
        """
        step = self._slots.plan(*self._checked(input_ids, attention_mask))
        logits = np.empty((*step.input_ids.shape, self.vocabulary), self._logit_dtype)
        binding = self._binding
        try:
            binding.bind_cpu_input("input_ids", step.input_ids)
            binding.bind_cpu_input("attention_mask", step.attention_mask)
            if self._takes_positions:
                binding.bind_cpu_input("position_ids", step.position_ids)
            address = logits.ctypes.data
            binding.bind_output("logits", "cpu", 0, self._logit_type, logits.shape, address)
            self.session.run_with_iobinding(binding, self._run_options)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(runtime.cause(error)) from error
        self._slots = step.after
        if step.columns is not None:
            logits = logits[np.arange(self.batch)[:, None], step.columns]
        return logits.astype(np.float32) if self._widens_logits else logits

    def _checked(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None
    ) -> tuple[Integers, Flags | None]:
        ids = _array("input_ids", input_ids)
        if ids.ndim != 2 or len(ids) != self.batch or not ids.size:
            raise Error(f"input_ids must have the shape [{self.batch}, tokens], not {ids.shape}")
        if ids.dtype.kind not in "iu":
            raise Error(f"input_ids must be integers, not {ids.dtype}")
        ids = np.ascontiguousarray(ids, np.int64)
        real = None
        if attention_mask is not None:
            mask = _array("attention_mask", attention_mask)
            if mask.shape != ids.shape:
                raise Error(f"attention_mask has the shape {mask.shape}, and input_ids {ids.shape}")
            real = mask == 1
            if not (real | (mask == 0)).all():
                raise Error("attention_mask must hold only 0 and 1")
            ids = ids * real  # padding may hold any id
        # ONNX's Gather would count a negative id from the end.
        if (lowest := ids.item(ids.argmin())) < 0:
            raise Error(f"token id {lowest} is outside the vocabulary of {self.vocabulary}")
        return ids, real

    def _bind_caches(self, signature: Signature) -> None:
        allocate = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type
        gpu_inputs = _gpu_inputs(self.session)
        for cache in self.layout.caches:
            shape = [self.batch, cache.heads, self.capacity, cache.head_size]
            element_type = int(signature.input_types[cache.past])
            try:
                buffer = allocate(shape, element_type, *gpu_inputs.get(cache.past, ()))
            except Exception as error:
                size = self.batch * self.capacity * self.bytes_per_token / 1e9
                raise Error(f"cannot allocate a cache of {size:.1f} GB: {error}") from error
            self._binding.bind_ortvalue_input(cache.past, buffer)
            self._binding.bind_ortvalue_output(cache.present, buffer)


def _array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise Error(f"{name} has rows of different lengths; pad them") from error


def _gpu_inputs(session: "InferenceSession") -> dict[str, tuple[str, int, int]]:
    """The device, as ORT's allocator names it, of each input that the session wants on a GPU."""
    if devices.PROVIDER not in session.get_providers():
        return {}
    return {
        value.name: ("gpu", memory.device_id, memory.device_vendor_id)
        for value, memory in zip(
            session.get_inputs(), session.get_input_memory_infos(), strict=True
        )
        if memory.name != "Cpu"
    }
