"""Rewriting a loaded model, with what a conversion to 8 bits needs around the passes."""

from pathlib import Path

import onnx_ir as ir

from .calibration import Calibration
from .graph_passes import Error, Report, files, rewrite_model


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
        if calibrate is not None and kv_cache is None:
            raise Error("calibration fits the scales of an fp8 cache; ask for one: --kv-cache fp8")
        self._dtype, self._kv_cache, self._max_kl = dtype, kv_cache, max_kl
        self._calibration = None if calibrate is None else Calibration(calibrate, source)

    def apply(self, model: ir.Model, positions: int | None) -> Report:
        """Rewrites `model` in place. `positions` is the limit that its config states."""
        fit_scales = self._calibration.fit_scales if self._calibration else None
        return rewrite_model(model, self._dtype, self._kv_cache, fit_scales, positions)
