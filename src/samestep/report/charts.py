"""Line charts as inline SVG, with their axes, and stacked bars."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samestep.report.page import Html, tag

LETTER = 7.0  # the width of a label's character, in the chart's units
TOP, BELOW = 8, 35  # the margins
SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
# Okabe and Ito's. The page sets those that a dark background would swallow.
COLOURS = ("var(--red)", "var(--blue)", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f7f7f", "var(--ink)")
DASHES = ((1, 0), (7, 3), (2, 3))  # the lengths of a stroke and of a gap, for each round through the colours
MOST_STYLES = len(COLOURS) * len(DASHES)
OF_THE_REST = "#8886"
MOST_POINTS = 300
Points = Sequence[tuple[float, float | None]]


def ticks(values: np.ndarray, least_step: float = 0.0) -> np.ndarray:
    """Round numbers that span `values`."""
    low, high = float(values.min()), float(values.max())
    rough = (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1) / 5
    unit = 10.0 ** math.floor(math.log10(max(rough, 1e-300)))
    step = max(next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough), least_step)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * float(step)


def tick_labels(values: np.ndarray) -> list[str]:
    """All in one notation, and with as many digits as tell them apart."""
    largest, step = np.abs(values).max(), values[1] - values[0]
    if not 1e-3 <= largest < 1e15:
        power = math.floor(math.log10(largest))
        unit, suffix = 10.0**power, f"e{power}"
    elif largest >= 1e4 and step >= largest / 1000:
        unit, suffix = next(pair for pair in SUFFIXES if largest >= pair[0])
    else:
        unit, suffix = 1.0, ""
    decimals = max(0, math.ceil(-math.log10(step / unit) - 0.01))
    commas = "," if largest >= 1e4 else ""  # A year has none.
    return [f"{value / unit:{commas}.{decimals}f}{suffix}" if value else "0" for value in values]


class Axes:
    def __init__(self, xs: np.ndarray, ys: np.ndarray, size: tuple[int, int], across: str, up: str = "") -> None:
        """`xs` and `ys` are the ticks, and `across` and `up` name the axes."""
        self.xs, self.ys, self.size, self.across, self.up = xs, ys, size, across, up
        self.x_labels, self.y_labels = tick_labels(xs), tick_labels(ys)
        self.left = max(44, 8 + LETTER * max(map(len, self.y_labels))) + (16 if up else 0)
        self.right = size[0] - max(15, LETTER * len(self.x_labels[-1]) / 2)
        self.bottom = size[1] - BELOW

    def place(self, x: float, y: float) -> tuple[float, float]:
        across, up = (float((at - marks[0]) / (marks[-1] - marks[0])) for at, marks in ((x, self.xs), (y, self.ys)))
        return round(self.left + across * (self.right - self.left), 1), round(self.bottom * (1 - up) + TOP * up, 1)

    def draw(self, *shapes: Html) -> Html:
        """An SVG of `shapes` over the grid and its labels."""
        frame = [tag("text", self.across, x=(self.left + self.right) / 2, y=self.bottom + 30, text_anchor="middle")]
        if self.up:
            turned = f"translate(11 {(TOP + self.bottom) / 2}) rotate(-90)"
            frame.append(tag("text", self.up, transform=turned, text_anchor="middle"))
        room = (self.right - self.left) / (len(self.xs) - 1)
        every = math.ceil(LETTER * (max(map(len, self.x_labels)) + 1) / room)  # Long labels would run together.
        for x, label in zip(self.xs[::every], self.x_labels[::every], strict=True):
            frame.append(tag("text", label, x=self.place(x, 0)[0], y=self.bottom + 15, text_anchor="middle"))
        for y, label in zip(self.ys, self.y_labels, strict=True):
            height = self.place(0, y)[1]
            frame.append(tag("line", x1=self.left, x2=self.right, y1=height, y2=height))
            frame.append(tag("text", label, x=self.left - 6, y=height + 4, text_anchor="end"))
        return tag("svg", *frame, *shapes, viewBox=f"0 0 {self.size[0]} {self.size[1]}")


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
