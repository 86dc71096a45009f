"""Finding the keys that are given and that nothing reads.

What samestep and its built-in tasks read is declared, so those warnings come before a job starts. What a task of the
user's reads is observed: the command hands the keys in doubt to its ranks, which name those that stay unread.
"""

import json
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from samestep.config.overrides import key_of
from samestep.config.schema import KEYS, Config, is_passed_on, sections_of
from samestep.errors import near_miss, typos_between
from samestep.settings import Key, Settings, in_words, is_within, keys_read

IN_DOUBT = "SAMESTEP_KEYS_IN_DOUBT"  # in the environment, which every way of starting ranks hands on
OBSERVED = ("train", "eval", "predict")  # the commands whose ranks use the task
FOR_TASKS = ("samestep.data", "samestep.models", "samestep.tasks")  # Their keys are read only if the task uses them.
FOR_PREDICTING = ("predict", "task.max_new_tokens", "task.predict_as")  # Training only stores these.
NAMED_CHOICES = ("model.name", "optimizer.name", "scheduler.name", "scheduler.warmup")  # A `_target_` replaces them.

IMAGES = "samestep.tasks.image_classification.ImageClassification"
TEXTS = "samestep.tasks.text_classification.TextClassification"
ENTITIES = "samestep.tasks.token_classification.TokenClassification"
LANGUAGE = "samestep.tasks.causal_lm.CausalLM"
EMBEDDING = "samestep.tasks.embedding.Embedding"
LIGHTNING = "samestep.tasks.lightning.LightningTask"
BUILT_IN = (IMAGES, TEXTS, ENTITIES, LANGUAGE, EMBEDDING, LIGHTNING)
READERS = {  # the built-in tasks that read a key, by its name or else by the class that declares it
    **dict.fromkeys(("ImageSettings", "AugmentationSettings", "ImageModelSettings"), (IMAGES,)),
    **dict.fromkeys(("TextSettings", "TextModelSettings"), (TEXTS, ENTITIES, LANGUAGE, EMBEDDING)),
    **dict.fromkeys(("task.problem", "task.threshold", "task.class_weights", "task.auroc"), (IMAGES, TEXTS)),
    **dict.fromkeys(("task.mixup", "task.cutmix"), (IMAGES,)),
    **dict.fromkeys(("task.format", "task.max_new_tokens", "model.chat_template", "ChatSettings"), (LANGUAGE,)),
    **dict.fromkeys(("task.scale", "task.query_prompt", "task.document_prompt", "task.predict_as"), (EMBEDDING,)),
    "PairSettings": (EMBEDDING,),
    "SourceSettings": (IMAGES, TEXTS, ENTITIES, LANGUAGE, EMBEDDING),
    "DataModuleSettings": (LIGHTNING,),
    "model._target_": (IMAGES, LIGHTNING),
    "task.label_smoothing": (IMAGES, TEXTS, ENTITIES),
    **dict.fromkeys(("data.missing_labels", "data.decimal"), (IMAGES, TEXTS)),
    "data.exact_labels": (IMAGES, TEXTS, ENTITIES),
    "data.sentence_column": (ENTITIES,),
    "data.text_pair_column": (TEXTS,),
    "data.label_column": (IMAGES, TEXTS, ENTITIES),
}


class Origins(NamedTuple):
    """Where a job's values came from."""

    overrides: list[str]
    folders: list[Path]  # Hydra's search path
    task: str  # the choice of that group
    unresolved: str  # the config as YAML, with its interpolations


class Unread(NamedTuple):
    reason: str  # the rest of the warning's sentence
    in_doubt: bool = False  # The task is the user's, and may yet read it.


def unread_keys(command: str, config: Config, origins: Origins) -> list[str]:
    """A warning for each key that is known to be unread. Those in doubt are left to `still_unread`."""
    warnings, in_doubt = [], json.loads(os.environ.get(IN_DOUBT, "{}"))  # A sweep has a config for each job.
    for name, unread in _candidates(command, config, origins):
        warning = f"warning: nothing reads {name}{unread.reason}"
        if unread.in_doubt and command in OBSERVED:
            in_doubt.setdefault(str(config.task._target_), {})[name] = warning
        elif not unread.in_doubt or (name not in KEYS and _resembles_a_key(name)):
            warnings.append(warning)
    if in_doubt:
        os.environ[IN_DOUBT] = json.dumps(in_doubt)
    keys_read.clear()  # Checking a key is not using it.
    return warnings


