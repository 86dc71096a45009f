"""Making the task that a config names, new or from a checkpoint."""

from pathlib import Path
from typing import Any

import hydra
import torch

from samestep.config.schema import Config
from samestep.engine import checkpoint
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.seeds import reseed


def build_task(config: Config, card: dict[str, Any] | None = None) -> Task:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot import the task {config.task._target_}: {error.__cause__ or error}") from error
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
