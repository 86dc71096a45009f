"""report.html, of a run or of a sweep. It is made from the directory's files alone."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from samestep.errors import UserError
from samestep.outputs.charts import COLOURS, legend, line_chart, stacked_bar
from samestep.outputs.console import result_rows
from samestep.outputs.page import Html, grid, tag, write_page
from samestep.outputs.records import read_json, read_lines
from samestep.outputs.verdict import PARTS

LARGEST_MATRIX, LONGEST_TABLE = 24, 1000  # classes


def write_report(folder: Path) -> Path:
    if (folder / "summary.csv").exists() and not (folder / "config.yaml").exists():
        parts = _sweep(folder)
    elif (folder / "config.yaml").exists() or (folder / "result.json").exists():
        parts = _run(folder)
    else:
        raise UserError(f"{folder} holds no run and no sweep: it has no config.yaml and no summary.csv.")
    write_page(folder / "report.html", folder.resolve().name, parts)
    return folder / "report.html"


def _run(folder: Path) -> Iterator[Html]:
    result, monitor, details = (read_json(folder / f"{name}.json") for name in ("result", "monitor", "details"))
    yield tag("p", f"{result['status'].capitalize()} at step {result['step']:,}." if result else "Not ended yet.")
    if "error" in result:
        yield tag("p", result["error"], class_="alarm")
    if changes := result.get("changes"):
        told = ([change["step"], change["what"], str(change["was"]), str(change["now"])] for change in changes)
        yield grid(["changed after step", "what", "was", "became"], told)
    for number, sentence in enumerate(monitor.get("verdict", [])):
        yield tag("p", sentence[0].upper() + sentence[1:], class_="alarm" if number and monitor["alarms"] else "")
    header, *rows = result_rows(result)
    if rows:
        yield grid(header, rows)
    if lines := read_lines(folder / "metrics.jsonl"):
        yield from (tag("h2", "Curves"), _curves([lines]))
    if monitor:
        yield from _ranks(monitor["ranks"])
    for split, name in [("val", "validation"), ("test", "test")]:
        if details.keys() & {f"{split}/confusion_matrix", f"{split}/confusion_cells"}:
            yield from _classes(details, split, name)
        if mistakes := details.get(f"{split}/mistakes"):
            yield tag("h2", f"Most confident mistakes, {name}")
            yield tag("div", *map(_mistake, mistakes), class_="row")
    if (folder / "config.yaml").exists():
        settings = (folder / "config.yaml").read_text(encoding="utf-8")
        yield from (tag("h2", "Config"), tag("details", tag("summary", "config.yaml"), tag("pre", settings)))


def _sweep(folder: Path) -> Iterator[Html]:
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        jobs = list(csv.DictReader(file))
    columns = [name for name in jobs[0] if name not in ("run_dir", "error", "rerun") and not name.endswith("/samples")]
    yield grid(columns, ([float(job[c]) if "/" in c and job[c] else job[c] for c in columns] for job in jobs))
    for job in jobs:
        if job["error"]:
            yield tag("p", f"Job {job['job']}: {job['error']}\n", tag("code", job["rerun"]), class_="alarm")
    best, swept = jobs[: len(COLOURS)], [name for name in columns[3:] if "/" not in name]
    folders = [folder / job["job"] if (folder / job["job"]).is_dir() else Path(job["run_dir"]) for job in best]
    yield tag("h2", "Curves" if len(best) == len(jobs) else f"Curves of the best {len(best)} jobs")
    yield legend([" ".join([f"job {job['job']}", *(f"{name}={job[name]}" for name in swept)]) for job in best])
    yield _curves([read_lines(path / "metrics.jsonl") for path in folders])


def _curves(runs: list[list[dict[str, Any]]]) -> Html:
    found = dict.fromkeys(name for lines in runs for line in lines for name in line if "/" in name)
    names = sorted(found.keys() - {"val/samples"}, key=lambda name: ("loss" not in name, "val/" not in name, name))
    series = {
        name: [[(line["step"], line[name]) for line in lines if name in line] for lines in runs] for name in names
    }
    return tag("div", *(line_chart(name, series[name]) for name in names), class_="row")


def _ranks(ranks: list[dict[str, Any]]) -> Iterator[Html]:
    longest = max(sum(rank["seconds"].values()) for rank in ranks)
    formats = {
        "samples_per_second": ("samples/s", "{:,.1f}".format),
        "tokens_per_second": ("tokens/s", "{:,.0f}".format),
        "padding": ("padding", "{:.1%}".format),
        "peak_memory": ("peak memory", lambda size: f"{size / 1e9:.2f} GB"),
        "grad_norm": ("own gradient", "{:.3g}".format),
    }
    shown = {key: form for key, form in formats.items() if all(rank[key] is not None for rank in ranks)}
    rows = []
    for number, rank in enumerate(ranks):
        bar = stacked_bar({name: rank["seconds"][part] for part, name in PARTS.items()}, longest)
        rows.append([number, rank["host"], bar, *(show(rank[key]) for key, (_, show) in shown.items())])
    yield from (tag("h2", "Time per rank"), legend([*PARTS.values()]))
    yield grid(["rank", "host", f"a step of {longest * 1000:,.0f} ms", *(name for name, _ in shown.values())], rows)


def _classes(details: dict[str, Any], split: str, name: str) -> Iterator[Html]:
    labels, support = details["labels"], details[f"{split}/class_support"]
    columns = [details[f"{split}/class_{kind}"] for kind in ("f1", "precision", "recall", "support")]
    yield tag("h2", f"Classes, {name}")
    rows = sorted(zip(labels, *columns, strict=True), key=lambda row: (not row[4], row[1]))
    if len(rows) > LONGEST_TABLE:
        yield tag("p", f"These are the {LONGEST_TABLE:,} weakest of {len(rows):,} classes. details.json has all.")
    yield grid(["class, weakest first", "F1", "precision", "recall", "samples"], rows[:LONGEST_TABLE])

    counts, shown = _confusion(details, split), list(range(len(labels)))
    if len(labels) > LARGEST_MATRIX:
        errors = (cell for cell, _ in counts.most_common() if cell[0] != cell[1])
        shown = list(dict.fromkeys(chain(*errors, shown)))[:LARGEST_MATRIX]
    part = f" These are the {len(shown)} most confused of {len(labels):,} classes." * (len(shown) < len(labels))
    yield from (tag("h2", f"Confusion matrix, {name}"), tag("p", f"Rows are true classes, columns predictions.{part}"))

    def square(true: int, said: int) -> Html:
        strength = 0.75 * (counts[true, said] / max(support[true], 1)) ** 0.5
        colour = f"background:rgba({'0,114,178' if true == said else '213,94,0'},{strength:.2f})"
        return tag("td", counts[true, said] or "", style=colour, title=f"{labels[true]} as {labels[said]}")

    head = tag("thead", tag("tr", tag("th"), *(tag("th", tag("div", labels[said])) for said in shown)))
    body = (tag("tr", tag("th", labels[true]), *(square(true, said) for said in shown)) for true in shown)
    yield tag("div", tag("table", head, *body, class_="matrix"), style="overflow:auto")


def _confusion(details: dict[str, Any], split: str) -> Counter[tuple[int, int]]:
    """The samples for each pair of a true and a predicted class."""
    if f"{split}/confusion_cells" in details:
        return Counter({(true, said): count for true, said, count in details[f"{split}/confusion_cells"]})
    matrix = np.array(details[f"{split}/confusion_matrix"])
    return Counter({(true, said): matrix[true, said] for true, said in np.argwhere(matrix).tolist()})


def _mistake(mistake: dict[str, Any]) -> Html:
    said = ("said ", tag("b", mistake["said"]), f" ({mistake['confidence']:.0%}), is ", tag("b", mistake["true"]))
    caption = tag("figcaption", *said, tag("br"), tag("small", mistake["id"]))
    if "jpeg" in mistake:
        return tag(
            "figure", tag("img", src=f"data:image/jpeg;base64,{mistake['jpeg']}", alt=""), caption, class_="picture"
        )
    return tag("figure", tag("p", mistake.get("text")), caption, class_="text")
