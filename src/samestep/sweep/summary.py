"""A sweep's ranking, on the console and in summary.csv."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.report.console import table
from samestep.report.html import write_report
from samestep.sweep.means import write_means
from samestep.sweep.out_of_fold import write_out_of_fold
from samestep.sweep.page import means_section, means_text
from samestep.sweep.repeats import Repeats


def write_summary(
    path: Path, jobs: list[dict[str, Any]], metric: str, mode: str, experiments: Sequence[Repeats] = ()
) -> None:
    """`experiments` are there if the sweep is over folds or seeds."""
    sign = 1 if mode == "min" else -1
    scored = [job for job in jobs if job["scores"].get(metric) is not None]
    scored.sort(key=lambda job: (sign * job["scores"][metric], job["scores"].get("val/loss") or 0))
    jobs = [*scored, *(job for job in jobs if job not in scored)]
    rows = [
        {"rank": position + 1 if position < len(scored) else None, **job, **job["swept"], **job["scores"]}
        for position, job in enumerate(jobs)
    ]
    swept, scores = (list(dict.fromkeys(key for job in jobs for key in job[part])) for part in ("swept", "scores"))
    shown = list(dict.fromkeys(["rank", "job", "status", *swept, metric, "val/loss"]))
    digest = ["digest"] if any(job["digest"] for job in jobs) else []  # The first release's jobs have none.
    with replacing(path) as staged, staged.open("w", encoding="utf-8", newline="") as file:
        columns = dict.fromkeys([*shown, *scores, "run_dir", "error", "rerun", *digest])
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    notes = write_out_of_fold(path.parent, experiments)  # It adds to the notes that go with the means.
    write_means(path.parent, experiments, metric, mode)
    write_report(path.parent, means_section(path.parent))
    ranking = table([shown, *([row.get(column) for column in shown] for row in rows)])
    print(f"\n{ranking}\n\nwritten to {path} and report.html")
    print(means_text(path.parent), end="")
    for note in notes:
        print(f"note     {note}")
    for job in jobs:
        if job["status"] == "failed":
            print(f"\njob {job['job']} failed: {job['error']}\nrerun it with: {job['rerun']}")
