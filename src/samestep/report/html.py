"""report.html, of a run or of a sweep. It is made from the directory's files alone."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samestep import atomic, redact
from samestep.errors import UserError, first_few
from samestep.report.advice import PARTS
from samestep.report.charts import COLOURS, curves, legend, stacked_bar
from samestep.report.kept_warnings import warnings_of_jobs
from samestep.report.page import Html, grid, paragraph, tag, write_page
from samestep.report.records import (
    BEST,
    RANKED_BY_BEST,
    SAMPLES,
    describe_bits,
    has_earlier_best,
    read_json,
    read_lines,
    samples_in_words,
    score_rows,
    scores_of,
    whose_scores,
    without_samples,
)
from samestep.report.sections import class_sections, label_section, regression_section

SPLIT_NAMES = {"val": "validation", "test": "test"}
WHOSE_SPLITS = {"val": "validation of the final weights", "test": "test of best.ckpt"}
NO_COLUMNS = ("run_dir", "error", "rerun", "warnings")  # of summary.csv
SHOWS_SAMPLES = (
    "This page shows samples of the data, and details.json holds them too. To leave them out of both, "
    "give train, eval or `samestep report` the key "
)
MOST_STEPS = 100  # skipped ones that are listed
NO_SAMPLES = "report.samples=false"


def write_report(folder: Path, first: Iterable[Html] = ()) -> Path:
    """`first` goes above the page's own parts."""
    if (folder / "summary.csv").exists() and not (folder / "config.yaml").exists():
        parts = _sweep(folder)
    elif (folder / "config.yaml").exists() or (folder / "result.json").exists():
        parts = _run(folder)
    else:
        raise UserError(f"{folder} holds no run and no sweep: it has no config.yaml and no summary.csv.")
    write_page(folder / "report.html", folder.resolve().name, [*first, *parts])
    return folder / "report.html"


def _run(folder: Path) -> Iterator[Html]:
    result, monitor, details = (read_json(folder / f"{name}.json") for name in ("result", "monitor", "details"))
    yield from _ending(result)
    for number, sentence in enumerate(monitor.get("verdict", [])):
        yield paragraph(sentence[0].upper() + sentence[1:], alarm=bool(number and monitor["alarms"]))
    for text in result.get("warnings", []):
        yield paragraph(f"Warning: {text}", alarm=True)
    yield from _skipped(result)
    header, *rows = score_rows(result)
    if rows:
        yield grid(header, rows)
    if whose_scores(result):
        yield tag("p", f"Scores: {whose_scores(result)}.")
    if any(details.get(name) for name in SAMPLES):
        yield tag("p", SHOWS_SAMPLES, tag("code", "report.samples=false"), ".")
    lines = read_lines(folder / "metrics.jsonl")
    if lines:
        yield from (tag("h2", "Curves"), curves([lines]))
    if monitor:
        yield from _ranks(monitor["ranks"])
    for split, name in (WHOSE_SPLITS if has_earlier_best(result) else SPLIT_NAMES).items():
        yield from class_sections(details, split, name)
        yield from label_section(details, split, name)
        yield from regression_section(details, split, name, result.get(f"{split}/samples"))
    if (folder / "config.yaml").exists():
        settings = redact.text((folder / "config.yaml").read_text(encoding="utf-8"))
        yield from (tag("h2", "Config"), tag("details", tag("summary", "config.yaml"), tag("pre", settings)))


def _ending(result: dict[str, Any]) -> Iterator[Html]:
    if not result:
        yield tag("p", "Not ended yet.")
        return
    yield tag("p", f"{result['status'].capitalize()} at step {result['step']:,}.")
    if "digest" in result:
        yield tag("p", f"The digest of the final weights is {result['digest']}.")
    if "same_bits" in result:
        yield tag("p", f"{describe_bits(result)}.")
    if "error" in result:
        yield paragraph(redact.text(result["error"]), alarm=True)
    changes = [redact.stored_change(change) for change in result.get("changes", [])]
    if changes:
        rows = ([change["step"], change["what"], str(change["was"]), str(change["now"])] for change in changes)
        yield grid(["changed after step", "what", "was", "became"], rows)


