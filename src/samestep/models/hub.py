"""Pinning a model of the Hugging Face hub to one commit, which a task's card keeps under `revisions`."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

log = logging.getLogger(__name__)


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


def find(repository: str, file: str, revision: str | None) -> Path | None:
    """A file that a model may lack. transformers would not tell that from a hub that is out of reach."""
    if Path(repository).is_dir():
        path = Path(repository, file)
        return path if path.is_file() else None
    if cached := huggingface_hub.try_to_load_from_cache(repository, file, revision=revision):
        return Path(cached) if isinstance(cached, str) else None  # The cache also notes what does not exist.
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None  # A mirror's answer lacks the hub's own headers.
        log.warning(
            f"warning: the hub is out of reach, so model.name={repository} is taken to have no {file}. "
            "If it has one, download the whole model."
        )
        return None
