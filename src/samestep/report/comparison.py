"""The page of `samestep compare`."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samestep.report.charts import curves, legend, line_chart
from samestep.report.page import Html, grid, paragraph, tag, write_page

TITLE = "Comparison of runs"


class Verdict(NamedTuple):
    text: str
    alarm: bool = False
    gaps: tuple[str, list[tuple[int, float]]] | None = None  # the pair's names, and its relative difference by step


def is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        return tag("title", TITLE).encode() in file.read(1000)


def write_comparison(
    path: Path, rows: list[list[Any]], verdicts: list[Verdict], lines: Mapping[str, list[dict[str, Any]]]
) -> None:
    """`lines` are those of metrics.jsonl, under each run's name."""
    parts = [paragraph(verdict.text, verdict.alarm) for verdict in verdicts]
    parts.append(tag("div", grid(rows[0], rows[1:]), class_="whole"))
    names = [name for name in lines if lines[name]]
    if names:
        parts += [tag("h2", "Curves"), legend(names), curves([lines[name] for name in names], names)]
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
