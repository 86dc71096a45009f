"""The frame of a chart: round ticks, labels that are readable at any scale, and where a point goes."""

import math

import numpy as np

from samestep.report.page import Html, tag

LETTER = 7.0  # the width of a label's character, in the chart's units
TOP, BELOW = 8, 35  # the margins
SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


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
