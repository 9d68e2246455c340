"""Comparing a rewritten model's logits with those of its original under stock ONNX Runtime."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from . import devices, sessions, yardstick
from .cache import KVCache
from .copying import CopyingCache, padding_of
from .graph_passes import Error, files
from .graph_passes.layout import METADATA_KEY, Layout
from .graph_passes.ops import DOMAIN
from .signature import Signature, read_layout
from .slots import Flags, Integers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FLOAT32_LIMIT = 1e-4
PROMPT_TOKENS = 19
PADDED = "padded batch"

_MOST_EXCUSED = 0.1  # a larger error may be a wrong window or top-k, however the original rounds
_DECODE_STEPS = 4
_SECOND_TURN_TOKENS = 6
_PADDED_LENGTHS = (9, 2, 6)
_SPARE_SLOTS = 5  # so that a capacity taken for the length shows

Logits = dict[str, NDArray[np.float32]]  # by stage: [real tokens, vocabulary]


@dataclass(frozen=True)
class Check:
    mode: str  # "copying", "in place" or "no library"
    stage: str  # "prompt", "decode", "second turn" or "padded batch"
    error: float  # the largest difference over the largest logit; infinite if one is not finite
    passed: bool


@dataclass
class Verification:
    """How far the rewritten model's logits are from the original's, computed in float32."""

    device: str
    limit: float
    own_error: float | None  # of the original in 16 bits; None if all is float32
    checks: list[Check] = field(default_factory=list)
    failed_runs: dict[str, str] = field(default_factory=dict)  # the reason, by mode
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by mode or stage
    is_conclusive: bool = True  # False if the original's own error could hide a wrong model

    @property
    def passed(self) -> bool:
        return self.is_conclusive and self._is_within_limit()

    def _is_within_limit(self) -> bool:
        return not self.failed_runs and all(check.passed for check in self.checks)

    def worst(self, mode: str | None = None) -> float:
        """The largest error, in one mode or in all."""
        errors = [check.error for check in self.checks if mode in (None, check.mode)]
        return max(errors, default=math.inf)

    def __str__(self) -> str:
        stages = dict.fromkeys(check.stage for check in self.checks)
        lines = [f"{'on ' + self.device:12}" + "".join(f"{stage:>14}" for stage in stages)]
        for mode in dict.fromkeys(check.mode for check in self.checks):
            cells = (
                f"{'' if check.passed else 'BAD '}{check.error:.1e}"
                for check in self.checks
                if check.mode == mode
            )
            lines.append(f"{mode:12}" + "".join(f"{cell:>14}" for cell in cells))
        lines += [f"Failed to run {mode}: {reason}" for mode, reason in self.failed_runs.items()]
        lines += [f"Skipped {what}: {reason}" for what, reason in self.skipped.items()]
        verdict = "The logits match" if self.passed else "MISMATCH"
        own = f"; the original's own is {self.own_error:.1e}" if self.own_error else ""
        summary = f"{verdict}: the relative error may be {self.limit:.1e}{own}."
        if self._is_within_limit() and not self.is_conclusive:
            summary = (
                f"INCONCLUSIVE: rounding alone moves the original's logits by {self.own_error:.1e}"
                ", which could hide a wrong model. Verify in float32, or give a --tolerance."
            )
        return "\n".join([*lines, summary])


class _Turn(NamedTuple):
    stage: str
    ids: Integers
    real: Flags


def verify(
    original: files.StrPath,
    rewritten: files.StrPath,
    device: str = "auto",
    tolerance: float | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> Verification:
    """Runs both models through a prompt, decode steps, a second turn and a left-padded batch.

    The rewritten one runs three times: copying and in place on `device`, and with no library.
    `tolerance` is the relative error allowed: by default 1e-4 in float32, and in 16 bits twice the
    original's own error.
    """
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise Error(f"tolerance must be a positive number, not {tolerance}")
    if prompt_tokens < 1:
        raise Error(f"prompt_tokens must be positive, not {prompt_tokens}")
    chosen = devices.choose(device).id
    source, result = files.find_model(original), files.find_model(rewritten)
    before, after = files.load(source), files.load(result)
    layout = _layout(before, after, tolerance)
    session = sessions.session(result, chosen)
    script = _Script(Signature(session), layout, prompt_tokens)

    reference, own_error = _reference(source, before, after, script)
    limit = tolerance or max(FLOAT32_LIMIT, 2 * (own_error or 0))
    verification = Verification(chosen, limit, own_error, skipped=dict(script.skipped))

    def check(mode: str, run: Callable[[], Logits]) -> None:
        try:
            logits = run()
        except Error as error:
            verification.failed_runs[mode] = str(error)
            return
        for stage, distance in _errors(logits, reference).items():
            verification.checks.append(Check(mode, stage, distance, distance <= limit))

    check("copying", lambda: script.copying(session))
    try:
        KVCache(session, capacity=1)
    except Error as error:
        verification.skipped["in place"] = str(error)
    else:
        check("in place", lambda: script.in_place(session))
    check("no library", lambda: script.copying(sessions.stock_session(result)))
    excused = (check.error for check in verification.checks if check.passed)
    verification.is_conclusive = tolerance is not None or max(excused, default=0) <= _MOST_EXCUSED
    return verification


def _layout(original: ir.Model, rewritten: ir.Model, tolerance: float | None) -> Layout:
    if METADATA_KEY in original.metadata_props and METADATA_KEY not in rewritten.metadata_props:
        raise Error("name the original first, and then the rewritten model")
    if DOMAIN in rewritten.opset_imports and METADATA_KEY not in rewritten.metadata_props:
        raise Error("only decoders can be verified, and no attention layer of this model is fused")
    layout = read_layout(rewritten.metadata_props)
    for kind in ("inputs", "outputs"):
        old, new = ([v.name for v in getattr(model.graph, kind)] for model in (original, rewritten))
        weights = original.graph.initializers.keys() | rewritten.graph.initializers.keys()
        if different := sorted({*old} - weights ^ {*new} - weights):
            raise Error(f"these are different models: only one has the {kind[:-1]} {different[0]}")
    types = {value.name: value.dtype for value in original.graph.inputs}
    for value in rewritten.graph.inputs:
        is_quantised = value.dtype is not None and value.dtype.bitwidth < 16
        if tolerance is None and is_quantised and value.dtype != types.get(value.name):
            raise Error(f"the cache was quantised to {value.dtype}; give the tolerance to allow")
    return layout


class _Script:
    """Two seeded conversations: one of a single row, and one of a left-padded batch."""

    def __init__(self, signature: Signature, layout: Layout, prompt_tokens: int) -> None:
        self._layout = layout
        self._padding = padding_of(signature, layout)
        self._one_at_a_time = signature.fixed_tokens == 1
        self._random = np.random.default_rng(0)
        # Without a fixed vocabulary, ids that any model has.
        self._vocabulary = (signature.logits.shape or [None])[-1] or 32
        self.skipped: dict[str, str] = {}
        if signature.logits.shape[1:-1] == (1,) and not self._one_at_a_time:
            self._one_at_a_time = True
            self.skipped["steps of several tokens"] = "the model gives only the last one's logits"
        if signature.fixed_tokens not in (None, 1) or signature.fixed_batch not in (None, 1):
            raise Error("the model's batch and its tokens a step must each be variable, or 1")
        single = [
            self._turn("prompt", [prompt_tokens]),
            *(self._turn("decode", [1]) for _ in range(_DECODE_STEPS)),
            *(self._turn("second turn", [tokens]) for tokens in (_SECOND_TURN_TOKENS, 1)),
        ]
        self._conversations = [single]
        if signature.fixed_batch:
            self.skipped[PADDED] = "the model was exported for a batch of 1"
        elif not signature.takes_padding:
            self.skipped[PADDED] = "the model takes no attention_mask"
        else:
            # ORT's own GroupQueryAttention refuses a batch's second turn.
            has_stock_layer = layout.unfused_layers and self._padding == "right"
            counts = (1, 1) if has_stock_layer else (1, 1, 3)
            later = ([tokens] * len(_PADDED_LENGTHS) for tokens in counts)
            rows = [list(_PADDED_LENGTHS), *later]
            self._conversations.append([self._turn(PADDED, lengths) for lengths in rows])

    def copying(self, session: "InferenceSession") -> Logits:
        return self._play(partial(CopyingCache, session, self._layout))

    def in_place(self, session: "InferenceSession") -> Logits:
        return self._play(partial(KVCache, session))

    def original(self, path: Path) -> Logits:
        """GroupQueryAttention misreads left padding, so there each row is run alone."""
        session = sessions.stock_session(path)
        if self._padding == "anywhere":
            return self.copying(session)
        row = partial(CopyingCache, session, self._layout, 1)
        return self._play(lambda batch, slots: _RowsAlone([row(slots) for _ in range(batch)]))

    def _turn(self, stage: str, lengths: list[int]) -> _Turn:
        real = np.arange(max(lengths))[::-1] < np.array(lengths)[:, None]
        return _Turn(stage, self._random.integers(self._vocabulary, size=real.shape), real)

    def _play(self, make_cache: Callable[[int, int], Any]) -> Logits:
        stages: dict[str, list[NDArray[np.float32]]] = {}
        for turns in self._conversations:
            slots = sum(turn.ids.shape[1] for turn in turns) + _SPARE_SLOTS
            cache = make_cache(len(turns[0].ids), slots)
            for stage, all_ids, all_real in turns:
                steps = all_ids.shape[1] if self._one_at_a_time else 1
                for ids, real in zip(
                    *(np.hsplit(array, steps) for array in (all_ids, all_real)), strict=True
                ):
                    logits = cache.step(ids.copy(), None if real.all() else real)
                    if logits.shape[:2] != real.shape:
                        raise Error("the model does not give logits for every token")
                    stages.setdefault(stage, []).append(logits[real].astype(np.float32))
        return {stage: np.concatenate(parts) for stage, parts in stages.items()}


class _RowsAlone(NamedTuple):
    caches: list[CopyingCache]

    def step(self, ids: Integers, real: Flags | None) -> NDArray[Any]:
        real = np.ones(ids.shape, bool) if real is None else real
        rows = [
            cache.step(row[None, kept])[0]
            for cache, row, kept in zip(self.caches, ids, real, strict=True)
            if kept.any()
        ]
        logits = np.zeros((*ids.shape, rows[0].shape[-1]), np.float32)
        logits[real] = np.concatenate(rows)
        return logits


def _reference(
    source: Path, original: ir.Model, rewritten: ir.Model, script: _Script
) -> tuple[Logits, float | None]:
    """The original's logits in float32, and its own error at the precision of either model."""

    def run(path: Path) -> Logits:
        try:
            logits = script.original(path)
        except Error as error:
            raise Error(f"stock ONNX Runtime cannot run the original: {error}") from error
        if not all(np.isfinite(array).all() for array in logits.values()):
            raise Error("the original's own logits are not finite, so there is nothing to match")
        return logits

    def run_own() -> Logits:
        return run_changed(widen=False) if yardstick.head_norm_nodes(original) else run(source)

    def run_changed(rounding: ir.DataType | None = None, widen: bool = True) -> Logits:
        model = files.load(source)
        files.open_external_data(source, model)
        yardstick.spell_out_head_norms(model)
        if widen:
            yardstick.widen(model)
        if rounding is not None:
            yardstick.round_to(model, rounding)
        with tempfile.TemporaryDirectory(prefix="kvfuse-") as folder:
            files.save(model, Path(folder, source.name))
            return run(Path(folder, source.name))

    own_types = yardstick.short_floats(original)
    runnable = own_types - {ir.DataType.BFLOAT16}
    is_exact = yardstick.is_exact(original)
    reference = run_own() if is_exact else run_changed()
    rounded = [run_own()] if not is_exact and own_types == runnable else []
    rounded += map(run_changed, (own_types | yardstick.short_floats(rewritten)) - runnable)
    errors = [error for logits in rounded for error in _errors(logits, reference).values()]
    return reference, max(errors, default=None)


def _errors(logits: Logits, reference: Logits) -> dict[str, float]:
    def relative(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
        if actual.shape != expected.shape or not np.isfinite(actual).all():
            return math.inf
        return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))

    return {stage: relative(logits[stage], expected) for stage, expected in reference.items()}
