"""Rounds a fused model. A conversion to 8 bits or fewer is fitted, measured and held to a limit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

import onnx_ir as ir

from ...format import paths
from ...format.errors import Error
from ...graph_passes import Report
from ...graph_passes.convert.fp8_cache import Fit
from ...graph_passes.convert.precision import DTYPES
from ...graph_passes.editor import Editor
from ...graph_passes.pipeline import check_conversion, convert_model
from ...graph_passes.report import Damage
from .calibration import fit_caches
from .damage import Baseline
from .piecewise import RunError
from .quantiser import INT4, INT8, Quantiser
from .quantiser import QUANTIZE as QUANTIZE
from .quantiser import Progress as Progress
from .sample_text import ROW_TOKENS, SampleText
from .trial import Trial

MAX_KL = 0.2  # pythia-14m, the most sensitive model tried, has 0.11 to 0.16 with an fp8 cache
MAX_INT4_KL = 0.5

_SHORTEST_ROW = 16


class Conversion:
    """What was asked of a model. A bad request raises before any long work.

    `folder` holds the model's tokenizer, if it has one.
    """

    def __init__(
        self,
        folder: Path,
        dtype: str | None = None,
        kv_cache: str | None = None,
        calibrate: paths.StrPath | None = None,
        max_kl: float | None = None,
        quantize: str | None = None,
    ) -> None:
        if dtype not in (None, *DTYPES):
            raise Error(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        if kv_cache not in (None, "fp8"):
            raise Error(f"kv_cache must be fp8, not {kv_cache!r}")
        if quantize not in (None, *QUANTIZE):
            raise Error(f"quantize must be one of {', '.join(QUANTIZE)}, not {quantize!r}")
        if calibrate is not None and kv_cache is None and quantize != INT4:
            raise Error(
                "calibration fits an fp8 cache or int4 weights; "
                "ask for one: --kv-cache fp8 or --quantize int4"
            )
        if max_kl is not None and not (isinstance(max_kl, Real) and max_kl >= 0):
            raise Error(f"max_kl must be a number, 0 or more, not {max_kl!r}")
        if max_kl is not None and not (kv_cache or quantize):
            raise Error(
                "max_kl limits a conversion to 8 bits or fewer; "
                "ask for one: --kv-cache fp8 or --quantize"
            )
        self._dtype, self._kv_cache, self._quantize = dtype, kv_cache, quantize
        default_kl = MAX_INT4_KL if quantize == INT4 else MAX_KL
        self._max_kl = default_kl if max_kl is None else float(max_kl)
        self._text = SampleText(folder, calibrate) if kv_cache or quantize else None

    def convert(
        self, model: ir.Model, report: Report, dst: Path, progress: Progress | None = None
    ) -> None:
        """Rounds a fused model in place. Codes wait on the disk of `dst` until it is saved."""
        if self._dtype or self._text:
            check_conversion(model, report, self._dtype, self._kv_cache, self._quantize)
        if self._text:
            self._convert_and_measure(model, report, self._text, dst, progress)
        elif self._dtype:
            convert_model(model, report, self._dtype, None)

    def _convert_and_measure(
        self,
        model: ir.Model,
        report: Report,
        text: SampleText,
        dst: Path,
        progress: Progress | None,
    ) -> None:
        kind = self._quantize
        quantiser = Quantiser(Editor(model, report), kind, dst) if kind else None
        with self._explained():
            trial = Trial(model)
        if not trial.has_logits and self._max_kl < math.inf:
            option = "--quantize" if kind else "--kv-cache"
            raise Error(
                f"cannot measure the effect of {self._what()} on this model: it has no output "
                f"named logits. Leave out {option}, or write it unmeasured with --max-kl inf"
            )
        if quantiser and progress:
            progress(0, quantiser.size)
        with self._explained():
            fits, baseline = self._fit(trial, text, quantiser, ROW_TOKENS)
        if quantiser:
            quantiser.convert(DTYPES[self._dtype] if self._dtype else None, progress)
        convert_model(model, report, self._dtype, fits)
        if baseline:
            report.damage = baseline.damage(model)
            if report.damage.kl_divergence > self._max_kl:
                raise Error(self._refusal(report.damage))

    def _fit(
        self, trial: Trial, text: SampleText, quantiser: Quantiser | None, row_tokens: int
    ) -> tuple[dict[ir.Node, Fit] | None, Baseline | None]:
        sample = text.sample(trial, row_tokens, quantiser.wanted_tokens if quantiser else 0)
        try:
            baseline = Baseline(trial.model, sample) if trial.has_logits else None
            if quantiser:
                quantiser.fit(trial, sample.varied)
            return fit_caches(trial, sample.fitted) if self._kv_cache else None, baseline
        except RunError:
            if row_tokens <= _SHORTEST_ROW:
                raise
            # A table may end where nothing says so.
            return self._fit(trial, text, quantiser, row_tokens // 2)

    def _what(self) -> str:
        weights = self._quantize or self._dtype
        parts = (self._kv_cache and "an fp8 cache", weights and f"{weights} weights")
        return " with ".join(filter(None, parts))

    def _refusal(self, damage: Damage) -> str:
        if self._quantize:
            instead = "Leave out --quantize" if self._quantize == INT8 else "Use --quantize int8"
            instead += ", leave out --kv-cache" if self._kv_cache else ""
        elif self._dtype:
            instead = "Leave out --kv-cache for a cache of 16 bits, or leave out --dtype"
        else:
            instead = "Leave out --kv-cache (--dtype fp16 halves a float32 model's cache)"
        return (
            f"nothing was written. Using {self._what()} changes this model too much: {damage} "
            f"The limit is {self._max_kl:g}. {instead}, or accept the loss with a higher --max-kl"
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"cannot fit {self._what()} to this model: {error}") from error
