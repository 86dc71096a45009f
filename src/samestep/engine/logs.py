"""What `self.log` is given, reduced over all micro-batches and ranks.

Lightning's own logging sees one micro-batch of one rank. Here each rank keeps sums and weights, and the ranks add them
up only when a value is read. The defaults of `on_step` and `on_epoch`, and the names that follow, are Lightning's.
"""

import contextlib
import logging
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torchmetrics import Metric

from samestep.engine.collectives import gather, rank, ranks
from samestep.engine.metric_order import Position
from samestep.engine.metric_states import HeldMetrics
from samestep.engine.score_names import losses
from samestep.errors import UserError

log = logging.getLogger(__name__)
RESERVED = (  # in the run's files
    *("step", "epoch", "format", "status", "world_size", "changes", "error", "reason", "digest"),
    *("best", "from_test", "warnings"),
)
REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Total(NamedTuple):
    """Floats, or on a GPU tensors, so that the host need not wait. In the fixed order fractions, which add exactly."""

    value: Any  # for a mean, times its weight
    weight: Any
    reduction: str

    def plus(self, other: "Total | None") -> "Total":
        if other is None:
            return self
        combine = {"max": max, "min": min}.get(self.reduction)
        value = combine(other.value, self.value) if combine else other.value + self.value
        return Total(value, other.weight + self.weight, self.reduction)

    def result(self) -> float:
        if self.reduction != "mean":
            return float(self.value)
        return float(self.value / self.weight) if self.weight else math.nan


class Entry(NamedTuple):
    """One call within a micro-batch, whose weight is known only once that has been measured."""

    value: Any
    batch_size: int | None
    reduction: str
    by_step: str | None  # the names that it gets
    by_epoch: str | None


class Period:
    """What has been logged in a training epoch, or in an evaluation."""

    def __init__(self) -> None:
        self.steps = 0
        self.totals: dict[str, Total] = {}
        self.metrics: dict[str, str] = {}  # each name's metric, by its path in the task
        self.whole: dict[str, float] = {}  # from the epoch's hooks, which every rank runs alike
        self.values: dict[str, float] = {}  # the totals and metrics, once they are computed


