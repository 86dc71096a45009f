"""What makes a torchmetrics Metric independent of which rank made which update.

What each update contributes is kept in further states of the metric, which torchmetrics resets, copies and shares like
any other.

- A sum of floats is also kept in fixed point.
- What is concatenated is noted with the micro-batch that it came from, and sorted before `compute`.
- A state that `compute` takes stacked by rank, as Pearson's does, is stacked by update instead.

Integer sums, maxima and minima are exact as they are.
"""

import copy
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torchmetrics import ConcordanceCorrCoef, PearsonCorrCoef
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from samestep.metrics.base import append_joined
from samestep.scores.exact import from_digits, to_digits
from samestep.torchmetrics_private import defaults, latest_value, reductions

State = dict[str, Any]
Position = tuple[int, int, int]  # the steps that are done, 1 in training, and the micro-batch's number

# The names of the further states, which checkpoints store.
DIGITS = "fixed_order_digits_"  # a sum in fixed point
CHECK = "fixed_order_check_"  # the same in floats. It differs from the state if anything but `update` has changed that.
PARTS = "fixed_order_parts_"  # a stacked state after each update, flattened and joined
UPDATES = "fixed_order_updates"  # for each update, its position and how much it added to each concatenated state

# These merge a stack of any length. The only other class that takes one, the normalized RMSE, fails on three parts.
CORRELATIONS = (PearsonCorrCoef, ConcordanceCorrCoef)


class Inexact(Exception):
    """Why a metric's value depends on the layout."""


