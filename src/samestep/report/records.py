"""Reading back what a run wrote. A file that is absent or cut short reads as empty."""

import json
import math
from pathlib import Path
from typing import Any

ABOUT_THE_RUN = (
    *("format", "status", "step", "world_size", "changes", "error", "reason", "digest"),
    *("best", "from_test", "warnings"),
)
BEST = "best/"  # before the name of a score of best.ckpt, where it stands beside those of the final weights
SAMPLES = ("val/mistakes", "test/mistakes", "val/points", "test/points")  # what details.json holds of single samples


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
    return {name: value for name, value in details.items() if name not in SAMPLES}


def for_json(value: Any) -> Any:
    """With null for what JSON cannot hold, such as an overflowed step's norm or a score that is undefined."""
    if isinstance(value, dict):
        return {name: for_json(part) for name, part in value.items()}
    if isinstance(value, list):
        return [for_json(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
