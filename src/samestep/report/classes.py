"""The report's sections for a classifier: its classes, its confusion matrix and its worst mistakes."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from samestep.report.labels import score_table
from samestep.report.page import Html, tag

LARGEST_MATRIX = 24  # classes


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
