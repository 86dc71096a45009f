"""The learning rates over a run: a built-in schedule that scales each group's own rate, or a torch scheduler."""

import dataclasses
import inspect
import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer, lr_scheduler

from samestep import targets
from samestep.engine.optimizers import unknown_argument
from samestep.engine.settings import SchedulerSettings
from samestep.errors import UserError, did_you_mean

log = logging.getLogger(__name__)
OURS = ("_target_", "_partial_", "name", "warmup", "interval", "frequency", "monitor")  # not the scheduler's arguments
BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
LENGTHS = ("T_max", "total_steps", "num_training_steps")  # arguments that default to the run's length
DECAYS = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def rate_factor(scheduler: SchedulerSettings, step: int, total: int, per_epoch: int) -> float:
    """The built-in schedule: the share of the full learning rate for the step that follows `step` finished ones."""
    warmup = int(scheduler.warmup if scheduler.warmup >= 1 else scheduler.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "step":
        return scheduler.factor ** (step // per_epoch // scheduler.every_n_epochs)
    return DECAYS[scheduler.name]((step - warmup) / max(total - warmup, 1))


class Schedule:
    """Schedulers are stepped at the moments at which Lightning's automatic optimization steps them."""

    def __init__(self, configured: Any, settings: SchedulerSettings, total: int, per_epoch: int, lr: float) -> None:
        """`configured` is what `configure_optimizers` returned. A scheduler there comes before that of `settings`."""
        self.settings = settings
        self.total = total
        self.per_epoch = per_epoch
        self.lr = lr  # optimizer.lr, when the rates were last set
        self.optimizers, self.schedulers = _unpack(configured)
        self.optimizer = self.optimizers[0]
        self.returned = bool(self.schedulers)
        if settings.get("_target_") and not self.returned:
            self.schedulers = [_from_settings(each, settings, total, per_epoch) for each in self.optimizers]
        self.check()
        self.full_rates = self._current_rates()
        self.unmonitored: set[str] = set()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def check(self) -> None:
        manual = "In a LightningModule, set automatic_optimization = False, and take the steps in training_step."
        if len(self.optimizers) > 1:
            raise UserError(
                f"configure_optimizers returned {len(self.optimizers)} optimizers, and one loss has one. "
                f"Give that several parameter groups. {manual}"
            )
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise UserError(f"LBFGS computes the loss many times in a step, and so needs a closure. {manual}")
        for each in self.schedulers:
            if each.reduce_on_plateau and not each.monitor:
                raise UserError(f"{type(each.scheduler).__name__} needs a score. Return it with the key monitor.")
            _check_cycle_ends(each, self.total, self.per_epoch)

    def set_rates(self, done: int, lr: float) -> None:
        """The built-in schedule's, for the step after `done`. They are a function of the step, so they need no state.

        `lr` is `optimizer.lr`. A task that changes it on the way changes every rate in proportion.
        """
        before = self.lr or lr
        self.lr = lr
        is_constant = self.settings.name == "constant" and not self.settings.warmup and lr == before
        if self.schedulers or is_constant:  # The rates are left to whoever else sets them.
            return
        self.full_rates += self._current_rates()[len(self.full_rates) :]  # A callback may add a group on the way.
        if lr != before:
            self.full_rates = [rate / before * lr for rate in self.full_rates]
        factor = rate_factor(self.settings, done, self.total, self.per_epoch)
        for group, rate in zip(self.groups, self.full_rates, strict=True):
            group["lr"] = rate * factor

    def rates(self) -> dict[str, float]:
        """The first group's, and those of the others that differ from it."""
        first, *others = self._current_rates()
        return {"train/lr": first} | {f"train/lr_{n}": rate for n, rate in enumerate(others, 1) if rate != first}

    def advance(self, task: LightningModule, done: int) -> None:
        """Right after step `done`: the schedulers that need no score."""
        for each in self.schedulers:
            if not each.reduce_on_plateau and self._is_due(each, done):
                task.lr_scheduler_step(each.scheduler, None)

    def rebuild(self, task: LightningModule, unused: list[dict[str, Any]], done: int) -> None:
        """From their `unused` states to step `done`, where the saved ones had other settings or another length."""
        for each, state in zip(self.schedulers, unused, strict=True):
            each.scheduler.load_state_dict(state)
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
        rates = ", ".join(f"{rate:.3g}" for rate in dict.fromkeys(self.full_rates))
        parts = [f"{type(each.scheduler).__name__} by {self._timing(each)}" for each in self.schedulers]
        source = " (from configure_optimizers, in place of the scheduler keys)" if self.returned else ""
        names = " and ".join(type(optimizer).__name__ for optimizer in self.optimizers)
        return f"{names} at {rates}, {' and '.join(parts) or self.settings.name}{source}"

    def _timing(self, each: LRSchedulerConfig) -> str:
        return each.interval

    def _is_due(self, each: LRSchedulerConfig, done: int) -> bool:
        if each.interval == "step":  # Lightning counts a step's frequency within its epoch.
            return ((done - 1) % self.per_epoch + 1) % each.frequency == 0
        return done % (self.per_epoch * each.frequency) == 0

    def _current_rates(self) -> list[float]:
        return [float(group["lr"] or 0) for group in self.groups]


class SteppedByHand(Schedule):
    """Under manual optimization, the module steps its optimizers, and the schedulers that it has returned."""

    def check(self) -> None:
        pass

    def rebuild(self, task: LightningModule, unused: list[dict[str, Any]], done: int) -> None:
        if not self.returned:
            super().rebuild(task, unused, done)
            return
        for each, state in zip(self.schedulers, unused, strict=True):
            steps = 0 if each.reduce_on_plateau else each.scheduler.last_epoch - state["last_epoch"]
            each.scheduler.load_state_dict(state)
            with warnings.catch_warnings(action="ignore"):
                for _ in range(steps):
                    each.scheduler.step()  # type: ignore[call-arg]

    def _is_due(self, each: LRSchedulerConfig, done: int) -> bool:
        return not self.returned and super()._is_due(each, done)

    def _timing(self, each: LRSchedulerConfig) -> str:
        return "hand" if self.returned else each.interval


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
    given = {name: value for name, value in section.items() if name not in OURS}
    if unknown := unknown_argument(kind, given):
        hint = did_you_mean(unknown, inspect.signature(kind).parameters)
        raise UserError(
            f"{section['_target_']} has no argument {unknown}.{hint} To drop it, add '~scheduler.{unknown}'."
        )
    return kind, given


def _from_settings(optimizer: Optimizer, settings: SchedulerSettings, total: int, per_epoch: int) -> LRSchedulerConfig:
    kind = targets.locate("scheduler", settings["_target_"])
    interval = settings.interval
    if interval == "auto":
        counts_steps = kind in BY_STEP or "num_training_steps" in inspect.signature(kind).parameters
        interval = "step" if counts_steps else "epoch"
    intervals = total if interval == "step" else math.ceil(total / per_epoch)
    scheduler = _build(optimizer, settings, math.ceil(intervals / settings.frequency))
    return _entry({"scheduler": scheduler, "interval": interval, "frequency": settings.frequency}, settings.monitor)


def _build(optimizer: Optimizer, section: Mapping[str, Any], length: int) -> Any:
    kind, given = _arguments(section)
    inner = given.pop("schedulers", None)  # of SequentialLR or ChainedScheduler, which need the optimizer too
    options = targets.build_arguments("scheduler", given)
    if inner:
        options["schedulers"] = [_build(optimizer, each, length) for each in inner]
    if kind in BY_STEP and optimizer.defaults["lr"]:
        # One number would replace every group's own rate. Here the groups keep their proportions.
        proportions = [group["lr"] / optimizer.defaults["lr"] for group in optimizer.param_groups]
        for name in ("max_lr", "base_lr"):
            if isinstance(options.get(name), int | float):
                options[name] = [options[name] * proportion for proportion in proportions]
    if "steps_per_epoch" not in options:
        options = {name: length for name in LENGTHS if name in inspect.signature(kind).parameters} | options
    try:
        return kind(optimizer=optimizer, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"the settings of {section['_target_']} are refused: {error}") from error


def _unpack(configured: Any) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Every form that Lightning takes from `configure_optimizers`."""
    optimizers, schedulers = _as_list(configured), []
    if len(optimizers) == 2 and isinstance(optimizers[0], list | tuple):
        schedulers = [_entry(each, None) for each in _as_list(optimizers[1])]
        optimizers = list(optimizers[0])
    for place, given in enumerate(optimizers):
        if not isinstance(given, Mapping):
            continue
        entry = dict(given)
        optimizers[place], monitor = entry.pop("optimizer", None), entry.pop("monitor", None)
        if (scheduler := entry.pop("lr_scheduler", None)) is not None:
            schedulers.append(_entry(scheduler, monitor))
        if entry:
            raise UserError(
                f"configure_optimizers returned the key {next(iter(entry))}, which Lightning would ignore. "
                "Return optimizer, lr_scheduler and monitor, with a scheduler's settings in a dict under lr_scheduler."
            )
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        found = ", ".join(type(each).__name__ for each in optimizers) or "nothing"
        raise UserError(f"configure_optimizers returned {found}. Return an optimizer, or ([optimizer], [scheduler]).")
    return optimizers, schedulers


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _entry(entry: Any, monitor: str | None) -> LRSchedulerConfig:
    """From a scheduler, or from Lightning's dict of one."""
    if not isinstance(entry, Mapping):
        entry = {"scheduler": entry}
    known = [field.name for field in dataclasses.fields(LRSchedulerConfig)]
    for name in entry.keys() - known:
        raise UserError(f"a scheduler's dict has the key {name}, which Lightning lacks.{did_you_mean(name, known)}")
    if "scheduler" not in entry or entry.get("interval", "epoch") not in ("step", "epoch"):
        raise UserError("a scheduler's dict needs the key scheduler, and its interval is step or epoch.")
    plateau = isinstance(entry["scheduler"], lr_scheduler.ReduceLROnPlateau)
    return LRSchedulerConfig(**{"reduce_on_plateau": plateau, "monitor": monitor, **entry})
