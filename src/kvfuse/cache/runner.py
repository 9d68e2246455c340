"""One run of a rewritten model on a cache's buffers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format.draws import SEEDS, SETTINGS, TEXTS, TOKENS
from ..format.errors import Error
from ..format.findings import Findings
from ..format.layout import STATES, read_layout
from ..format.types import DataType
from ..session import hosts, opening, runtime
from . import buffers, logits
from .binding import Binding
from .buffers import Bindable, empty
from .draws import FED, DrawStep, RowDraws, RunDraws, allocate_texts
from .sampler import GREEDY, Sampler
from .signature import Signature, Tensor
from .slots import Flags, Integers, Step

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

PREFILL_CHUNK = 2048  # tokens; bounds the memory that a long prompt takes
_CHUNK_WITH_LOGITS = 256
_NOT_NUMPYS = 2  # dtype.isbuiltin of a type that another package adds

Inputs = Mapping[str, NDArray[Any]]


class Request(NamedTuple):
    """What a step is to return: logits, or with a sampler tokens."""

    each: bool  # for each of its tokens, or only for the last
    sampler: Sampler | RowDraws | None = None
    steps: int = 1  # more than one: the GPU feeds each drawn token itself
    is_read: bool = True  # or else the step only fills the cache

    def of_rows(self, rows: Integers) -> "Request":
        return self._replace(sampler=self.sampler and self.sampler.of_rows(rows))


class Result(NamedTuple):
    values: NDArray[Any]  # tokens [batch, n], or logits [batch, n, vocabulary]
    states: NDArray[Any] | None  # [batch, tokens, width], if the model has them for a draft head

    def of_row(self, row: int) -> "Result":
        states = None if self.states is None else self.states[row : row + 1]
        return Result(self.values[row : row + 1], states)

    def take(self, rows: Flags | Integers, other: "Result", origins: Flags | slice) -> None:
        for target, source in zip(self, other, strict=True):
            if target is not None and source is not None:
                target[rows] = source[origins]


class Runner:
    """A session, once it is known to run in place. Caches that share one may share this."""

    def __init__(self, session: "InferenceSession") -> None:
        self.session = session
        self.layout = layout = read_layout(session.get_modelmeta().custom_metadata_map)
        self.signature = signature = Signature(session)
        self._check_model()
        self.vocabulary = _fixed_width(signature.logits, "vocabulary")
        self.further_inputs = self._further_inputs()
        self.embeddings = signature.tokens if len(signature.tokens.shape) == 3 else None
        if self.embeddings:
            _fixed_width(self.embeddings, "width")
        self._states = signature.outputs.get(STATES)
        self._state_width = self._states and _fixed_width(self._states, "width")
        types = [signature.inputs[tensor.past].type for tensor in layout.tensors]
        kinds = buffers.kinds_of(session, layout.tensors, types)
        caches = list(zip(layout.caches, kinds, strict=False))
        self.kinds = [kind for cache, kind in caches if not cache.window]  # of whole texts
        self.window_kinds = [kind for cache, kind in caches if cache.window]
        self.window = max(cache.window for cache in layout.caches)
        self.state_kinds = kinds[len(caches) :]
        mask = signature.step_inputs.get("attention_mask")
        # Whether a run can take some rows of larger buffers, which its mask names.
        self.picks_rows = (
            (layout.takes_marks or layout.takes_row_ends)
            and layout.takes_picks
            and (mask is not None and mask.type == DataType.INT64)
            and not signature.fixed_batch
            and opening.has_kernels(session)
        )
        self._widens = signature.logits.type == DataType.BFLOAT16
        self._logit_dtype = np.dtype(np.float32) if self._widens else signature.logits.type.numpy()
        self._logit_type = int(signature.logits.type)
        self._run_options, self._turn = runtime.run_options(), hosts.turns_of(session)
        # A Sampler has no text, but a session that draws for requests must be given some.
        self._no_texts = allocate_texts(session, 1, 1) if TEXTS in signature.inputs else None
        # The cheapest way to fill the cache, and how many tokens to give it at a time.
        each = not (signature.narrows or signature.last_only or signature.takes_logit_count)
        self.filling = Request(each, GREEDY if signature.samples else None, is_read=False)
        self.chunk = signature.fixed_tokens or (_CHUNK_WITH_LOGITS if each else PREFILL_CHUNK)

    def binding(self, presents: Mapping[Bindable, Bindable], inputs: Inputs) -> Binding:
        """`presents` are by their pasts."""
        with self._turn:
            io = self.session.io_binding()
            for past, present in presents.items():
                past.bind(io, present)
            for name in self.layout.idle_inputs:
                self._bind(io, name, np.zeros((), self.signature.inputs[name].type.numpy()))
            for name, value in inputs.items():
                self._bind(io, name, value)
        return Binding(io, [pair for past in presents for pair in past.copied])

    def result(self, request: Request, batch: int, tokens: int) -> Result:
        """Room for what a step returns."""
        count = tokens if request.each else request.steps
        if request.sampler:
            values = empty("the tokens", (batch, count), np.int64)
        else:
            values = empty("the logits", (batch, count, self.vocabulary), self._logit_dtype)
        if not (self._states and self._state_width):
            return Result(values, None)
        shape = batch, tokens, self._state_width
        return Result(values, empty(STATES, shape, self._states.type.numpy()))

    def run(
        self, step: Step, binding: Binding, request: Request, real: Flags | None, result: Result
    ) -> None:
        """Fills `result`. `real` is the mask that `step` was planned from."""
        (values, states), io, signature = result, binding.io, self.signature
        batch, tokens = step.input_ids.shape[:2]
        count = tokens if request.each else 1
        try:
            inputs = signature.feed(step, count)  # kept: on the CPU, a binding borrows the arrays
            draws = self._draws(step, request, real)
            with self._turn:
                for name, past in binding.copied:
                    past.bind_input(io, name)
                for name, value in inputs.items():
                    self._bind(io, name, value)
                if draws:
                    draws.step.bind(binding)
                elif isinstance(request.sampler, Sampler):
                    drawn = _bind_sampler(binding, request.sampler, step, request)
                else:
                    self._bind_logits(binding, batch, count, values)
                if self._states and states is not None:
                    shape, kind = (batch, tokens, states.shape[2]), int(self._states.type)
                    io.bind_output(STATES, "cpu", 0, kind, shape, states.ctypes.data)
                self.session.run_with_iobinding(io, self._run_options)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(runtime.cause(error)) from error
        if draws:
            draws.deliver(values)
        elif request.sampler:
            values.reshape(-1)[: drawn.size] = drawn.reshape(-1)
        if not request.is_read:
            return
        if self._widens and not request.sampler:
            logits.widen(values, batch * count * self.vocabulary)
        if real is not None and real.shape[1] > 1:
            for array in (values if request.each else None, states):
                if array is not None:
                    logits.spread(array, step, real)
        are_sound = _are_drawn if request.sampler else logits.are_sound
        if are_sound(values):
            return
        places = () if real is None else np.argwhere(real[:, -values.shape[1] :])
        if real is None or not all(are_sound(values[row, at : at + 1]) for row, at in places):
            raise Error(f"the logits are not finite{logits.REMEDY * self.layout.has_fp16}")

    def _bind(self, binding: Any, name: str, value: NDArray[Any]) -> None:
        """The caller keeps `value` alive.

        ORT's conversion of arrays knows neither bfloat16 and fp8, nor inputs that have defaults.
        """
        if value.dtype.isbuiltin == _NOT_NUMPYS or name in self.signature.defaults:
            kind = int(DataType.from_numpy(value.dtype))
            binding.bind_input(name, "cpu", 0, kind, value.shape, value.ctypes.data)
        else:
            binding.bind_cpu_input(name, value)

    def _draws(self, step: Step, request: Request, real: Flags | None) -> RunDraws | None:
        """If the session draws for requests."""
        if isinstance(sampler := request.sampler, RowDraws):
            positions = step.position_ids + 1 if request.each else step.after.lengths
            is_stepping = None if real is None else np.asarray(real.any(axis=1))
            return sampler.at(positions, request.steps, is_stepping)
        if not (sampler and self._no_texts):
            return None
        seeds = _seeds(sampler, step, request)
        return RunDraws(DrawStep.of_sampler(self._no_texts, sampler, seeds))

    def _bind_logits(self, binding: Binding, batch: int, count: int, values: NDArray[Any]) -> None:
        signature = self.signature
        shape: tuple[int, ...] = batch, count, self.vocabulary
        if signature.narrows:
            binding.give(SEEDS, np.zeros((batch * count, 1), np.int64))
            shape = batch * count, 1, self.vocabulary
        elif len(signature.logits.shape) == 2:
            shape = batch, self.vocabulary
        name, address = signature.logits.name, values.ctypes.data
        binding.io.bind_output(name, "cpu", 0, self._logit_type, shape, address)

    def _check_model(self) -> None:
        layout, signature = self.layout, self.signature
        if unfused := layout.unfused_layers:
            refusal = Findings.read(self.session.get_modelmeta().custom_metadata_map).refusal
            raise Error(
                f"{unfused} of the model's attention layers are not fused, so its cache cannot be "
                f"written in place; {refusal or '`kvfuse inspect` says why'}"
            )
        is_told_lengths = signature.takes_padding or layout.lengths_from_positions
        if signature.has_full_mask or not (is_told_lengths and layout.in_place):
            raise Error(
                "the model does not take its length from attention_mask or seqlens_k, so its cache "
                "cannot be written in place; call the session's `run` as for the original"
            )
        if layout.states and (length := layout.rotary_switch or layout.steady_length):
            raise Error(
                f"the model has recurrent states, and its rotation changes at {length} tokens; "
                "call the session's `run` as for the original"
            )

    def _further_inputs(self) -> dict[str, Tensor]:
        """Those that the caller may give: they hold for as long as the cache does."""
        signature, layout = self.signature, self.layout
        fed = {tensor.name for tensor in signature.step_inputs.values()} | {*FED}
        fed |= {tensor.past for tensor in layout.tensors} | {*layout.idle_inputs}
        tensors = signature.inputs | signature.defaults
        others = {name: tensor for name, tensor in tensors.items() if name not in fed}
        states, token_axis = signature.presents(layout), signature.tokens.axes[1]
        if changing := [
            name
            for name, tensor in others.items()
            if name in states or (isinstance(token_axis, str) and token_axis in tensor.axes)
        ]:
            raise Error(
                f"KVCache cannot feed the model's inputs {', '.join(changing)}, which change with "
                "each step; call the session's `run` as for the original"
            )
        return others


def _bind_sampler(binding: Binding, sampler: Sampler, step: Step, request: Request) -> Integers:
    """Returns where the run puts its tokens."""
    seeds = _seeds(sampler, step, request)
    binding.give(SEEDS, seeds)
    binding.give(SETTINGS, sampler.settings)
    return binding.room(TOKENS, seeds)


def _seeds(sampler: Sampler, step: Step, request: Request) -> Integers:
    if sampler.is_greedy:
        rows = step.position_ids.size if request.each else len(step.position_ids)
        return np.zeros((rows, request.steps), np.int64)
    if request.each:
        return sampler.seeds(step.position_ids + 1).reshape(-1, 1)
    return sampler.seeds(step.after.lengths + np.arange(request.steps))


def _are_drawn(tokens: Integers) -> bool:
    """Sample gives -1 for logits that are not finite."""
    return tokens.item(tokens.argmin()) >= 0


def _fixed_width(tensor: Tensor, what: str) -> int:
    if len(tensor.shape) not in (2, 3) or not (width := tensor.shape[-1]):
        raise Error(
            f"KVCache needs {tensor.name} of the shape [batch, tokens, fixed {what}], "
            f"not {list(tensor.axes)}"
        )
    return width
