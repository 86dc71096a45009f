"""The report's sections on a split: scores by class or label, confusion, mistakes, and a plot of predicted values."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from samestep.report.charts import Axes, Scale, ticks
from samestep.report.page import Html, grid, tag
from samestep.report.records import are_numbers

LONGEST_TABLE = 1000  # rows
SCORES = {"f1": "F1", "precision": "precision", "recall": "recall", "average_precision": "average precision"}
LARGEST_MATRIX = 24  # classes
BULK = (2.5, 97.5)  # percentiles
CROWDED = 0.4  # If the bulk takes less than this share of the axes, it also gets a plot of its own.


def label_section(details: dict[str, Any], split: str, name: str) -> Iterator[Html]:
    f1, support = details.get(f"{split}/label_f1"), details.get(f"{split}/label_support")
    if not (f1 and are_numbers(f1, len(f1)) and are_numbers(support, len(f1))):
        return
    own_names = details.get(f"{split}/label_names") or details.get("label_names")
    yield tag("h2", f"Labels, {name}")
    yield from score_table(
        details, f"{split}/label", own_names or details.get("labels"), ("label", "labels"), "support"
    )


def score_table(
    details: dict[str, Any], prefix: str, names: Sequence[str] | None, nouns: tuple[str, str], counted: str
) -> Iterator[Html]:
    """From the lists `<prefix>_f1`, `<prefix>_support` and so on. `nouns` are the singular and plural for a row."""
    f1, support = details[f"{prefix}_f1"], [count or 0 for count in details[f"{prefix}_support"]]
    if not names or len(names) != len(f1):  # A task of the user's own need not name them.
        names = [str(number) for number in range(len(f1))]
    lists = {title: details.get(f"{prefix}_{kind}", []) for kind, title in SCORES.items()}
    columns = {title: values for title, values in lists.items() if are_numbers(values, len(f1))}
    order = sorted(range(len(f1)), key=lambda index: (not support[index], f1[index] or 0, -support[index]))
    absent = sum(not count for count in support)
    notes = [f"{len(order):,} {nouns[len(order) != 1]}, weakest first."]
    if absent:
        last = f"The last {absent:,} have" if absent > 1 else "The last has"
        notes.append(f"{last} no true case in this split.")
    if len(order) > LONGEST_TABLE:
        notes.append(f"These are the first {LONGEST_TABLE:,}, and details.json has all.")
    rows = []
    for index in order[:LONGEST_TABLE]:
        first, *others = (_share(column[index]) for column in columns.values())
        bar = tag("span", tag("i", style=f"width:{f1[index] or 0:.0%}"), class_="share")
        rows.append([names[index], Html(first + bar), *others, f"{support[index]:,.0f}"])
    yield tag("p", " ".join(notes))
    yield grid([nouns[0], *columns, counted], rows)


def _share(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.4f}"


def class_sections(details: dict[str, Any], split: str, name: str) -> Iterator[Html]:
    if details.keys() & {f"{split}/confusion_matrix", f"{split}/confusion_cells"}:
        yield from _classes(details, split, name)
    mistakes = details.get(f"{split}/mistakes")
    if mistakes:
        yield tag("h2", f"Most confident mistakes, {name}")
        yield tag("div", *map(_mistake, mistakes), class_="row")


def _classes(details: dict[str, Any], split: str, name: str) -> Iterator[Html]:
    labels, support = details["labels"], details[f"{split}/class_support"]
    yield tag("h2", f"Classes, {name}")
    yield from score_table(details, f"{split}/class", labels, ("class", "classes"), "samples")

    counts = _confusion(details, split)
    shown = list(range(len(labels)))
    text = "Rows are true classes, columns predictions."
    if len(labels) > LARGEST_MATRIX:
        errors = (cell for cell, _ in counts.most_common() if cell[0] != cell[1])
        shown = list(dict.fromkeys(chain(*errors, shown)))[:LARGEST_MATRIX]
        text += f" These are the {len(shown)} most confused of {len(labels):,} classes."
    yield tag("h2", f"Confusion matrix, {name}")
    yield tag("p", text)

    def square(true: int, said: int) -> Html:
        strength = 0.75 * (counts[true, said] / max(support[true], 1)) ** 0.5
        colour = f"background:rgba({'0,114,178' if true == said else '213,94,0'},{strength:.2f})"
        return tag("td", counts[true, said] or "", style=colour, title=f"{labels[true]} as {labels[said]}")

    columns = (tag("th", tag("div", labels[said]), title=labels[said]) for said in shown)
    head = tag("thead", tag("tr", tag("th"), *columns))
    body = (
        tag("tr", tag("th", labels[true], title=labels[true]), *(square(true, said) for said in shown))
        for true in shown
    )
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
    axes = Axes(Scale.linear(both), Scale.linear(both), (460, 430), "true", "predicted")
    ends = (axes.place(value, value) for value in both[[0, -1]])
    diagonal = tag("polyline", points=" ".join(f"{x},{y}" for x, y in ends), stroke_dasharray="5 4", opacity=0.5)
    radius, opacity = (2.2, 0.55) if len(points) > 300 else (3, 0.75)
    dots = (tag("circle", cx=x, cy=y, r=radius) for x, y in (axes.place(*point) for point in points))
    cloud = tag("g", *dots, style="color:var(--blue)", fill_opacity=opacity)
    return tag("figure", tag("figcaption", tag("b", title)), axes.draw(cloud, diagonal), class_="square")
