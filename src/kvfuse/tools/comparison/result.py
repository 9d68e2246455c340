"""What `verify` found."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Check:
    mode: str  # "copying", "in place", "no library" or "unrounded"
    stage: str  # "prompt", "decode", "second turn", "padded batch" or "far position"
    error: float  # the largest difference over the largest logit; infinite if one is not finite
    passed: bool
    limit: float  # the error allowed
    length: int | None = None  # of the far position that came nearest to its limit, or passed it


@dataclass
class Verification:
    """How far the rewritten model's logits are from the original's, computed in float32."""

    device: str
    limit: float  # at the first positions
    own_error: float | None  # what rounding alone does to the original; None if it did not matter
    checks: list[Check] = field(default_factory=list)
    failed_runs: dict[str, str] = field(default_factory=dict)  # the reason, by mode
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by mode or stage
    is_conclusive: bool = True  # False if the original's own error could hide a wrong model
    far_lengths: list[int] = field(default_factory=list)  # at which far positions were checked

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
        lines = self._table()
        if self.far_lengths:
            lines.append(f"Far positions: at lengths of {', '.join(map(str, self.far_lengths))}.")
        notes = (self._note(check) for check in self.checks)
        lines += dict.fromkeys(filter(None, notes))
        lines += [f"Failed to run {mode}: {reason}" for mode, reason in self.failed_runs.items()]
        lines += [f"Skipped {what}: {reason}" for what, reason in self.skipped.items()]
        return "\n".join([*lines, self._summary()])

    def _table(self) -> list[str]:
        cells = {
            (c.mode, c.stage): f"{'' if c.passed else 'BAD '}{c.error:.1e}" for c in self.checks
        }
        modes, stages = (dict.fromkeys(key[part] for key in cells) for part in (0, 1))
        rows = [("on " + self.device, *stages)]
        rows += [(mode, *(cells.get((mode, stage), "-") for stage in stages)) for mode in modes]
        return [f"{name:12}" + "".join(f"{cell:>14}" for cell in row) for name, *row in rows]

    def _note(self, check: Check) -> str | None:
        """Says where the limit that decided a check was not the usual one."""
        if check.passed and check.error > check.limit:
            return "Rounding to 8 bits threw some tokens past the limit; most are well within it."
        if check.length and (check.error > self.limit or not check.passed):
            return f"At length {check.length}, the relative error may be {check.limit:.1e}."
        if not check.length and check.limit != self.limit:
            return f"With no rounding to 8 bits, the relative error may be {check.limit:.1e}."
        return None

    def _summary(self) -> str:
        if self._is_within_limit() and not self.is_conclusive:
            return (
                f"INCONCLUSIVE: rounding alone may move the logits by {self.worst():.1e}, which "
                "could hide a wrong model. Verify in float32, or give a --tolerance."
            )
        verdict = "The logits match" if self.passed else "MISMATCH"
        own = f"; the original's own is {self.own_error:.1e}" if self.own_error else ""
        return f"{verdict}: the relative error may be {self.limit:.1e}{own}."
