"""Recognises a causal padding mask, with or without a window, by its values."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..errors import Declined
from ..graph import Array
from ..probe import Probe, Probes

_HIDING_BIAS = -1e4  # the smallest in magnitude that exporters use


def match_mask(probes: Probes, masks: Sequence[ir.Value], is_causal: bool) -> int:
    """The window, or 0. `masks` are boolean or additive; `is_causal` is Attention's attribute."""
    covering = probes.covering(masks)
    seen = [_visible(probe, masks, is_causal) for probe in covering]
    # A window shows as the largest distance from a query to a key that it sees.
    reach = max(_reach(probe, visible) for probe, visible in zip(covering, seen, strict=True))
    for window in (0, reach):
        if all(_agrees(p, visible, window) for p, visible in zip(covering, seen, strict=True)):
            return window
    culprit = masks[0].producer() if masks else None
    raise Declined(culprit, "the mask is not causal with attention_mask as its padding")


def _visible(probe: Probe, masks: Sequence[ir.Value], is_causal: bool) -> Array:
    """[batch, heads or 1, tokens, total]."""
    batch, tokens, _ = probe.sizes
    visible = np.ones((batch, 1, tokens, probe.total), dtype=bool)
    if is_causal:  # With no past of its own, Attention aligns the triangle to the first key.
        visible &= np.tri(tokens, probe.total, dtype=bool)
    for mask in masks:
        array = probe[mask].array
        if array is None or array.ndim > 4 or array.shape[-1:] != (probe.total,):
            raise Declined(mask.producer(), "the mask cannot be evaluated from attention_mask")
        if array.dtype != np.bool_:
            bias = array.astype(np.float64)
            array = bias == 0
            if not np.all(array | (bias <= _HIDING_BIAS)):
                raise Declined(mask.producer(), "the mask adds a bias to the scores")
        visible = visible & array
    return visible


def _distance(probe: Probe) -> Array:
    return probe.slots[:, None, :, None] - np.arange(probe.total)


def _causal(probe: Probe, window: int) -> Array:
    distance = _distance(probe)
    real = probe.mask.astype(bool)[:, None, None, :]
    return np.asarray(real & (distance >= 0) & (distance < (window or probe.total)))


def _reach(probe: Probe, visible: Array) -> int:
    return int(np.where(visible & _causal(probe, 0), _distance(probe), 0).max()) + 1


def _agrees(probe: Probe, visible: Array, window: int) -> bool:
    expected = _causal(probe, window)
    # Exporters disagree on what a padding token with nothing to see attends to.
    sees_nothing = ~expected.any(axis=-1, keepdims=True)
    return bool(np.all((visible == expected) | sees_nothing))
