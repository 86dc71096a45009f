"""A torchmetrics Metric in the fixed order: its value does not depend on which rank made which update.

Each update starts from an empty state, as on a rank of its own, and what it contributes is kept in further states of
the metric. torchmetrics then resets, copies and shares those like any other.

- A sum of floats is also kept in fixed point.
- What is concatenated is noted with the micro-batch that it came from, and sorted before `compute`.
- A state that `compute` takes stacked by rank, as Pearson's does, is stacked by update instead.

Integer sums, maxima and minima are exact as they are.
"""

import logging
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_mean, dim_zero_min, dim_zero_sum

from samestep.engine.fixed_point import from_digits, to_digits

log = logging.getLogger(__name__)
State = dict[str, Any]
Position = tuple[int, int, int]  # the steps that are done, 1 in training, and the micro-batch's number
UPDATES = "fixed_order_updates"  # for each update, its position and how much it added to each concatenated state


def warn_of_layout(metric: Any, why: str) -> None:
    log.warning(f"warning: the metric {type(metric).__name__} {why}, so its value depends on the layout.")


class Order:
    """The names of a metric's states that need each treatment."""

    def __init__(self, sums: list[str], joined: list[str], stacked: list[str]) -> None:
        self.sums, self.joined, self.stacked = sums, joined, stacked

    @classmethod
    def impose(cls, metric: Any) -> "Order | None":
        """Adds the further states. None if the metric needs none, or cannot have them."""
        order, theirs = cls([], [], []), type(metric).__module__.startswith("torchmetrics.")
        for name, reduce in metric._reductions.items():
            default = metric._defaults[name]
            if isinstance(default, list) or reduce is dim_zero_cat:
                order.joined.append(name)
            elif reduce is dim_zero_sum:
                # In a class of the user's, `total = total + value` may turn a count into a float.
                if getattr(metric, name).is_floating_point() or not (theirs or default.ndim):
                    order.sums.append(name)
            elif reduce is dim_zero_mean or (reduce is None and not theirs):
                warn_of_layout(metric, f"does not reduce its state {name} by sum, cat, max or min")
                return None
            elif reduce not in (dim_zero_max, dim_zero_min):
                order.stacked.append(name)
        if getattr(metric, "is_order_free", False) or not (order.sums or order.joined or order.stacked):
            return None
        own = metric.metric_state
        for name in order.sums:
            metric.add_state(_digits(name), to_digits(metric._defaults[name] * 0).to(metric.device), "sum")
        for name in [*map(_parts, order.stacked), *([UPDATES] if order.joined or order.stacked else [])]:
            metric.add_state(name, [], "cat")
        for name, value in order.completed(metric, own).items():
            setattr(metric, name, value)
        return order

    def completed(self, metric: Any, state: State) -> State:
        """A state that was made without the fixed order counts as one update, before all others."""
        more: State = {
            _digits(name): to_digits(state[name] - metric._defaults[name].to(state[name].device)) for name in self.sums
        }
        if self.joined or self.stacked:
            used = bool(metric._update_count)
            more[UPDATES] = [self._note((-1, 0, 0), state)] if used else []
            more |= {_parts(name): [state[name]] if used else [] for name in self.stacked}
        return more | state

    def update(self, metric: Any, position: Position, update: Callable[[], None]) -> None:
        before = {name: getattr(metric, name) for name in (*self.sums, *self.joined, *self.stacked)}
        for name, old in before.items():
            if name in self.sums:
                setattr(metric, name, torch.zeros_like(old))
            else:
                setattr(metric, name, [] if isinstance(old, list) else metric._defaults[name].to(old.device, copy=True))
        update()
        part = {name: getattr(metric, name) for name in before}
        for name in self.sums:
            setattr(metric, name, before[name] + part[name])
            setattr(metric, _digits(name), getattr(metric, _digits(name)) + to_digits(part[name]))
        for name in self.joined:
            if isinstance(part[name], list):
                before[name].extend(part[name])
                setattr(metric, name, before[name])
            else:
                setattr(metric, name, torch.cat([before[name], part[name]]))
        for name in self.stacked:
            getattr(metric, _parts(name)).append(part[name].detach())
            if metric._reductions[name]:
                setattr(metric, name, metric._reductions[name](torch.stack([before[name], part[name]])))
        if self.joined or self.stacked:
            getattr(metric, UPDATES).append(self._note(position, part))

    def settled(self, metric: Any, state: State) -> State:
        """What `compute` gets, from the merged states of all ranks."""
        found: State = {}
        for name in self.sums:
            default, plain = metric._defaults[name].to(state[name].device), state[name]
            found[name] = (default + from_digits(state[_digits(name)], plain)).to(plain.dtype)
        updates = [note.tolist() for note in state.get(UPDATES, ())]
        ranking = sorted(range(len(updates)), key=lambda number: updates[number][:3])
        if not ranking:
            return state | found
        for column, name in enumerate(self.joined, 3):
            ends = [0, *accumulate(note[column] for note in updates)]
            parts = [state[name][ends[number] : ends[number + 1]] for number in ranking]
            found[name] = [item for part in parts for item in part] if isinstance(parts[0], list) else torch.cat(parts)
        for name in self.stacked:
            parts, reduce = [state[_parts(name)][number] for number in ranking], metric._reductions[name]
            found[name] = parts[0] if len(parts) == 1 else reduce(torch.stack(parts)) if reduce else torch.stack(parts)
        return state | found

    def _note(self, position: Position, part: State) -> torch.Tensor:
        return torch.tensor([*position, *(len(part[name]) for name in self.joined)])


def is_stacked_by_update(state: State) -> bool:
    return any(name.startswith(_parts("")) for name in state)


def _digits(name: str) -> str:
    return f"fixed_order_digits_{name}"


def _parts(name: str) -> str:
    return f"fixed_order_parts_{name}"