class Logs:
    def __init__(self, task: nn.Module, exact: bool = False) -> None:
        """`exact` is for the fixed order."""
        self.held, self.exact = HeldMetrics(task, exact), exact
        self.epoch = self.period = Period()  # An evaluation has a period of its own.
        self.step: int | None = None  # the one under way
        self.by_step: dict[str, tuple[int, Total]] = {}  # the latest of each name, with its step
        self.step_metrics: dict[str, str] = {}
        self.entries: list[Entry] | None = None  # of the micro-batch under way
        self.used = False  # on this rank
        self.shared = False  # on any rank, as far as all of them know
        self.latest: dict[str, float] = {}  # of training
        self.forked: set[str] = set()  # logged by step and by epoch, as <name>_step and <name>_epoch
        self.by_epoch_only: set[str] = set()  # in training
        self.every_step = False  # something reads the values after each step
        self.shown: dict[str, None] = {}  # prog_bar=True
        self.unlogged: set[str] = set()  # logger=False
        self.differing: set[str] = set()
        self.losses: list[str] = []  # the names in the latest evaluation that could stand for its loss
        self.chosen_loss: str | None = None  # the one that has stood for it in this run so far
        self.told_of_loss = False
        self.callback_metrics: dict[str, torch.Tensor] = {}  # the Trainer's, once there is one

    def __deepcopy__(self, _: object) -> "Logs":
        """A copy of a module, such as a teacher, must not copy the run."""
        return self

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`LightningModule.log`. Values are reduced over the ranks whatever its arguments say of that."""
        name = f"logged/{name}" if name in RESERVED else name
        reduction = REDUCTIONS.get(getattr(reduce_fx, "__name__", reduce_fx))
        if not reduction:
            raise UserError(f"{name} is logged with reduce_fx={reduce_fx}. Use mean, sum, max or min, or a Metric.")
        self.used = True
        if prog_bar:
            self.shown[name] = None
        if logger is False:
            self.unlogged |= {name, f"{name}_step", f"{name}_epoch"}
        training = self.period is self.epoch
        if self.entries is None and not (training and self.step is not None):
            self._log_whole(name, value)
            return
        on_step, on_epoch = training if on_step is None else on_step, not training if on_epoch is None else on_epoch
        by_step, by_epoch = name if on_step and training else None, name if on_epoch or not training else None
        if on_step and on_epoch:
            self.forked.add(name)
            by_step, by_epoch = by_step and f"{name}_step", f"{name}_epoch"
        elif training and on_epoch:
            self.by_epoch_only.add(name)
        if isinstance(value, Metric):
            for table, key in ((self.step_metrics, by_step), (self.period.metrics, by_epoch)):
                if key and self.held.by_path.get(table.get(key, "")) is not value:
                    table[key] = self.held.path_of(value, name)
        elif self.entries is not None:
            self.entries.append(Entry(value, batch_size, reduction, by_step, by_epoch))
            _check_number(name, value)
        elif reduction == "mean" or rank() == 0:  # A step's hook logs the same on every rank.
            _check_number(name, value)
            self._add(Entry(value, None, reduction, by_step, by_epoch), 1.0)

    @contextlib.contextmanager
    def micro_batch(self, real: bool, share: float | None, position: Position) -> Iterator[None]:
        """Whatever a filler logs or adds to a metric is dropped. `share` is its part of a training step."""
        held, calls = self.held, self.held.calls
        self.entries, held.measuring, held.share, held.position = [], True, share, position
        if real:
            yield
        else:
            held.calls = None
            with held.untouched():
                yield
        self.entries, held.measuring, held.share, held.calls = None, False, None, calls

    def weigh(self, weight: Any, loss: Any = None) -> None:
        """Keep what the micro-batch has logged. If its `loss` is among that, it has the loss's own weight."""
        for entry in self.entries or ():
            self._add(entry, weight if entry.batch_size is None or entry.value is loss else entry.batch_size)
        self.entries = []

    def open_step(self, step: int, wanted: bool) -> None:
        self.epoch.steps += 1
        self.step, self.held.calls = step, {} if wanted and self.held.by_path else None

    def close_step(self, wanted: bool) -> dict[str, float]:
        """On every rank at once. The latest values by step, if they are `wanted`."""
        values: dict[str, float] = {}
        if wanted and (self.shared or (self.used and ranks() == 1)):
            mine = {name: (step, _plain(total)) for name, (step, total) in self.by_step.items()}
            everyone = gather((mine, self.step_metrics))
            for name, (_, total) in _newest([entries for entries, _ in everyone]).items():
                values[name] = total.result()
            for name, path in _union([metrics for _, metrics in everyone]).items():
                with warnings.catch_warnings(action="ignore"):  # about a rank without samples
                    values[name] = _metric_number(name, self.held.step_value(path))
            self.latest |= self.publish(values)
        self.step, self.held.calls = None, None
        return values

    def open_evaluation(self) -> None:
        self.period = Period()

    def summarise(self) -> None:
        """On every rank at once, before the hooks of the period's end, which may read the values or reset a metric."""
        period = self.period
        everyone = gather(({name: _plain(total) for name, total in period.totals.items()}, period.metrics))
        period.values = {name: total.result() for name, total in _added([totals for totals, _ in everyone]).items()}
        period.metrics = _union([metrics for _, metrics in everyone])
        for name, path in period.metrics.items():
            with warnings.catch_warnings(action="ignore"):
                period.values[name] = _metric_number(name, self.held.by_path[path].compute())
        self.publish(period.values)

    def close_period(self) -> dict[str, float]:
        """On every rank at once, after those hooks. As in Lightning, the metrics that were logged start anew."""
        period, training = self.period, self.period is self.epoch
        values, everyone = dict(period.values), gather(period.whole)
        for name in _union(everyone):
            found = [whole[name] for whole in everyone if name in whole]
            alike = all(math.isclose(value, found[0], rel_tol=1e-6) or math.isnan(value) for value in found)
            values[name] = found[0] if alike else sum(found) / len(found)
            if not alike and name not in self.differing:
                self.differing.add(name)
                log.warning(
                    f"warning: {name} differs between the ranks, so their mean is recorded, which is not exact. "
                    "Compute it from a torchmetrics Metric, or from a list that each step appends to."
                )
        for path in {*period.metrics.values(), *(self.step_metrics.values() if training else ())}:
            self.held.by_path[path].reset()
        published = self.publish(values)
        if training:
            self.epoch, self.latest, self.by_step = Period(), self.latest | published, {}
        self.period = self.epoch
        return values if training else published

    def keep_loss_of(self, scores: Mapping[str, float]) -> None:
        """`scores` are a checkpoint's. The logged loss that was val/loss there, and chose best.ckpt, stays so."""
        named = [name for name in scores if "loss" in name.lower() and name != "val/loss"]
        self.chosen_loss = min(
            (name for name in named if scores[name] == scores.get("val/loss")), key=len, default=None
        )

    def loss_among(self, logged: Mapping[str, float]) -> str | None:
        """The name of an evaluation's loss. None if it has logged none, or several of which any could be meant."""
        self.losses = losses(logged)
        chosen = self.chosen_loss
        if chosen and chosen in logged and self.losses not in ([chosen], ["val/loss"]):
            if not self.told_of_loss:
                log.warning(f"warning: as before in this run, val/loss is {chosen}, one of several losses.")
            self.losses, self.told_of_loss = [chosen], True
        return self.losses[0] if len(self.losses) == 1 else None

    def publish(self, values: Mapping[str, float]) -> dict[str, float]:
        """For callbacks and schedulers. A value by step and by epoch is also known by its plain name."""
        plain = {name.rpartition("_")[0]: value for name, value in values.items()}
        values = {**{name: plain[name] for name in self.forked if name in plain}, **values}
        self.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
        return values

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the training epoch."""
        return {
            "steps": self.epoch.steps,
            "totals": {name: _stored(total) for name, total in self.epoch.totals.items()},
            "by_step": {name: (step, _stored(total)) for name, (step, total) in self.by_step.items()},
            "metrics": dict(self.epoch.metrics),
            "step_metrics": dict(self.step_metrics),
            "whole": dict(self.epoch.whole),
            "forked": sorted(self.forked),
            "latest": dict(self.latest),
            "held": self.held.state_dict(),
        }

    def load_state_dicts(self, saved: list[dict[str, Any]], training: bool) -> None:
        """`saved` has those of the ranks that wrote the checkpoint, which are dealt out to today's."""
        self.held.load_state_dicts([each["held"] for each in saved], rank(), ranks(), only_alike=not training)
        if not training:
            return
        mine, known = saved[rank() :: ranks()], self.held.by_path
        read = partial(_read, kind=Fraction if self.exact else float)
        self.epoch.totals = _added([{name: read(total) for name, total in each["totals"].items()} for each in mine])
        self.by_step = _newest(
            [{name: (step, read(total)) for name, (step, total) in each["by_step"].items()} for each in mine]
        )
        self.epoch.metrics, self.step_metrics = (
            {name: path for name, path in _union([each[key] for each in saved]).items() if path in known}
            for key in ("metrics", "step_metrics")
        )
        self.epoch.steps, self.epoch.whole = saved[0]["steps"], dict(saved[0]["whole"])
        self.forked = set(saved[0]["forked"])
        self.latest = self.publish(saved[0]["latest"])

    def _log_whole(self, name: str, value: Any) -> None:
        if isinstance(value, Metric):
            self.period.metrics[name] = self.held.path_of(value, name)
            value = _metric_number(name, value.compute())
        _check_number(name, value)
        self.period.whole[name] = float(_number(value))
        self.publish({name: self.period.whole[name]})

    def _add(self, entry: Entry, weight: Any) -> None:
        value, weight = _number(entry.value), _number(weight)
        if self.exact:
            value, weight = _fraction(value), _fraction(weight)
        if entry.reduction == "mean":  # A mean over nothing is NaN, and counts for nothing.
            weighted = value * weight
            value = weighted.where(weight != 0, 0) if torch.is_tensor(weight) else weighted if weight else weight
        total = Total(value, weight, entry.reduction)
        if entry.by_epoch:
            self.period.totals[entry.by_epoch] = total.plus(self.period.totals.get(entry.by_epoch))
        if entry.by_step:
            step, earlier = self.by_step.get(entry.by_step, (None, None))
            self.by_step[entry.by_step] = self.step or 0, total.plus(earlier if step == self.step else None)


