"""torchmetrics that a task holds as submodules and updates itself, made exact on any number of ranks.

Each rank keeps the state of its own samples, and `compute` merges them. torchmetrics' own merge hangs or fails where a
rank has had no sample, so it is replaced. Every use of torchmetrics' private parts is in this file and in
`metric_order.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.wrappers import Running

from samestep.engine.collectives import gather
from samestep.engine.metric_order import Order, Position, State, is_stacked_by_update, warn_of_layout
from samestep.errors import UserError

Call = tuple[Any, Any, float | None, Position]  # its arguments and keywords, and the micro-batch's share and position


class HeldMetrics:
    def __init__(self, root: nn.Module, fixed_order: bool = False) -> None:
        self.root, self.fixed_order = root, fixed_order
        self.position: Position = (0, 0, 0)  # of the latest micro-batch
        self.by_path: dict[str, Any] = {}
        self.measuring = False  # Outside a micro-batch, every rank makes the same update.
        self.share: float | None = None  # in training, the micro-batch's part of its step
        self.calls: dict[int, list[Call]] | None = None  # of a step whose value is wanted
        self.adopt()

    def __deepcopy__(self, _: object) -> "HeldMetrics":
        return self

    def adopt(self) -> None:
        """Take on those that are new since the last call."""
        self.by_path = {path: each for path, each in self.root.named_modules() if isinstance(each, Metric)}
        for metric in self.by_path.values():
            if not isinstance(metric.update, partial):
                metric.sync_on_compute = metric._to_sync = True
                metric.dist_sync_on_step = metric.compute_with_cache = False  # A cache would skip a collective.
                metric.distributed_available_fn = _always
                metric._sync_dist = partial(_synchronise, metric)
                metric.update = partial(self._update, metric, metric.update)
                metric.register_forward_pre_hook(self._note_call, with_kwargs=True)
                _widen(metric)
                metric.fixed_order = self._order_of(metric) if self.fixed_order else None

    def path_of(self, metric: Metric, name: str) -> str:
        for again in (False, True):
            if again:
                self.adopt()
            for path, each in self.by_path.items():
                if each is metric:
                    return path
        raise UserError(f"the metric logged as {name} is no attribute of the module. Make it one in __init__.")

    @contextlib.contextmanager
    def untouched(self, metrics: list[Any] | None = None) -> Iterator[None]:
        """Meanwhile the metrics work on copies of their states."""
        metrics = list(self.by_path.values()) if metrics is None else metrics
        kept = [(metric, metric.metric_state, metric._update_count) for metric in metrics]
        for metric, state, _ in kept:
            _assign(metric, {name: _copy(value) for name, value in state.items()})
        yield
        for metric, state, count in kept:
            _assign(metric, state)
            metric._update_count = count

    def step_value(self, path: str) -> Any:
        """Of the latest step's samples alone, over all ranks. After `update` in place of a call, the running value."""
        metric = self.by_path[path]
        calls = (self.calls or {}).get(id(metric), [])
        if not any(gather(bool(calls))):
            return metric.compute()
        with self.untouched([each for each in metric.modules() if isinstance(each, Metric)]):
            metric.reset()
            self.measuring = True
            for arguments, options, self.share, self.position in calls:
                metric.update(*arguments, **options)
            self.measuring, self.share = False, None
            return metric.compute()

    def state_dict(self) -> dict[str, State]:
        return {
            path: {"state": _on(metric.metric_state, "cpu"), "count": metric._update_count, "alike": _is_alike(metric)}
            for path, metric in self.by_path.items()
            if metric._update_count
        }

    def load_state_dicts(self, saved: list[dict[str, State]], rank: int, ranks: int, only_alike: bool) -> None:
        """`saved` has those of the ranks that wrote the checkpoint, which are dealt out to today's."""
        self.adopt()
        for path, metric in self.by_path.items():
            first = saved[0].get(path)
            metric.alike_on_all_ranks = alike = bool(first and first["alike"])
            mine = [first] if first and alike else [each[path] for each in saved[rank::ranks] if path in each]
            Metric.reset(metric)  # A wrapper's own would reset what it wraps.
            if only_alike and not alike:
                continue
            states, order = [_on(each["state"], metric.device) for each in mine], metric.fixed_order
            stacked = any(
                reduce is None and torch.is_tensor(metric._defaults[name])
                for name, reduce in metric._reductions.items()
            )
            if stacked and not order and any(map(is_stacked_by_update, states)):
                raise UserError(
                    f"the metric {path} cannot change its order within an epoch. Keep trainer.deterministic."
                )
            if stacked and not order and len(mine) > 1:
                raise UserError(f"the metric {path} cannot be merged within an epoch. Resume on {len(saved)} ranks.")
            if mine:
                metric._update_count = sum(each["count"] for each in mine)
                _assign(metric, _merged(metric, [order.completed(metric, s) for s in states] if order else states))

    def _order_of(self, metric: Metric) -> Order | None:
        for window in self.by_path.values():
            if isinstance(window, Running) and any(metric is part for part in window.modules()):
                if metric is window:
                    warn_of_layout(metric, "keeps the latest updates of each rank")
                return None
        return Order.impose(metric)

    def _update(self, metric: Any, update: Callable[..., None], *arguments: Any, **options: Any) -> None:
        metric.alike_on_all_ranks = not self.measuring
        if metric.widened and isinstance(metric, BaseAggregator):
            metric._dtype = torch.float64  # It rounds its inputs to this.
        # A running mean of each batch's loss counts a step once, however many micro-batches that has.
        one_number = len(arguments) == 1 and not options and getattr(arguments[0], "ndim", 0) == 0
        if isinstance(metric, MeanMetric) and one_number and self.share is not None:
            options = {"weight": self.share}
        if metric.fixed_order:
            metric.fixed_order.update(metric, self.position, partial(update, *arguments, **options))
        else:
            update(*arguments, **options)

    def _note_call(self, metric: Metric, arguments: Any, options: Any) -> None:
        if self.calls is not None and self.measuring:
            inputs = apply_to_collection((arguments, options), torch.Tensor, torch.Tensor.detach)
            self.calls.setdefault(id(metric), []).append((inputs[0], inputs[1], self.share, self.position))


