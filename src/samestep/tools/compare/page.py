"""The table and the page of `samestep compare`."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samestep.report.charts import legend, line_chart
from samestep.report.curves import curves_of_runs
from samestep.report.page import Html, grid, paragraph, tag, write_page
from samestep.report.rounding import rounded_if_speed, rounded_settings
from samestep.tools.compare.differences import differing_keys, facts
from samestep.tools.compare.stored import StoredRun

TITLE = "Comparison of runs"
ABSENT = "-"


class Verdict(NamedTuple):
    text: str
    alarm: bool = False
    gaps: tuple[str, list[tuple[int, float]]] | None = None  # the pair's names, and its relative difference by step


def is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        return tag("title", TITLE).encode() in file.read(1000)


def write_comparison(
    path: Path,
    rows: list[list[Any]],
    verdicts: list[Verdict],
    lines: Mapping[str, list[dict[str, Any]]],
    best_steps: Mapping[str, int | None],
) -> None:
    """`lines` are those of metrics.jsonl, under each run's name, as are the steps of their best checkpoints."""
    parts = [paragraph(verdict.text, verdict.alarm) for verdict in verdicts]
    parts.append(tag("div", grid(rows[0], rows[1:]), class_="whole"))
    names = [name for name in lines if lines[name]]
    if names:
        curves = curves_of_runs([lines[name] for name in names], names, [best_steps[name] for name in names])
        parts += [tag("h2", "Curves"), legend(names), curves]
        parts.append(tag("p", tag("small", "Where curves agree, that of the earlier run covers the others.")))
    write_page(path, TITLE, [*parts, *_gaps(verdicts)])


def _gaps(verdicts: list[Verdict]) -> Iterator[Html]:
    """Curves that differ by rounding cover each other, so their difference is drawn by itself."""
    charts = [
        line_chart(names, [[(step, math.log10(size)) for step, size in sizes if size]])
        for names, sizes in (verdict.gaps for verdict in verdicts if verdict.gaps)
    ]
    if any(charts):
        yield tag("h2", "How far apart")
        yield tag("p", "The largest relative difference at each step that has one, as a power of ten: -6 is 1e-6.")
        yield tag("div", *charts, class_="row")


def comparison_rows(runs: list[StoredRun]) -> list[list[Any]]:
    rows: list[list[Any]] = [["run", *(run.name for run in runs)]]
    rows += [["status", *(run.status for run in runs)], ["step", *(f"{run.step:,}" for run in runs)]]
    for key in differing_keys(runs):
        rows.append([key, *rounded_settings([_setting(run.settings, key) for run in runs])])
    recorded = [facts(run) for run in runs]
    for name in dict.fromkeys(name for own in recorded for name in own):
        if len({own[name] for own in recorded if name in own}) > 1:
            rows.append([name, *(own.get(name, ABSENT) for own in recorded)])
    steps, scores = zip(*(run.scores() for run in runs), strict=True)
    if any(step not in (None, run.step) for step, run in zip(steps, runs, strict=True)):
        rows.append(["scored at step", *(ABSENT if step is None else f"{step:,}" for step in steps)])
    names = dict.fromkeys(name for own in scores for name in own)
    for name in sorted(names, key=lambda name: (not name.startswith("val/"), not name.startswith("test/"))):
        values = [own.get(name, ABSENT) for own in scores]
        if not name.endswith("/samples") or len(set(values) - {ABSENT}) > 1:
            rows.append([name, *(math.nan if value is None else rounded_if_speed(name, value) for value in values)])
    if any(run.digest for run in runs):
        rows.append(["digest", *(run.digest or ABSENT for run in runs)])
    return rows


def _setting(flat: dict[str, Any], key: str) -> str:
    """As it would be typed."""
    if key not in flat:
        return ABSENT
    return flat[key] if isinstance(flat[key], str) else json.dumps(flat[key], ensure_ascii=False, default=str)
