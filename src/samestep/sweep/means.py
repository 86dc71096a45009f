"""means.csv: each score's mean and spread over the folds and the seeds of a sweep."""

import csv
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.report.records import BEST
from samestep.sweep.repeats import JobResult, Repeats
from samestep.sweep.scores import loaded_score, ranking_key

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
    jobs = [job for each in experiments for job in each.finished]
    by_best = not any(job.fold for job in jobs) and any(f"{BEST}step" in job.scores for job in jobs)
    score_of: Score = loaded_score if by_best else dict.get

    def order(each: Repeats) -> tuple[float, float]:
        return ranking_key(_mean(each.finished, metric, score_of), _mean(each.finished, "val/loss", score_of), mode)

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
    jobs = repeats.finished
    by_fold, by_seed = _grouped(jobs, lambda job: job.fold), _grouped(jobs, lambda job: job.seed)
    counts = {"folds": sum(bool(part[0].fold) for part in by_fold), "seeds": len(by_seed), "jobs": len(jobs)}
    names = dict.fromkeys(name for job in jobs for name in job.scores if not name.startswith(BEST))
    for name in sorted(names, key=lambda name: (name != metric, not name.startswith("val/"))) or [metric]:
        spreads = {"std_over_folds": _spread(by_fold, name), "std_over_seeds": _spread(by_seed, name)}
        yield ({"score": name, "mean": _mean(jobs, name), "best_mean": _mean(jobs, name, _of_best)} | spreads | counts)


def _grouped(jobs: list[JobResult], value_of: Callable[[JobResult], str]) -> list[list[JobResult]]:
    parts: dict[str, list[JobResult]] = {}
    for job in jobs:
        parts.setdefault(value_of(job), []).append(job)
    return list(parts.values())


def _of_best(scores: dict[str, Any], name: str) -> float | None:
    """The test scores best.ckpt to begin with."""
    return scores.get(name) if name.startswith("test/") else loaded_score(scores, name)


def _mean(jobs: list[JobResult], score: str, score_of: Score = dict.get) -> float | None:
    """None if any job lacks the score, as where a fold has one class only and so no AUROC."""
    values = [score_of(job.scores, score) for job in jobs]
    numbers = [value for value in values if isinstance(value, int | float)]
    return statistics.fmean(numbers) if numbers and len(numbers) == len(values) else None


def _spread(parts: list[list[JobResult]], score: str) -> float | None:
    """The sample standard deviation of the parts' means."""
    means = [mean for mean in (_mean(part, score) for part in parts) if mean is not None]
    return statistics.stdev(means) if len(means) == len(parts) > 1 else None
