"""Line charts as inline SVG, and stacked bars."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from samestep.report.page import Html, tag

COLOURS = ("#d55e00", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7f7f7f", "#000000")  # Okabe and Ito's
LEFT, RIGHT, TOP, BOTTOM = 52, 345, 8, 190
MOST_POINTS = 300

Points = Sequence[tuple[float, float | None]]


def legend(names: Sequence[str]) -> Html:
    keys = (
        tag("span", tag("i", style=f"background:{c}"), name, class_="key")
        for name, c in zip(names, COLOURS, strict=False)
    )
    return tag("p", *keys)


def stacked_bar(values: Mapping[str, float], full: float) -> Html:
    pieces = (
        tag("span", style=f"width:{value / full:.2%};background:{colour}", title=f"{name}: {value * 1000:.1f} ms")
        for (name, value), colour in zip(values.items(), COLOURS, strict=False)
    )
    return tag("div", *pieces, class_="bar")


def line_chart(title: str, series: Sequence[Points], across: str = "step") -> Html:
    """Series take the colours of `legend` in order. Long ones are averaged in bins."""
    lines = [np.array([point for point in points if point[1] is not None], float).reshape(-1, 2) for points in series]
    lines = [
        np.array([part.mean(0) for part in np.array_split(line, MOST_POINTS)]) if len(line) > MOST_POINTS else line
        for line in lines
    ]
    everything = np.concatenate(lines)
    if not len(everything):
        return Html()
    xs, ys = _ticks(everything[:, 0], least_step=1), _ticks(everything[:, 1])

    def scaled(x: float, y: float) -> tuple[float, float]:
        return round(np.interp(x, xs[[0, -1]], [LEFT, RIGHT]), 1), round(np.interp(y, ys[[0, -1]], [BOTTOM, TOP]), 1)

    shapes = [tag("text", across, x=(LEFT + RIGHT) / 2, y=BOTTOM + 30, text_anchor="middle")]
    shapes += [tag("text", f"{x:g}", x=scaled(x, 0)[0], y=BOTTOM + 15, text_anchor="middle") for x in xs]
    for y in ys:
        height = scaled(0, y)[1]
        shapes.append(tag("line", x1=LEFT, x2=RIGHT, y1=height, y2=height, stroke="#e3e7ed"))
        shapes.append(tag("text", f"{round(y, 12) + 0:.4g}", x=LEFT - 6, y=height + 4, text_anchor="end"))
    for line, colour in reversed([*zip(lines, COLOURS, strict=False)]):
        points = [scaled(x, y) for x, y in line]
        path = " ".join(f"{x},{y}" for x, y in points)
        shapes.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=1.6))
        shapes += [tag("circle", cx=x, cy=y, r=2.5, fill=colour) for x, y in points if len(points) < 30]
    return tag("figure", tag("figcaption", tag("b", title)), tag("svg", *shapes, viewBox="0 0 360 225"))


def _ticks(values: np.ndarray, least_step: float = 0.0) -> np.ndarray:
    """Round numbers that span `values`."""
    low, high = float(values.min()), float(values.max())
    rough = (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough), least_step)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * float(step)
