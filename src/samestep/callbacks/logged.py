"""Telling `scores/` where the run is, saving what it keeps, and settling which loss of a module chooses best.ckpt."""

import contextlib
import copy
import inspect
import io
import logging
from typing import Any

import torch
from lightning import Callback, LightningDataModule
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader, Dataset

from samestep.collectives import gather
from samestep.data.samples import Samples
from samestep.data.splits.sets import of_loader, score_name, sets_of
from samestep.engine.protocols import KeepsState
from samestep.errors import UserError, check_format
from samestep.scores.evaluation import Evaluation
from samestep.scores.logs import ModuleLogs, Period
from samestep.scores.names import first_loaders_losses

log = logging.getLogger(__name__)
FORMAT = 1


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
    logged = dict.fromkeys(name for theirs in gather(names) for name in theirs)
    refuse_unclear_loss(first_loaders_losses(logged, loaders=1))


def _try_validation_step(trainer: Any, task: Any, names: list[str]) -> None:
    """On a copy that shares the weights, so that the module's own lists, meters and metrics hold nothing of it."""
    module, loaders = task.module, trainer.datamodule.val_dataloader()

    def note(name: str, *_: Any, add_dataloader_idx: bool = True, **__: Any) -> None:
        names.append(of_loader(name, 0) if add_dataloader_idx and len(loaders) > 1 else name)

    data = [each for each in vars(module).values() if isinstance(each, Dataset | DataLoader | LightningDataModule)]
    shared = [*module.parameters(), *data, module.trainer, task, task.logged_values.held]
    trial = copy.deepcopy(module, {id(each): each for each in shared}).eval()
    for part in trial.modules():
        if "log" in vars(part):
            part.log = note

    (micro,) = next(iter(loaders[0])).micro_batches
    batch = move_data_to_device(trainer.precision_plugin.convert_input(micro.batch), task.device)
    arguments = (batch, 0, 0)[: len(inspect.signature(trial.validation_step).parameters)]
    with torch.no_grad(), trainer.precision_plugin.val_step_context():
        trial.validation_step(*arguments)


def load_for_scoring(task: Any, checkpoint: dict[str, Any]) -> None:
    """What a checkpoint holds beside the weights, for a task that will not be trained."""
    logged = checkpoint.get("callbacks", {}).get("Logged")
    if logged:
        _load(task, logged["ranks"], training=False)


def _state_of(task: Any) -> dict[str, Any]:
    own = task.running_state() if isinstance(task, KeepsState) else {}
    return {"logs": task.logged_values.state_dict(), **own}


def _load(task: Any, saved: list[dict[str, Any]], training: bool) -> None:
    task.logged_values.load_state_dicts([each["logs"] for each in saved], training)
    if isinstance(task, KeepsState):
        task.load_running_state(saved, training)


class Logged(Callback):
    """It runs before all other callbacks, so that they find the values in `trainer.callback_metrics`."""

    def __init__(self) -> None:
        self.resumed: list[dict[str, Any]] | None = None  # each rank's state
        self.before_validation: dict[str, Any] | None = None
        self.told: set[str] = set()

    def setup(self, trainer: Any, task: Any, stage: str) -> None:
        self.task = task

    def state_dict(self) -> dict[str, Any]:
        """A validation that a signal cuts short is made again, so nothing of it is saved."""
        return {"format": FORMAT, "ranks": gather(self.before_validation or _state_of(self.task))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("the checkpoint's logged values", state_dict["format"], FORMAT)
        self.resumed = state_dict["ranks"]
        _load(self.task, self.resumed, training=True)

    def _put_back(self) -> None:
        """A resume runs the hooks of the run's start again, and of its epoch's. What they changed is restored."""
        if self.resumed:
            _load(self.task, self.resumed, training=True)

    def _connect(self, trainer: Any, task: Any) -> None:
        task.logged_values.callback_metrics = trainer.callback_metrics
        task.logged_values.held.adopt()
        self._warn_of_inexact(trainer, task)

    def _warn_of_inexact(self, trainer: Any, task: Any) -> None:
        if trainer.world_size > 1 or task.config.trainer.deterministic:
            for reason in sorted(task.logged_values.held.inexact - self.told):
                log.warning(f"warning: {reason}, so its value depends on the layout.")
                self.told.add(reason)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._connect(trainer, pl_module)

    on_train_start = on_predict_start = on_fit_start

    def on_train_epoch_start(self, trainer: Any, task: Any) -> None:
        self._put_back()
        if trainer.global_step == trainer.current_epoch * task.steps_per_epoch:  # The epoch is a new one.
            self.resumed = None

    def on_train_batch_start(self, trainer: Any, task: Any, step: Any, *_: Any) -> None:
        self._put_back()
        self.resumed = None
        if step.micro_batches:
            task.logged_values.open_step(trainer.global_step + 1, task.stepper.wants_logs(trainer.global_step + 1))

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if task.logged_values.epoch.steps:  # An epoch without any only makes up for a validation.
            task.logged_values.summarise()
        self._warn_of_inexact(trainer, task)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self.before_validation = _state_of(self.task)
        self._connect(trainer, self.task)
        self.task.logged_values.period = Period(list(_sets(trainer)))

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        task = self.task
        task.evaluations = {
            split: Evaluation(
                metrics=task.metrics(),
                mistakes=task.mistakes,
                held=task.logged_values.held,
                samples=len(samples),
                seed=task.config.seed,
                device=task.device,
            )
            for split, samples in _sets(trainer).items()
        }

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self.task.logged_values.enter_set(batch.split)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        task = self.task
        task.scores = {
            score_name(split, name): value
            for split, evaluation in task.evaluations.items()
            for name, value in evaluation.compute().items()
        }
        del task.evaluations
        task.logged_values.summarise()
        task.logged_values.publish_scores(task.scores)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.task.scores = self.task.logged_values.close_evaluation(_split(trainer), self.task.scores)
        self.before_validation = None
        self._warn_of_inexact(trainer, self.task)

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end


def _sets(trainer: Any) -> dict[str, Samples]:
    return sets_of(trainer.datamodule.splits, _split(trainer))


def _split(trainer: Any) -> str:
    return "test" if trainer.testing else "val"
