"""Bringing what earlier versions of samestep stored to today's format."""

from typing import Any


def find_entry(checkpoint: dict[str, Any]) -> bool:
    """A project of the first release was a renamed copy, and its checkpoints' `samestep` entry has its own name."""
    for entry in list(checkpoint.values()):
        if isinstance(entry, dict) and entry.keys() >= {"format", "config", "card", "data"}:
            checkpoint.setdefault("samestep", entry)
    return "samestep" in checkpoint
