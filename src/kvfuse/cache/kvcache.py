"""`KVCache`: its calls, each checked and then turned into steps of its rows."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..format.errors import Error
from ..session import opening, runtime
from . import arguments, buffers, feeding
from .draws import DrawStep, RowDraws
from .picked import Picked
from .rows import Rows
from .runner import Inputs, Request, Result, Runner
from .sampler import GREEDY, Sampler
from .slots import Flags, Integers, SharedSlots

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession

Logits = NDArray[np.floating[Any]]
_Feed = Callable[[feeding.Fed, Request, NDArray[Any], Flags | None], Result]

_ALL_LOGITS = Request(each=True)


class KVCache:
    """`batch` sequences of up to `capacity` tokens. Each gets the logits of a run of its own text.

    `inputs` holds the values of the model's further inputs, such as LoRA weights, by name. A call
    that raises leaves the cache as it was.
    """

    def __init__(
        self,
        session: "InferenceSession",
        batch: int = 1,
        capacity: int = 4096,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        batch = arguments.positive("batch", batch)
        capacity = arguments.positive("capacity", capacity)
        if not isinstance(session, runtime.onnxruntime().InferenceSession):
            raise Error(
                f"KVCache needs a session, as kvfuse.session returns; not {reprlib.repr(session)}"
            )
        self._runner = runner = Runner(session)
        self._signature = signature = runner.signature
        self.session, self.layout, self.vocabulary = session, runner.layout, runner.vocabulary
        self.fixed_tokens, self.embedding_width = signature.fixed_tokens, signature.embedding_width
        self.bytes_per_token = buffers.bytes_per_token(runner.kinds + runner.window_kinds)
        # Without sliding windows, which stop growing.
        self.lasting_bytes_per_token = buffers.bytes_per_token(runner.kinds)
        self._rows = Rows(runner, batch, capacity, self._checked_inputs(inputs, batch))
        # Whether `sample` runs its steps back to back on the GPU, with no host between them.
        self.runs_ahead = (
            signature.samples
            and signature.can_advance
            and type(self._rows.slots) is not SharedSlots
            and opening.is_all_on_gpu(session)
        )
        self.gpu = next((kind.gpu for kind in runner.kinds + runner.window_kinds), None)
        # Whether rows can come, go and step on their own.
        self.has_separate_rows = not (
            signature.fixed_batch or type(self._rows.slots) is SharedSlots
        )
        # [batch, tokens, width] of the last step, if the model puts them out for a draft head.
        self.states: NDArray[Any] | None = None

    @property
    def batch(self) -> int:
        return self._rows.batch

    @property
    def capacity(self) -> int:
        return self._rows.capacity

    @property
    def lengths(self) -> Integers:
        """The number of real tokens that each row holds."""
        return self._rows.slots.lengths.flatten()

    @property
    def nbytes(self) -> int:
        """Of the buffers that it holds now."""
        return self._rows.nbytes

    def bytes_a_step(self, length: int) -> int:
        """What a row of that length moves to or from memory for its next token."""
        runner = self._runner
        return buffers.bytes_a_step(runner.kinds + runner.window_kinds + runner.state_kinds, length)

    @overload
    def step(
        self,
        input_ids: "torch.Tensor",
        attention_mask: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        last_only: bool = False,
    ) -> "torch.Tensor": ...

    @overload
    def step(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        rows: ArrayLike | None = None,
        last_only: bool = False,
    ) -> Logits: ...

    def step(
        self, input_ids: Any, attention_mask: Any = None, rows: Any = None, last_only: bool = False
    ) -> Any:
        """Appends `input_ids` [batch, tokens] and returns their logits [batch, tokens, vocabulary].

        A model that takes embeddings gets those instead, [batch, tokens, width]. `attention_mask`
        [batch, tokens] is 1 at this step's real tokens and 0 at its padding, whose logits mean
        nothing. Given `rows`, only those rows step, and they are the step's batch. With
        `last_only`, only each row's last real token gets logits: [batch, 1, vocabulary].
        """
        if self._signature.narrows:
            call = "sample" if self._signature.samples else "last_logits"
            raise Error(f"a session that samples has no logits; call `{call}`")
        feed: _Feed = feeding.at_once
        if last_only is not False and arguments.flag("last_only", last_only):
            self._require_causal()
            feed = feeding.for_last
        return self._call(feed, _ALL_LOGITS, input_ids, attention_mask, rows)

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
        request = Request(False, arguments.sampler(sampler), arguments.positive("count", count))
        if count > 1 and self.embedding_width:
            raise Error("the model takes embeddings, so it cannot be fed its draws; use count=1")
        feed = partial(feeding.with_draws, runs_ahead=self.runs_ahead)
        return self._call(feed, request, input_ids, None, rows)

    def sample_each(self, input_ids: Any, sampler: Sampler = GREEDY) -> Any:
        """Appends `input_ids` [batch, tokens] and returns the token that follows each of them.

        These are the draws that `sample` would make one at a time, so one step checks a draft.
        """
        self._require_sampling()
        self._require_causal()
        return self._call(feeding.for_each, Request(True, arguments.sampler(sampler)), input_ids)

    def draw(
        self,
        input_ids: ArrayLike,
        draws: DrawStep,
        attention_mask: ArrayLike | None = None,
        rows: ArrayLike | None = None,
    ) -> None:
        """For the engine: appends `input_ids` [batch, tokens], and makes requests' `draws`.

        There is one for each row or, without a mask, one for each token. Several steps need no
        mask either.
        """
        batch, (count, steps) = len(np.asarray(input_ids)), draws.seeds.shape
        dealt = RowDraws(draws, batch, None if rows is None else np.asarray(rows))
        feed: _Feed = partial(feeding.with_draws, runs_ahead=self.runs_ahead)
        if count > batch or attention_mask is not None:
            self._require_causal()
            feed = feeding.for_each if count > batch else feeding.for_last
        self._call(feed, Request(count > batch, dealt, steps), input_ids, attention_mask, rows)
        dealt.check_made()

    def last_logits(self, input_ids: Any, each: bool = False) -> Any:
        """The float32 logits from which `sample` would draw one token, or `sample_each` each.

        The session must be opened with `samples="host"`.
        """
        if self._signature.samples or not self._signature.narrows:
            raise Error('last_logits needs a session from kvfuse.session(..., samples="host")')
        if arguments.flag("each", each):
            self._require_causal()
        feed = feeding.for_each if each else feeding.at_once

        def widened(*step: Any) -> Result:
            values, states = feed(*step)
            return Result(values.astype(np.float32, copy=False), states)

        return self._call(widened, Request(each), input_ids)

    def reset(self, row: int | None = None) -> None:
        """Empties one row, or all."""
        self.crop(0, row)

    def crop(self, length: ArrayLike, row: int | None = None) -> None:
        """Keeps at most `length` tokens of one row, or of all. It may be a number for each row."""
        rows = np.arange(self.batch) if row is None else arguments.row_numbers([row], self.batch)
        kept = arguments.integers("length", length)
        if kept.shape not in ((), rows.shape) or kept.min() < 0:
            raise Error(
                f"length must be 0 or more, and one number or {len(rows)}, "
                f"not {reprlib.repr(length)}"
            )
        lengths = self._rows.slots.lengths.copy()
        lengths[rows, 0] = np.minimum(lengths[rows, 0], kept)
        self._rows.crop(lengths)

    def reorder(self, rows: ArrayLike) -> None:
        """Gives row i what row `rows[i]` held. Rows may repeat, and the batch may change."""
        self._rows = self._rows.reordered(arguments.row_numbers(rows, self.batch))

    def grow(self, capacity: int) -> None:
        """Makes room for at least `capacity` tokens a row, by copying into larger buffers."""
        if arguments.positive("capacity", capacity) > self.capacity:
            self._rows = self._rows.copy(int(capacity))

    def copy(self) -> "KVCache":
        """Another cache on the same session, which holds the same tokens."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _rows=self._rows.copy(self.capacity))
        return twin

    def __copy__(self) -> "KVCache":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "KVCache":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a KVCache cannot be pickled, as its session and buffers belong to this process; "
            "keep its tokens, and feed them to a new one"
        )

    def _call(
        self, feed: _Feed, request: Request, given: Any, mask: Any = None, named: Any = None
    ) -> Any:
        rows, before = self._rows, self._rows.slots
        try:
            if named is None:
                tokens, real = self._checked(given, mask, rows.batch)
                rows.begin(None, tokens.shape[1])
                result = feed(rows, request, tokens, real)
            else:
                named = arguments.row_numbers(named, rows.batch)
                if len(np.unique(named)) < len(named):
                    raise Error(f"rows names a row twice: {reprlib.repr(named.tolist())}")
                tokens, real = self._checked(given, mask, len(named))
                rows.begin(named, tokens.shape[1])
                request = request.of_rows(named)
                if rows.can_pick(tokens.shape[1]):
                    result = feed(Picked(rows, named), request, tokens, real)
                else:
                    with rows.apart(named, tokens.shape[1] + request.steps - 1) as part:
                        result = feed(part, request, tokens, real)
            rows.end()
            values = arguments.like(given, result.values)
        except BaseException as error:
            rows.slots = before
            if isinstance(error, MemoryError):
                raise Error(f"the step does not fit in memory: {error}") from error
            raise
        self.states = result.states
        return values

    def _checked(self, given: Any, mask: Any, batch: int) -> tuple[NDArray[Any], Flags | None]:
        if tensor := self._runner.embeddings:
            tokens, real = arguments.embeddings(given, mask, batch, tensor)
        else:
            tokens, real = arguments.token_ids(given, mask, batch, self.vocabulary)
        if real is not None and not self.layout.causal and self.layout.padding == "right":
            raise Error("this model's tokens attend to later ones, so it takes no padding")
        return tokens, real

    def _checked_inputs(self, given: object, batch: int) -> Inputs:
        tensors = self._runner.further_inputs
        inputs = arguments.further_inputs({} if given is None else given, tensors)
        if missing := [n for n in tensors if n not in inputs and n not in self._signature.defaults]:
            raise Error(
                f"KVCache cannot feed the model's inputs {', '.join(missing)}; "
                f"give their values as KVCache(..., inputs={{{missing[0]!r}: array}})"
            )
        for name, value in inputs.items():
            if self._signature.is_per_row(tensors[name]) and len(value) != batch:
                raise Error(f"{name} must have the cache's {batch} rows, not {len(value)}")
        return inputs

    def _require_sampling(self) -> None:
        if not self._signature.samples:
            raise Error("sampling needs a session from kvfuse.session(..., samples=True)")

    def _require_causal(self) -> None:
        if not self.layout.causal:
            raise Error("this model's tokens attend to later ones, so they go one at a time")
