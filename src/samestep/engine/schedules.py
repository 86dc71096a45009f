"""The learning rates over a run: a built-in schedule that scales each group's own rate, or a torch scheduler."""

import dataclasses
import inspect
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer, lr_scheduler

from samestep import targets
from samestep.engine.optimizers import rate_factor
from samestep.engine.settings import SchedulerSettings
from samestep.errors import UserError, did_you_mean

log = logging.getLogger(__name__)
OURS = ("_target_", "_partial_", "name", "warmup", "interval", "frequency", "monitor")  # not the scheduler's arguments
BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
LENGTHS = ("T_max", "total_steps", "num_training_steps")  # arguments that default to the run's length


class Schedule:
    """Schedulers are stepped at the moments at which Lightning's automatic optimization steps them."""

    def __init__(self, configured: Any, settings: SchedulerSettings, total: int, per_epoch: int) -> None:
        """`configured` is what `configure_optimizers` returned. A scheduler there comes before that of `settings`."""
        self.settings, self.total, self.per_epoch = settings, total, per_epoch
        self.optimizer, self.schedulers = _unpack(configured)
        self.returned = bool(self.schedulers)
        if settings.get("_target_") and not self.returned:
            self.schedulers = [_from_settings(self.optimizer, settings, total, per_epoch)]
        for each in self.schedulers:
            _check_cycle_ends(each, total, per_epoch)
        self.full_rates: list[float] = []
        self.configured = 0.0
        self._note_new_groups()
        self.unmonitored: set[str] = set()

    @property
    def scales(self) -> bool:
        """Whether the built-in schedule sets the rates. A constant one leaves them to whoever else does."""
        return not self.schedulers and (self.settings.name != "constant" or self.settings.warmup > 0)

    def for_lightning(self) -> tuple[list[Optimizer], list[dict[str, Any]]]:
        """Lightning saves and restores the schedulers, and under manual optimization steps none."""
        return [self.optimizer], [{"scheduler": each.scheduler, "name": each.name} for each in self.schedulers]

    def set_rates(self, done: int, configured: float) -> None:
        """For the step after `done`. They are a function of the step, so they need no state.

        `configured` is `optimizer.lr`. A task that changes it on the way changes every rate in proportion.
        """
        before, self.configured = self.configured or configured, configured
        if self.scales or (configured != before and not self.schedulers):
            self._note_new_groups()
            if configured != before:
                self.full_rates = [rate / before * configured for rate in self.full_rates]
            factor = rate_factor(self.settings, done, self.total, self.per_epoch)
            for group, rate in zip(self.optimizer.param_groups, self.full_rates, strict=True):
                group["lr"] = rate * factor

    def rates(self) -> dict[str, float]:
        """The first group's, and those of the others that differ from it."""
        first, *others = (float(group["lr"] or 0) for group in self.optimizer.param_groups)
        return {"train/lr": first} | {f"train/lr_{n}": rate for n, rate in enumerate(others, 1) if rate != first}

    def advance(self, task: LightningModule, done: int) -> None:
        """Right after step `done`: the schedulers that need no score."""
        for each in self.schedulers:
            if not each.reduce_on_plateau and self._is_due(each, done):
                task.lr_scheduler_step(each.scheduler, None)

    def replay(self, task: LightningModule, done: int) -> None:
        """Bring new schedulers to step `done`, where the saved ones had other settings or another length."""
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer
            for step in range(1, min(done, self.total) + 1):
                self.advance(task, step)

    def judge(self, task: LightningModule, interval: str, may_be_missing: bool) -> None:
        """Once the step's or the epoch's scores are in: the schedulers that watch one."""
        scores, done = task.trainer.callback_metrics, task.global_step
        for each in self.schedulers:
            if not (each.reduce_on_plateau and each.interval == interval and self._is_due(each, done)):
                continue
            name = str(each.monitor)
            if name == "train/loss" and name in scores and scores[name].isnan():
                continue  # The step had nothing to learn from, or was skipped.
            if name in scores:
                task.lr_scheduler_step(each.scheduler, scores[name])
            elif each.strict and not may_be_missing:
                raise UserError(
                    f"{type(each.scheduler).__name__} monitors {name}, which is not among {', '.join(scores)}."
                    f"{did_you_mean(name, scores)}"
                )
            elif name not in self.unmonitored:
                self.unmonitored.add(name)
                log.info(f"note     {type(each.scheduler).__name__} takes no step while there is no {name}")

    def describe(self) -> str:
        rates = ", ".join(f"{rate:g}" for rate in dict.fromkeys(self.full_rates))
        parts = [f"{type(each.scheduler).__name__} by {each.interval}" for each in self.schedulers]
        source = " (from configure_optimizers, in place of the scheduler keys)" if self.returned else ""
        return f"{type(self.optimizer).__name__} at {rates}, {' and '.join(parts) or self.settings.name}{source}"

    def _is_due(self, each: LRSchedulerConfig, done: int) -> bool:
        if each.interval == "step":  # Lightning counts a step's frequency within its epoch.
            return ((done - 1) % self.per_epoch + 1) % each.frequency == 0
        return done % (self.per_epoch * each.frequency) == 0

    def _note_new_groups(self) -> None:
        """A callback may add one on the way."""
        self.full_rates += [float(group["lr"] or 0) for group in self.optimizer.param_groups[len(self.full_rates) :]]


