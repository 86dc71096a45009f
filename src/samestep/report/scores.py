"""The table of a result's scores, and which weights each of its columns is of."""

import math
from collections.abc import Mapping
from typing import Any

from samestep.report.records import scores_of

COUNTS = ("train/samples_per_second", "train/skipped", "train/skipped_steps", "predict/samples")
SPLITS = ("val", "test")
RANKED_BY_BEST = (
    "ranked by the weights that each one loads, which are best.ckpt's if it has one. "
    "best/ and the test score best.ckpt, and the other columns the final weights"
)


def score_rows(result: Mapping[str, Any]) -> list[list[Any]]:
    """A row for each metric, a column for each split, and one for what the task logged under other names.

    If best.ckpt does not hold the final weights, each of the two has its own columns.
    """
    columns = _by_column(result)
    if has_earlier_best(result):
        tested = [name for name in result if name.startswith("test/") or name in result.get("from_test", ())]
        final = {name: value for name, value in result.items() if name not in tested}
        columns = {
            f"{weights} {name}": scores
            for weights, own in (("final", final), ("best", result["best"]))
            for name, scores in _by_column(own).items()
        }
    metrics = dict.fromkeys(metric for scores in columns.values() for metric in scores)
    return [["metric", *columns], *([metric, *(each.get(metric) for each in columns.values())] for metric in metrics)]


def whose_scores(result: Mapping[str, Any]) -> str:
    """Empty for a result without a best checkpoint."""
    if not result.get("best"):
        return ""
    if not has_earlier_best(result):
        return "best.ckpt, which eval, predict and export load, holds the final weights"
    return (
        f"final is step {result['step']:,}. best is best.ckpt, from step {result['best']['step']:,}, "
        "which eval, predict and export load"
    )


def has_earlier_best(result: Mapping[str, Any]) -> bool:
    return bool(result.get("best")) and result["best"]["step"] != result["step"]


def _by_column(result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    columns: dict[str, dict[str, Any]] = {name: {} for name in (*SPLITS, "logged")}
    for key, value in scores_of(dict(result)).items():
        split, _, name = key.partition("/")
        value = math.nan if value is None else value  # JSON holds a score that is undefined as null.
        if split in SPLITS and name:
            columns[split][name] = value
        elif key not in COUNTS:
            columns["logged"][key] = value
    return {name: scores for name, scores in columns.items() if scores}
