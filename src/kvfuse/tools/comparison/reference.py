"""The original's logits under stock ONNX Runtime, and how far rounding alone moves them."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...format import files
from ...format.errors import Error
from ...session import opening, runtime
from . import quantisers, rounding
from .conversations import Conversations, Logits, require_finite
from .far import FAR, FarSteps
from .runnable import Edit, needed_edits

Errors = dict[tuple[str, int | None], float]  # by stage, and for a far position by its length


class Expected(NamedTuple):
    copying: Logits  # for the very feed that the rewritten model gets
    in_place: Logits  # for each row's own text


class Rounded(NamedTuple):
    """A run of the original with some rounding in it."""

    logits: Expected
    errors: Errors
    is_drawn: bool  # by chance, so another draw may be well above it


class Reference:
    """`exact` is the original in float32, with nothing rounded to 8 bits that need not be.

    `runs_alone` says that KVCache's logits are not to be compared with those of the same feed.
    """

    def __init__(
        self,
        source: Path,
        original: ir.Model,
        rewritten: ir.Model,
        scripts: tuple[Conversations, FarSteps],
        runs_alone: bool,
    ) -> None:
        self._source, self._scripts, self._runs_alone = source, scripts, runs_alone
        self._needed = needed_edits(original)
        own_types, types = rounding.short_floats(original), rounding.short_floats(rewritten)
        pasts = quantisers.eight_bit_inputs(rewritten)
        lasts = quantisers.lasting_quantisers(original) or quantisers.eight_bit_inputs(original)
        rounds = quantisers.rounds_activations(original)
        unround: list[Edit] = [quantisers.unround_activations] if rounds else []
        self._exacting = unround + ([rounding.widen] if own_types else [])
        # What makes the rewritten model as exact, if it rounds to 8 bits and need not.
        self.unrounding: list[Edit] = []
        if (rounds or pasts) and not lasts:
            self.unrounding = [*unround, partial(quantisers.unround_caches, pasts=pasts)]

        self.exact = self._run(self._exacting, is_first=True)
        runnable = own_types - {ir.DataType.BFLOAT16}
        as_given = [] if own_types == runnable else [rounding.widen]
        self.in_16_bits = [self._rounded(unround)] if own_types and not as_given else []
        for dtype in (own_types | types) - runnable:
            held = {value.name or "" for value in rewritten.graph.inputs if value.dtype == dtype}
            edit = partial(rounding.round_to, dtype=dtype, pasts=held)
            self.in_16_bits.append(self._rounded([*self._exacting, edit]))
        self.in_8_bits = [self._rounded(as_given, is_drawn=True)] if rounds else []
        if pasts or lasts:
            shake = partial(_shake_eight_bits, pasts=pasts)
            self.in_8_bits.append(self._rounded([*self._exacting, shake], is_drawn=True))

    @cached_property
    def in_32_bits(self) -> Rounded:
        return self._rounded([*self._exacting, rounding.shake_float32], is_drawn=True)

    def _rounded(self, edits: Sequence[Edit], is_drawn: bool = False) -> Rounded:
        logits = self._run(edits)
        both = [errors_of(*pair) for pair in zip(logits, self.exact, strict=True)]
        errors = {key: max(error, both[1].get(key, 0)) for key, error in both[0].items()}
        return Rounded(logits, errors, is_drawn)

    def _run(self, edits: Sequence[Edit], is_first: bool = False) -> Expected:
        near, far = self._scripts
        try:
            with edited(self._source, [*self._needed, *edits]) as path:
                options = runtime.onnxruntime().SessionOptions()
                options.enable_mem_reuse = False  # it trusts declared shapes, which may be wrong
                session = opening.stock_session(path, options)
                copying = near.keep_what_runs(session) if is_first else near.copying(session, True)
                in_place = near.rows_alone(session) if self._runs_alone else copying
                for logits in (*copying.values(), *in_place.values()):
                    require_finite(logits)
                distant = far.choose(session) if is_first else far.play_original(session)
        except Error as error:
            raise Error(f"stock ONNX Runtime cannot run the original: {error}") from error
        return Expected(copying | distant, in_place | distant)


@contextmanager
def edited(path: Path, edits: Sequence[Edit]) -> Iterator[Path]:
    """The model's file after `edits`: a temporary copy, if there are any."""
    if not edits:
        yield path
        return
    model = files.load(path)
    files.open_external_data(path, model)
    for edit in edits:
        edit(model)
    with tempfile.TemporaryDirectory(prefix="kvfuse-") as folder:
        files.save(model, copy := Path(folder, path.name))
        del model
        yield copy


def errors_of(logits: Logits, reference: Logits, quantile: float = 1) -> Errors:
    """For each group of steps: a quantile of its tokens' differences, over the largest logit."""
    differences: dict[tuple[str, int | None], list[float]] = {}
    sizes: Errors = {}
    for (stage, step), actual in logits.items():
        if (expected := reference.get((stage, step))) is None:
            continue
        key = stage, step if stage == FAR else None
        is_valid = actual.shape == expected.shape and np.isfinite(actual).all()
        by_token = np.abs(actual - expected).max(axis=1).tolist() if is_valid else [math.inf]
        differences.setdefault(key, []).extend(by_token)
        sizes[key] = max(sizes.get(key, 0), float(np.abs(expected).max(initial=0)))
    return {
        key: float(np.quantile(each, quantile, method="higher")) / (sizes[key] or 1)
        for key, each in differences.items()
    }


def _shake_eight_bits(model: ir.Model, pasts: set[str]) -> None:
    rounding.shake_eight_bits(model, pasts, quantisers.lasting_quantisers(model))
