"""Each score's mean and spread over the folds and seeds of a sweep: in means.csv, on the console and in the report."""

import csv
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from samestep.atomic import replacing
from samestep.errors import check_format
from samestep.report.console import table
from samestep.report.page import Html, grid, tag
from samestep.report.records import BEST, COUNTS
from samestep.sweep import out_of_fold
from samestep.sweep.results import JobResult, Repeats, loaded_score, ranking_key

FORMAT = 2  # It added best_mean and ranked_by.
NAME = "means.csv"
NUMBERS = ("mean", "std_over_folds", "std_over_seeds")
# They follow the rank and the swept keys.
COLUMNS = ("score", *NUMBERS, "best_mean", "ranked_by", "folds", "seeds", "jobs", "notes", "format")

Score = Callable[[dict[str, Any], str], Any]  # from a job's scores and a name
FINAL = "mean and std are of the final weights (for the test, of best.ckpt)"
WHOSE = {  # by what the means are ranked
    "best_mean": f"{FINAL}. best mean, which gives the rank, is of the best.ckpt that each job loads",
    "mean": f"{FINAL}, and give the rank. best mean is of each job's best.ckpt, chosen by the same fold",
    None: FINAL,
}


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


class Shown(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Any]]
    notes: list[str]
    whose: str  # which weights the means are of


def means_section(folder: Path) -> Iterator[Html]:
    """Nothing, unless `folder` holds a sweep over folds or seeds."""
    shown = _read(folder)
    if not shown:
        return
    yield tag("h2", shown.title)
    yield from (tag("p", note[0].upper() + note[1:], class_="alarm") for note in shown.notes)
    yield grid(shown.header, shown.rows)
    yield tag("p", f"The {shown.whose}.")
    yield tag("p", tag("small", "std is the sample standard deviation. ", _link(NAME), " has these numbers."))
    if (folder / out_of_fold.NAME).exists():
        yield tag("p", _link(out_of_fold.NAME), " has each row's prediction by the model that was not trained on it.")
    yield tag("h2", "Jobs")


def means_text(folder: Path) -> str:
    shown = _read(folder)
    if not shown:
        return ""
    files = [str(folder / NAME), *([out_of_fold.NAME] if (folder / out_of_fold.NAME).exists() else [])]
    notes = f"scores   {shown.whose}\n" + "".join(f"note     {note}\n" for note in shown.notes)
    return f"\n{shown.title}\n\n{table([shown.header, *shown.rows])}\n\n{notes}written to {' and '.join(files)}\n"


def _link(name: str) -> Html:
    return tag("a", name, href=name)


def _read(folder: Path) -> Shown | None:
    if not ((folder / NAME).exists() and (folder / "sweep.json").exists()):
        return None
    with (folder / NAME).open(encoding="utf-8", newline="") as file:
        lines = list(csv.DictReader(file))
    check_format(folder / NAME, int(lines[0]["format"]), FORMAT)
    keys = [name for name in lines[0] if name not in ("rank", *COLUMNS)]
    over = [name for name in ("folds", "seeds") if any(int(line[name]) > 1 for line in lines)]
    about, numbers = [*(["rank"] if keys else []), *keys, *over], ["mean", *(f"std_over_{name}" for name in over)]
    ranked_by = lines[0].get("ranked_by")
    if ranked_by:
        numbers.append("best_mean")
    rows, notes = [], []
    for values, same in groupby(lines, lambda line: [line[key] for key in keys]):
        first, *rest = same
        rest = [line for line in rest if line["score"] not in COUNTS and not line["score"].endswith("/samples")]
        for line in (first, *rest):
            cells = [line[name] if line is first else "" for name in about]
            rows.append([*cells, line["score"], *(float(line[name]) if line[name] else None for name in numbers)])
        which = " ".join(f"{key}={value}" for key, value in zip(keys, values, strict=True) if value)
        if first["notes"]:
            notes.append(f"for {which}, {first['notes']}" if which else first["notes"])
    header = [name.replace("_", " ") if name in numbers else name for name in (*about, "score", *numbers)]
    return Shown(f"Means over {' and '.join(over) or 'the finished jobs'}", header, rows, notes, WHOSE[ranked_by])
