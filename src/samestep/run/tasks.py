"""Making the task that a config names, new or from a checkpoint."""

import sys
from pathlib import Path
from typing import Any

import hydra
import torch

from samestep.config.schema import Config
from samestep.engine import checkpoint
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.seeds import reseed


def build_task(config: Config, card: dict[str, Any] | None = None) -> Task:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        module, _, name = config.task._target_.rpartition(".")
        cause = error.__cause__ or error
        if module in sys.modules and getattr(cause, "name", None) == config.task._target_:
            raise UserError(f"{module} has no task {name}.{did_you_mean(name, vars(sys.modules[module]))}") from error
        raise UserError(f"cannot import the task {config.task._target_}: {cause}") from error
    if not issubclass(kind, Task):
        raise UserError(f"task._target_={config.task._target_} is no subclass of samestep's Task.")
    reseed(config.seed, "data")
    return kind(config, card)


def restore_task(config: Config, device: torch.device) -> tuple[Task, dict[str, Any]]:
    """The trained task of `ckpt_path`, and that checkpoint. `config` is from config/saved.py, which checks both."""
    path = Path(str(config.ckpt_path))
    saved = checkpoint.load(path, config.trust_checkpoint)
    task = build_task(config, saved["samestep"]["card"]).assemble(False, device)
    checkpoint.read_weights(path, task, config.trust_checkpoint)
    reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
    return task, saved
