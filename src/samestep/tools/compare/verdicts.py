"""Whether runs that should be the same are, where they first differ, and whether rounding can account for that."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from samestep.tools.compare.differences import defining_differences, other_draws, other_software, same_order
from samestep.tools.compare.page import Verdict
from samestep.tools.compare.stored import StoredRun

# The relative difference that another order of float additions can make within a few steps.
TOLERANCE = {"64-true": 1e-9, "32-true": 1e-4, "16-mixed": 1e-2, "bf16-mixed": 5e-2}
OF_A_STEP = ("train/loss", "train/loss_step", "train/grad_norm", "train/lr")
LEAP = 1e6  # Drift seldom grows by this factor in one step.
MOST_NAMED = 4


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


def verdicts(runs: list[StoredRun]) -> list[Verdict]:
    trained = [run for run in runs if run.config and (run.lines or run.digest)]
    found = [verdict for group in _groups(trained) for verdict in _within(group)]
    for digest in dict.fromkeys(run.digest for run in trained if run.digest):
        first, *others = (run for run in trained if run.digest == digest)
        for other in others:
            keys = defining_differences(first, other)
            if keys:
                text = f"{first.name} and {other.name} have the same final weights, although they differ in"
                found.append(Verdict(f"{text} {_listed(keys)}."))
    if found or len(trained) < 2:
        return found
    if len(trained) == 2:
        return [_of_different(*trained)]
    return [Verdict("No two of these runs need be the same: each pair differs in something that can alter a result.")]


def _of_different(first: StoredRun, second: StoredRun) -> Verdict:
    """A setting such as a callback may take effect late or never, so the step is worth knowing here too."""
    keys = defining_differences(first, second)
    text = f"{first.name} and {second.name} need not be the same, because they differ in {_listed(keys)}."
    apart = [] if "task._target_" in keys else gaps(first, second)
    if not any(gap.size for gap in apart):
        return Verdict(f"{text} They {agreement(apart)}." if apart else text)
    return Verdict(f"{text} They {_parting(first, apart).where()}.")


def _groups(runs: list[StoredRun]) -> list[list[StoredRun]]:
    """Of runs that should be the same."""
    groups: list[list[StoredRun]] = []
    for run in runs:
        group = next((group for group in groups if not defining_differences(group[0], run)), None)
        if group:
            group.append(run)
        else:
            groups.append([run])
    return groups


def _within(group: list[StoredRun]) -> Iterator[Verdict]:
    """Runs with one digest are named together, and one of them stands for all."""
    alike: dict[str, list[StoredRun]] = {}
    for run in group:
        alike.setdefault(run.digest or f"only {run.name}", []).append(run)
    for runs in alike.values():
        if len(runs) > 1:
            names = _listed([run.name for run in runs], len(runs))
            yield Verdict(f"{names} are the same run: their final weights have the digest {runs[0].digest}.")
    distinct = [max(runs, key=lambda run: len(run.lines)) for runs in alike.values()]
    for index, run in enumerate(distinct[1:], 1):
        # Of those before it, it is compared with one that promises the most, and then with one that got furthest.
        yield _of_pair(max(distinct[:index], key=lambda other: (not other_draws(other, run), other.step)), run)


def _of_pair(first: StoredRun, second: StoredRun) -> Verdict:
    names, apart = f"{first.name} and {second.name}", gaps(first, second)
    if not any(gap.size for gap in apart):
        logged = agreement(apart) if apart else "logged no step in common"
        if not (first.digest and second.digest):
            run = second if first.digest else first
            why = "recorded no digest" if run.status == "finished" else "has not finished"
            return Verdict(f"{names} {logged}. Their weights are not compared, because {run.name} {why}.")
        text = f"{names} {logged}, but their final weights differ: they part later, or by less than the logs show."
        return Verdict(" ".join([text, *_causes(first, second, small=True)]), alarm=same_order(first, second))
    parting, draws = _parting(first, apart), other_draws(first, second)
    sentences = [f"{names} {parting.where()}.", parting.kind()]
    if parting.is_small:
        sentences.append(parting.course())
    sentences += _causes(first, second, parting.is_small)
    alarm = not draws and (same_order(first, second) or (parting.is_exact and not parting.is_small))
    return Verdict(" ".join(sentences), alarm=alarm, gaps=(names, [(gap.step, gap.size) for gap in apart]))


def _parting(run: StoredRun, apart: list[Gap]) -> Parting:
    assert run.config
    return Parting(apart, run.config.trainer.precision)


def _causes(first: StoredRun, second: StoredRun, small: bool) -> Iterator[str]:
    draws, software = other_draws(first, second), other_software(first, second)
    if draws:
        yield f"They differ in {_listed(draws)}, on which rounding, dropout, mixup and BatchNorm depend."
    if software:
        yield f"They ran on other versions, of {_listed(software)}."
    if draws or software:
        return
    if same_order(first, second):
        yield "Both add in the fixed order, so on one model of device no bit should differ. Try `samestep verify`."
    elif small and first.result.get("repeat") and first.result["repeat"] != second.result.get("repeat"):
        yield f"With {' '.join(first.result['repeat'])}, any layout gives the bits of {first.name}."
    elif small:
        yield "Equal bits take the fixed order, the same threads and kind of device, and a run whose same_bits is true."
    elif not (first.record.inputs and second.record.inputs):
        yield "One of them has no fingerprint of its data here, so the data may have changed."
    else:
        yield "`samestep verify` checks whether your config repeats and resumes."


def _listed(names: list[str], most: int = MOST_NAMED) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