def _check_cycle_ends(entry: LRSchedulerConfig, total: int, per_epoch: int) -> None:
    """Lightning warns of this slip only where it steps the schedulers itself."""
    if not isinstance(entry.scheduler, lr_scheduler.OneCycleLR) or entry.interval != "epoch":
        return
    if entry.scheduler.total_steps >= total > per_epoch > 1:
        log.warning("warning: OneCycleLR has a length in steps, but is stepped by epoch. Set its interval to step.")


def check_scheduler(settings: SchedulerSettings) -> None:
    """Refuse a wrong class or argument before the data is read."""
    if settings.get("_target_"):
        _arguments(settings)


def _arguments(section: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    kind = targets.locate("scheduler", section["_target_"])
    known = inspect.signature(kind).parameters
    given = {name: value for name, value in section.items() if name not in OURS}
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values()):
        for name in given.keys() - known.keys():
            hint = did_you_mean(name, known)
            raise UserError(f"{section['_target_']} has no argument {name}.{hint} To drop it, add '~scheduler.{name}'.")
    return kind, given


def _from_settings(optimizer: Optimizer, settings: SchedulerSettings, total: int, per_epoch: int) -> LRSchedulerConfig:
    kind = targets.locate("scheduler", settings["_target_"])
    by_step = kind in BY_STEP or "num_training_steps" in inspect.signature(kind).parameters
    interval = settings.interval if settings.interval != "auto" else "step" if by_step else "epoch"
    length = -(-total // (settings.frequency * (1 if interval == "step" else per_epoch)))
    scheduler = _build(optimizer, settings, length)
    entry = {"scheduler": scheduler, "interval": interval, "frequency": settings.frequency}
    return _entry(entry, settings.monitor)


def _build(optimizer: Optimizer, section: Mapping[str, Any], length: int) -> Any:
    kind, given = _arguments(section)
    inner = given.pop("schedulers", None)  # of SequentialLR or ChainedScheduler, which need the optimizer too
    options = targets.build_arguments("scheduler", given)
    if inner:
        options["schedulers"] = [_build(optimizer, each, length) for each in inner]
    for name in ("max_lr", "base_lr") if kind in BY_STEP else ():
        if isinstance(options.get(name), int | float) and optimizer.defaults["lr"]:
            # One number would replace every group's own rate. Here the groups keep their proportions.
            options[name] = [
                options[name] * (group["lr"] / optimizer.defaults["lr"]) for group in optimizer.param_groups
            ]
    if "steps_per_epoch" not in options:
        options = {name: length for name in LENGTHS if name in inspect.signature(kind).parameters} | options
    try:
        return kind(optimizer=optimizer, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"the settings of {section['_target_']} are refused: {error}") from error


def _unpack(configured: Any) -> tuple[Optimizer, list[LRSchedulerConfig]]:
    """Every form that Lightning takes from `configure_optimizers`."""
    optimizers: Any = list(configured) if isinstance(configured, list | tuple) else [configured]
    schedulers, monitor = [], None
    if len(optimizers) == 2 and isinstance(optimizers[0], list | tuple):
        optimizers, schedulers = optimizers
        schedulers = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
    elif len(optimizers) == 1 and isinstance(optimizers[0], Mapping):
        entry = dict(optimizers[0])
        optimizers, monitor = [entry.pop("optimizer", None)], entry.pop("monitor", None)
        schedulers = [scheduler for scheduler in [entry.pop("lr_scheduler", None)] if scheduler is not None]
        if entry:
            raise UserError(
                f"configure_optimizers returned the key {next(iter(entry))}, which Lightning would ignore. "
                "Return optimizer, lr_scheduler and monitor, with a scheduler's settings in a dict under lr_scheduler."
            )
    if len(optimizers) > 1 and all(isinstance(each, Optimizer | Mapping) for each in optimizers):
        raise UserError(
            f"configure_optimizers returned {len(optimizers)} optimizers, and a step has one. Give one optimizer "
            "several parameter groups, or train this module with Lightning's own Trainer."
        )
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        found = ", ".join(type(each).__name__ for each in optimizers)
        raise UserError(f"configure_optimizers returned {found}. Return an optimizer, or ([optimizer], [scheduler]).")
    if isinstance(optimizers[0], torch.optim.LBFGS):
        raise UserError("LBFGS computes the loss many times in a step. Choose another optimizer.")
    entries = [each if isinstance(each, Mapping) else {"scheduler": each} for each in schedulers]
    return optimizers[0], [_entry(entry, monitor) for entry in entries]


def _entry(entry: Mapping[str, Any], monitor: str | None) -> LRSchedulerConfig:
    known = [field.name for field in dataclasses.fields(LRSchedulerConfig)]
    for name in entry.keys() - known:
        raise UserError(f"a scheduler's dict has the key {name}, which Lightning lacks.{did_you_mean(name, known)}")
    if "scheduler" not in entry or entry.get("interval", "epoch") not in ("step", "epoch"):
        raise UserError("a scheduler's dict needs the key scheduler, and its interval is step or epoch.")
    plateau = isinstance(entry["scheduler"], lr_scheduler.ReduceLROnPlateau)
    config = LRSchedulerConfig(**{"reduce_on_plateau": plateau, "monitor": monitor, **entry})
    if config.reduce_on_plateau and not config.monitor:
        raise UserError(f"{type(config.scheduler).__name__} needs a score. Return it with the key monitor.")
    return config
