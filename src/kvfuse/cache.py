"""A KV cache that a rewritten model writes in place."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from . import buffers, runtime, sessions
from .buffers import Buffers, Run
from .graph_passes import Error
from .graph_passes.layout import STATES
from .graph_passes.sampling import SEEDS, SETTINGS, TOKENS
from .sampling import GREEDY, Sampler
from .signature import Signature, read_layout
from .slots import Flags, Integers, PackedSlots, SharedSlots, Step, empty_slots

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession

PREFILL_CHUNK = 2048  # tokens; bounds the memory that a long prompt takes

Logits = NDArray[np.floating[Any]]
Slots = SharedSlots | PackedSlots
_Run = Callable[[Step, Any], tuple[NDArray[Any], Slots]]


class KVCache:
    """The buffers, bindings and lengths of `batch` sequences of up to `capacity` tokens.

    A call that raises leaves the cache as it was.
    """

    def __init__(self, session: "InferenceSession", batch: int = 1, capacity: int = 4096) -> None:
        batch, capacity = _positive("batch", batch), _positive("capacity", capacity)
        if not isinstance(session, runtime.onnxruntime().InferenceSession):
            raise Error(f"KVCache needs a session, as kvfuse.session returns; not {session!r}")
        self.session = session
        self.layout = layout = read_layout(session.get_modelmeta().custom_metadata_map)
        self._signature = signature = Signature(session)
        self.vocabulary = _vocabulary(signature)
        self._check_model()
        self.fixed_tokens = signature.fixed_tokens
        types = [signature.inputs[cache.past].type for cache in layout.caches]
        self._kinds = buffers.kinds_of(session, layout.caches, types)
        self.bytes_per_token = buffers.bytes_per_token(self._kinds)
        self._logit_type = int(signature.logits.type)
        self._logit_dtype = signature.logits.type.numpy()
        self._widens_logits = signature.logits.type == ir.DataType.BFLOAT16
        self._run_options = runtime.run_options()
        self._idle_values = {
            name: np.zeros((), signature.inputs[name].type.numpy()) for name in layout.idle_inputs
        }
        self._adopt(self._allocate(batch, capacity))
        self._slots = empty_slots(layout.padding, batch, layout.takes_row_ends and layout.causal)
        # Whether `sample` runs its steps back to back on the GPU, with no host between them.
        self.runs_ahead = (
            signature.samples
            and signature.can_advance
            and type(self._slots) is not SharedSlots
            and sessions.is_all_on_gpu(session)
        )
        # [batch, batch]: the leading slots that two rows have alike. None until a reorder.
        self._alike: Integers | None = None
        # [batch, tokens, width] of the last run, if the model puts them out for a draft head.
        self.states: NDArray[Any] | None = None

    @property
    def batch(self) -> int:
        return self._buffers.batch

    @property
    def capacity(self) -> int:
        return self._buffers.capacity

    @property
    def lengths(self) -> Integers:
        """The number of real tokens that each row holds."""
        return self._slots.lengths.flatten()

    @overload
    def step(
        self,
        input_ids: "torch.Tensor",
        attention_mask: ArrayLike | None = None,
        rows: ArrayLike | None = None,
    ) -> "torch.Tensor": ...

    @overload
    def step(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        rows: ArrayLike | None = None,
    ) -> Logits: ...

    def step(self, input_ids: Any, attention_mask: Any = None, rows: Any = None) -> Any:
        """Appends `input_ids` [batch, tokens] and returns their logits [batch, tokens, vocabulary].

        `attention_mask` [batch, tokens] is 1 at this step's real tokens and 0 at its padding, whose
        logits mean nothing. Given `rows`, only those rows step, and they are the step's batch.
        """
        if self._signature.samples:
            raise Error("a session that samples has no logits; call `sample`")
        return _like(input_ids, self._advance(self._logits, input_ids, attention_mask, rows))

    def sample(
        self,
        input_ids: Any,
        count: int = 1,
        sampler: Sampler = GREEDY,
        rows: ArrayLike | None = None,
    ) -> Any:
        """Appends `input_ids` [batch, tokens] and returns the next `count` tokens [batch, count].

        All but the last of them are appended too. The session must be opened with `samples=True`.
        """
        self._require_sampling()
        left, before = _positive("count", count), self._slots
        chosen, ids = [], input_ids
        if rows is not None:
            sampler = sampler.of_rows(self._rows(rows))
        try:
            while left:
                run = partial(
                    self._tokens, sampler, left if self.runs_ahead and rows is None else 1
                )
                chosen.append(self._advance(run, ids, None, rows))
                left, ids = left - chosen[-1].shape[1], chosen[-1][:, -1:]
        except BaseException:
            self._slots = before
            raise
        return _like(input_ids, np.concatenate(chosen, axis=1))

    def sample_each(self, input_ids: Any, sampler: Sampler = GREEDY) -> Any:
        """Appends `input_ids` [batch, tokens] and returns the token that follows each of them.

        These are the draws that `sample` would make one at a time, so one step checks a draft.
        """
        self._require_sampling()
        if not self.layout.causal:
            raise Error("this model's tokens attend to later ones, so they go one at a time")
        run = partial(self._token_after_each, sampler)
        return _like(input_ids, self._advance(run, input_ids, None, None))

    def reset(self, row: int | None = None) -> None:
        """Empties one row, or all."""
        self.crop(0, row)

    def crop(self, length: ArrayLike, row: int | None = None) -> None:
        """Keeps at most `length` tokens of one row, or of all. It may be a number for each row."""
        rows = np.arange(self.batch) if row is None else self._rows([row])
        kept = _integers("length", length)
        if kept.shape not in ((), rows.shape) or kept.min() < 0:
            raise Error(f"length must be 0 or more, and one number or {len(rows)}, not {length!r}")
        lengths = self._slots.lengths.copy()
        lengths[rows, 0] = np.minimum(lengths[rows, 0], kept)
        self._slots = self._slots.cropped(lengths)
        if self._alike is not None:
            extents = self._slots.extents
            self._alike = np.minimum(self._alike, np.minimum.outer(extents, extents))

    def reorder(self, rows: ArrayLike) -> None:
        """Gives row i what row `rows[i]` held. Rows may repeat, and the batch may change."""
        rows, extents = self._rows(rows), self._slots.extents
        alike = np.zeros((self.batch,) * 2, np.int64) if self._alike is None else self._alike.copy()
        np.fill_diagonal(alike, extents)
        if len(rows) == self.batch:
            # Beams differ only in their last few tokens. A row may be both read and written.
            starts = alike[np.arange(self.batch), rows]
            sizes = extents[rows] - starts
            if moved := np.flatnonzero(sizes).tolist():
                spare = Buffers(self._kinds, len(moved), int(sizes.max()))
                staged = [Run(index, 0, sizes[row]) for index, row in enumerate(moved)]
                sources = [Run(rows[row], starts[row], sizes[row]) for row in moved]
                spare.copy(staged, self._buffers, sources)
                self._buffers.copy([Run(r, starts[r], sizes[r]) for r in moved], spare, staged)
        else:
            self._adopt(self._copy_of(rows, self.capacity))
        self._slots, self._alike = self._slots.of_rows(rows), alike[np.ix_(rows, rows)]

    def grow(self, capacity: int) -> None:
        """Makes room for at least `capacity` tokens a row, by copying into larger buffers."""
        if _positive("capacity", capacity) > self.capacity:
            self._adopt(self._copy_of(np.arange(self.batch), int(capacity)))

    def copy(self) -> "KVCache":
        """Another cache on the same session, which holds the same tokens."""
        twin = copy.copy(self)
        twin._adopt(self._copy_of(np.arange(self.batch), self.capacity))
        return twin

    def _advance(self, run: _Run, input_ids: Any, attention_mask: Any, rows: Any) -> NDArray[Any]:
        if rows is not None:
            return self._advance_rows(run, input_ids, attention_mask, self._rows(rows))
        step = self._slots.plan(*self._checked(input_ids, attention_mask, self.batch))
        result, self._slots = run(step, self._binding)
        return result

    def _logits(self, step: Step, binding: Any) -> tuple[Logits, Slots]:
        logits = np.empty((*step.input_ids.shape, self.vocabulary), self._logit_dtype)
        self._run(step, binding, {}, self._signature.logits.name, self._logit_type, logits)
        logits = step.as_given(logits)
        return logits.astype(np.float32) if self._widens_logits else logits, step.after

    def _tokens(
        self, sampler: Sampler, most: int, step: Step, binding: Any
    ) -> tuple[Integers, Slots]:
        """One run, of as many steps as can go together. The first that cannot fit fails alone."""
        limit = min(self.capacity, self.layout.positions or self.capacity)
        steps = max(min(most, limit - step.total + 1), 1) if step.input_ids.shape[1] == 1 else 1
        seeds = sampler.seeds(step.after.lengths + np.arange(steps))
        tokens = self._draw(sampler, seeds, step, binding)
        return tokens, step.after._replace(lengths=step.after.lengths + steps - 1)

    def _token_after_each(
        self, sampler: Sampler, step: Step, binding: Any
    ) -> tuple[Integers, Slots]:
        seeds = sampler.seeds(step.position_ids + 1)
        tokens = self._draw(sampler, seeds.reshape(-1, 1), step, binding)
        return tokens.reshape(seeds.shape), step.after

    def _draw(self, sampler: Sampler, seeds: Integers, step: Step, binding: Any) -> Integers:
        tokens = np.empty_like(seeds)
        inputs = {SEEDS: seeds, SETTINGS: sampler.settings}
        self._run(step, binding, inputs, TOKENS, int(ir.DataType.INT64), tokens)
        if tokens.min() < 0:
            raise Error("the logits are not finite; if the model overflows fp16, use --dtype bf16")
        return tokens

    def _require_sampling(self) -> None:
        if not self._signature.samples:
            raise Error("sampling needs a session from kvfuse.session(..., samples=True)")

    def _run(
        self,
        step: Step,
        binding: Any,
        inputs: dict[str, Any],
        output: str,
        element_type: int,
        result: NDArray[Any],
    ) -> None:
        if type(step.after) is SharedSlots:
            _refuse_gaps(step)
        try:
            inputs |= self._signature.feed(step)  # kept: on the CPU, a binding borrows the array
            for name, value in inputs.items():
                binding.bind_cpu_input(name, value)
            binding.bind_output(output, "cpu", 0, element_type, result.shape, result.ctypes.data)
            states = self._bound_states(step, binding)
            self.session.run_with_iobinding(binding, self._run_options)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(self._explain(step, runtime.cause(error))) from error
        self.states = None if states is None else step.as_given(states)

    def _bound_states(self, step: Step, binding: Any) -> NDArray[Any] | None:
        if not (tensor := self._signature.outputs.get(STATES)):
            return None
        if len(tensor.shape) != 3 or not (width := tensor.shape[2]):
            raise Error(f"{STATES} must be [batch, tokens, fixed width], not {list(tensor.axes)}")
        states = np.empty((*step.input_ids.shape, width), tensor.type.numpy())
        binding.bind_output(STATES, "cpu", 0, int(tensor.type), states.shape, states.ctypes.data)
        return states

    def _advance_rows(
        self, run: _Run, input_ids: Any, attention_mask: Any, rows: Integers
    ) -> NDArray[Any]:
        """Runs on a copy of the rows: ORT cannot bind a part of a GPU's tensor."""
        if len(set(rows.tolist())) < len(rows):
            raise Error(f"rows names a row twice: {rows.tolist()}")
        if type(self._slots) is SharedSlots:
            raise Error("this model computes with its mask, so its rows can only step together")
        before = self._slots.of_rows(rows)
        step = before.plan(*self._checked(input_ids, attention_mask, len(rows)))
        part = self._copy_of(rows, min(step.total, self.capacity))
        result, _ = run(step, self._bound(part))
        starts, sizes = before.extents, step.after.extents - before.extents
        added = [list(map(Run, named, starts, sizes)) for named in (rows, range(len(rows)))]
        self._buffers.copy(added[0], part, added[1])
        lengths = self._slots.lengths.copy()
        lengths[rows] = step.after.lengths
        self._slots = self._slots._replace(lengths=lengths)
        return result

    def _allocate(self, batch: int, capacity: int) -> Buffers:
        if (fixed := self._signature.fixed_batch) not in (None, batch):
            raise Error(f"the model was exported for a batch of {fixed}, not {batch}")
        return Buffers(self._kinds, batch, capacity)

    def _copy_of(self, rows: Integers, capacity: int) -> Buffers:
        new, sizes = self._allocate(len(rows), capacity), self._slots.extents[rows]
        targets = [Run(index, 0, size) for index, size in enumerate(sizes)]
        new.copy(targets, self._buffers, [Run(r, 0, s) for r, s in zip(rows, sizes, strict=True)])
        return new

    def _adopt(self, new: Buffers) -> None:
        self._buffers, self._binding = new, self._bound(new)

    def _bound(self, cache: Buffers) -> Any:
        binding = cache.binding(self.session)
        for name, zero in self._idle_values.items():
            binding.bind_cpu_input(name, zero)
        return binding

    def _rows(self, rows: ArrayLike) -> Integers:
        indices = _integers("rows", rows)
        if indices.ndim != 1 or indices.min() < 0 or indices.max() >= self.batch:
            raise Error(
                f"rows are numbered 0 to {self.batch - 1}, and come in a list; not {rows!r}"
            )
        return indices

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
        fed = {tensor.name for tensor in signature.step_inputs.values()} | {SEEDS, SETTINGS}
        fed |= {cache.past for cache in self.layout.caches} | {*self.layout.idle_inputs}
        if others := [name for name in signature.inputs if name not in fed]:
            raise Error(f"KVCache cannot feed the model's inputs {', '.join(others)}")

    def _checked(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None, batch: int
    ) -> tuple[Integers, Flags | None]:
        ids = _array("input_ids", input_ids)
        if ids.ndim != 2 or len(ids) != batch or not ids.size:
            raise Error(f"input_ids must have the shape [{batch}, tokens], not {ids.shape}")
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
            if not self.layout.causal and self.layout.padding == "right" and not real.all():
                raise Error("this model's tokens attend to later ones, so it takes no padding")
            ids = ids * real  # padding may hold any id
        # ORT counts a negative id from the end, and a quantised table takes any id.
        if not 0 <= (worst := ids.item(ids.view(np.uint64).argmax())) < self.vocabulary:
            raise Error(f"token id {worst} is outside the vocabulary of {self.vocabulary}")
        return ids, real


