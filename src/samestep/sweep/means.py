"""means.csv: each score's mean and spread over the folds and the seeds of a sweep."""

import csv
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.report.records import BEST
from samestep.sweep.repeats import Member, Repeats
from samestep.sweep.scores import loaded_score

FORMAT = 2  # It added best_mean and ranked_by.
NAME = "means.csv"
NUMBERS = ("mean", "std_over_folds", "std_over_seeds")
# They follow the rank and the swept keys.
COLUMNS = ("score", *NUMBERS, "best_mean", "ranked_by", "folds", "seeds", "jobs", "notes", "format")

Score = Callable[[dict[str, Any], str], Any]  # from a job's scores and a name


def write_means(folder: Path, experiments: Sequence[Repeats], metric: str, mode: str) -> None:
    """A row for each experiment and score. The best mean of `metric` comes first.

    `mean` is of the final weights, and `best_mean` of each job's best.ckpt. Seeds are ranked by the latter, which the
    jobs load. Folds are not: a checkpoint that was chosen by a fold flatters its score on that fold.
    """
    if not experiments:
        (folder / NAME).unlink(missing_ok=True)
        return
    members = [member for each in experiments for member in each.finished]
    by_best = not any(member.fold for member in members) and any(f"{BEST}step" in member.scores for member in members)
    score_of: Score = loaded_score if by_best else dict.get
    sign = 1 if mode == "min" else -1

    def order(each: Repeats) -> tuple[float, float]:
        return sign * (_mean(each.finished, metric, score_of) or 0), _mean(each.finished, "val/loss", score_of) or 0

    whole = [each for each in experiments if _is_whole(each, experiments)]
    ranked = sorted((each for each in whole if _mean(each.finished, metric, score_of) is not None), key=order)
    constant = {"ranked_by": "best_mean" if by_best else "mean", "format": FORMAT}
    others = [each for each in experiments if all(each is not other for other in ranked)]
    with replacing(folder / NAME) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["rank", *experiments[0].settings, *COLUMNS])
        writer.writeheader()
        for position, repeats in enumerate([*ranked, *others]):
            notes = repeats.notes
            if len(experiments) > 1 and repeats.finished and not _is_whole(repeats, experiments):
                notes = [*notes, "not ranked, because it lacks a fold or a seed that others have"]
            about = {"rank": position + 1 if position < len(ranked) else None, "notes": "; ".join(notes)}
            writer.writerows(about | repeats.settings | row | constant for row in _rows(repeats, metric))


def _is_whole(repeats: Repeats, experiments: Sequence[Repeats]) -> bool:
    """A mean that lacks a hard fold would flatter its settings."""
    return all(len(repeats.finished) >= len(other.finished) for other in experiments if other.folds == repeats.folds)


def _rows(repeats: Repeats, metric: str) -> Iterator[dict[str, Any]]:
    members = repeats.finished
    by_fold, by_seed = _grouped(members, lambda member: member.fold), _grouped(members, lambda member: member.seed)
    counts = {"folds": sum(bool(part[0].fold) for part in by_fold), "seeds": len(by_seed), "jobs": len(members)}
    names = dict.fromkeys(name for member in members for name in member.scores if not name.startswith(BEST))
    for name in sorted(names, key=lambda name: (name != metric, not name.startswith("val/"))) or [metric]:
        spreads = {"std_over_folds": _spread(by_fold, name), "std_over_seeds": _spread(by_seed, name)}
        yield (
            {"score": name, "mean": _mean(members, name), "best_mean": _mean(members, name, _of_best)}
            | spreads
            | counts
        )


def _grouped(members: list[Member], value_of: Callable[[Member], str]) -> list[list[Member]]:
    parts: dict[str, list[Member]] = {}
    for member in members:
        parts.setdefault(value_of(member), []).append(member)
    return list(parts.values())


def _of_best(scores: dict[str, Any], name: str) -> float | None:
    """The test scores best.ckpt to begin with."""
    return scores.get(name) if name.startswith("test/") else loaded_score(scores, name)


def _mean(members: list[Member], score: str, score_of: Score = dict.get) -> float | None:
    """None if any job lacks the score, as where a fold has one class only and so no AUROC."""
    values = [score_of(member.scores, score) for member in members]
    numbers = [value for value in values if isinstance(value, int | float)]
    return statistics.fmean(numbers) if numbers and len(numbers) == len(values) else None


def _spread(parts: list[list[Member]], score: str) -> float | None:
    """The sample standard deviation of the parts' means."""
    means = [mean for mean in (_mean(part, score) for part in parts) if mean is not None]
    return statistics.stdev(means) if len(means) == len(parts) > 1 else None
