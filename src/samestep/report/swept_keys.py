"""Plots of a sweep's score against each key that was swept."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from samestep.report.charts import BELOW, LETTER, SIZE, Axes, Scale, ticks
from samestep.report.page import Html, cell, tag
from samestep.report.rounding import rounded_setting, rounded_settings

REPEATS = ("seed", "data.fold")  # Nobody chooses among their values.
WIDE = 20  # the ratio of a grid's largest value to its smallest, from which on its axis is logarithmic
LONGEST_LABEL = 22  # characters
ROOM = 290  # for all labels of an axis, in the chart's units


class Trial(NamedTuple):
    job: str
    values: Mapping[str, str]  # by swept key, as summary.csv has them
    score: float | None
    has_failed: bool


def key_section(trials: Sequence[Trial], score_name: str, space: Mapping[str, Any]) -> Iterator[Html]:
    """`trials` begin with the best. `space` is a search's, and is empty for a grid."""
    scored = [trial for trial in trials if trial.score is not None and math.isfinite(trial.score)]
    if not scored:
        return
    failed = [trial for trial in trials if trial.has_failed]
    keys = [key for key in scored[0].values if key not in REPEATS]
    charts = [_chart(key, [*scored, *failed], score_name, space.get(key)) for key in keys]
    if not any(charts):
        return
    text = f"Each dot is a job, and the ring marks the best, job {scored[0].job}."
    if failed:
        text += " A cross on the axis is a job that failed."
    yield from (tag("h2", "Score by swept key"), tag("p", text), tag("div", *charts, class_="row"))


def search_space(folders: Sequence[Path]) -> dict[str, Any]:
    """sweep.space by dotted key, from the job that began last."""
    files = [folder / "config.yaml" for folder in folders if (folder / "config.yaml").exists()]
    try:
        newest = max(files, key=lambda path: path.stat().st_mtime)
        return dict(_leaves(yaml.safe_load(newest.read_bytes())["sweep"]["space"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        return {}


def _leaves(space: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, dict) and not value.keys() & {"low", "high"}:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _chart(key: str, trials: Sequence[Trial], score_name: str, searched: Any) -> Html:
    best = trials[0]
    trials = [trial for trial in trials if trial.values[key]]  # A job of an earlier command may not have swept it.
    values = [trial.values[key] for trial in trials]
    scores = [trial.score for trial in trials if trial.score is not None]
    if len(set(values)) < 2 or not scores:
        return Html()
    of_key, places, axis_name = _axis(key, values, searched)
    of_score = Scale.linear(ticks(np.array(scores)))
    is_turned = of_key.is_categorical and LETTER * (max(map(len, of_key.labels)) + 1) * len(of_key.labels) > ROOM
    if is_turned:  # The labels would not fit side by side.
        axes = Axes(of_score, of_key, (SIZE[0], max(SIZE[1], BELOW + 16 * len(of_key.labels))), score_name)
    else:
        axes = Axes(of_key, of_score, SIZE, axis_name, score_name)

    marks = []
    for trial, place in zip(trials, places, strict=True):
        height = of_score.low if trial.score is None else trial.score
        x, y = axes.place(height, place) if is_turned else axes.place(place, height)
        outcome = "failed" if trial.score is None else f"{score_name} {cell(trial.score)}"
        title = tag("title", f"job {trial.job}: {key}={rounded_setting(trial.values[key])}, {outcome}")
        if trial.score is None:
            marks.append(tag("path", title, d=f"M{x} {y}m-4 -4l8 8m0 -8l-8 8", class_="failed"))
        elif trial is best:
            dot, ring = tag("circle", title, cx=x, cy=y, r=3.5), tag("circle", cx=x, cy=y, r=7, class_="ring")
            marks.append(tag("g", dot, ring, axes.label("best", x, y + 4, gap=11), style="color:var(--red)"))
        else:
            marks.append(tag("circle", title, cx=x, cy=y, r=3.5, fill_opacity=0.75))
    dots = tag("g", *reversed(marks), style="color:var(--blue)")
    return tag("figure", tag("figcaption", tag("b", key)), axes.draw(dots), class_="chart")


def _axis(key: str, values: list[str], searched: Any) -> tuple[Scale, list[float], str]:
    """The scale, each value's place on it, and the name of the axis."""
    numbers = _numbers(values)
    if numbers and not isinstance(searched, list):
        positive = [number for number in numbers if number > 0]
        if isinstance(searched, dict):
            is_logarithmic = bool(searched.get("log"))
        else:
            is_logarithmic = bool(positive) and max(positive) >= WIDE * min(positive)
        if not is_logarithmic:
            are_whole = all(number.is_integer() for number in numbers)
            return Scale.linear(ticks(np.array(numbers), least_step=int(are_whole))), numbers, key
        if len(positive) == len(numbers):
            return Scale.logarithmic(min(numbers), max(numbers)), numbers, f"{key} (log scale)"
    choices = sorted(dict.fromkeys(values), key=float if numbers else str)
    labels = [_shortened(label) for label in rounded_settings(choices)]
    return Scale.categories(labels), [float(choices.index(value)) for value in values], key


def _numbers(values: list[str]) -> list[float]:
    """Empty unless each is a finite number."""
    try:
        numbers = [float(value) for value in values]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _shortened(label: str) -> str:
    """Names of models and paths differ mostly at their ends."""
    if len(label) <= LONGEST_LABEL:
        return label
    return f"{label[:6]}…{label[7 - LONGEST_LABEL :]}"
