"""What one run of a session that samples for requests is given, and what it has drawn."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..format import draws as names
from ..format.draws import LOGPROB_COLUMNS, MOST_LOGPROBS, DrawSettings
from ..format.errors import Error
from ..format.types import DataType
from ..session import devices, memory
from .binding import Binding
from .sampler import Sampler
from .slots import Flags, Integers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FED = names.SEEDS, names.SETTINGS, names.TEXTS, names.TOLD, names.EDITS, names.MASKS

_IDLE = np.array(DrawSettings(), np.float32)
_POSITION = DrawSettings._fields.index("position")


class Logprobs(NamedTuple):
    """Of the model's own logits, before any penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest first


class Lists(NamedTuple):
    """SampleRequests' inputs that the draws share."""

    told: NDArray[np.int32] = np.zeros((2, 0), np.int32)
    edits: NDArray[np.float32] = np.zeros((3, 0), np.float32)
    masks: NDArray[np.int32] = np.zeros(0, np.int32)


def allocate_texts(session: "InferenceSession", count: int, longest: int) -> memory.Buffer:
    if all(tensor.name != names.TEXTS for tensor in session.get_inputs()):
        raise Error('this needs a session that was opened with samples="requests"')
    gpu = devices.input_memories(session).get(names.TEXTS)
    return memory.allocate((count, longest), DataType.INT32, gpu)


class DrawStep:
    """After the run, `tokens` [draws, steps] holds the tokens, or -1 where there is none."""

    def __init__(
        self, texts: memory.Buffer, seeds: Integers, settings: NDArray[np.float32], lists: Lists
    ) -> None:
        self.texts, self.seeds, self.settings, self.lists = texts, seeds, settings, lists
        self.tokens = np.full(seeds.shape, -1, np.int64)
        self.table = np.empty((*seeds.shape, LOGPROB_COLUMNS), np.float32)  # of logprobs
        self.on_bound: Callable[[], None] | None = None  # the run comes next

    @classmethod
    def of_sampler(cls, texts: memory.Buffer, sampler: Sampler, seeds: Integers) -> "DrawStep":
        settings = np.tile(_IDLE, (len(seeds), 1))
        settings[:, : len(sampler.settings)] = sampler.settings
        return cls(texts, seeds, settings, Lists())

    def bind(self, binding: Binding) -> None:
        """Keep this step until it has run."""
        io = binding.io
        io.bind_cpu_input(names.SEEDS, self.seeds)
        io.bind_cpu_input(names.SETTINGS, self.settings)
        for name, array in zip((names.TOLD, names.EDITS, names.MASKS), self.lists, strict=True):
            binding.give(name, array)
        binding.share(names.TEXTS, names.NEW_TEXTS, self.texts)
        for name, output in ((names.TOKENS, self.tokens), (names.LOGPROBS, self.table)):
            io.bind_output(name, "cpu", 0, output.dtype.type, output.shape, output.ctypes.data)
        if self.on_bound:
            self.on_bound()

    def logprobs(self, draw: int, at: int = 0) -> Logprobs:
        """Of a draw whose settings ask for them; `at` is one of its steps."""
        own, *row = self.table[draw, at].tolist()
        top = zip(row[MOST_LOGPROBS:], row, strict=False)
        return Logprobs(int(self.tokens[draw, at]), own, [(int(t), p) for t, p in top if t >= 0])


class RowDraws:
    """A step's draws, dealt evenly to a cache's rows. A call may take several runs to make them."""

    def __init__(self, whole: DrawStep, batch: int, rows: Integers | None) -> None:
        """`rows` are those of the cache that make up the `batch`."""
        self._whole = whole
        self._draws = np.arange(len(whole.seeds)).reshape(batch, -1)
        if rows is not None:  # which `of_rows` will be given
            self._draws = self._draws[(np.arange(rows.max() + 1)[:, None] == rows).argmax(axis=1)]
        self._positions = whole.settings[:, _POSITION].astype(np.int64)
        self._is_made = np.broadcast_to(self._positions[:, None] < 0, whole.seeds.shape).copy()

    def of_rows(self, rows: Integers) -> "RowDraws":
        part = object.__new__(RowDraws)
        vars(part).update(vars(self), _draws=self._draws[rows])
        return part

    def at(self, positions: Integers, steps: int, is_stepping: Flags | None) -> "RunDraws":
        """Those for the first of `steps` tokens at `positions` [rows, n]. Other places idle."""
        whole, count = self._whole, self._draws.shape[1]
        first = self._positions[self._draws[:, :1]]
        later = positions - first
        is_asked = (first >= 0) & (later >= 0) & (later + steps <= count * whole.seeds.shape[1])
        if is_stepping is not None:
            is_asked &= is_stepping[:, None]
        draws = (self._draws[:, :1] + later * (count > 1))[is_asked]
        columns = (later * (count == 1))[is_asked][:, None] + np.arange(steps)
        asked = np.flatnonzero(is_asked)
        seeds = np.zeros((positions.size, steps), np.int64)
        settings = np.tile(_IDLE, (positions.size, 1))
        seeds[asked], settings[asked] = whole.seeds[draws[:, None], columns], whole.settings[draws]
        settings[asked, _POSITION] = positions[is_asked]
        run = DrawStep(whole.texts, seeds, settings, whole.lists)
        run.on_bound = whole.on_bound

        def keep() -> None:
            places = draws[:, None], columns
            whole.tokens[places], whole.table[places] = run.tokens[asked], run.table[asked]
            self._is_made[places] = True
            np.maximum(run.tokens, 0, out=run.tokens)  # a request's failure is not the call's

        return RunDraws(run, keep)

    def check_made(self) -> None:
        if not self._is_made.all():
            raise Error("a draw's position is not that of its row's next token")


class RunDraws(NamedTuple):
    step: DrawStep
    keep: Callable[[], None] = lambda: None

    def deliver(self, tokens: Integers) -> None:
        """To the start of their memory, as a run itself would."""
        self.keep()
        tokens.reshape(-1)[: self.step.tokens.size] = self.step.tokens.reshape(-1)
