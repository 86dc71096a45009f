"""Reading back what a run wrote, and the table of its scores. A file that is absent or cut short reads as empty."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

ABOUT_THE_RUN = (
    *("format", "status", "step", "world_size", "changes", "error", "reason", "digest"),
    *("same_bits", "repeat", "best", "from_test", "warnings", "skipped_steps", "skip_details"),
)
BEST = "best/"  # before the name of a score of best.ckpt, where it stands beside those of the final weights
SAMPLES = re.compile(r"(val|test)/([^/]+/)?(mistakes|points)")  # what details.json holds of single samples
OF_A_FURTHER_SET = re.compile(r"(val/[^/]+)/(?!dataloader_idx_)(.+)")  # as in val/legal/loss
COUNTS = ("train/samples_per_second", "train/skipped", "train/skipped_steps", "predict/samples")
SPLITS = ("val", "test")
SKIPPED = "logs/skipped.json"  # It is kept up to date, for whichever process writes the result.
RANKED_BY_BEST = (
    "ranked by their best checkpoint, or without one by their final weights. "
    "The best/ and test/ columns score the best checkpoint, and the others the final weights"
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a metrics.jsonl. A kill can leave half of one at its end."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{") and line.endswith("}")]


def skipped_steps_in(run_dir: Path) -> dict[str, list[Any]]:
    """As result.json has them."""
    record = read_json(run_dir / SKIPPED)
    return {"skipped_steps": record.get("skipped_steps", []), "skip_details": record.get("skip_details", [])}


def samples_in_words(detail: Mapping[str, Any], most: int) -> str:
    """Those of one of the `skip_details`."""
    names = detail["samples"][:most]
    if detail["sample_count"] > len(names):
        names.append(f"and {detail['sample_count'] - len(names):,} more")
    return "; ".join(names)


def are_numbers(values: Any, count: int) -> bool:
    """A task of the user's own may give a list of any other shape under a name that the report knows."""
    return isinstance(values, list) and len(values) == count and all(isinstance(v, int | float | None) for v in values)


def is_step(line: dict[str, Any]) -> bool:
    return "train/lr" in line and "train/grad_norm" in line


def step_lines(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of training steps. Each has the step's loss as train/loss, even if a module logs that name by epoch."""
    return [
        line | {"train/loss": line.get("train/loss", line.get("train/loss_step"))} for line in lines if is_step(line)
    ]


def scores_of(result: dict[str, Any]) -> dict[str, Any]:
    """What a result.json holds beside the facts about the run."""
    return {name: value for name, value in result.items() if name not in ABOUT_THE_RUN}


def best_scores_of(result: dict[str, Any]) -> dict[str, Any]:
    """The step and the scores of best.ckpt, each as best/<name>. Those of the test are the result's own already."""
    return {BEST + name: value for name, value in (result.get("best") or {}).items() if not name.startswith("test/")}


def without_samples(details: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in details.items() if not SAMPLES.fullmatch(name)}


def is_of_further_set(name: str) -> bool:
    return bool(OF_A_FURTHER_SET.fullmatch(name))


def further_sets_in(names: Iterable[str]) -> list[str]:
    """Those of data.val_sets that these scores are of, such as val/legal."""
    found = map(OF_A_FURTHER_SET.fullmatch, names)
    return [each[1] for each in found if each and each[2] == "samples"]


def for_json(value: Any) -> Any:
    """With null for what JSON cannot hold, such as an overflowed step's norm or a score that is undefined."""
    if isinstance(value, dict):
        return {name: for_json(part) for name, part in value.items()}
    if isinstance(value, list):
        return [for_json(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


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


def best_step_of(result: Mapping[str, Any]) -> int | None:
    return (result.get("best") or {}).get("step")


def has_earlier_best(result: Mapping[str, Any]) -> bool:
    return bool(result.get("best")) and result["best"]["step"] != result["step"]


def _by_column(result: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    columns: dict[str, dict[str, Any]] = {name: {} for name in ("val", *further_sets_in(result), "test", "logged")}
    for key, value in scores_of(dict(result)).items():
        split, _, name = key.partition("/")
        value = math.nan if value is None else value  # JSON holds a score that is undefined as null.
        further = OF_A_FURTHER_SET.fullmatch(key)
        if further and further[1] in columns:
            columns[further[1]][further[2]] = value
        elif split in SPLITS and name:
            columns[split][name] = value
        elif key not in COUNTS:
            columns["logged"][key] = value
    for key, value in list(columns["logged"].items()):  # A LightningModule's val_acc and test_acc share the row acc.
        split, _, name = key.partition("_")
        if split in SPLITS and name and columns[split].setdefault(name, value) == value:
            del columns["logged"][key]
    return {name: scores for name, scores in columns.items() if scores}


def describe_bits(result: Mapping[str, Any]) -> str:
    if result["same_bits"]:
        return f"same_bits is true: any number of ranks gives this digest with {' '.join(result['repeat'])}"
    return "same_bits is false: another number of ranks may give another digest"
