"""Chooses the far positions at which both models are run, within bounds on memory and time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import onnx_ir as ir

from ...format.errors import Error
from ...format.layout import Layout
from ...format.ops import ATTENTION
from . import quantisers, thresholds
from .conversations import Logits, require_finite
from .made_up_past import TOKENS, MadeUpPast, Place

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FAR = "far position"

# In a cache's numbers. At 128K positions, Llama 3.1 8B has 2**27 in each of its 64 tensors.
MOST_HELD = 2**28  # by a past; beyond that, the layers share one
MOST_READ = 2**33  # by all layers in one step
_MOST_READ_IN_ALL = 2 * MOST_READ  # summed over the lengths
_MOST_LENGTHS = 8
_UNLIMITED = 2**15  # positions, if neither the model nor its config has a limit
_SHORTEST = 3 * TOKENS
_REFUSED = "stock ONNX Runtime cannot run the original there: {}"


class FarSteps:
    """`limit` is the number of positions that the original's config states."""

    def __init__(
        self, original: ir.Model, rewritten: ir.Model, layout: Layout, limit: int | None
    ) -> None:
        self._layout, self._limit = layout, limit or 0
        self._thresholds = thresholds.thresholds(original)
        self._most_positions = thresholds.rotary_rows(original) or thresholds.LONGEST
        # 8-bit codes cannot be made louder, and mean something else to another layer's scales.
        has_codes = bool(quantisers.eight_bit_inputs(rewritten))
        self._edges = [] if has_codes else self._thresholds
        reads_own_only = 2 * sum(map(ATTENTION.matches, rewritten.graph)) == len(layout.caches)
        self._can_share = reads_own_only and not (layout.unfused_layers or has_codes)
        self._distinct = TOKENS
        self.places: list[Place] = []
        self.skipped: dict[str, str] = {}

    def choose(self, original: "InferenceSession") -> Logits:
        """Settles on lengths that the original accepts, and returns its logits there."""
        past = self._past(original)
        self._distinct, read = past.distinct, past.numbers_a_slot(is_shared=False)
        apart = MOST_HELD // read
        shared = min(MOST_HELD // past.numbers_a_slot(is_shared=True), MOST_READ // read)
        longest = max(apart, shared) if self._can_share else apart
        logits: Logits = {}
        refusal, slots_left = "", _MOST_READ_IN_ALL // read
        for place in self._candidates(past, apart, longest):
            is_repeat = self.places and self.places[-1].positions - place.positions < TOKENS // 2
            if is_repeat or place.slots > slots_left or len(self.places) == _MOST_LENGTHS:
                continue
            try:
                require_finite(result := past.logits(place))
            except Error as error:
                refusal = refusal if self.places else _REFUSED.format(error)
                continue
            logits[FAR, place.positions] = result
            self.places.append(place)
            slots_left -= place.slots
        self._note_shortfall(refusal, (apart, longest))
        return logits

    def play(self, session: "InferenceSession", in_place: bool = False) -> Logits:
        past, logits = self._past(session), {}
        for place in self.places:
            try:
                logits[FAR, place.positions] = past.logits(place, in_place)
            except Error as error:
                if not 0 < self._limit < place.positions:
                    raise Error(f"at length {place.positions}: {error}") from error
                reason = f"it is past the config's limit, and the rewrite refuses it: {error}"
                self.skipped[f"length {place.positions}"] = reason
        return logits

    def play_original(self, session: "InferenceSession") -> Logits:
        """In 16 bits, an original may overflow at a position that it takes in float32."""
        past, logits = self._past(session), {}
        for place in list(self.places):
            try:
                require_finite(result := past.logits(place))
                logits[FAR, place.positions] = result
            except Error as error:
                self.places.remove(place)
                self.skipped[f"length {place.positions}"] = _REFUSED.format(error)
        return logits

    def _past(self, session: "InferenceSession") -> MadeUpPast:
        return MadeUpPast(session, self._layout, self._distinct, self._edges)

    def _candidates(self, past: MadeUpPast, apart: int, longest: int) -> Iterator[Place]:
        """From the farthest down. What starts at one threshold is checked at the next."""
        farthest, last = self._limit or _UNLIMITED, max(self._thresholds, default=0)
        if last > (self._limit or farthest // 2):
            farthest = 2 * last
        farthest = min(farthest, self._most_positions, past.seeded.fixed_length or farthest)
        takes_positions = "position_ids" in past.seeded.signature.step_inputs
        can_jump = takes_positions and not self._layout.lengths_from_positions
        lengths = {farthest, farthest // 4, longest, apart, self._limit, *self._thresholds}
        for length in sorted(lengths, reverse=True):
            if _SHORTEST <= length <= farthest and (can_jump or length <= longest):
                slots = min(length, longest)
                yield Place(length, slots, is_shared=slots > apart)

    def _note_shortfall(self, refusal: str, bounds: tuple[int, int]) -> None:
        if not self.places:
            self.skipped[FAR] = refusal or f"the model has fewer than {_SHORTEST} positions"
            return
        positions, slots, _ = self.places[0]
        if slots in bounds and slots < max([self._limit, *self._thresholds]):
            reason = "it would take more memory or time than verify allows itself"
            self.skipped[f"a past of over {slots} tokens"] = reason
        elif refusal and positions < self._limit:
            self.skipped[f"positions past {positions}"] = refusal
