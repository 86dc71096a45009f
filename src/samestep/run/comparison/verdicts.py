"""Whether runs that should be the same are, in words."""

from collections.abc import Iterator

from samestep.report.comparison import Verdict
from samestep.run.comparison.differences import defining_differences, other_draws, other_software, same_order
from samestep.run.comparison.parting import Gap, Parting, agreement, gaps
from samestep.run.comparison.stored import StoredRun

MOST_NAMED = 4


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
    elif small:
        yield "With trainer.deterministic=true, the order is the same on any layout."
    elif not (first.record.inputs and second.record.inputs):
        yield "One of them has no fingerprint of its data here, so the data may have changed."
    else:
        yield "`samestep verify` checks whether your config repeats and resumes."


def _listed(names: list[str], most: int = MOST_NAMED) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
