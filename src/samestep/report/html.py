"""report.html, of a run or of a sweep. It is made from the directory's files alone."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from samestep import atomic, redact
from samestep.errors import UserError, first_few
from samestep.report.advice import PARTS, in_present_words
from samestep.report.baseline import baseline_note
from samestep.report.charts import legend, stacked_bar
from samestep.report.curves import curves_of_run
from samestep.report.page import Html, grid, paragraph, tag, write_page
from samestep.report.records import (
    SAMPLES,
    best_step_of,
    describe_bits,
    further_sets_in,
    has_earlier_best,
    read_json,
    read_lines,
    samples_in_words,
    score_rows,
    whose_scores,
    without_samples,
)
from samestep.report.rounding import rounded
from samestep.report.sections import class_sections, label_section, regression_section
from samestep.report.sweep_page import sweep_parts

SPLIT_NAMES = {"val": "validation", "test": "test"}
WHOSE_SPLITS = {"val": "validation of the final weights", "test": "test of best.ckpt"}
SHOWS_SAMPLES = (
    "This page shows samples of the data, and details.json holds them too. To leave them out of both, "
    "give the command train, eval or report the key "
)
MOST_STEPS = 100  # skipped ones that are listed
NO_SAMPLES = "report.samples=false"


def write_report(folder: Path, first: Iterable[Html] = ()) -> Path:
    """`first` goes above the page's own parts."""
    if (folder / "summary.csv").exists() and not (folder / "config.yaml").exists():
        parts = sweep_parts(folder)
    elif (folder / "config.yaml").exists() or (folder / "result.json").exists():
        parts = _run(folder)
    else:
        raise UserError(f"{folder} holds no run and no sweep: it has no config.yaml and no summary.csv.")
    write_page(folder / "report.html", folder.resolve().name, [*first, *parts])
    return folder / "report.html"


def _run(folder: Path) -> Iterator[Html]:
    result, monitor, details = (read_json(folder / f"{name}.json") for name in ("result", "monitor", "details"))
    yield from _ending(result)
    yield from _scores(result, details)
    for text in result.get("warnings", []):
        yield paragraph(f"Warning: {text}", alarm=True)
    yield from _skipped(result)
    yield from _history(result)
    if any(rows for name, rows in details.items() if SAMPLES.fullmatch(name)):
        yield tag("p", SHOWS_SAMPLES, tag("code", "report.samples=false"), ".")
    lines = read_lines(folder / "metrics.jsonl")
    if lines:
        yield from (tag("h2", "Curves"), curves_of_run(lines, best_step_of(result)))
    if monitor:
        yield from _speed(monitor)
    names = WHOSE_SPLITS if has_earlier_best(result) else SPLIT_NAMES
    further = {split: f"{names['val']} on {split.removeprefix('val/')}" for split in further_sets_in(result)}
    for split, name in ({"val": names["val"]} | further | names).items():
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
    if result["status"] == "finished" and "reason" in result:
        yield tag("p", f"It {result['reason']}.")
    if "error" in result:
        yield paragraph(redact.text(result["error"]), alarm=True)


def _scores(result: dict[str, Any], details: dict[str, Any]) -> Iterator[Html]:
    header, *rows = score_rows(result)
    if rows:
        yield grid(header, rows)
    if whose_scores(result):
        yield tag("p", f"Scores: {whose_scores(result)}.")
    note = baseline_note(result, details)
    if note:
        yield paragraph(f"Note: {note}", alarm=True)


def _history(result: dict[str, Any]) -> Iterator[Html]:
    if "digest" in result:
        yield tag("p", f"The digest of the final weights is {result['digest']}.")
    if "same_bits" in result:
        yield tag("p", f"{describe_bits(result)}.")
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


def _speed(monitor: dict[str, Any]) -> Iterator[Html]:
    yield tag("h2", "Time per rank")
    for number, sentence in enumerate(map(in_present_words, monitor.get("verdict", []))):
        yield paragraph(sentence[0].upper() + sentence[1:], alarm=bool(number and monitor["alarms"]))
    yield from _ranks(monitor["ranks"])


def _ranks(ranks: list[dict[str, Any]]) -> Iterator[Html]:
    longest = max(sum(rank["seconds"].values()) for rank in ranks)
    formats: dict[str, tuple[str, Callable[[Any], str]]] = {
        "samples_per_second": ("samples/s", rounded),
        "tokens_per_second": ("tokens/s", rounded),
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
    yield legend([*PARTS.values()])
    step = f"a step of {rounded(longest * 1000)} ms"
    yield grid(["rank", "host", step, *(name for name, _ in shown.values())], rows)


def remove_samples(folder: Path) -> None:
    """From a run's details.json and report.html, or from those of each job of a sweep."""
    jobs = [folder / job["folder"] for job in read_json(folder / "sweep.json").get("jobs", [])]
    for run in (folder, *jobs):
        details = read_json(run / "details.json")
        if details != without_samples(details):
            atomic.write_text(run / "details.json", json.dumps(without_samples(details)))
            write_report(run)
