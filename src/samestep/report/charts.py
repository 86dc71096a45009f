"""Line charts as inline SVG, and stacked bars."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samestep.report.axes import Axes, ticks
from samestep.report.page import Html, tag

# Okabe and Ito's. The page sets those that a dark background would swallow.
COLOURS = ("var(--red)", "var(--blue)", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f7f7f", "var(--ink)")
DASHES = ((1, 0), (7, 3), (2, 3))  # the lengths of a stroke and of a gap, for each round through the colours
MOST_STYLES = len(COLOURS) * len(DASHES)
OF_THE_REST = "#8886"
MOST_POINTS = 300

Points = Sequence[tuple[float, float | None]]


def _style(number: int) -> tuple[str, tuple[int, int]]:
    """The colour and the dashes of a series."""
    if number >= MOST_STYLES:
        return OF_THE_REST, DASHES[0]
    return COLOURS[number % len(COLOURS)], DASHES[number // len(COLOURS)]


def legend(names: Sequence[str]) -> Html:
    if len(names) > MOST_STYLES + 1:
        names = [*names[:MOST_STYLES], f"the other {len(names) - MOST_STYLES:,}"]
    keys = []
    for number, name in enumerate(names):
        colour, (stroke, gap) = _style(number)
        if gap:
            colour = f"repeating-linear-gradient(90deg,{colour} 0 {stroke}px,transparent 0 {stroke + gap}px)"
        sample = tag("i", style=f"background:{colour}", class_="line" if len(names) > len(COLOURS) else "")
        keys.append(tag("span", sample, name, class_="key"))
    return tag("p", *keys)


def stacked_bar(values: Mapping[str, float], full: float) -> Html:
    pieces = (
        tag("span", style=f"width:{value / full:.2%};background:{colour}", title=f"{name}: {value * 1000:.1f} ms")
        for (name, value), colour in zip(values.items(), COLOURS, strict=False)
    )
    return tag("div", *pieces, class_="bar")


def curves(runs: Sequence[list[dict[str, Any]]], names: Sequence[str] = ()) -> Html:
    """A chart for each value in these runs' lines of metrics.jsonl."""
    found = {key for lines in runs for line in lines for key in line} - {"step", "epoch", "val/samples"}
    charts = []
    for key in sorted(found, key=lambda key: ("loss" not in key, "val/" not in key, key)):
        series = [[(line["step"], line[key]) for line in lines if key in line] for lines in runs]
        charts.append(line_chart(key, series, names=names))
    return tag("div", *charts, class_="row")


def line_chart(title: str, series: Sequence[Points], across: str = "step", names: Sequence[str] = ()) -> Html:
    """Series take the styles of `legend` in order, and show their `names` under the pointer."""
    lines = [_drawable(points) for points in series]
    everything = np.concatenate(lines)
    if not len(everything):
        return Html()
    axes = Axes(ticks(everything[:, 0], least_step=1), ticks(everything[:, 1]), (360, 225), across)
    shapes = []
    for number, line in reversed([*enumerate(lines)]):
        colour, (stroke, gap) = _style(number)
        points = [axes.place(x, y) for x, y in line]
        parts = [tag("title", names[number])] if names else []
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)))
        if len(points) < min(30, 60 / len(lines)) or len(points) == 1:
            parts += [tag("circle", cx=x, cy=y, r=2.5) for x, y in points]
        dashes = f";stroke-dasharray:{stroke} {gap}" if gap else ""
        shapes.append(tag("g", *parts, style=f"color:{colour}{dashes}"))
    return tag("figure", tag("figcaption", tag("b", title)), axes.draw(*shapes), class_="chart")


def _drawable(points: Points) -> np.ndarray:
    """The finite points. A long series is averaged in bins."""
    line = np.array(points, float).reshape(-1, 2)
    line = line[np.isfinite(line).all(1)]
    if len(line) <= MOST_POINTS:
        return line
    return np.array([part.mean(0) for part in np.array_split(line, MOST_POINTS)])
