"""A sweep's ranking, on the console and in summary.csv."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.report.console import table
from samestep.report.html import write_report
from samestep.report.kept_warnings import warnings_of_jobs
from samestep.report.records import BEST, read_json
from samestep.report.scores import RANKED_BY_BEST
from samestep.sweep.means import write_means
from samestep.sweep.out_of_fold import write_out_of_fold
from samestep.sweep.page import means_section, means_text
from samestep.sweep.repeats import Repeats
from samestep.sweep.scores import loaded_score


def write_summary(
    path: Path, jobs: list[dict[str, Any]], metric: str, mode: str, experiments: Sequence[Repeats] = ()
) -> None:
    """`experiments` are there if the sweep is over folds or seeds."""
    sign = 1 if mode == "min" else -1
    jobs = [job | {"warnings": _warnings(job)} for job in jobs]
    scored = [job for job in jobs if loaded_score(job["scores"], metric) is not None]
    scored.sort(key=lambda job: (sign * _loaded(job, metric), _loaded(job, "val/loss")))
    jobs = [*scored, *(job for job in jobs if job not in scored)]
    rows = [
        {"rank": position + 1 if position < len(scored) else None, **job, **job["swept"], **job["scores"]}
        for position, job in enumerate(jobs)
    ]
    swept, scores = (list(dict.fromkeys(key for job in jobs for key in job[part])) for part in ("swept", "scores"))
    best = [BEST + name for name in (metric, "val/loss", "step") if BEST + name in scores]
    shown = list(dict.fromkeys(["rank", "job", "status", *swept, *best, metric, "val/loss"]))
    digest = ["digest"] if any(job["digest"] for job in jobs) else []
    with replacing(path) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        columns = dict.fromkeys([*shown, *scores, "run_dir", "error", "rerun", *digest, "warnings"])
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    notes = write_out_of_fold(path.parent, experiments)  # It adds to the notes that go with the means.
    write_means(path.parent, experiments, metric, mode)
    write_report(path.parent, means_section(path.parent))
    ranking = table([shown, *([row.get(column) for column in shown] for row in rows)])
    print(f"\n{ranking}\n")
    if best:
        print(f"jobs     {RANKED_BY_BEST}")
    for line in warnings_of_jobs(jobs):
        print(f"warning: {line}")
    print(f"written to {path} and report.html")
    print(means_text(path.parent), end="")
    for note in notes:
        print(f"note     {note}")
    for job in jobs:
        if job["status"] == "failed":
            print(f"\njob {job['job']} failed: {job['error']}\nrerun it with: {job['rerun']}")


def _loaded(job: dict[str, Any], name: str) -> float:
    return loaded_score(job["scores"], name) or 0


def _warnings(job: dict[str, Any]) -> str:
    """One on each line."""
    return "\n".join(read_json(Path(job["run_dir"], "result.json")).get("warnings", []))
