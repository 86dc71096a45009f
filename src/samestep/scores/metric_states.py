"""torchmetrics, made exact on any number of ranks: those of an evaluation, and those that a task holds and updates.

Each rank keeps the state of its own samples, and `compute` merges them. torchmetrics' own merge hangs or fails where a
rank has had no sample, so it is replaced.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.wrappers import Running

from samestep.collectives import gather, rank, ranks
from samestep.errors import UserError
from samestep.scores.metric_order import Inexact, Order, Position, State, is_from_torchmetrics
from samestep.torchmetrics_private import defaults, reductions, replace_merge, set_input_dtype, set_update_count


class Call(NamedTuple):
    """Of a metric, in a step whose value is wanted."""

    inputs: tuple[Any, ...]
    options: dict[str, Any]
    share: float | None
    position: Position


class HeldMetrics:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.by_path: dict[str, Any] = {}  # those that `root` holds
        self.measuring = False  # Outside a micro-batch, every rank makes the same update.
        self.position: Position = (0, 0, 0)  # of the latest micro-batch
        self.share: float | None = None  # in training, the micro-batch's part of its step
        self.calls: dict[int, list[Call]] | None = None  # by each metric's id
        self.inexact: set[str] = set()  # the metrics whose values depend on the layout, each with the reason
        self.largest_sum: float = 2**16  # floats in one state. Each takes 64 bytes, and time in every update.
        self.adopt()

    def __deepcopy__(self, _: object) -> "HeldMetrics":
        return self

    def adopt(self) -> None:
        """Take on the root's metrics that are new since the last call."""
        self.by_path = {path: each for path, each in self.root.named_modules() if isinstance(each, Metric)}
        self.make_exact(list(self.by_path.values()))

    def make_exact(self, metrics: list[Any]) -> None:
        """`metrics` includes those that any of them wraps."""
        in_windows = {id(part) for each in metrics if isinstance(each, Running) for part in each.modules()}
        for metric in metrics:
            if isinstance(metric.update, partial):
                continue
            metric.update = partial(self._update, metric, metric.update)
            if hasattr(metric, "fixed_order"):  # A copy of an exact metric has lost only its `update`.
                if metric.fixed_order:
                    _assign(metric, metric.fixed_order.completed(metric, metric.metric_state))
                continue
            metric.dist_sync_on_step = False
            metric.compute_with_cache = False  # A cache would skip a collective.
            metric.distributed_available_fn = _always
            replace_merge(metric, partial(_synchronise, metric))
            metric.register_forward_pre_hook(self._before_call, with_kwargs=True)
            metric.alike_on_all_ranks = False
            metric.widened = _widen(metric)
            metric.fixed_order = None
            if isinstance(metric, Running):
                self._note_inexact(metric, "keeps the latest updates of each rank")
            elif id(metric) not in in_windows:
                self._give_order(metric)

    def path_of(self, metric: Metric, name: str) -> str:
        if not any(each is metric for each in self.by_path.values()):
            self.adopt()
        for path, each in self.by_path.items():
            if each is metric:
                return path
        raise UserError(f"the metric logged as {name} is no attribute of the module. Make it one in __init__.")

    @contextlib.contextmanager
    def micro_batch(self, position: Position, share: float | None = None) -> Iterator[None]:
        """Meanwhile, an update is of this rank's own samples."""
        self.measuring, self.position, self.share = True, position, share
        yield
        self.measuring, self.share = False, None

    @contextlib.contextmanager
    def untouched(self, metrics: list[Any] | None = None) -> Iterator[None]:
        """Meanwhile the metrics work on copies of their states, and their calls are not noted."""
        if metrics is None:
            metrics = list(self.by_path.values())
        kept = [(metric, metric.metric_state, metric.update_count) for metric in metrics]
        calls, self.calls = self.calls, None
        for metric, state, _ in kept:
            _assign(metric, {name: _copy(value) for name, value in state.items()})
        yield
        self.calls = calls
        for metric, state, count in kept:
            _assign(metric, state)
            set_update_count(metric, count)

    def step_value(self, path: str) -> Any:
        """Of the latest step's samples alone, over all ranks. After `update` in place of a call, the running value."""
        metric = self.by_path[path]
        calls = (self.calls or {}).get(id(metric), [])
        if not any(gather(bool(calls))):
            return metric.compute()
        with self.untouched(metrics_in(metric)):
            metric.reset()
            for call in calls:
                with self.micro_batch(call.position, call.share):
                    metric.update(*call.inputs, **call.options)
            return metric.compute()

    def state_dict(self) -> dict[str, State]:
        return {
            path: {
                "state": _on(metric.metric_state, "cpu"),
                "count": metric.update_count,
                "alike": metric.alike_on_all_ranks,
            }
            for path, metric in self.by_path.items()
            if metric.update_count
        }

    def load_state_dicts(self, saved: list[dict[str, State]], only_alike: bool) -> None:
        """`saved` has those of the ranks that wrote the checkpoint, which are dealt out to today's."""
        self.adopt()
        for path, metric in self.by_path.items():
            Metric.reset(metric)  # A wrapper's own would reset what it wraps.
            metric.alike_on_all_ranks = path in saved[0] and saved[0][path]["alike"]
            if metric.alike_on_all_ranks:
                mine = [saved[0][path]]
            elif only_alike:
                mine = []
            else:
                mine = [each[path] for each in saved[rank() :: ranks()] if path in each]
            if not mine:
                continue
            set_update_count(metric, sum(each["count"] for each in mine))
            states = [_on(each["state"], metric.device) for each in mine]
            if metric.fixed_order:
                states = [metric.fixed_order.completed(metric, state) for state in states]
            elif len(mine) > 1 and _is_stacked_by_rank(metric):
                raise UserError(f"the metric {path} cannot be merged within an epoch. Resume on {len(saved)} ranks.")
            _assign(metric, _merged(metric, states))

    def _give_order(self, metric: Any) -> None:
        try:
            order = Order(metric, self.largest_sum)
        except Inexact as reason:
            self._note_inexact(metric, str(reason))
            return
        if order.sums or order.lists:
            order.add_states(metric)
            metric.fixed_order = order

    def _note_inexact(self, metric: Metric, reason: str) -> None:
        self.inexact.add(f"the metric {type(metric).__name__} {reason}")

    def _update(self, metric: Any, update: Callable[..., None], /, *inputs: Any, **options: Any) -> None:
        vars(metric)["alike_on_all_ranks"] = not self.measuring
        if metric.widened and isinstance(metric, BaseAggregator):
            set_input_dtype(metric, torch.float64)
        # A running mean of each batch's loss counts a step once, however many micro-batches that has.
        one_number = len(inputs) == 1 and not options and getattr(inputs[0], "ndim", 0) == 0
        if isinstance(metric, MeanMetric) and one_number and self.share is not None:
            options = {"weight": self.share}
        if not metric.fixed_order:
            update(*inputs, **options)
            return
        metric.fixed_order.update(metric, self.position, update, inputs, options)
        if metric.fixed_order.adds is False:
            self._note_inexact(metric, "does more than add to a state that it declares as a sum")

    def _before_call(self, metric: Any, inputs: Any, options: Any) -> None:
        if metric.fixed_order:
            metric.fixed_order.join_lists(metric)
        if self.calls is not None and self.measuring:
            inputs, options = apply_to_collection((inputs, options), torch.Tensor, torch.Tensor.detach)
            self.calls.setdefault(id(metric), []).append(Call(inputs, options, self.share, self.position))