def _check_number(name: str, value: Any) -> None:
    if not (value.numel() == 1 if torch.is_tensor(value) else isinstance(value, numbers.Real)):
        found = f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
        raise UserError(f"{name} is logged as {found}. Log one number or a Metric, or several with self.log_dict.")


def _number(value: Any) -> Any:
    if not torch.is_tensor(value):
        return float(value)
    return float(value.item()) if value.is_cpu else value.detach().double().reshape(())


def _metric_number(name: str, value: Any) -> float:
    if not torch.is_tensor(value) or value.numel() != 1:
        raise UserError(
            f"the metric logged as {name} computes more than one number. Log its parts in the epoch's last hook. "
            "If it is a class of your own, give each add_state a dist_reduce_fx."
        )
    return float(value)


def _plain(total: Total) -> Total:
    value, weight = (number if isinstance(number, Fraction) else float(number) for number in total[:2])
    return Total(value, weight, total.reduction)


def _fraction(number: Any) -> Fraction | float:
    number = float(number)
    return Fraction(number) if math.isfinite(number) else number


def _stored(total: Total) -> tuple[Any, ...]:
    """A checkpoint holds a fraction as text."""
    return tuple(str(part) if isinstance(part, Fraction) else part for part in _plain(total))


def _read(stored: tuple[Any, ...], kind: type) -> Total:
    value, weight = (kind(Fraction(number)) if isinstance(number, str) else number for number in stored[:2])
    return Total(value, weight, stored[2])


def _union(tables: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for table in tables for name, value in table.items()}


def _added(tables: list[dict[str, Any]]) -> dict[str, Total]:
    totals: dict[str, Total] = {}
    for table in tables:
        for name, total in table.items():
            totals[name] = total.plus(totals.get(name))
    return totals


def _newest(tables: list[dict[str, Any]]) -> dict[str, tuple[int, Total]]:
    """For each name, the sum over those that have its latest step."""
    steps = {name: max(table[name][0] for table in tables if name in table) for name in _union(tables)}
    totals = _added([{name: total for name, (step, total) in table.items() if step == steps[name]} for table in tables])
    return {name: (step, totals[name]) for name, step in steps.items()}
