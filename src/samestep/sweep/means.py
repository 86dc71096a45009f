"""means.csv: each score's mean and spread over the folds and the seeds of a sweep."""

import csv
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.sweep.repeats import Member, Repeats

FORMAT = 1
NAME = "means.csv"
NUMBERS = ("mean", "std_over_folds", "std_over_seeds")
COLUMNS = ("score", *NUMBERS, "folds", "seeds", "jobs", "notes", "format")  # They follow the rank and the swept keys.


def write_means(folder: Path, experiments: Sequence[Repeats], metric: str, mode: str) -> None:
    """A row for each experiment and score. The best mean of `metric` comes first."""
    if not experiments:
        (folder / NAME).unlink(missing_ok=True)
        return
    ranked = [each for each in experiments if _mean(each.finished, metric) is not None and _is_whole(each, experiments)]
    ranked.sort(key=lambda each: _mean(each.finished, metric) or 0, reverse=mode == "max")
    others = [each for each in experiments if all(each is not other for other in ranked)]
    with replacing(folder / NAME) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["rank", *experiments[0].settings, *COLUMNS])
        writer.writeheader()
        for position, repeats in enumerate([*ranked, *others]):
            notes = repeats.notes
            if len(experiments) > 1 and repeats.finished and not _is_whole(repeats, experiments):
                notes = [*notes, "not ranked, because it lacks a fold or a seed that others have"]
            about = {"rank": position + 1 if position < len(ranked) else None, "notes": "; ".join(notes)}
            writer.writerows(about | repeats.settings | row | {"format": FORMAT} for row in _rows(repeats, metric))


def _is_whole(repeats: Repeats, experiments: Sequence[Repeats]) -> bool:
    """A mean that lacks a hard fold would flatter its settings."""
    return all(len(repeats.finished) >= len(other.finished) for other in experiments if other.folds == repeats.folds)


def _rows(repeats: Repeats, metric: str) -> Iterator[dict[str, Any]]:
    members = repeats.finished
    by_fold, by_seed = _grouped(members, lambda member: member.fold), _grouped(members, lambda member: member.seed)
    counts = {"folds": sum(bool(part[0].fold) for part in by_fold), "seeds": len(by_seed), "jobs": len(members)}
    names = dict.fromkeys(name for member in members for name in member.scores)
    for name in sorted(names, key=lambda name: (name != metric, not name.startswith("val/"))) or [metric]:
        spreads = {"std_over_folds": _spread(by_fold, name), "std_over_seeds": _spread(by_seed, name)}
        yield {"score": name, "mean": _mean(members, name)} | spreads | counts


def _grouped(members: list[Member], value_of: Callable[[Member], str]) -> list[list[Member]]:
    parts: dict[str, list[Member]] = {}
    for member in members:
        parts.setdefault(value_of(member), []).append(member)
    return list(parts.values())


def _mean(members: list[Member], score: str) -> float | None:
    """None if any job lacks the score, as where a fold has one class only and so no AUROC."""
    values = [member.scores.get(score) for member in members]
    numbers = [value for value in values if isinstance(value, int | float)]
    return statistics.fmean(numbers) if numbers and len(numbers) == len(values) else None


def _spread(parts: list[list[Member]], score: str) -> float | None:
    """The sample standard deviation of the parts' means."""
    means = [mean for mean in (_mean(part, score) for part in parts) if mean is not None]
    return statistics.stdev(means) if len(means) == len(parts) > 1 else None
