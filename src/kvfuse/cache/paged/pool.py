"""The pages and state slots of a paged model, and runs on them."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...format import paged
from ...format.errors import Error
from ...format.layout import STATES, StateTensor
from ...session import devices, hosts, memory, runtime
from .. import arguments
from ..binding import Binding
from ..buffers import Kind, empty
from .inputs import Inputs
from .model import PagedModel
from .packing import Packed, Packer, Step

_USUAL_LONGEST = 2**17  # tokens of a row. A longer one has a GPU capture its steps again.
_MOST_SLOTS = 2**31 - 1


class Draws(Protocol):
    """The sampler's side of a step."""

    def bind(self, binding: Binding) -> None: ...


class Result(NamedTuple):
    logits: NDArray[np.float32] | None  # [wanted, vocabulary], unless the session draws
    states: NDArray[Any] | None  # [wanted, width], for a draft head


class _Shelf:
    """Some tensors whose first axis counts pages, or state slots. It has `spare` more."""

    def __init__(self, kinds: list[Kind], count: int, spare: int, page_size: int) -> None:
        self._kinds, self._count = kinds, count
        shapes = [
            [count + spare, *t.shape]
            if isinstance(t := kind.tensor, StateTensor)
            else [count + spare, page_size, t.heads, t.head_size]
            for kind in kinds
        ]
        pairs = list(zip(shapes, kinds, strict=True))
        self.nbytes = sum(math.prod(shape) * kind.type.bitwidth // 8 for shape, kind in pairs)
        try:
            self.buffers = [memory.allocate(shape, kind.type, kind.gpu) for shape, kind in pairs]
        except Error as error:
            raise Error(f"cannot allocate a pool of {self.nbytes / 1e9:.1f} GB: {error}") from error

    def bind(self, io: Any, only_copied: bool = False) -> None:
        for kind, buffer in zip(self._kinds, self.buffers, strict=True):
            if kind.is_copied or not only_copied:
                buffer.bind_input(io, kind.tensor.past)
                buffer.bind_output(io, kind.tensor.present)

    def copy(self, targets: ArrayLike, sources: ArrayLike) -> None:
        to, origins = np.asarray(targets, np.int64), np.asarray(sources, np.int64)
        if to.ndim != 1 or to.shape != origins.shape:
            raise Error("a copy needs a list of targets, and a source for each")
        if not len(to):
            return
        named = np.concatenate([to, np.unique(origins)])
        if named.view(np.uint64).max() >= self._count or len(np.unique(named)) < len(named):
            raise Error(f"a copy needs places below {self._count}, and targets that it names once")
        copies: dict[memory.GpuMemory, list[tuple[int, int, int]]] = {}
        for buffer in self.buffers:
            if not buffer.gpu:
                array = buffer.read().view(np.uint8)
                array[to] = array[origins]
                continue
            first, size = buffer.address, buffer.nbytes // buffer.shape[0]
            copies.setdefault(buffer.gpu, []).extend(
                (first + target * size, first + origin * size, size)
                for target, origin in zip(to.tolist(), origins.tolist(), strict=True)
            )
        for gpu, listed in copies.items():
            devices.copy_on(gpu, np.array(listed, np.int64))


class Pool:
    """What its pages and slots hold at first is not defined. It takes one run or copy at a time."""

    def __init__(
        self,
        model: PagedModel,
        pages: int,
        window_pages: int = 0,
        states: int = 0,
        page_size: int = 16,
    ) -> None:
        self.model, self.page_size = model, arguments.positive("page_size", page_size)
        pages = arguments.positive("pages", pages) if model.kinds else 0
        window_pages = arguments.positive("window_pages", window_pages) if model.window else 0
        states = arguments.positive("states", states) if model.state_kinds else 0
        self._packer = Packer(model, pages, window_pages, states, page_size)
        spare = self._packer.spare_pages
        if (slots := (max(pages, window_pages) + spare) * page_size) > _MOST_SLOTS:
            raise Error(f"cannot allocate a pool of {slots} slots; the limit is {_MOST_SLOTS}")
        self._shelves = (
            _Shelf(model.kinds, pages, spare, page_size),
            _Shelf(model.window_kinds, window_pages, spare, page_size),
            _Shelf(model.state_kinds, states, 0, page_size),
        )
        self.nbytes = sum(shelf.nbytes for shelf in self._shelves)
        kinds = (*model.kinds, *model.window_kinds, *model.state_kinds)
        self._has_copied = any(kind.is_copied for kind in kinds)
        self._run_options, self._turn = runtime.run_options(), hosts.turns_of(model.session)
        with self._turn:
            self._io = model.session.io_binding()
            for shelf in self._shelves:
                shelf.bind(self._io)
        columns = -(-min(model.longest or _USUAL_LONGEST, _USUAL_LONGEST) // page_size)
        self._inputs, self._binding = Inputs(model.session, self._io, columns), Binding(self._io)

    def prepare(self, step: Step, steps: int = 1) -> Packed:
        """It touches no buffer, so another thread may be running the step before.

        With more `steps`, each row is then fed its own draws. Its tables must cover those too, and
        its state goes on in the slot that it writes.
        """
        return self._packer.pack(step, steps)

    def run(
        self, step: Step | Packed, draws: Draws | None = None, with_states: bool = False
    ) -> Result:
        """Other threads run meanwhile. If it raises for an input, nothing has changed."""
        model, ready = self.model, self.prepare(step) if isinstance(step, Step) else step
        if (draws is None) != (paged.LOGITS in model.outputs):
            raise Error("a step has draws if, and only if, its session was opened to draw")
        ids = ready.tokens.tolist()  # NumPy's reductions would let go of the GIL
        for token in (min(ids), max(ids)):
            if not 0 <= token < model.vocabulary:
                raise Error(f"token id {token} is outside the vocabulary of {model.vocabulary}")
        logits = self._room(paged.LOGITS, ready.draw_count, 1)
        states = self._room(STATES, *ready.inputs[paged.TOKEN_IDS].shape)
        try:
            with self._turn:
                for shelf in self._shelves if self._has_copied else ():
                    shelf.bind(self._io, only_copied=True)
                self._inputs.bind(ready.inputs)
                if draws is not None:
                    draws.bind(self._binding)
                for name, array in ((paged.LOGITS, logits), (STATES, states)):
                    if array is not None:
                        kind = int(model.outputs[name].type)
                        self._io.bind_output(name, "cpu", 0, kind, array.shape, array.ctypes.data)
                model.session.run_with_iobinding(self._io, self._run_options)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise Error(runtime.cause(error)) from error
        count = len(ready.wanted)
        return Result(
            None if logits is None else logits[:count, 0].astype(np.float32, copy=False),
            states[0, ready.wanted] if states is not None and with_states else None,
        )

    def copy_pages(self, targets: ArrayLike, sources: ArrayLike) -> None:
        self._shelves[0].copy(targets, sources)

    def copy_window_pages(self, targets: ArrayLike, sources: ArrayLike) -> None:
        self._shelves[1].copy(targets, sources)

    def copy_states(self, targets: ArrayLike, sources: ArrayLike) -> None:
        self._shelves[2].copy(targets, sources)

    def _room(self, name: str, *shape: int) -> NDArray[Any] | None:
        """For an output, if the model has it."""
        if (output := self.model.outputs.get(name)) is None:
            return None
        return empty(name, (*shape, output.shape[-1] or 0), output.type.numpy())
