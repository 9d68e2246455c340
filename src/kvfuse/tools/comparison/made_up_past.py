"""Steps over a long past that is made up: a prompt of that length would take too long.

Each model's past is laid out from keys and values that it has written itself, so they are in its
own type and scales, and of a size that its queries tell apart. A step of several tokens meets keys
from the first positions, which shows errors in queries and scores. Then one token meets the keys
that this step wrote, which shows errors in those.
"""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache.copying import CopyingCache, to_value, view_of
from ...cache.slots import Step
from ...format.errors import Error
from ...format.layout import Layout
from ...format.types import DataType
from ...session import devices, memory, runtime
from .conversations import SPARE_SLOTS, random_tokens

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

TOKENS = 8  # of a step, and the different ones that a past holds

_SEED_TOKENS = TOKENS + 1  # the first draws most of a trained model's attention, so is left out
_BANDS_AN_OCTAVE = 4
_FIRST_GAIN, _MOST_GAIN = 1 / 16, 256  # the first is for each slot of distance
_LARGEST_VALUE = 6e4  # fits fp16

Rows = dict[str, NDArray[Any]]  # by past: [1, heads, tokens, size]


class Place(NamedTuple):
    positions: int  # the last token's, plus one
    slots: int  # fewer, if position_ids make up for a past that would be too large
    is_shared: bool  # whether all layers use the last one's buffers