def _vocabulary(signature: Signature) -> int:
    shape = signature.logits.shape
    if len(shape) != 3 or shape[2] is None or shape[1] not in (None, signature.fixed_tokens):
        raise Error(
            "KVCache needs logits of the shape [batch, tokens, fixed vocabulary], not "
            f"{list(signature.logits.axes)}; export every token's (genai: no prune_lm_head)"
        )
    return shape[2]


def _refuse_gaps(step: Step) -> None:
    mask = step.attention_mask
    if step.after.lengths.min() == step.total:
        return
    runs = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(axis=1)
    if runs.max() > 1:
        raise Error(
            f"row {runs.argmax()} would have padding between its tokens, which this model may "
            "count as distance, as it computes with its mask; pad only a row's first step, or "
            "rows that have ended"
        )


def _positive(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise Error(f"{name} must be a positive integer, not {value!r}")
    return int(value)


def _integers(name: str, value: ArrayLike) -> Integers:
    array = _array(name, value)
    if array.dtype.kind not in "iu" or not array.size:
        raise Error(f"{name} must be one or more integers, not {value!r}")
    return array.astype(np.int64)


def _is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _like(given: Any, result: NDArray[Any]) -> Any:
    return sys.modules["torch"].from_numpy(result).to(given.device) if _is_torch(given) else result


def _array(name: str, value: Any) -> NDArray[Any]:
    if _is_torch(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise Error(f"{name} has rows of different lengths; pad them") from error
