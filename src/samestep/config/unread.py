"""Finding the keys that nothing reads, before a job starts.

samestep reads only what it declares. What a task reads is found in its source, without importing it: a key counts
as read if its last name occurs there as an attribute or a string. That can miss a slip, but seldom accuses wrongly.
"""

import difflib
import re
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from samestep.config.overrides import LATER_KEYS, key_of
from samestep.config.schema import KEYS, Config, is_passed_on, sections_of
from samestep.config.source import names_in
from samestep.settings import Settings, in_words, is_within

FOR_TASKS = (
    "samestep.data",
    "samestep.models",
    "samestep.adapter",
    "samestep.tasks",
)  # Their keys are read only if the task uses them.


class Origins(NamedTuple):
    """Where a job's values came from."""

    overrides: list[str]
    folders: list[Path]  # Hydra's search path
    task: str  # the choice of that group
    unresolved: str  # the config as YAML, with its interpolations


def unread_keys(command: str, config: Config, origins: Origins) -> Iterator[str]:
    """A warning for each."""
    typed, of_the_task = set(map(key_of, origins.overrides)), _task_file(origins.folders, origins.task)
    interpolations = " ".join(re.findall(r"\$\{.*\}", origins.unresolved))
    interpolated = {name.lstrip(".") for name in re.findall(r"[\w.]+", interpolations)}
    values = config.flat()
    for name, value in values.items():
        if any(is_within(name, other) or name.endswith(f".{other}") for other in interpolated):
            continue
        if name not in typed and command in ("eval", "predict", "export"):
            continue  # It is the checkpoint's, and was judged in training.
        if is_within(name, "scheduler") and config.scheduler._target_:  # The other keys are that class's to check.
            replaced = name in ("scheduler.name", "scheduler.warmup") and name in typed
            reason = ", because scheduler._target_ takes its place." if replaced else None
        elif name in ("model.name", "optimizer.name") and values.get(name.replace("name", "_target_")):
            replaced = name in typed and str(config.task._target_).startswith("samestep.")
            reason = f", because {name.replace('name', '_target_')} takes its place." if replaced else None
        elif name in KEYS or is_passed_on(name):
            given = name in typed or name not in of_the_task
            reason = _why_unused(name, values | {"command": command}) if given and value != _default(name) else None
        else:
            reason = _why_unknown(name, config.task._target_, of_the_task)
        if reason:
            yield f"warning: nothing reads {name}{reason}"


def _default(name: str) -> Any:
    return KEYS[name].default if name in KEYS else None


def _why_unused(name: str, values: dict[str, Any]) -> str | None:
    """For a key that is declared or passed on: the rest of the warning's sentence, or None if this job reads it."""
    if name in LATER_KEYS and name.rpartition(".")[2] in names_in(str(values["task._target_"])):
        return None  # The user's own source reads it.
    for declared in sections_of(name):
        condition, _, choices = (declared.only or "").partition("=")
        if condition and str(values.get(condition)) not in choices.split("|"):
            return f" unless {condition} is {in_words(choices)}."
    if name not in KEYS and is_within(name, "logger") and values["logger.name"] == "none":
        return ", as there is no logger."
    task, declared = str(values["task._target_"]), sections_of(name)[0]
    spelling = re.sub("^(train|val|test)(?=_files$)", "", declared.name)  # The readers write f"{split}_files".
    if is_within(declared.owner.__module__, *FOR_TASKS) and {declared.name, spelling}.isdisjoint(
        names_in(task, *FOR_TASKS)
    ):
        return f": {task} does not use it."
    return None


def _why_unknown(name: str, task: str, of_the_task: dict[str, Any]) -> str | None:
    """The same for any other key, which only a task can read."""
    section, _, rest = name.partition(".")
    own_name = rest.partition(".")[0] if section in KEYS else section  # The task may use what lies below as a whole.
    if own_name in names_in(str(task)):
        return None
    open_to_tasks = section in ("task", "model", "data") or section not in KEYS
    if name in of_the_task and open_to_tasks and not _resembles_a_key(name):
        return None
    nearest = difflib.get_close_matches(name, list({*KEYS, *of_the_task} - {name}), n=1, cutoff=0)
    return f". The nearest key is {nearest[0]}."


def _resembles_a_key(name: str) -> bool:
    """Whether its first part that is not declared is a near miss of one that is, as in optimiser.lr or data.rooot."""
    section, _, rest = name.partition(".")
    prefix, part = (f"{section}.", rest.partition(".")[0]) if section in KEYS else ("", section)
    beside = [other.removeprefix(prefix) for other in KEYS if other.startswith(prefix)]
    return bool(difflib.get_close_matches(part, beside, cutoff=0.8))


def _task_file(folders: list[Path], task: str) -> dict[str, Any]:
    """The values in conf/task/<task>.yaml, and in the other task files that its defaults list names."""
    paths = [folder / "task" / f"{task}.yaml" for folder in folders]
    values = next((yaml.safe_load(path.read_bytes()) for path in paths if path.exists()), None) or {}
    bases = [_task_file(folders, base) for base in values.pop("defaults", []) if isinstance(base, str) and base != task]
    return dict(ChainMap(Settings(values).flat(), *bases))