class MadeUpPast:
    """It holds `distinct` different tokens at most. A window may end at any of `edges`."""

    def __init__(
        self, session: "InferenceSession", layout: Layout, distinct: int, edges: list[int]
    ) -> None:
        self._session, self._layout, self._edges = session, layout, edges
        self.seeded = cache = CopyingCache(session, layout)
        random, fixed = np.random.default_rng(1), cache.signature.fixed_tokens
        seed, *self._tokens = (
            random_tokens(cache.signature, random, (1, count))
            for count in (_SEED_TOKENS, fixed or TOKENS, 1)
        )
        for tokens in np.split(seed, _SEED_TOKENS if fixed else 1, axis=1):
            cache.step(tokens)
        # Other state, such as a convolution's, has no slot for each token.
        fused = {each.past for each in layout.caches}
        slotted = cache.presents.keys() - {state.past for state in layout.states}
        shapes = {n: cache.signature.inputs[n].shape for n in cache.presents if n in slotted}
        held = {
            name: cache.contents(name)[:, :, :_SEED_TOKENS]
            for name, shape in shapes.items()
            if name in fused or (len(shape) == 4 and shape[2] is None)
        }
        # A cache that evicts may hold fewer.
        self.distinct = min(distinct, *(rows.shape[2] for rows in held.values()))
        self._rows = {name: rows[:, :, -self.distinct :] for name, rows in held.items()}

    def numbers_a_slot(self, is_shared: bool) -> int:
        return sum(self._rows[name][0, :, 0].size for name in {*self._donors(is_shared).values()})

    def logits(self, place: Place, in_place: bool = False) -> NDArray[np.float32]:
        """[tokens, vocabulary], of the steps that end at `place`."""
        donors = self._donors(place.is_shared)
        rows, logits = {name: self._rows[name] for name in donors.values()}, []
        for tokens, total in zip(self._tokens, (place.slots - 1, place.slots), strict=True):
            cache, count = copy.copy(self.seeded), tokens.shape[1]
            cache.static_length = cache.static_length and (cache.fixed_length or place.slots)
            empty = cache.slots.cropped(np.zeros((1, 1), np.int64))
            step = empty.plan(np.zeros((1, total - count), np.int64), None).after.plan(tokens, None)
            step = step._replace(position_ids=step.position_ids + place.positions - place.slots)
            width = cache.static_length or (total + SPARE_SLOTS if in_place else step.past)
            try:
                pasts = self._laid_out(rows, step, width)
                result, presents = _run(self._session, cache, step, pasts, donors, in_place)
                for name, present in presents:
                    # A buffer may be longer than its tokens, and a cache that evicts is shorter.
                    written = present[:, :, :total][:, :, -count:]
                    both = np.concatenate([rows[name], written], axis=2)
                    rows[name] = both[:, :, -self.distinct :]
            except Exception as error:  # ORT's exceptions share no narrower base
                raise Error(runtime.cause(error)) from error
            del presents, present, written  # before the next step allocates its own
            logits.append(result.reshape(-1, result.shape[-1]).astype(np.float32))
        return np.concatenate(logits)

    def _donors(self, is_shared: bool) -> dict[str, str]:
        """For each past, the one whose buffers it uses: the last of its kind to be written."""
        kinds = {
            cache.past: (index % 2, self._rows[cache.past].shape)
            for index, cache in enumerate(self._layout.caches if is_shared else ())
        }
        last = {kind: name for name, kind in kinds.items()}
        return {name: last[kinds[name]] if name in kinds else name for name in self._rows}

    def _laid_out(self, rows: Rows, step: Step, width: int) -> Iterator[tuple[str, memory.Buffer]]:
        """In bands that widen with distance, so that a window of any size sees a mix of its own."""
        distances = np.maximum(step.past - np.arange(width), 1)
        bands = (_BANDS_AN_OCTAVE * np.log2(distances)).astype(np.int64)
        cycles = np.tile(np.arange(self.distinct), (bands[0] // self.distinct + 1, 1))
        chosen = np.random.default_rng(0).permuted(cycles, axis=1).ravel()[bands]
        # One slot more or less among thousands would not show, so those at an edge are louder.
        gains = {
            slot: np.clip(edge * _FIRST_GAIN, 1, _MOST_GAIN)
            for edge in self._edges
            for slot in range(max(step.total - edge - 2, 0), min(step.total - edge + 1, step.past))
        }
        values = {cache.past for cache in self._layout.caches[1::2]}
        for name, each in rows.items():
            value = _empty(each.shape, DataType.from_numpy(each.dtype), None, width)
            array = each.take(chosen, axis=2, out=value.read(), mode="clip")  # so unbuffered
            for slot, gain in gains.items() if name in values else ():
                loud = array[:, :, slot].astype(np.float32) * gain
                array[:, :, slot] = loud.clip(-_LARGEST_VALUE, _LARGEST_VALUE)
            yield name, value


def _run(
    session: "InferenceSession",
    cache: CopyingCache,
    step: Step,
    on_host: Iterator[tuple[str, memory.Buffer]],
    donors: dict[str, str],
    in_place: bool,
) -> tuple[NDArray[Any], Iterator[tuple[str, NDArray[Any]]]]:
    """The logits, and each donor's present. Layers run in turn, so they can share buffers."""
    gpus = devices.input_memories(session)
    pasts = {name: value.on(gpus.get(name)) for name, value in on_host}
    presents = pasts if in_place else {}
    if len(pasts) < len(donors) and not in_place:
        length = cache.static_length or step.total
        presents = {
            name: _empty(past.shape, past.type, past.gpu, length) for name, past in pasts.items()
        }
    states = cache.pasts.keys() - donors.keys()
    inputs = {name: _counting(cache.pasts[name], step.past) for name in states} | cache.feed(step)
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(cache.signature.logits.name)
    for name, donor in donors.items():
        pasts[donor].bind_input(binding, name)
        if presents:
            presents[donor].bind_output(binding, cache.presents[name])
        else:
            binding.bind_output(cache.presents[name])
    session.run_with_iobinding(binding, runtime.run_options())
    logits, *outputs = binding.get_outputs()
    if presents:
        return view_of(logits).copy(), ((name, each.read()) for name, each in presents.items())
    return view_of(logits).copy(), _views(dict(zip(donors, outputs, strict=True)))


def _views(values: dict[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each is valid until the next is asked for."""
    for name, value in values.items():
        yield name, view_of(value)


def _counting(state: Any, past: int) -> Any:
    """A counter of tokens must count the made-up ones."""
    array = view_of(state)
    is_counter = array.dtype.kind == "i" and array.size == 1 and array.item() == _SEED_TOKENS
    return to_value(np.full_like(array, past)) if is_counter else state


def _empty(
    shape: tuple[int, ...], dtype: DataType, gpu: memory.GpuMemory | None, slots: int
) -> memory.Buffer:
    batch, heads, _, size = shape
    return memory.allocate((batch, heads, slots, size), dtype, gpu)
