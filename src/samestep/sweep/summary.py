"""A sweep's ranking, on the console and in summary.csv."""

import csv
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.report.console import table
from samestep.report.html import write_report
from samestep.report.kept_warnings import warnings_of_jobs
from samestep.report.records import BEST
from samestep.report.scores import RANKED_BY_BEST
from samestep.sweep.means import write_means
from samestep.sweep.out_of_fold import write_out_of_fold
from samestep.sweep.page import means_section, means_text
from samestep.sweep.repeats import JobResult, Repeats
from samestep.sweep.scores import loaded_score, ranking_key


def write_summary(folder: Path, jobs: list[JobResult], experiments: list[Repeats], metric: str, mode: str) -> None:
    """`experiments` are there if the sweep is over folds or seeds."""

    def order(job: JobResult) -> tuple[float, float]:
        return ranking_key(loaded_score(job.scores, metric), loaded_score(job.scores, "val/loss"), mode)

    scored = sorted((job for job in jobs if loaded_score(job.scores, metric) is not None), key=order)
    unscored = [job for job in jobs if loaded_score(job.scores, metric) is None]
    jobs = scored + unscored
    rows = [_row(job, rank) for rank, job in enumerate(scored, 1)] + [_row(job, None) for job in unscored]
    swept = [key for job in jobs for key in job.swept]
    scores = [name for job in jobs for name in job.scores]
    best = [BEST + name for name in (metric, "val/loss", "step") if BEST + name in scores]
    shown = list(dict.fromkeys(["rank", "job", "status", *swept, *best, metric, "val/loss"]))
    columns = [*shown, *scores, "run_dir", "error", "rerun"]
    if any(job.digest for job in jobs):
        columns.append("digest")
    with replacing(folder / "summary.csv") as staged, staged.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys([*columns, "warnings"]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    notes = write_out_of_fold(folder, experiments)  # It adds to the notes that go with the means.
    write_means(folder, experiments, metric, mode)
    write_report(folder, means_section(folder))

    ranking = table([shown, *([row.get(column) for column in shown] for row in rows)])
    print(f"\n{ranking}\n")
    if best:
        print(f"jobs     {RANKED_BY_BEST}")
    for line in warnings_of_jobs(rows):
        print(f"warning: {line}")
    print(f"written to {folder / 'summary.csv'} and report.html")
    print(means_text(folder), end="")
    for note in notes:
        print(f"note     {note}")
    for job in jobs:
        if job.status == "failed":
            print(f"\njob {job.folder.name} failed: {job.error}\nrerun it with: {job.rerun}")


def _row(job: JobResult, rank: int | None) -> dict[str, Any]:
    about = {"rank": rank, "job": job.folder.name, "status": job.status, "run_dir": str(job.folder)}
    outcome = {"error": job.error, "rerun": job.rerun, "digest": job.digest, "warnings": "\n".join(job.warnings)}
    return about | outcome | job.swept | job.scores
