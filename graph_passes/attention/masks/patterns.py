"""Recognises masks by their values. Whatever is not a known pattern stays, as a bias."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ....format.errors import Declined
from ....format.graph import Array
from ...probes.probe import Probe, Probes
from ..layer import Term, Visibility
from .coverage import mask_probes

HIDING_BIAS = -9984.0  # -1e4 in bf16: the least that exporters write for minus infinity
_ABSORBING = -1e20  # adding any score to it changes nothing


def match_mask(
    probes: Probes,
    terms: Sequence[Term],
    built_in: Visibility,
    past: ir.Value,
    from_first_key: bool = False,
) -> Visibility:
    """What `terms` and an op's `built_in` pattern leave visible.

    `from_first_key` says that the op aligns its pattern to the first key, and not to the last.
    """
    spellings = [(probes.spelling(t.value), t.kind, t.factor, t.layout, t.fill) for t in terms]
    key = *spellings, built_in, probes.interface.pasts.get(past), from_first_key
    found, first = probes.once(
        key, lambda: (_match(probes, terms, built_in, past, from_first_key), terms)
    )
    return replace(found, bias=tuple(terms[first.index(term)] for term in found.bias))


def _match(
    probes: Probes,
    terms: Sequence[Term],
    built_in: Visibility,
    past: ir.Value,
    from_first_key: bool,
) -> Visibility:
    plain: dict[Term, list[Probe]] = {}
    understood = []
    for term in terms:
        _check_finite(probes, term)
        with suppress(Declined):
            mask_probes(probes, term.value)
            understood.append(term.value)
    for term in terms:
        covering = mask_probes(probes, term.value, understood) if term.value in understood else []
        if covering and all(_shown(probe, term, past) is not None for probe in covering):
            plain[term] = covering
        elif any(shape[-1:] in ((), (1,)) for shape in (probes.shapes(term.value) or [])[:1]):
            raise Declined(term.value.producer(), "what it adds to the scores has no axis of keys")
    seen = {}
    for probe in dict.fromkeys([*probes.short, *(p for many in plain.values() for p in many)]):
        parts = [_shown(probe, term, past) for term in plain]
        if all(part is not None for part in parts):  # else the step is too long for a table
            seen[probe] = _pattern(probe, built_in, past, from_first_key)
            for part in parts:
                seen[probe] = seen[probe] & part
    for candidate in _candidates(probes, seen, past):
        if all(_agrees(visible, _pattern(p, candidate, past)) for p, visible in seen.items()):
            # An op's own window may be longer than every probe.
            window = candidate.window or built_in.window
            bias = tuple(term for term in terms if term not in plain)
            for term in bias:
                _check_fill(probes, term, past)
            return replace(candidate, window=window, bias=bias)
    if from_first_key and built_in.causal:
        raise Declined(None, "with no past of its own, its causal mask starts at the first key")
    for term in terms:
        _check_fill(probes, term, past)
    return replace(built_in, bias=tuple(terms))


def _check_finite(probes: Probes, term: Term) -> None:
    """Or minus infinity. The original may turn a NaN from Softmax into zero; the kernels do not."""
    for probe in probes.short if term.kind == "adds" else ():
        array = probe[term.value].array
        if array is not None and not np.all(array.astype(np.float64) * term.factor < np.inf):
            raise Declined(term.value.producer(), "it adds NaN or infinity to the scores")


def _check_fill(probes: Probes, term: Term, past: ir.Value) -> None:
    """A bias adds the fill to a hidden score, which differs if the query sees no other."""
    for probe in mask_probes(probes, term.value) if term.fill > _ABSORBING else ():
        shown = _shown(probe, term, past)
        if shown is not None and np.any(~shown.any(-1, keepdims=True) & (_real_queries(probe) > 0)):
            raise Declined(term.value.producer(), "it hides every key from a token")


def blind_queries(probe: Probe, visibility: Visibility, past: ir.Value) -> Array:
    """[B,S]: the padding tokens that have no key to see."""
    return np.asarray(~_pattern(probe, visibility, past).any(axis=(1, 3)))


def _columns(probe: Probe, past: ir.Value) -> Array:
    """The slots that the scores' last axis stands for: an evicting past has lost the first."""
    shape, step = probe[past].shape, probe.step
    lost = max(step.sizes.past - shape[2], 0) if shape else 0
    return np.arange(lost, step.columns)


def _shown(probe: Probe, term: Term, past: ir.Value) -> Array | None:
    """The scores that a term leaves, if all that it does is to hide the others."""
    array = probe[term.value].contents()
    if array is None or array.ndim > 4:
        return None
    batch, tokens, _ = probe.sizes
    if term.layout == "keys":
        array = array[:, None, None, :]
    elif term.layout == "merged" and array.ndim == 3 and len(array) > 1:
        array = array.reshape(batch, -1, *array.shape[1:]) if len(array) % batch == 0 else array[:0]
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    sizes = (batch, array.shape[1], tokens, len(_columns(probe, past)))
    if any(size not in (1, full) for size, full in zip(array.shape, sizes, strict=True)):
        return None
    if term.kind != "adds":
        return array.astype(bool) if term.kind == "shows" else ~array.astype(bool)
    bias = array.astype(np.float64) * term.factor
    return bias == 0 if np.all((bias == 0) | (bias <= HIDING_BIAS)) else None


def _distance(probe: Probe, past: ir.Value, from_first_key: bool = False) -> Array:
    """[B,1,S,T]: how far behind each query each key is."""
    slots, columns = probe.step.slots, _columns(probe, past)
    if from_first_key:
        slots = slots - slots[:, :1] + columns[0]
    return np.asarray(slots[:, None, :, None] - columns)


def _pattern(
    probe: Probe, visibility: Visibility, past: ir.Value, from_first_key: bool = False
) -> Array:
    distance = _distance(probe, past, from_first_key)
    visible = (distance >= 0) | (not visibility.causal)
    if visibility.window:
        visible &= distance < visibility.window
    if visibility.padded:
        visible &= probe.step.mask[:, None, None, _columns(probe, past)] != 0
    return visible


def _candidates(probes: Probes, seen: dict[Probe, Array], past: ir.Value) -> list[Visibility]:
    # A window shows as the largest distance from a query to a key that it sees.
    reach = 1 + max(
        int((_distance(probe, past) * visible * _real_queries(probe)).max())
        for probe, visible in seen.items()
    )
    can_pad = probes.interface.mask is not None and probes.interface.write_indices is None
    return [
        Visibility(causal, window, padded)
        for causal, window in ((True, 0), (True, reach), (False, 0))
        for padded in ([True, False] if can_pad else [False])
    ]


def _real_queries(probe: Probe) -> Array:
    """[B,1,S,1]: the real tokens, which see at least themselves."""
    real = np.take_along_axis(probe.step.mask, probe.step.slots, axis=1)
    return real[:, None, :, None]


def _agrees(visible: Array, expected: Array) -> bool:
    # Exporters disagree on what a padding token with nothing to see attends to.
    sees_nothing = ~expected.any(axis=-1, keepdims=True)
    return bool(np.all((visible == expected) | sees_nothing))
