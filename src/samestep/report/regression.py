"""The report's plot of predicted against true values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.report.axes import Axes, ticks
from samestep.report.page import Html, tag
from samestep.report.records import are_numbers

BULK = (2.5, 97.5)  # percentiles
CROWDED = 0.4  # If the bulk takes less than this share of the axes, it also gets a plot of its own.


def regression_section(details: dict[str, Any], split: str, name: str, samples: int | None) -> Iterator[Html]:
    """`samples` is the size of the split, of which details.json may hold only a part."""
    rows = details.get(f"{split}/points")
    if not rows or not all(are_numbers(row, 2) for row in rows):
        return
    pairs = np.array(rows, float)
    points = pairs[np.isfinite(pairs).all(1)]
    shown = f"{len(pairs):,} of {samples:,}" if samples and samples > len(pairs) else f"{len(pairs):,}"
    text = f"The dots are {shown} samples, and the dashed line is the perfect prediction."
    if len(points) < len(pairs):
        text += f" {len(pairs) - len(points):,} cannot be drawn, because the prediction is not finite."
    yield from (tag("h2", f"Predicted against true, {name}"), tag("p", text))
    if not len(points):
        return
    parts = {"": points}
    low, high = np.percentile(points, BULK)
    bulk = points[((points >= low) & (points <= high)).all(1)]
    if len(bulk) and 0 < np.ptp(bulk) < CROWDED * np.ptp(points):
        parts = {"all of them": points, f"without the {len(points) - len(bulk):,} outermost": bulk}
    yield tag("div", *(_scatter(title, part) for title, part in parts.items()), class_="row")


def _scatter(title: str, points: np.ndarray) -> Html:
    """Both axes have the same ticks, so that the diagonal is the perfect prediction."""
    both = ticks(points)
    axes = Axes(both, both, (460, 430), "true", "predicted")
    ends = (axes.place(value, value) for value in both[[0, -1]])
    diagonal = tag("polyline", points=" ".join(f"{x},{y}" for x, y in ends), stroke_dasharray="5 4", opacity=0.5)
    radius, opacity = (2.2, 0.55) if len(points) > 300 else (3, 0.75)
    dots = (tag("circle", cx=x, cy=y, r=radius) for x, y in (axes.place(*point) for point in points))
    cloud = tag("g", *dots, style="color:var(--blue)", fill_opacity=opacity)
    return tag("figure", tag("figcaption", tag("b", title)), axes.draw(cloud, diagonal), class_="square")
