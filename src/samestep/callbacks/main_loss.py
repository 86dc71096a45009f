"""Refusing a LightningModule that logs several losses, if nothing says which of them chooses best.ckpt."""

import contextlib
import copy
import inspect
import io
import logging
from typing import Any

import torch
from lightning import LightningDataModule
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, Dataset

from samestep.engine.collectives import gather
from samestep.errors import UserError
from samestep.scores.logs import ModuleLogs
from samestep.scores.names import losses

log = logging.getLogger(__name__)


def refuse_unclear_loss(names: list[str]) -> None:
    """`names` are those that could stand for the loss."""
    if len(names) > 1:
        raise UserError(
            f"the module logs {' and '.join(names)}, and it is not known which of them should choose best.ckpt. "
            f"Name one, as in checkpoint.monitor={names[0]}, or log it as val_loss."
        )


def settle_main_loss(trainer: Any, task: Any, chosen_by: dict[str, float] | None) -> None:
    """On every rank at once, as training starts with val/loss as its monitor. A Task has only one loss.

    `chosen_by` are the latest scores of a resumed run, if it has a best.ckpt.
    """
    if not isinstance(task.logged_values, ModuleLogs):
        return
    if chosen_by is not None:
        task.logged_values.keep_loss_of(chosen_by)
    elif not trainer.global_step:
        _check_before_training(trainer, task)


def _check_before_training(trainer: Any, task: Any) -> None:
    """What this trial cannot see, such as a loss of the epoch's end, is refused once it is logged."""
    if task.config.strategy.name == "fsdp":  # A sharded module cannot be copied.
        return
    names: list[str] = []
    with isolate_rng(include_cuda=task.device.type == "cuda"), contextlib.redirect_stdout(io.StringIO()):
        try:
            _try_validation_step(trainer, task, names)
        except Exception as error:  # The step may need what a hook prepares. If it is at fault, it will fail again.
            log.debug(f"a trial of validation_step ended with {error!r}")
    refuse_unclear_loss(losses(dict.fromkeys(name for theirs in gather(names) for name in theirs)))


def _try_validation_step(trainer: Any, task: Any, names: list[str]) -> None:
    """On a copy that shares the weights, so that the module's own lists, meters and metrics hold nothing of it."""
    module = task.module
    data = [each for each in vars(module).values() if isinstance(each, Dataset | DataLoader | LightningDataModule)]
    shared = [*module.parameters(), *data, module.trainer, task, task.logged_values.held]
    trial = copy.deepcopy(module, {id(each): each for each in shared}).eval()
    for part in trial.modules():
        if "log" in vars(part):
            part.log = lambda name, *_, **__: names.append(name)

    (micro,) = next(iter(trainer.datamodule.val_dataloader())).micro_batches
    batch = move_data_to_device(trainer.precision_plugin.convert_input(micro.batch), task.device)
    arguments = (batch, 0, 0)[: len(inspect.signature(trial.validation_step).parameters)]
    with torch.no_grad(), trainer.precision_plugin.val_step_context():
        trial.validation_step(*arguments)
