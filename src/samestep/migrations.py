"""Bringing what earlier versions of samestep stored to today's format."""

from typing import Any


def find_entry(checkpoint: dict[str, Any]) -> bool:
    """A project of the first release was a renamed copy, and its checkpoints' `samestep` entry has its own name."""
    for entry in list(checkpoint.values()):
        if isinstance(entry, dict) and entry.keys() >= {"format", "config", "card", "data"}:
            checkpoint.setdefault("samestep", entry)
    return "samestep" in checkpoint


def outdated_reading(inputs: dict[str, Any]) -> str | None:
    """What to say of a run that has these `inputs`, if a version with other readers wrote it."""
    if "reading" in inputs:
        return None
    version = "0.2" if "val" in inputs else "0.1"
    return f"samestep {version} wrote this run, and CHANGELOG.md lists what it misread in some data and models"


def inputs_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The first release has a fingerprint of the training data only. Its scores tell the size of the validation."""
    entry = checkpoint["samestep"]
    if "inputs" in entry:
        return entry["inputs"]
    inputs = {"train": entry["data"]}
    scored = checkpoint["callbacks"]["Checkpoints"]["scores"].get("val/samples")
    is_limited = repr(entry["config"]["trainer"].get("limit_val_batches")) not in ("None", "1.0")
    if scored and not is_limited and not entry["config"]["data"].get("skip_bad"):
        inputs["val_size"] = f"{int(scored)} samples"
    return inputs
