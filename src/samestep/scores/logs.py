"""What `self.log` is given, reduced over all micro-batches and ranks.

Lightning's own logging sees one micro-batch of one rank. Here each rank keeps sums and weights, and the ranks add them
up only when a value is read. The defaults of `on_step` and `on_epoch`, and the names that follow, are Lightning's.
"""

import contextlib
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn
from torchmetrics import Metric

from samestep.collectives import gather, rank, ranks
from samestep.data.splits.sets import is_further, loader_of, of_loader, score_name, stage_of
from samestep.errors import UserError
from samestep.report.records import ABOUT_THE_RUN
from samestep.scores.exact import Term, Total, Totals, as_number
from samestep.scores.metric_order import Position
from samestep.scores.metric_states import HeldMetrics
from samestep.scores.names import first_loaders_losses, numbers

log = logging.getLogger(__name__)
RESERVED = ("epoch", *ABOUT_THE_RUN)  # in the run's files
REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}
FORK = re.compile(r"_(step|epoch)(?=$|/dataloader_idx_)")


class Entry(NamedTuple):
    """One call within a micro-batch, whose weight is known only once that has been measured."""

    value: Any
    batch_size: int | None
    reduction: str
    by_step: str | None  # the names that it gets
    by_epoch: str | None


class Period:
    """What has been logged in a training epoch, or in an evaluation."""

    def __init__(self, sets: Sequence[str] = ()) -> None:
        self.sets = list(sets)  # the splits of an evaluation
        self.split: str | None = None  # the one under way, unless it is the usual single one
        self.of_sets: dict[str, float] = {}  # each metric's value at the end of the set for which it was logged
        self.computed: set[str] = set()  # the paths of those metrics
        self.steps = 0
        self.totals = Totals()
        self.metrics: dict[str, str] = {}  # each name's metric, by its path in the task
        self.whole: dict[str, float] = {}  # from the epoch's hooks, which every rank runs alike
        self.values: dict[str, float] = {}  # the totals and metrics, once they are computed


