"""Decoding from a long context on, for timing. The cache is made up: a prefill takes minutes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..cache import KVCache
from ..cache.signature import Signature
from ..cache.slots import SharedSlots
from ..cache.texts import LONG, SHORT
from ..format.layout import Layout
from ..session import runtime

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_TOKEN = 42
_PERIOD = 101  # slots, after which the noise repeats
_REAL_TOKENS = 8


class BoundDecoder:
    """Any CPU session at its best, over a cache of noise.

    One buffer is both past and present if `in_place`; otherwise each present is handed back as the
    past, uncopied.
    """

    def __init__(
        self, session: Any, layout: Layout, context: int, steps: int, in_place: bool
    ) -> None:
        self._session, self._tensors = session, layout.tensors
        # ORT's own ops do not say that a state's past and present may be one buffer.
        self._in_place = {cache.past for cache in layout.caches if in_place}
        self._signature = Signature(session)
        self._slots: Any = SharedSlots(np.array([[context]]), np.ones((1, context), np.int64))
        self._options = runtime.run_options()
        self._binding = session.io_binding()
        self._binding.bind_output(self._signature.logits.name)
        self.logits: Any = None
        self._buffers = []
        to_value = runtime.onnxruntime().OrtValue.ortvalue_from_numpy
        random = np.random.default_rng(0)
        for cache in layout.caches:
            dtype = self._signature.inputs[cache.past].type.numpy()
            noise = random.standard_normal((1, cache.heads, _PERIOD, cache.head_size)).astype(dtype)
            slots = np.arange(context + (steps if in_place else 0)) % _PERIOD
            self._buffers.append(to_value(noise.take(slots, axis=2)))
        for state in layout.states:
            dtype = self._signature.inputs[state.past].type.numpy()
            self._buffers.append(to_value(np.zeros((1, *state.shape), dtype)))
        for tensor, buffer in zip(self._tensors, self._buffers, strict=True):
            self._binding.bind_ortvalue_input(tensor.past, buffer)
            self._binding.bind_ortvalue_output(tensor.present, buffer)

    def step(self) -> None:
        binding = self._binding
        step = self._slots.plan(_token(_TOKEN, self._signature.embedding_width), None)
        feed = self._signature.feed(step)
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        is_copying = len(self._in_place) < len(self._tensors)
        for tensor, buffer in zip(self._tensors, self._buffers, strict=True) if is_copying else ():
            if tensor.past not in self._in_place:
                binding.bind_ortvalue_input(tensor.past, buffer)
                binding.bind_output(tensor.present)
        self._session.run_with_iobinding(binding, self._options)
        outputs = binding.get_outputs_as_ortvaluevector()
        self.logits = outputs[0].numpy()
        if is_copying:
            self._buffers = binding.get_outputs()[1:]
        self._slots = step.after


class CacheDecoder:
    """`KVCache.step` on any device, over a cache that repeats a few real tokens."""

    def __init__(self, session: "InferenceSession", context: int, steps: int) -> None:
        self.cache = cache = KVCache(session, capacity=context + steps)
        self._ids = _token(_TOKEN % cache.vocabulary, cache.embedding_width)
        for token in range(held := min(context, _REAL_TOKENS)):
            cache.step(_token(token, cache.embedding_width))
        rows = cache._rows
        rows.buffers.repeat(held, context)
        if held < context:
            rows.slots = rows.slots.plan(np.zeros((1, context - held), np.int64), None).after
        if rows.carried:
            rows.carried.skip_to(context)
        if rows.texts:
            rows.texts.tokens[:, :context] = self._ids
        if rows.texts and rows.switch:
            rows.texts.rotations[:] = LONG if context >= rows.switch else SHORT

    def step(self) -> None:
        self.cache.step(self._ids)


def _token(number: int, embedding_width: int | None) -> NDArray[Any]:
    """A step of one id, or of one made-up embedding."""
    if embedding_width is None:
        return np.array([[number]])
    return np.random.default_rng(number).standard_normal((1, 1, embedding_width), np.float32)
