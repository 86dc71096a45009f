"""Pinning a model of the Hugging Face hub to one commit, which a task's card keeps under `revisions`."""

import contextlib
from pathlib import Path
from typing import Any

import huggingface_hub


def pin(repository: str, card: dict[str, Any], file: str = "config.json") -> str | None:
    """The card's commit, or the newest if it has none that can be had. `file` is one that will be needed anyway.

    None for a folder, and for a name that cannot be fetched, of which the library that loads it has more to say.
    """
    if Path(repository).exists():
        return None
    for revision in dict.fromkeys([card.get("revisions", {}).get(repository), None]):
        with contextlib.suppress(OSError, ValueError):
            commit = Path(huggingface_hub.hf_hub_download(repository, file, revision=revision)).parent.name
            card["revisions"] = card.get("revisions", {}) | {repository: commit}
            return commit
    return None