class Logs:
    def __init__(self, task: nn.Module) -> None:
        self.held = HeldMetrics(task)
        self.epoch = self.period = Period()  # An evaluation has a period of its own.
        self.step: int | None = None  # the one under way
        self.by_step = Totals()
        self.step_metrics: dict[str, str] = {}
        self.entries: list[Entry] | None = None  # of the micro-batch under way
        self.terms: list[tuple[Totals, Term]] = []  # of the step under way, which may yet be skipped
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
        self.callback_metrics: dict[str, torch.Tensor] = {}  # the Trainer's, once there is one
        self.apart = contextlib.ExitStack()  # holds the metrics' states back while a further set is scored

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
        suffix = ""
        if self.period.split:
            name, suffix = self._in_set(name, add_dataloader_idx)
        if prog_bar:
            self.shown[name + suffix] = None
        if logger is False:
            self.unlogged |= {f"{name}{fork}{suffix}" for fork in ("", "_step", "_epoch")}
        training = self.period is self.epoch
        if self.entries is None and not (training and self.step is not None):
            self._log_whole(name + suffix, value)
            return
        by_step, by_epoch = self._names(name, suffix, on_step, on_epoch)
        if isinstance(value, Metric):
            for table, key in ((self.step_metrics, by_step), (self.period.metrics, by_epoch)):
                if key and self.held.by_path.get(table.get(key, "")) is not value:
                    table[key] = self.held.path_of(value, name)
            return
        _check_number(name, value)
        entry = Entry(value, batch_size, reduction, by_step, by_epoch)
        if self.entries is not None:
            self.entries.append(entry)
        elif reduction == "mean" or rank() == 0:  # A step's hook logs the same on every rank.
            self._add(entry, 1.0)

    def _in_set(self, name: str, add_dataloader_idx: bool) -> tuple[str, str]:
        """The name of what is logged for one of several sets, and the suffix that follows any _epoch."""
        split = str(self.period.split)
        if not is_further(split):
            return name, ""
        return score_name(split, name.removeprefix("train/").removeprefix("val/")), ""

    def _names(
        self, name: str, suffix: str, on_step: bool | None, on_epoch: bool | None
    ) -> tuple[str | None, str | None]:
        """Those that a value gets by step and by epoch. An evaluation has only the second."""
        training = self.period is self.epoch
        if on_step is None:
            on_step = training
        if on_epoch is None:
            on_epoch = not training
        if on_step and on_epoch:
            self.forked.add(name + suffix)
            return f"{name}_step" if training else None, f"{name}_epoch{suffix}"
        if not training:
            return None, name + suffix
        if on_epoch:
            self.by_epoch_only.add(name)
            return None, name
        return name if on_step else None, None

    @contextlib.contextmanager
    def micro_batch(self, real: bool, share: float | None, position: Position) -> Iterator[None]:
        """Whatever a filler logs or adds to a metric is dropped. `share` is its part of a training step."""
        self.entries = []
        with self.held.micro_batch(position, share), contextlib.nullcontext() if real else self.held.untouched():
            yield
        self.entries = None

    def weigh(self, weight: Any, loss: Any = None) -> None:
        """Keep what the micro-batch has logged. If its `loss` is among that, it has the loss's own weight."""
        for entry in self.entries or ():
            if entry.batch_size is None or entry.value is loss:
                self._add(entry, weight)
            else:
                self._add(entry, entry.batch_size)
        self.entries = []

    def open_step(self, step: int, wanted: bool) -> None:
        self.epoch.steps += 1
        self.step = step
        self.held.calls = {} if wanted and self.held.by_path else None

    def close_step(self, wanted: bool, skipped: bool | torch.Tensor) -> dict[str, float]:
        """On every rank at once. The latest values by step, if they are `wanted`. A skipped step has none."""
        dropped = as_number(skipped)
        for totals, term in self.terms:
            totals.add(term._replace(dropped=dropped))
        self.terms = []
        values: dict[str, float] = {}
        if wanted and (self.shared or (self.used and ranks() == 1)) and not skipped:
            values, metrics = _over_ranks(self.by_step, self.step_metrics)
            for name, path in metrics.items():
                with warnings.catch_warnings(action="ignore"):  # about a rank without samples
                    values[name] = _metric_number(name, self.held.step_value(path))
            self.latest |= self.publish(values)
        self.step, self.held.calls = None, None
        return values

    def enter_set(self, split: str) -> None:
        """On every rank at once, before each batch of an evaluation."""
        if split == self.period.split or self.period.sets == [stage_of(split)]:
            return
        self._leave_set()
        self.period.split = split
        if is_further(split):
            self._set_apart()

    def _set_apart(self) -> None:
        """What a further set adds to the task's own metrics counts for no other."""
        self.apart.enter_context(self.held.untouched())
        for path in self.period.computed:
            self.held.by_path[path].reset()

    def _leave_set(self) -> None:
        period = self.period
        if period.split:
            metrics = _union(gather(period.metrics))
            self._note_shared(period.computed.intersection(metrics.values()))
            period.of_sets |= self._computed(metrics)
            period.computed.update(metrics.values())
            period.metrics, period.split = {}, None
            self.apart.close()

    def _note_shared(self, paths: set[str]) -> None:
        """These metrics were logged for an earlier set too."""

    def _computed(self, metrics: dict[str, str]) -> dict[str, float]:
        with warnings.catch_warnings(action="ignore"):
            return {name: _metric_number(name, self.held.by_path[path].compute()) for name, path in metrics.items()}

    def summarise(self) -> None:
        """On every rank at once, before the hooks of the period's end, which may read the values or reset a metric."""
        period = self.period
        self._leave_set()
        period.values, period.metrics = _over_ranks(period.totals, period.metrics)
        period.values |= period.of_sets | self._computed(period.metrics)
        self.publish(period.values)

    def publish_scores(self, scores: Mapping[str, Any]) -> None:
        """A Task's scores reach callbacks and schedulers in float32."""
        self.callback_metrics.update({name: torch.tensor(float(value)) for name, value in numbers(scores).items()})

    def close_evaluation(self, split: str, scores: dict[str, Any]) -> dict[str, Any]:
        """`scores`, with what was logged. `measure` serves every split, so its train/<name> is here the split's."""
        logged = {}
        for name, value in self.close_period().items():
            if name.startswith("train/"):
                name = f"{split}/{name.removeprefix('train/')}"
            if name not in scores:
                logged[name] = value
        self.publish(self.latest | logged)
        return logged | scores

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
        for path in {*period.metrics.values(), *period.computed, *(self.step_metrics.values() if training else ())}:
            self.held.by_path[path].reset()
        published = self.publish(values)
        if not training:
            self.period = self.epoch
            return published
        self.epoch = self.period = Period()
        self.by_step = Totals()
        self.latest = self.latest | published
        return values

    def publish(self, values: Mapping[str, float]) -> dict[str, float]:
        """For callbacks and schedulers. A value by step and by epoch is also known by its plain name."""
        plain = {FORK.sub("", name): value for name, value in values.items()} if self.forked else {}
        values = {**{name: plain[name] for name in self.forked if name in plain}, **values}
        self.callback_metrics.update({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
        return values

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the training epoch."""
        return {
            "steps": self.epoch.steps,
            "totals": {name: total.stored() for name, (_, total) in self.epoch.totals.table().items()},
            "by_step": {name: (step, total.stored()) for name, (step, total) in self.by_step.table().items()},
            "metrics": dict(self.epoch.metrics),
            "step_metrics": dict(self.step_metrics),
            "whole": dict(self.epoch.whole),
            "forked": sorted(self.forked),
            "latest": dict(self.latest),
            "held": self.held.state_dict(),
        }

    def load_state_dicts(self, saved: list[dict[str, Any]], training: bool) -> None:
        """`saved` has those of the ranks that wrote the checkpoint, which are dealt out to today's."""
        self.held.load_state_dicts([each["held"] for each in saved], only_alike=not training)
        if not training:
            return
        mine = saved[rank() :: ranks()]
        self.epoch.totals = Totals.merged(
            {name: (0, Total.read(total)) for name, total in each["totals"].items()} for each in mine
        )
        self.by_step = Totals.merged(
            {name: (step, Total.read(total)) for name, (step, total) in each["by_step"].items()} for each in mine
        )
        self.epoch.metrics = self._still_held([each["metrics"] for each in saved])
        self.step_metrics = self._still_held([each["step_metrics"] for each in saved])
        self.epoch.steps = saved[0]["steps"]
        self.epoch.whole = dict(saved[0]["whole"])
        self.forked = set(saved[0]["forked"])
        self.latest = self.publish(saved[0]["latest"])

    def _still_held(self, tables: list[dict[str, str]]) -> dict[str, str]:
        return {name: path for name, path in _union(tables).items() if path in self.held.by_path}

    def _log_whole(self, name: str, value: Any) -> None:
        if isinstance(value, Metric):
            self.period.metrics[name] = self.held.path_of(value, name)
            value = _metric_number(name, value.compute())
        _check_number(name, value)
        self.period.whole[name] = float(as_number(value))
        self.publish({name: self.period.whole[name]})

    def _add(self, entry: Entry, weight: Any) -> None:
        value, weight = as_number(entry.value), as_number(weight)
        if entry.by_epoch:
            self._keep(self.period.totals, Term(entry.by_epoch, value, weight, entry.reduction, step=0))
        if entry.by_step:
            self._keep(self.by_step, Term(entry.by_step, value, weight, entry.reduction, step=self.step or 0))

    def _keep(self, totals: Totals, term: Term) -> None:
        if self.step is None:
            totals.add(term)
        else:
            self.terms.append((totals, term))


class ModuleLogs(Logs):
    """Of an ordinary LightningModule, whose own names hold. Its loss is the one that it logs, or else returns."""

    def __init__(self, task: nn.Module) -> None:
        super().__init__(task)
        self.shared = True
        self.chosen_loss: str | None = None  # the name that has stood for val/loss in this run so far
        self.told_of_loss = self.told_of_loaders = False
        self.told_of_metrics: set[str] = set()
        self.loss_listener: Callable[[Any, Any], None] | None = None  # gets each micro-batch's weight and loss

    def weigh(self, weight: Any, loss: Any = None) -> None:
        super().weigh(weight, loss)
        if self.loss_listener:
            self.loss_listener(weight, loss)

    def _in_set(self, name: str, add_dataloader_idx: bool) -> tuple[str, str]:
        return name, of_loader("", loader_of(str(self.period.split)) or 0) if add_dataloader_idx else ""

    def _set_apart(self) -> None:
        """As in Lightning, a module's metrics count on from one loader to the next."""

    def _note_shared(self, paths: set[str]) -> None:
        for path in sorted(paths - self.told_of_metrics):
            self.told_of_metrics.add(path)
            log.warning(
                f"warning: the metric {path.removeprefix('model.module.')} is logged for several loaders, and as in "
                "Lightning it counts on from one to the next. Give each loader its own, in an nn.ModuleList."
            )

    def keep_loss_of(self, scores: Mapping[str, float]) -> None:
        """`scores` are a checkpoint's. The logged loss that was val/loss there, and chose best.ckpt, stays so."""
        named = [name for name in scores if "loss" in name.lower() and name != "val/loss"]
        equal = [name for name in named if scores[name] == scores.get("val/loss")]
        self.chosen_loss = min(equal, key=len, default=None)

    def publish_scores(self, scores: Mapping[str, Any]) -> None:
        """A module's loss is known only once its hooks have run, and is published like what it logs."""

    def close_evaluation(self, split: str, scores: dict[str, Any]) -> dict[str, Any]:
        sets = self.period.sets
        logged = self.close_period()
        self._find_losses(logged, len(sets))
        if split == "val" and len(sets) > 1 and len(self.losses) == 1 and not self.told_of_loaders:
            log.info(f"note     val/loss is {self.losses[0]}. checkpoint.monitor can name any other score")
            self.told_of_loaders = True
        loss = f"{split}/loss"
        scores = dict(scores)
        for returned in (score_name(each, "loss") for each in sets[1:]):
            if self.losses or math.isnan(scores[returned]):
                del scores[returned]
        if len(self.losses) == 1:
            scores[loss] = logged[self.losses[0]]
        elif math.isnan(scores[loss]):
            del scores[loss]
            self.callback_metrics.pop(loss, None)
        scores |= logged
        self.publish(scores)
        return scores

    def _find_losses(self, logged: Mapping[str, float], loaders: int) -> None:
        self.losses = first_loaders_losses(logged, loaders)
        chosen = self.chosen_loss
        if chosen and chosen in logged and self.losses not in ([chosen], ["val/loss"]):
            if not self.told_of_loss:
                log.warning(f"warning: as before in this run, val/loss is {chosen}, one of several losses.")
            self.told_of_loss = True
            self.losses = [chosen]


def _over_ranks(totals: Totals, metrics: dict[str, str]) -> tuple[dict[str, float], dict[str, str]]:
    """The values of all ranks' totals, and the metrics that any rank has logged."""
    tables, all_metrics = zip(*gather((totals.table(), metrics)), strict=True)
    values = {name: total.result() for name, (_, total) in Totals.merged(tables).table().items()}
    return values, _union(all_metrics)


def _check_number(name: str, value: Any) -> None:
    if torch.is_tensor(value):
        if value.numel() == 1:
            return
        found = f"a tensor of shape {list(value.shape)}"
    elif isinstance(value, Real):
        return
    else:
        found = f"a {type(value).__name__}"
    raise UserError(f"{name} is logged as {found}. Log one number or a Metric, or several with self.log_dict.")


def _metric_number(name: str, value: Any) -> float:
    if not torch.is_tensor(value) or value.numel() != 1:
        raise UserError(
            f"the metric logged as {name} computes more than one number. Log its parts in the epoch's last hook. "
            "If it is a class of your own, give each add_state a dist_reduce_fx."
        )
    return float(value)


def _union(tables: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for table in tables for name, value in table.items()}