def _skipped(result: dict[str, Any]) -> Iterator[Html]:
    steps = [str(step) for step in result.get("skipped_steps", [])]
    if not steps:
        return
    yield tag("p", f"The update of these steps was skipped: {first_few(steps, MOST_STEPS)}")
    rows = (
        [detail["step"], detail["cause"], samples_in_words(detail, len(detail["samples"]))]
        for detail in result["skip_details"]
    )
    yield grid(["step", "skipped because", "its samples"], rows)


def _sweep(folder: Path) -> Iterator[Html]:
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        jobs = list(csv.DictReader(file))
    columns = [name for name in jobs[0] if name not in NO_COLUMNS and not name.endswith("/samples")]
    folders = [folder / job["job"] if (folder / job["job"]).is_dir() else Path(job["run_dir"]) for job in jobs]
    logged = {name for path in folders for name in scores_of(read_json(path / "result.json"))}
    scores = [name for name in columns if "/" in name or name in logged]
    numbers = set(scores) - {f"{BEST}step"}
    yield grid(columns, ([float(job[c]) if c in numbers and job[c] else job[c] for c in columns] for job in jobs))
    if f"{BEST}step" in columns:
        yield tag("p", f"The jobs are {RANKED_BY_BEST}.")
    for line in warnings_of_jobs(jobs):
        yield paragraph(f"Warning: {line}", alarm=True)
    for job in jobs:
        if job["error"]:
            error, rerun = redact.text(job["error"]), redact.text(job["rerun"])
            yield tag("p", f"Job {job['job']}: {error}\n", tag("code", rerun), class_="alarm")
    best = jobs[: len(COLOURS)]
    swept = [name for name in columns[3:] if name not in (*scores, "digest")]
    yield tag("h2", "Curves" if len(best) == len(jobs) else f"Curves of the best {len(best)} jobs")
    yield legend([" ".join([f"job {job['job']}", *(f"{name}={job[name]}" for name in swept)]) for job in best])
    yield curves([read_lines(path / "metrics.jsonl") for path in folders[: len(best)]])


def _ranks(ranks: list[dict[str, Any]]) -> Iterator[Html]:
    longest = max(sum(rank["seconds"].values()) for rank in ranks)
    formats = {
        "samples_per_second": ("samples/s", "{:,.1f}".format),
        "tokens_per_second": ("tokens/s", "{:,.0f}".format),
        "real_tokens": ("real tokens", "{:,}".format),
        "padded_tokens": ("padded tokens", "{:,}".format),
        "padding": ("padding", "{:.1%}".format),
        "peak_memory": ("peak memory", lambda size: f"{size / 1e9:.2f} GB"),
        "grad_norm": ("own gradient", "{:.3g}".format),
    }
    shown = {key: form for key, form in formats.items() if all(rank.get(key) is not None for rank in ranks)}
    rows = []
    for number, rank in enumerate(ranks):
        bar = stacked_bar({name: rank["seconds"][part] for part, name in PARTS.items()}, longest)
        rows.append([number, rank["host"], bar, *(show(rank[key]) for key, (_, show) in shown.items())])
    yield from (tag("h2", "Time per rank"), legend([*PARTS.values()]))
    yield grid(["rank", "host", f"a step of {longest * 1000:,.0f} ms", *(name for name, _ in shown.values())], rows)


def remove_samples(folder: Path) -> None:
    """From a run's details.json and report.html, or from those of each job of a sweep."""
    jobs = [folder / job["folder"] for job in read_json(folder / "sweep.json").get("jobs", [])]
    for run in (folder, *jobs):
        details = read_json(run / "details.json")
        if details != without_samples(details):
            atomic.write_text(run / "details.json", json.dumps(without_samples(details)))
            write_report(run)
