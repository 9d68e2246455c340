"""Rewriting a loaded model. A conversion to 8 bits is fitted, measured, and held to a limit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

import onnx_ir as ir

from ...format import files
from ...format.errors import Error
from ...graph_passes import Report, rewrite_model
from ...graph_passes.convert.fp8_cache import Fit
from ...graph_passes.convert.precision import DTYPES
from ...graph_passes.pipeline import check_conversion, convert_model
from ...graph_passes.report import Damage
from .calibration import fit_caches
from .damage import Baseline
from .piecewise import RunError
from .sample_text import ROW_TOKENS, SampleText
from .trial import Trial

MAX_KL = 0.2  # pythia-14m, the most sensitive model tried, has 0.11 to 0.16

_SHORTEST_ROW = 16


class Conversion:
    """What was asked of the ONNX file `source`. A bad request raises before any long work."""

    def __init__(
        self,
        source: Path,
        dtype: str | None,
        kv_cache: str | None,
        calibrate: files.StrPath | None,
        max_kl: float | None,
    ) -> None:
        if dtype not in (None, *DTYPES):
            raise Error(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        if kv_cache not in (None, "fp8"):
            raise Error(f"kv_cache must be fp8, not {kv_cache!r}")
        if calibrate is not None and kv_cache is None:
            raise Error("calibration fits the scales of an fp8 cache; ask for one: --kv-cache fp8")
        if max_kl is not None and not (isinstance(max_kl, Real) and max_kl >= 0):
            raise Error(f"max_kl must be a number, 0 or more, not {max_kl!r}")
        if max_kl is not None and kv_cache is None:
            raise Error("max_kl limits a conversion to 8 bits; ask for one: --kv-cache fp8")
        self._dtype, self._kv_cache = dtype, kv_cache
        self._max_kl = MAX_KL if max_kl is None else float(max_kl)
        self._text = SampleText(source, calibrate) if kv_cache else None

    def apply(self, model: ir.Model, positions: int | None) -> Report:
        """Rewrites `model` in place. `positions` is the limit that its config states."""
        report = rewrite_model(model, positions)
        if self._dtype or self._kv_cache:
            check_conversion(model, report, self._dtype, self._kv_cache)
        if self._text:
            self._convert_and_measure(model, report, self._text)
        elif self._dtype:
            convert_model(model, report, self._dtype, None)
        return report

    def _convert_and_measure(self, model: ir.Model, report: Report, text: SampleText) -> None:
        with _explained():
            trial = Trial(model)
        if not trial.has_logits and self._max_kl < math.inf:
            raise Error(
                "cannot measure what an fp8 cache does to this model: it has no output named "
                "logits. Leave out --kv-cache, or write it unmeasured with --max-kl inf"
            )
        with _explained():
            fits, baseline = _fit(trial, text, ROW_TOKENS)
        convert_model(model, report, self._dtype, fits)
        if baseline:
            report.damage = baseline.damage(model)
            if report.damage.kl_divergence > self._max_kl:
                raise Error(self._refusal(report.damage))

    def _refusal(self, damage: Damage) -> str:
        if self._dtype:
            what = f"An fp8 cache with {self._dtype} weights"
            instead = "Leave out --kv-cache for a cache of 16 bits, or leave out --dtype"
        else:
            what = "An fp8 cache"
            instead = "Leave out --kv-cache (--dtype fp16 halves a float32 model's cache)"
        return (
            f"nothing was written. {what} changes this model too much: {damage} "
            f"The limit is {self._max_kl:g}. {instead}, or accept the loss with a higher --max-kl"
        )


def _fit(
    trial: Trial, text: SampleText, row_tokens: int
) -> tuple[dict[ir.Node, Fit], Baseline | None]:
    sample = text.sample(trial, row_tokens)
    try:
        baseline = Baseline(trial.model, sample) if trial.has_logits else None
        return fit_caches(trial, sample.fitted), baseline
    except RunError:
        if row_tokens <= _SHORTEST_ROW:
            raise
        return _fit(trial, text, row_tokens // 2)  # a table may end where nothing says so


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"cannot fit an fp8 cache to this model: {error}") from error
