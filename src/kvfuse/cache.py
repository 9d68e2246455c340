"""A KV cache that a rewritten model writes in place."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from . import devices, runtime
from .graph_passes import Error
from .signature import Signature, read_layout
from .slots import Flags, Integers, Step, empty_slots

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class KVCache:
    """The buffers, bindings and lengths of `batch` sequences of up to `capacity` tokens."""

    def __init__(self, session: "InferenceSession", batch: int = 1, capacity: int = 4096) -> None:
        for name, value in (("batch", batch), ("capacity", capacity)):
            if not isinstance(value, Integral) or value < 1:
                raise Error(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(session, runtime.onnxruntime().InferenceSession):
            raise Error(f"KVCache needs a session, as kvfuse.session returns; not {session!r}")
        self.session = session
        self.batch, self.capacity = int(batch), int(capacity)
        self.layout = read_layout(session.get_modelmeta().custom_metadata_map)
        self._signature = signature = Signature(session)
        self.vocabulary = _vocabulary(signature)
        self._check_model()
        self.fixed_tokens = signature.fixed_tokens
        self.bytes_per_token = sum(
            cache.heads * cache.head_size * signature.inputs[cache.past].type.bitwidth // 8
            for cache in self.layout.caches
        )
        # A gap of padding inside a row would count as distance in these models.
        self._counts_slots = self.layout.padding == "anywhere" and (
            self.layout.windowed or "position_ids" not in signature.step_inputs
        )
        self._logit_type = int(signature.logits.type)
        self._logit_dtype = signature.logits.type.numpy()
        self._widens_logits = signature.logits.type == ir.DataType.BFLOAT16
        self._binding = session.io_binding()
        self._bind_caches(signature)
        self._run_options = runtime.run_options()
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
        if self._counts_slots and step.after.lengths.min() < step.total:
            _refuse_gaps(step.attention_mask)
        logits = np.empty((*step.input_ids.shape, self.vocabulary), self._logit_dtype)
        binding, output = self._binding, self._signature.logits.name
        try:
            feed = self._signature.feed(step)  # kept: on the CPU, a binding borrows the array
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)
            address = logits.ctypes.data
            binding.bind_output(output, "cpu", 0, self._logit_type, logits.shape, address)
            self.session.run_with_iobinding(binding, self._run_options)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(self._explain(step, runtime.cause(error))) from error
        self._slots = step.after
        logits = step.as_given(logits)
        return logits.astype(np.float32) if self._widens_logits else logits

    def _explain(self, step: Step, cause: str) -> str:
        """The model checks a step's bounds, but does not know them by the caller's names."""
        if step.total > self.capacity:
            return f"the cache is full: {step.total} slots are needed, of {self.capacity} ({cause})"
        limit = self.layout.positions
        if limit is not None and (last := step.position_ids.max()) >= limit:
            return f"the model has {limit} positions, and {last + 1} are needed ({cause})"
        return cause

    def _check_model(self) -> None:
        if unfused := self.layout.unfused_layers:
            raise Error(
                f"{unfused} of the model's attention layers are not fused, so its cache cannot be "
                "written in place; `kvfuse inspect` says why"
            )
        signature = self._signature
        if signature.has_full_mask or not (signature.takes_padding and self.layout.in_place):
            raise Error(
                "the model does not take its length from attention_mask or seqlens_k, so its cache "
                "cannot be written in place; call the session's `run` as for the original"
            )
        if others := signature.other_inputs(self.layout):
            names = ", ".join(tensor.name for tensor in others)
            raise Error(f"KVCache cannot feed the model's inputs {names}")
        if (fixed := signature.fixed_batch) not in (None, self.batch):
            raise Error(f"the model was exported for a batch of {fixed}, not {self.batch}")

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
                raise Error(
                    f"attention_mask has the shape {mask.shape}, and input_ids {ids.shape}; "
                    "it covers only this step's tokens"
                )
            real = mask == 1
            if not (real | (mask == 0)).all():
                raise Error("attention_mask must hold only 0 and 1")
            ids = ids * real  # padding may hold any id
        # ORT counts a negative id from the end, and a quantised table takes any id.
        if not 0 <= (worst := ids.item(ids.view(np.uint64).argmax())) < self.vocabulary:
            raise Error(f"token id {worst} is outside the vocabulary of {self.vocabulary}")
        return ids, real

    def _bind_caches(self, signature: Signature) -> None:
        allocate = runtime.onnxruntime().OrtValue.ortvalue_from_shape_and_type
        gpu_inputs = _gpu_inputs(self.session)
        for cache in self.layout.caches:
            shape = [self.batch, cache.heads, self.capacity, cache.head_size]
            element_type = int(signature.inputs[cache.past].type)
            try:
                buffer = allocate(shape, element_type, *gpu_inputs.get(cache.past, ()))
            except Exception as error:
                size = self.batch * self.capacity * self.bytes_per_token / 1e9
                raise Error(f"cannot allocate a cache of {size:.1f} GB: {error}") from error
            self._binding.bind_ortvalue_input(cache.past, buffer)
            self._binding.bind_ortvalue_output(cache.present, buffer)


def _vocabulary(signature: Signature) -> int:
    shape = signature.logits.shape
    if len(shape) != 3 or shape[2] is None or shape[1] not in (None, signature.fixed_tokens):
        raise Error("KVCache needs logits of the shape [batch, tokens, fixed vocabulary]")
    return shape[2]


def _refuse_gaps(mask: Integers) -> None:
    runs = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(axis=1)
    if runs.max() > 1:
        raise Error(
            f"row {runs.argmax()} would have padding between its tokens, which this model counts "
            "as distance, having a sliding window or no position_ids; pad only the first step, or "
            "rows that have ended"
        )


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
