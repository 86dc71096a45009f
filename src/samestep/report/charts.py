"""Line charts as inline SVG, with their axes, and stacked bars."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from samestep.report.page import Html, tag

LETTER = 7.0  # the width of a label's character, in the chart's units
SIZE = (360, 225)
TOP, BELOW = 16, 35  # the margins
SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
# Okabe and Ito's. The page sets those that a dark background would swallow.
COLOURS = ("var(--red)", "var(--blue)", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f7f7f", "var(--ink)")
DASHES = ((1, 0), (7, 3), (2, 3))  # the lengths of a stroke and of a gap, for each round through the colours
MOST_STYLES = len(COLOURS) * len(DASHES)
OF_THE_REST = "#8886"
MOST_POINTS = 300
MOST_POWERS = 6  # steps between the marks of a logarithmic axis
WIDE_LOSS = 100  # the ratio of its largest value to its smallest, from which on a loss gets such an axis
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


class Scale(NamedTuple):
    """One axis. `marks` are the values at which `labels` stand. Categories have the values 0, 1, 2 and so on."""

    marks: Sequence[float]
    labels: list[str]
    low: float
    high: float
    is_categorical: bool = False
    is_logarithmic: bool = False

    @classmethod
    def linear(cls, marks: np.ndarray) -> Self:
        return cls(marks.tolist(), tick_labels(marks), float(marks[0]), float(marks[-1]))

    @classmethod
    def logarithmic(cls, low: float, high: float) -> Self:
        """With marks at the powers of ten around these two, and at 2 and 5 times each if they are few."""
        first = math.floor(math.log10(low))
        last = max(min(math.ceil(math.log10(high)), sys.float_info.max_10_exp), first + 1)
        every = math.ceil((last - first) / MOST_POWERS)
        marks = [10.0**power for power in range(first, last + 1, every)]
        if last - first == 1:
            marks[1:1] = [2 * marks[0], 5 * marks[0]]
        return cls(marks, [f"{mark:g}" for mark in marks], marks[0], 10.0**last, is_logarithmic=True)

    @classmethod
    def categories(cls, labels: list[str]) -> Self:
        return cls(range(len(labels)), labels, -0.5, len(labels) - 0.5, is_categorical=True)

    def share(self, value: float) -> float:
        if self.is_logarithmic:
            low, high = math.log10(self.low), math.log10(self.high)
            return (math.log10(value) - low) / (high - low)
        return float((value - self.low) / (self.high - self.low))


class Axes:
    def __init__(self, xs: Scale, ys: Scale, size: tuple[int, int], across: str, up: str = "") -> None:
        """`across` and `up` name the axes."""
        self.xs, self.ys, self.size, self.across, self.up = xs, ys, size, across, up
        self.left = max(44, 8 + LETTER * max(map(len, ys.labels))) + (16 if up else 0)
        self.right = size[0] - (15 if xs.is_categorical else max(15, LETTER * len(xs.labels[-1]) / 2))
        self.bottom = size[1] - BELOW

    def place(self, x: float, y: float) -> tuple[float, float]:
        across, up = self.xs.share(x), self.ys.share(y)
        return round(self.left + across * (self.right - self.left), 1), round(self.bottom * (1 - up) + TOP * up, 1)

    def label(self, text: str, x: float, y: float, gap: float) -> Html:
        """Beside a place, on the side that has more room."""
        if x > (self.left + self.right) / 2:
            return tag("text", text, x=round(x - gap, 1), y=y, text_anchor="end", class_="mark")
        return tag("text", text, x=round(x + gap, 1), y=y, class_="mark")

    def draw(self, *shapes: Html) -> Html:
        """An SVG of `shapes` over the grid and its labels."""
        frame = [tag("text", self.across, x=(self.left + self.right) / 2, y=self.bottom + 30, text_anchor="middle")]
        if self.up:
            turned = f"translate(11 {(TOP + self.bottom) / 2}) rotate(-90)"
            frame.append(tag("text", self.up, transform=turned, text_anchor="middle"))
        room = (self.right - self.left) / (len(self.xs.marks) - 1)
        every = math.ceil(LETTER * (max(map(len, self.xs.labels)) + 1) / room)  # Long labels would run together.
        if self.xs.is_categorical:
            every = 1
        for x, label in zip(self.xs.marks[::every], self.xs.labels[::every], strict=True):
            at = self.place(x, self.ys.low)[0]
            frame.append(tag("text", label, x=at, y=self.bottom + 15, text_anchor="middle"))
        for y, label in zip(self.ys.marks, self.ys.labels, strict=True):
            height = self.place(self.xs.low, y)[1]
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


def line_chart(
    title: str,
    series: Sequence[Points],
    across: str = "step",
    *,
    names: Sequence[str] = (),
    has_legend: bool = False,
    is_loss: bool = False,
    best_step: int | None = None,
    rings: Sequence[tuple[float, float] | None] = (),
) -> Html:
    """Series take the styles of `legend` in order, and show their `names` under the pointer.

    One run's best checkpoint is a labelled line at `best_step`. Those of several are `rings`, one for each series.
    """
    lines = [_drawable(points) for points in series]
    everything = np.concatenate(lines)
    if not len(everything):
        return Html()
    marked = [point for point in rings if point]  # The bins of a long series may not reach these.
    xs = np.array([*everything[:, 0], *(x for x, _ in marked), *([] if best_step is None else [best_step])])
    ys = np.array([*everything[:, 1], *(y for _, y in marked)])
    steps = Scale.linear(ticks(xs, least_step=1))
    if is_loss and ys.min() > 0 and ys.max() >= WIDE_LOSS * ys.min():  # One early spike would flatten all the rest.
        axes = Axes(steps, Scale.logarithmic(ys.min(), ys.max()), SIZE, across, "log scale")
    else:
        axes = Axes(steps, Scale.linear(ticks(ys)), SIZE, across)
    shapes = []
    for number, line in reversed([*enumerate(lines)]):
        colour, (stroke, gap) = _style(number)
        points = [axes.place(x, y) for x, y in line]
        parts = [tag("title", names[number])] if names else []
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in points)))
        if len(points) < min(30, 60 / len(lines)) or len(points) == 1:
            parts += [tag("circle", cx=x, cy=y, r=2.5) for x, y in points]
        if rings and (ring := rings[number]):
            x, y = axes.place(*ring)
            parts.append(tag("circle", cx=x, cy=y, r=5.5, class_="ring"))
        dashes = f";stroke-dasharray:{stroke} {gap}" if gap else ""
        shapes.append(tag("g", *parts, style=f"color:{colour}{dashes}"))
    if best_step is not None:
        shapes.append(_best_checkpoint(axes, best_step))
    caption = tag("figcaption", tag("b", title), legend(names) if has_legend else "")
    return tag("figure", caption, axes.draw(*shapes), class_="chart")


def _best_checkpoint(axes: Axes, step: int) -> Html:
    """Its label stands above the plot, where it covers no curve."""
    x = axes.place(step, axes.ys.low)[0]
    line = tag("line", x1=x, x2=x, y1=TOP - 13, y2=axes.bottom, class_="best")
    return tag("g", line, axes.label(f"best checkpoint, step {step:,}", x, TOP - 5, gap=4))


def _drawable(points: Points) -> np.ndarray:
    """The finite points. A long series is averaged in bins."""
    line = np.array(points, float).reshape(-1, 2)
    line = line[np.isfinite(line).all(1)]
    if len(line) <= MOST_POINTS:
        return line
    return np.array([part.mean(0) for part in np.array_split(line, MOST_POINTS)])