def _widen(metric: Any) -> None:
    """Sums in float32 would depend on how the samples are split. They are kept in float64, and rounded at the end."""
    theirs = type(metric).__module__.startswith("torchmetrics.")  # Another class may need its arrays' type.
    metric.widened = [
        name
        for name, default in metric._defaults.items()
        if metric._reductions[name] is dim_zero_sum and default.dtype == torch.float32 and (theirs or not default.ndim)
    ]
    for name in metric.widened:
        metric._defaults[name] = metric._defaults[name].double()
        setattr(metric, name, getattr(metric, name).double())


def _synchronise(metric: Any, *_: Any, **__: Any) -> None:
    """torchmetrics keeps the rank's own state meanwhile, and puts it back after `compute`."""
    state = metric.metric_state
    if torch.distributed.is_initialized() and not _is_alike(metric):
        states = [each for each in gather(_on(state, "cpu") if metric._update_count else None) if each is not None]
        state = _merged(metric, _on(states, metric.device)) if states else state
    if metric.fixed_order:
        state = metric.fixed_order.settled(metric, state)
    _assign(metric, state | {name: state[name].float() for name in metric.widened})


def _merged(metric: Any, states: list[State]) -> State:
    merged: State = {}
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif metric.fixed_order and name in metric.fixed_order.stacked and not reduce:
            merged[name] = values[0]  # `compute` gets the parts instead.
        elif len(values) == 1 or reduce is dim_zero_cat:
            merged[name] = values[0] if len(values) == 1 else torch.cat(values)
        else:
            merged[name] = reduce(torch.stack(values)) if reduce else torch.stack(values)
    return merged


def _is_alike(metric: Metric) -> bool:
    return getattr(metric, "alike_on_all_ranks", False)


def _assign(metric: Metric, state: State) -> None:
    for name, value in state.items():
        setattr(metric, name, value)


def _copy(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value.clone()


def _on(state: Any, device: torch.device | str) -> Any:
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True))


def _always() -> bool:
    return True
