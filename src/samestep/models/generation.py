"""A decoder's own settings for generation, such as its temperature. `predict` is greedy, but an export keeps them."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

FILE = "generation_config.json"


def published_settings(name: str, revision: str | None, fetch: bool = True) -> dict[str, Any] | None:
    """None if the model is out of reach. An older one has them in its config.json."""
    settings = _read(name, FILE, revision, fetch)
    if settings is None:
        config = _read(name, "config.json", revision, fetch)
        if config is None:
            return None
        known = transformers.GenerationConfig().to_dict()
        settings = {key: value for key, value in config.items() if key in known and not key.endswith("_token_id")}
    return {key: value for key, value in settings.items() if not key.startswith("_") and key != "transformers_version"}


def save_settings(settings: dict[str, Any], stops: list[int], padding: int | None, folder: Path) -> None:
    """transformers itself refuses to save some that it loads, such as a temperature without `do_sample`."""
    settings = settings | {"eos_token_id": stops, "pad_token_id": padding}
    (folder / FILE).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _read(name: str, file: str, revision: str | None, fetch: bool) -> dict[str, Any] | None:
    try:
        path = cached_file(name, file, revision=revision, local_files_only=not fetch)
        return json.loads(Path(path).read_bytes()) if path else None
    except OSError:
        return None
