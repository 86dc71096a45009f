"""The parts of a sweep's report.html, from its summary.csv and the directories of its jobs."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.report.baseline import baseline_note
from samestep.report.charts import COLOURS, legend
from samestep.report.curves import curves_of_runs
from samestep.report.kept_warnings import warnings_of_jobs
from samestep.report.page import Html, grid, paragraph, tag
from samestep.report.records import BEST, RANKED_BY_BEST, best_step_of, read_json, read_lines, scores_of
from samestep.report.rounding import ARE_ROUNDED, rounded_if_speed, with_rounded_settings
from samestep.report.swept_keys import Trial, key_section, search_space

NO_COLUMNS = ("run_dir", "error", "rerun", "warnings")  # of summary.csv
Row = dict[str, str]


def sweep_parts(folder: Path) -> Iterator[Html]:
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        jobs = list(csv.DictReader(file))
    columns = [name for name in jobs[0] if name not in NO_COLUMNS and not name.endswith("/samples")]
    folders = [folder / job["job"] if (folder / job["job"]).is_dir() else Path(job["run_dir"]) for job in jobs]
    results = [read_json(path / "result.json") for path in folders]
    logged = {name for result in results for name in scores_of(result)}
    typed = _typed_keys(folder)
    scores = [name for name in columns if name not in typed and ("/" in name or name in logged)]
    swept = [name for name in columns[3:] if name not in (*scores, "digest")]
    shown = with_rounded_settings(jobs, swept)

    yield grid(columns, ([_value(job, name, scores) for name in columns] for job in shown))
    if f"{BEST}step" in columns:
        yield tag("p", f"The jobs are {RANKED_BY_BEST}.")
    if shown != jobs:
        yield tag("p", f"The {ARE_ROUNDED}.")
    note = jobs[0]["rank"] and baseline_note(results[0], read_json(folders[0] / "details.json"))
    if note:
        yield paragraph(f"The best job, {jobs[0]['job']}: {note}", alarm=True)
    for line in warnings_of_jobs(jobs):
        yield paragraph(f"Warning: {line}", alarm=True)
    for job in jobs:
        if job["error"]:
            error, rerun = redact.text(job["error"]), redact.text(job["rerun"])
            yield tag("p", f"Job {job['job']}: {error}\n", tag("code", rerun), class_="alarm")
    if scores:
        metric = scores[0].removeprefix(BEST)  # The score that gives the rank comes first.
        yield from key_section([_trial(job, swept, metric) for job in jobs], metric, search_space(folders))

    count = min(len(jobs), len(COLOURS))
    names = [" ".join([f"job {job['job']}", *(f"{name}={job[name]}" for name in swept)]) for job in shown[:count]]
    lines = [read_lines(path / "metrics.jsonl") for path in folders[:count]]
    yield tag("h2", "Curves" if count == len(jobs) else f"Curves of the best {count} jobs")
    yield legend(names)
    yield curves_of_runs(lines, names, [best_step_of(result) for result in results[:count]])


def _typed_keys(folder: Path) -> set[str]:
    """Those that were swept. A nested config group has a slash in its name, as scores do."""
    jobs = read_json(folder / "sweep.json").get("jobs", [])
    return {text.lstrip("+~").partition("=")[0] for job in jobs for text in job.get("swept", [])}


def _value(job: Row, name: str, scores: list[str]) -> Any:
    if name in scores and name != f"{BEST}step" and job[name]:
        return rounded_if_speed(name, float(job[name]))
    return job[name]


def _trial(job: Row, swept: list[str], metric: str) -> Trial:
    score = job.get(BEST + metric if job.get(f"{BEST}step") else metric)
    return Trial(
        job=job["job"],
        values={key: job[key] for key in swept},
        score=float(score) if score and job["rank"] else None,
        has_failed=job["status"] == "failed",
    )
