"""What a checkpoint may name without `trust_checkpoint`. People download checkpoints, so one is data."""

import ast
import contextlib
import importlib
import json
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import hydra
import torch
import yaml

from samestep.config import project
from samestep.config.project import CONF, came_with
from samestep.config.source import definition, find_module, is_subclass
from samestep.data.samples import Samples
from samestep.engine.task import Task
from samestep.errors import Untrusted
from samestep.settings import is_within

PART_KEYS = ("model._target_", "model.options", "data._target_", "data.options", "data.eval_transform")
TRANSFORMS = ("torchvision.transforms", "timm.data", "albumentations")
BUILDERS = (
    r"timm(\.models)?\.create_model|timm\.data(\.transforms_factory)?\.create_transform|torchvision\.models\.get_model"
    r"|transformers(\.optimization)?\.get_\w+_schedule(_with_warmup)?|timm\.scheduler\.\w+Scheduler"
)
CONSTANTS = r"torch\.(b?float\d*|u?int\d+)|torchvision\.transforms(\.v2)?\.InterpolationMode\.[A-Z_]+"
TASK = "task._target_"
LIBRARIES = ("samestep", "torch", "torchvision", "torchmetrics")
# What a task may build from a further `_target_` in its config. Transforms and metrics are modules too.
PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, Samples)


def is_own_part(target: str, arguments: Mapping[str, Any]) -> bool:
    """Judged from the project's source, without running it."""
    found = definition(target)
    if isinstance(found, ast.FunctionDef):
        # A text from the file could be a path or a command, so only a model's builder may be given one.
        builds_model = any(each.arg == "num_classes" for each in (*found.args.args, *found.args.kwonlyargs))
        has_text = any(isinstance(value, str) for name, value in arguments.items() if not name.endswith("_target_"))
        returns = any(isinstance(node, ast.Return) and node.value for node in ast.walk(found))
        return returns and (builds_model or not has_text)
    if found and any(isinstance(node, ast.FunctionDef) and node.name == "__call__" for node in found.body):
        return True
    return is_subclass(target, (torch.utils.data.Dataset,)) or any(
        is_subclass(target, (importlib.import_module(package).LightningDataModule,))
        for package in ("lightning", "pytorch_lightning")
    )


def is_library_part(target: str, arguments: Mapping[str, Any]) -> bool:
    if re.fullmatch(BUILDERS, target):
        return True
    if target == "hydra.utils.get_object":
        return bool(re.fullmatch(CONSTANTS, str(arguments.get("path"))))
    if not is_within(target, *TRANSFORMS, "torchvision.models", "timm.models", "timm.optim"):
        return False
    try:
        found = hydra.utils.get_object(target)
    except (ImportError, ValueError):
        return False
    home = getattr(found, "__module__", "")  # What such a package imports for itself has another.
    if isinstance(found, type):
        is_transform = is_within(home, *TRANSFORMS) and "__call__" in dir(found)
        return is_transform or issubclass(found, torch.nn.Module | torch.optim.Optimizer)
    models = importlib.import_module("torchvision.models")
    return is_within(home, "torchvision.models") and found.__name__ in models.list_models()


def check_named_code(path: Path, settings: Mapping[str, Any], card: Mapping[str, Any]) -> None:
    """Refuse the checkpoint at `path` if its settings or its card name code that is not allowed."""
    leaves = list(chain(_leaves(settings), _leaves(card, "card")))
    card_builds = any(is_within(key, "card") and key.endswith("_target_") for key, _ in leaves)
    for key, value in leaves:
        if key.endswith("_target_") and value is not None:
            reason = _objection(path, str(value), key == TASK, _arguments(key, leaves))
        elif "_implementation" in key and "/" in str(value):
            reason = "a kernel that transformers would fetch from the hub"
        elif key == "model.trust_remote_code" and value:
            reason = "which lets transformers run the custom code of the model's source"
        elif key.startswith("model.lora_options.megatron") and value:
            reason = "for which peft would import a module"
        elif is_within(key, "card") and card_builds and isinstance(value, str) and "${" in value:
            reason = "with which Hydra could read your environment"
        else:
            continue
        if reason:
            raise Untrusted(path, f"{key}={value}", reason)


def _arguments(key: str, leaves: list[tuple[str, Any]]) -> dict[str, Any] | None:
    """What the `_target_` at `key` is called with. None unless it is a part that samestep itself builds."""
    if not is_within(key, *PART_KEYS):
        return None
    section = key.removesuffix("_target_")
    if key in PART_KEYS:
        section += "options."
    return {name.removeprefix(section): value for name, value in leaves if name.startswith(section)}


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every single value under its dotted key, those in a Hugging Face model's config.json included."""
    if key.startswith("card.files.") and "config" in key and isinstance(value, bytes):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, Mapping | list | tuple) and not key.endswith("_target_"):
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _objection(path: Path, target: str, is_task: bool, arguments: dict[str, Any] | None) -> str | None:
    """Why `target` may not be built, if it may not."""
    top = target.partition(".")[0]
    spec = find_module(top)
    homes = []
    if spec:
        homes = [Path(home) for home in spec.submodule_search_locations or [spec.origin or ""] if home]
    if top not in sys.modules:
        if not spec:
            return "which is not in your project, or is in a folder that came with the checkpoint"
        beside = path.absolute().parent.resolve()
        if any(came_with(path, home.parent) or beside.is_relative_to(home.resolve()) for home in homes):
            return "which is in a folder that came with the checkpoint"

    installed = any(home.is_relative_to(sysconfig.get_path(kind)) for home in homes for kind in ("purelib", "platlib"))
    is_own = not installed and top not in (*LIBRARIES, *sys.stdlib_module_names)
    if is_task:
        # Only a project that is built on samestep can declare a Task.
        if is_subclass(target, (Task,)) or (is_own and target in _declared_targets(path)):
            return None
        return "which is not a task"
    if target in _declared_targets(path) or ((is_own or top in LIBRARIES) and is_subclass(target, PARTS)):
        return None
    is_part = is_own_part if is_own else is_library_part
    if arguments is not None and is_part(target, arguments):
        return None
    return "which is no module, transform, optimizer or data set of samestep, torch or yours, nor named in your conf/"


def _declared_targets(path: Path) -> set[str]:
    """What the project's own config files name, such as a function that builds its model."""
    folders = [CONF, *project.folders]
    if not came_with(path, Path.cwd()):
        folders.append(Path("conf"))
    files = [file for folder in folders for file in folder.rglob("*.yaml") if not came_with(path, file.parent)]
    names = set()
    for file in files:
        with contextlib.suppress(yaml.YAMLError):  # Hydra could not use such a file either.
            leaves = _leaves(yaml.safe_load(file.read_bytes()))
            names |= {str(value) for key, value in leaves if key.endswith("_target_")}
    return names
