"""How large an error rounding explains, and so whether a rewrite passes."""

import math
from collections.abc import Iterable

from .conversations import Logits
from .reference import Errors, Reference, Rounded, errors_of
from .result import Check, Verification

IN_PLACE, UNROUNDED = "in place", "unrounded"
FLOAT32_LIMIT = 1e-4

_LIMIT_A_SLOT = 2**-25  # a float32 sum over a made-up past drifts, as its terms repeat
_MOST_EXCUSED = 0.1  # a larger error may be a wrong window or top-k, however the original rounds
# Times the original's own error. It is less sure if it is a matter of chance, or from few tokens.
_MARGIN, _DRAWN_MARGIN, _FAR_MARGIN = 2, 3, 4


def judge(
    device: str, logits: dict[str, Logits], reference: Reference, tolerance: float | None
) -> Verification:
    """`logits` are the rewritten model's, by mode."""
    errors = {
        mode: errors_of(each, reference.exact[mode == IN_PLACE]) for mode, each in logits.items()
    }
    fine = list(reference.in_16_bits)

    def checks_of(mode: str) -> list[Check]:
        if mode == UNROUNDED or not reference.in_8_bits:
            return _checks(mode, errors[mode], fine, tolerance, {})
        medians = (
            {} if tolerance else errors_of(logits[mode], reference.exact[mode == IN_PLACE], 0.5)
        )
        return _checks(mode, errors[mode], fine + reference.in_8_bits, tolerance, medians)

    checks = [check for mode in errors for check in checks_of(mode)]
    # Few models amplify float32's rounding, and measuring that takes a copy of the original.
    if any(not c.passed and c.error < math.inf and (c.length or not tolerance) for c in checks):
        fine.append(reference.in_32_bits)
        checks = [check for mode in errors for check in checks_of(mode)]
    runs = fine + reference.in_8_bits
    own_error = max((_near(run.errors) for run in runs), default=None)
    telling = [UNROUNDED] if UNROUNDED in logits else logits
    is_conclusive = tolerance is not None or all(
        _is_telling(mode, logits[mode], errors[mode], fine) for mode in telling
    )
    limit = _near_limit(runs, tolerance)
    return Verification(device, limit, own_error, checks, is_conclusive=is_conclusive)


def _checks(
    mode: str, errors: Errors, runs: list[Rounded], tolerance: float | None, medians: Errors
) -> list[Check]:
    """One for each stage. Of the far positions, it is the one that does worst for its limit.

    Rounding to 8 bits throws the odd token of a trained model far off; `medians` may excuse that.
    """
    near, by_stage = _near_limit(runs, tolerance), dict[str, list[Check]]()
    for (stage, length), error in errors.items():
        own = [run.errors.get((stage, length), 0) for run in runs if length]
        limit = max(near, _FAR_MARGIN * max(own, default=0), (length or 0) * _LIMIT_A_SLOT)
        is_odd_token = error < math.inf and medians.get((stage, length), math.inf) <= limit / 2
        check = Check(mode, stage, error, error <= limit or is_odd_token, limit, length)
        by_stage.setdefault(stage, []).append(check)
    return [
        max(each, key=lambda c: (not c.passed, c.error / c.limit)) for each in by_stage.values()
    ]


def _near_limit(runs: Iterable[Rounded], tolerance: float | None) -> float:
    limits = [(_DRAWN_MARGIN if run.is_drawn else _MARGIN) * _near(run.errors) for run in runs]
    return tolerance or max([FLOAT32_LIMIT, *limits])


def _near(errors: Errors) -> float:
    return max(error for (_, length), error in errors.items() if length is None)


def _is_telling(mode: str, logits: Logits, errors: Errors, runs: list[Rounded]) -> bool:
    """A model that rounds just as its original does may be far from the exact logits."""
    others = [errors_of(logits, run.logits[mode == IN_PLACE]) for run in runs]
    return all(
        min([error, *(each.get(key, error) for each in others)]) <= _MOST_EXCUSED
        for key, error in errors.items()
    )
