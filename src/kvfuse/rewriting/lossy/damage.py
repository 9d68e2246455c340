"""Measures what a lossy rewrite does to a model's predictions."""

import numpy as np
import onnx_ir as ir

from ...format.errors import Error
from ...format.graph import Array
from ...graph_passes.report import Damage
from .sample_text import Sample
from .trial import Trial


class Baseline:
    """What a rewritten model predicts before anything in it is rounded."""

    def __init__(self, model: ir.Model, sample: Sample) -> None:
        self._sample = sample
        self._logits = Trial(model).logits(sample.measured)
        if not np.isfinite(self._logits.max(axis=1).astype(np.float32)).all():
            raise Error("its logits are not finite")

    def damage(self, model: ir.Model) -> Damage:
        logits = Trial(model).logits(self._sample.measured)
        pairs = list(zip(self._logits, logits, strict=True))
        return Damage(
            kl_divergence=float(np.mean([_divergence(*pair) for pair in pairs])),
            same_top_token=float(np.mean([a.argmax() == b.argmax() for a, b in pairs])),
            tokens=len(pairs),
            text=self._sample.origin,
        )


def _divergence(exact: Array, rounded: Array) -> float:
    """In nats, for one token. Infinite if the rounded logits are no distribution."""
    with np.errstate(invalid="ignore"):
        p, q = map(_log_softmax, (exact, rounded))
        possible = p > -np.inf
        divergence = np.exp(p[possible]) @ (p[possible] - q[possible])
    return np.inf if np.isnan(divergence) else max(float(divergence), 0)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
