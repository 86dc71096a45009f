"""Which values of metrics.jsonl share a chart."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data.splits.sets import without_loader
from samestep.report.charts import Points, line_chart
from samestep.report.page import Html, tag
from samestep.report.records import further_sets_in

# A loss as samestep and LightningModules name it: val/loss, train_loss_epoch, valid_kl_loss, loss/train.
SPLIT = r"(?:train|training|val|valid|validation)"
LOSS_NAME = re.compile(rf"(?:{SPLIT}[/_](.*?loss.*?)|(.*loss.*)[/_]{SPLIT})(?:_step|_epoch)?")
SAMPLE_COUNT = re.compile(r"val/([^/]+/)?samples")
Lines = list[dict[str, Any]]


def curves_of_run(lines: Lines, best_step: int | None) -> Html:
    """A chart for each value. The training and the validation form of a loss share one."""
    groups: dict[str, list[str]] = {}
    sets = "|".join(further_sets_in({key for line in lines for key in line})) or "val"
    for key in _keys([lines]):
        loss = LOSS_NAME.fullmatch(without_loader(re.sub(rf"^({sets})/", "val/", key)))
        groups.setdefault(loss[1] or loss[2] if loss else key, []).append(key)
    charts = []
    for title, keys in groups.items():
        validation_first = sorted(keys, key=lambda key: "train" in key)  # It keeps its colour, and lies on top.
        series = _without_copies({key: _series(lines, key) for key in validation_first})
        is_shared = len(keys) > 1
        chart = line_chart(
            title if is_shared else keys[0],
            [*series.values()],
            names=[*series],
            has_legend=is_shared,
            is_loss="loss" in title,
            best_step=best_step,
        )
        charts.append(chart)
    return tag("div", *charts, class_="row")


def curves_of_runs(runs: Sequence[Lines], names: Sequence[str], best_steps: Sequence[int | None]) -> Html:
    """A chart for each value, with a line for each run. A ring marks its best checkpoint among its validations."""
    validations = [
        next((line for line in lines if line["step"] == step and "val/samples" in line), {})
        for lines, step in zip(runs, best_steps, strict=True)
    ]
    charts = []
    for key in _keys(runs):
        rings = [(line["step"], line[key]) if line.get(key) is not None else None for line in validations]
        series = [_series(lines, key) for lines in runs]
        charts.append(line_chart(key, series, names=names, is_loss="loss" in key, rings=rings))
    row = tag("div", *charts, class_="row")
    if not any(validations):
        return row
    return tag("div", tag("p", "A ring marks the best checkpoint of each run."), row)


def _keys(runs: Sequence[Lines]) -> list[str]:
    found = {key for lines in runs for line in lines for key in line} - {"step", "epoch"}
    found = {key for key in found if not SAMPLE_COUNT.fullmatch(without_loader(key))}
    return sorted(found, key=lambda key: ("loss" not in key, "val/" not in key, key))


def _series(lines: Lines, key: str) -> Points:
    return [(line["step"], line[key]) for line in lines if key in line]


def _without_copies(series: dict[str, Points]) -> dict[str, Points]:
    """A module's val_loss is val/loss too. One line then has both names."""
    names: dict[str, list[str]] = {}
    for key, points in series.items():
        original = next((other for other in names if _are_equal(series[other], points)), key)
        names.setdefault(original, []).append(key)
    return {" = ".join(same): series[key] for key, same in names.items()}


def _are_equal(first: Points, second: Points) -> bool:
    if len(first) != len(second):
        return False
    return np.allclose(np.array(first, float), np.array(second, float), rtol=1e-6, atol=0, equal_nan=True)