def still_unread(config: Config, training: bool, only_slips: bool = False) -> Iterator[str]:
    """On a rank: a warning for each key in doubt that this process has not read so far. None is given twice.

    `only_slips` is for a job that has only begun: near misses of the keys that are read while a task is set up.
    """
    by_task = json.loads(os.environ.get(IN_DOUBT, "{}"))
    in_doubt = by_task.get(str(config.task._target_), {})
    for name in sorted(in_doubt.keys() & config.flat().keys()):
        if _was_read(name) or (training and is_within(name, *FOR_PREDICTING)):
            continue
        if only_slips and (is_within(name, "task") or not _resembles_a_key(name)):
            continue
        yield in_doubt.pop(name)
        os.environ[IN_DOUBT] = json.dumps(by_task)


def _was_read(name: str) -> bool:
    """A task may use what lies below a section's key as a whole."""
    section, _, rest = name.partition(".")
    if rest and section in KEYS:
        return (KEYS[section].type, rest.partition(".")[0]) in keys_read
    return (Config, section) in keys_read


def _candidates(command: str, config: Config, origins: Origins) -> Iterator[tuple[str, Unread]]:
    typed, of_the_task = set(map(key_of, origins.overrides)), _task_file(origins.folders, origins.task)
    interpolations = " ".join(re.findall(r"\$\{.*\}", origins.unresolved))
    interpolated = {name.lstrip(".") for name in re.findall(r"[\w.]+", interpolations)}
    values, task = config.flat(), str(config.task._target_)
    for name, value in values.items():
        if any(is_within(name, other) or name.endswith(f".{other}") for other in interpolated):
            continue
        if name not in typed and command in ("eval", "predict", "export"):
            continue  # It is the checkpoint's, and was judged in training.
        if _is_replaced(name, values):
            is_ours = name.startswith("scheduler.") or task in BUILT_IN
            if name in NAMED_CHOICES and name in typed and is_ours:
                yield name, Unread(f", because {name.partition('.')[0]}._target_ takes its place.")
        elif name in KEYS or is_passed_on(name):
            is_given = (name in typed or name not in of_the_task) and value != _default(name)
            if is_given and (unread := _why_unused(name, values | {"command": command})):
                yield name, unread
        elif unread := _why_unknown(name, task, of_the_task):
            yield name, unread


def _is_replaced(name: str, values: dict[str, Any]) -> bool:
    """By a class of the user's choice. A scheduler's class checks all other keys of its section itself."""
    section = name.partition(".")[0]
    return bool(values.get(f"{section}._target_")) and (section == "scheduler" or name in NAMED_CHOICES)


def _default(name: str) -> Any:
    return KEYS[name].default if name in KEYS else None


def _why_unused(name: str, values: dict[str, Any]) -> Unread | None:
    """For a key that is declared or passed on. None if this job reads it."""
    task = str(values["task._target_"])
    for declared in sections_of(name):
        condition, _, choices = (declared.only or "").partition("=")
        if condition and str(values.get(condition)) not in choices.split("|"):
            return Unread(f" unless {condition} is {in_words(choices)}.")
    if name not in KEYS and is_within(name, "logger") and values["logger.name"] == "none":
        return Unread(", as there is no logger.")
    declared = sections_of(name)[0]
    is_for_tasks = is_within(name, "task", "model", "data") and is_within(declared.owner.__module__, *FOR_TASKS)
    if is_for_tasks and task not in _readers(name, declared):
        return Unread(f": {task} does not use it.", task not in BUILT_IN)
    return None


def _readers(name: str, declared: Key) -> tuple[str, ...]:
    return READERS.get(name) or READERS.get(declared.owner.__name__, BUILT_IN)


def _why_unknown(name: str, task: str, of_the_task: dict[str, Any]) -> Unread | None:
    """The same for any other key, which only a task can read."""
    section = name.partition(".")[0]
    open_to_tasks = section in ("task", "model", "data") or section not in KEYS
    if name in of_the_task and open_to_tasks and not _resembles_a_key(name):
        return None
    meant = near_miss(name, [*KEYS, *of_the_task])
    return Unread(f". The nearest key is {meant}." if meant else ".", task not in BUILT_IN)


def _resembles_a_key(name: str) -> bool:
    """Whether its first part that is not declared is a near miss of one that is, as in optimiser.lr or data.rooot."""
    section, _, rest = name.partition(".")
    if section in KEYS:
        prefix, part = f"{section}.", rest.partition(".")[0]
    else:
        prefix, part = "", section
    beside = [other.removeprefix(prefix) for other in KEYS if other.startswith(prefix)]
    return any(typos_between(part, other) is not None for other in beside)


def _task_file(folders: list[Path], task: str) -> dict[str, Any]:
    """The values in conf/task/<task>.yaml, and in the other task files that its defaults list names."""
    paths = [folder / "task" / f"{task}.yaml" for folder in folders]
    values = next((yaml.safe_load(path.read_bytes()) for path in paths if path.exists()), None) or {}
    bases = [_task_file(folders, base) for base in values.pop("defaults", []) if isinstance(base, str) and base != task]
    return dict(ChainMap(Settings(values).flat(), *bases))
