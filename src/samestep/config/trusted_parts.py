"""What a checkpoint may name as the model, the data module or a transform, beside the classes that trust.py allows."""

import ast
import importlib
import re
from collections.abc import Mapping
from typing import Any

import hydra
import torch

from samestep.config.source import definition, is_subclass
from samestep.settings import is_within

PART_KEYS = ("model._target_", "model.options", "data._target_", "data.options", "data.eval_transform")
TRANSFORMS = ("torchvision.transforms", "timm.data", "albumentations")
BUILDERS = (
    r"timm(\.models)?\.create_model|timm\.data(\.transforms_factory)?\.create_transform|torchvision\.models\.get_model"
    r"|transformers(\.optimization)?\.get_\w+_schedule(_with_warmup)?|timm\.scheduler\.\w+Scheduler"
)
CONSTANTS = r"torch\.(b?float\d*|u?int\d+)|torchvision\.transforms(\.v2)?\.InterpolationMode\.[A-Z_]+"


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