def metrics_in(module: nn.Module) -> list[Metric]:
    return [each for each in module.modules() if isinstance(each, Metric)]


def _widen(metric: Any) -> list[str]:
    """Sums in float32 are kept in float64, and rounded at the end. Returns their names."""
    widened = []
    for name, default in defaults(metric).items():
        is_sum = reductions(metric)[name] is dim_zero_sum and torch.is_tensor(default)
        # A class of the user's may need its arrays' type.
        if is_sum and default.dtype == torch.float32 and (is_from_torchmetrics(metric) or not default.ndim):
            defaults(metric)[name] = default.double()
            setattr(metric, name, getattr(metric, name).double())
            widened.append(name)
    return widened


def _synchronise(metric: Any, *_: Any, **__: Any) -> None:
    """torchmetrics keeps the rank's own state meanwhile, and puts it back after `compute`."""
    state = metric.metric_state
    if ranks() > 1 and not metric.alike_on_all_ranks:
        everyone = gather(_on(state, "cpu") if metric.update_count else None)
        states = [each for each in everyone if each is not None]
        if states:
            state = _merged(metric, _on(states, metric.device))
    if metric.fixed_order:
        state = metric.fixed_order.settled(metric, state)
    _assign(metric, state | {name: state[name].float() for name in metric.widened})


def _merged(metric: Any, states: list[State]) -> State:
    """Of the ranks that have had samples, in an evaluation or in a checkpoint."""
    merged: State = {}
    for name, reduce in reductions(metric).items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif len(values) == 1:
            merged[name] = values[0]
        elif reduce is dim_zero_cat:
            merged[name] = torch.cat(values)
        elif reduce:
            merged[name] = reduce(torch.stack(values))
        elif metric.fixed_order:  # `compute` gets it stacked by update instead.
            merged[name] = values[0]
        else:
            merged[name] = torch.stack(values)
    return merged


def _is_stacked_by_rank(metric: Any) -> bool:
    unreduced = [name for name, reduce in reductions(metric).items() if reduce is None]
    return any(torch.is_tensor(defaults(metric)[name]) for name in unreduced)


def _assign(metric: Metric, state: State) -> None:
    vars(metric).update(state)


def _copy(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value.clone()


def _on(state: Any, device: torch.device | str) -> Any:
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True))


def _always() -> bool:
    return True
