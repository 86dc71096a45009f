"""Where the logged numbers of two runs first differ, and whether rounding can account for that."""

import math
from typing import NamedTuple

from samestep.run.comparison.stored import StoredRun

# The relative difference that another order of float additions can make within a few steps.
TOLERANCE = {"64-true": 1e-9, "32-true": 1e-4, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
OF_A_STEP = ("train/loss", "train/loss_step", "train/grad_norm", "train/lr")
LEAP = 1e6  # Drift seldom grows by this factor in one step.


class Gap(NamedTuple):
    """The value in which two runs are furthest apart at a step."""

    step: int
    key: str
    values: tuple[float | None, float | None]
    size: float  # as a share of the larger value


def gaps(first: StoredRun, second: StoredRun) -> list[Gap]:
    """One for each step at which both logged something that depends on the weights or the step alone."""
    limits = [run.config.trainer.limit_val_batches for run in (first, second) if run.config]
    keys = list(OF_A_STEP)
    if first.record.inputs.get("val") == second.record.inputs.get("val") and len(set(map(repr, limits))) == 1:
        keys.append("val/loss")
    ours, theirs = (
        {(line["step"], key): line[key] for line in run.lines for key in keys if key in line} for run in (first, second)
    )
    found: dict[int, Gap] = {}
    for step, key in sorted(ours.keys() & theirs.keys()):
        values = ours[step, key], theirs[step, key]
        gap = Gap(step, key, values, _relative(*values))
        if step not in found or gap.size > found[step].size:
            found[step] = gap
    return list(found.values())


def _relative(ours: float | None, theirs: float | None) -> float:
    if ours == theirs:
        return 0.0
    if ours is None or theirs is None:  # The value was not finite, as in a step that the loss scaler skipped.
        return math.inf
    return abs(ours - theirs) / max(abs(ours), abs(theirs))


def agreement(found: list[Gap]) -> str:
    """For runs whose `gaps` are all zero."""
    first, last = found[0].step, found[-1].step
    if len(found) == 1:
        return f"agree bit for bit at step {last:,}, the only one that both logged"
    if len(found) == last - first + 1:
        return f"agree bit for bit at every step from {first:,} to {last:,}"
    return f"agree bit for bit at the {len(found):,} steps that both logged, from {first:,} to {last:,}"


class Parting:
    """Of runs that have a gap above zero."""

    def __init__(self, found: list[Gap], precision: str) -> None:
        self.gaps = found
        self.precision = precision
        self.tolerance = TOLERANCE.get(precision, TOLERANCE["32-true"])
        index = next(index for index, gap in enumerate(found) if gap.size)
        self.first = found[index]
        self.agreed = found[index - 1].step if index else 0
        self.is_exact = self.first.step == self.agreed + 1  # No step that went unlogged lies before it.
        self.is_small = self.first.size <= self.tolerance

    def where(self) -> str:
        gap = self.first
        ours, theirs = _told_apart(*gap.values)
        size = f", a relative difference of {gap.size:.2g}" if math.isfinite(gap.size) else ""
        numbers = f"{gap.key} is {ours} against {theirs}{size}"
        if self.is_exact:
            return f"part at step {gap.step:,}, where {numbers}"
        return f"part between steps {self.agreed + 1:,} and {gap.step:,}, of which both logged only the last: {numbers}"

    def kind(self) -> str:
        """Only the first difference tells, because training amplifies drift until it looks like any other."""
        if self.is_small:
            return f"That is small enough to be drift from the order of float additions in {self.precision}."
        if self.is_exact:
            return f"That is a real difference: rounding in {self.precision} starts below {self.tolerance:g}."
        return (
            "Drift from the order of float additions can grow that large in a few steps, so this may or may not be a "
            "real difference. Runs with trainer.log_every_n_steps=1 would tell."
        )

    def course(self) -> str:
        """What becomes of a small first difference."""
        index = next((index for index, gap in enumerate(self.gaps) if gap.size > self.tolerance), None)
        if index is None:
            largest = max(gap.size for gap in self.gaps)
            return f"It is at most {largest:.2g} up to step {self.gaps[-1].step:,}, the last that both logged."
        gap, before = self.gaps[index], max(gap.size for gap in self.gaps[:index])
        if gap.step == self.gaps[index - 1].step + 1 and gap.size > LEAP * before:
            return (
                f"But at step {gap.step:,} it leaps from {before:.2g} to {gap.size:.2g}, in {gap.key}. "
                "Drift seldom does that, so look for a real difference there."
            )
        return f"It has grown to {gap.size:.2g} by step {gap.step:,}, as drift does in training."


def _told_apart(ours: float | None, theirs: float | None) -> list[str]:
    """With the fewest digits that show the difference, and at least six."""
    for digits in range(6, 18):
        texts = ["not finite" if value is None else f"{value:.{digits}g}" for value in (ours, theirs)]
        if texts[0] != texts[1]:
            break
    return texts