class Order:
    """The names of a metric's states that need each treatment."""

    def __init__(self, metric: Any, largest_sum: float) -> None:
        self.sums: list[str] = []
        self.joined: list[str] = []
        self.stacked: list[str] = []
        self.adds: bool | None = None  # whether `update` only adds to the sums, once that is known
        if type(metric).__module__.startswith(("torchmetrics.", "samestep.")):
            self.adds = True
        if not getattr(metric, "is_order_free", False):
            for name in reductions(metric):
                self._sort(metric, name, largest_sum)

    def _sort(self, metric: Any, name: str, largest_sum: float) -> None:
        default, reduce = defaults(metric)[name], reductions(metric)[name]
        if isinstance(default, list) or reduce is dim_zero_cat:
            self.joined.append(name)
        elif reduce is dim_zero_sum:
            # In a class of the user's, `total = total + value` may turn a count into a float.
            may_become_float = not (is_from_torchmetrics(metric) or default.ndim or default.is_complex())
            if default.is_floating_point() or may_become_float:
                if not 0 < default.numel() <= largest_sum:
                    raise Inexact(f"sums {default.numel():,} floats in its state {name}")
                self.sums.append(name)
        elif reduce is dim_zero_mean or (reduce is None and type(metric) not in CORRELATIONS):
            raise Inexact(f"does not reduce its state {name} by sum, cat, max or min")
        elif reduce not in (dim_zero_max, dim_zero_min):
            self.stacked.append(name)

    @property
    def lists(self) -> list[str]:
        """The further states that grow with each update."""
        if not (self.joined or self.stacked):
            return []
        return [*(PARTS + name for name in self.stacked), UPDATES]

    def add_states(self, metric: Any) -> None:
        state = metric.metric_state
        for name in self.sums:
            default = defaults(metric)[name]
            metric.add_state(DIGITS + name, to_digits(torch.zeros_like(default)), "sum")
            metric.add_state(CHECK + name, default.clone(), "sum")
        for name in self.lists:
            metric.add_state(name, [], "cat")
        vars(metric).update(self.completed(metric, state))

    def completed(self, metric: Any, state: State) -> State:
        """What a state holds without the further ones counts as one update, before all others."""
        further: State = {}
        for name in self.sums:
            further[DIGITS + name] = to_digits(state[name] - defaults(metric)[name].to(state[name].device))
            further[CHECK + name] = state[name].clone()
        further |= {name: [] for name in self.lists}
        state = further | state
        if self.lists and metric.update_count and not state[UPDATES]:
            state[UPDATES] = [torch.tensor([-1, 0, 0, *(_length(state[name]) for name in self.joined)])]
            state |= {PARTS + name: [state[name].flatten()] for name in self.stacked}
        return state

    def update(self, metric: Any, position: Position, update: Callable[..., None], inputs: Any, options: Any) -> None:
        """Sums and stacked states start anew, as on a rank of their own, so that the update's part shows."""
        if self.adds is None and self.sums and metric.update_count:
            self.adds = self._only_adds(metric, inputs, options)
        if self.adds is False:
            update(*inputs, **options)
            return

        state = vars(metric)
        before = {name: state[name] for name in (*self.sums, *self.stacked)}
        lengths = {name: _length(state[name]) for name in self.joined}
        for name in self.sums:
            state[name] = torch.zeros_like(before[name])
        for name in self.stacked:
            state[name] = defaults(metric)[name].to(before[name].device, copy=True)

        update(*inputs, **options)

        for name in self.sums:
            part = state[name]
            state[name] = before[name] + part
            state[CHECK + name] = state[CHECK + name] + part.detach()
            state[DIGITS + name] = state[DIGITS + name] + to_digits(part)
        for name in self.stacked:
            append_joined(state[PARTS + name], state[name].detach().flatten())
            if reductions(metric)[name]:
                state[name] = reductions(metric)[name](torch.stack([before[name], state[name]]))
        if self.lists:
            added = [_length(state[name]) - lengths[name] for name in self.joined]
            append_joined(state[UPDATES], torch.tensor([*position, *added]))

    def join_lists(self, metric: Any) -> None:
        """Before a call of the metric, which copies each tensor of a list and then adds one."""
        for name in self.lists:
            parts = getattr(metric, name)
            if parts:
                append_joined(parts, parts.pop())

    def _only_adds(self, metric: Any, inputs: Any, options: Any) -> bool:
        """Tried on two copies. An update that reads a sum, as a moving average does, cannot start from zero."""
        shared = [*metric.parameters(), *metric.buffers(), latest_value(metric)]
        try:
            going_on, anew = (copy.deepcopy(metric, {id(each): each for each in shared}) for _ in range(2))
        except Exception:  # It holds something that cannot be copied, so its declaration has to be trusted.
            return True
        vars(anew).update({name: torch.zeros_like(getattr(anew, name)) for name in self.sums})
        for trial in (going_on, anew):
            with isolate_rng(include_cuda=metric.device.type == "cuda"):
                trial.update(*inputs, **options)
        for name in self.sums:
            before, part, after = (getattr(each, name).double() for each in (metric, anew, going_on))
            if ((before + part - after).abs() > 1e-4 * (before.abs() + part.abs()).max()).any():
                return False
        return True

    def settled(self, metric: Any, state: State) -> State:
        """What `compute` gets, from the merged states of all ranks."""
        state = dict(state)
        for name in self.sums:
            plain = state[name]
            exact = defaults(metric)[name].to(plain.device) + from_digits(state[DIGITS + name], plain)
            state[name] = exact.to(plain.dtype).where(plain == state[CHECK + name], plain)
        if not state.get(UPDATES) or self.adds is False:
            return state

        notes = torch.cat([part.cpu() for part in state[UPDATES]]).view(-1, 3 + len(self.joined)).tolist()
        ranking = sorted(range(len(notes)), key=lambda number: notes[number][:3])
        for column, name in enumerate(self.joined, 3):
            state[name] = _in_order(state[name], [note[column] for note in notes], ranking)
        for name in self.stacked:
            latest, reduce = state[name], reductions(metric)[name]
            parts = torch.cat([part.to(latest.device) for part in state[PARTS + name]])
            parts = parts.view(len(notes), *latest.shape)[ranking]
            if len(parts) == 1:
                state[name] = parts[0]
            elif reduce:
                state[name] = reduce(parts)
            else:
                state[name] = parts
        if type(metric) in CORRELATIONS and len(notes) > 1:
            _cover_constant_updates(state)
        return state


def is_from_torchmetrics(metric: Any) -> bool:
    return type(metric).__module__.startswith("torchmetrics.")


def _cover_constant_updates(state: State) -> None:
    """A correlation is scaled by the largest deviation within an update, which is 0 if each has a single sample."""
    for side in ("x", "y"):
        within, means = state.get(f"max_abs_dev_{side}"), state[f"mean_{side}"]
        if within is not None:
            between = means.amax(0) - means.amin(0)
            state[f"max_abs_dev_{side}"] = between.where(within.amax(0) < 1e-4 * between, within)


def _length(state: Any) -> int:
    if torch.is_tensor(state) and not state.ndim:
        return 0
    return len(state)


def _in_order(items: Any, added: list[int], ranking: list[int]) -> Any:
    """`items` is a list or a tensor. It stays as it is if the metric has also dropped items, or kept old ones."""
    if not _length(items) or min(added) < 0 or sum(added) != len(items):
        return items
    ends = [0, *accumulate(added)]
    parts = [items[ends[number] : ends[number + 1]] for number in ranking]
    if isinstance(items, list):
        return [item for part in parts for item in part]
    return torch.cat(parts)
