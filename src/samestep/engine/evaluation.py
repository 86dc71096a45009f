"""Exact evaluation: every sample counts once, and a rank that saw none adds nothing."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from samestep.engine.collectives import Sum, gather
from samestep.engine.fixed_point import from_digits, to_digits
from samestep.engine.metric_states import HeldMetrics
from samestep.errors import UserError

MISTAKES = 21  # kept for the report


class TwoPassMetric(Metric):
    """A metric that can see a large split twice, where once would mean keeping all of its predictions.

    It has no torchmetrics states, and gathers what it needs from the other ranks itself.
    """

    def needs_second_pass(self, samples: int) -> bool:
        raise NotImplementedError

    def start_second_pass(self) -> None:
        """Called on every rank at once."""
        raise NotImplementedError

    def update_again(self, predictions: Any, targets: Any) -> None:
        raise NotImplementedError


def passes(metrics: Mapping[str, Metric], samples: int) -> int:
    again = any(isinstance(metric, TwoPassMetric) and metric.needs_second_pass(samples) for metric in metrics.values())
    return 2 if again else 1


class Evaluation:
    """The scoring of one split."""

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device, fixed_order: bool = False) -> None:
        self.metrics = {name: metric.to(device) for name, metric in metrics.items()}
        self.held = HeldMetrics(nn.ModuleList(self.metrics.values()), fixed_order) if fixed_order else None
        self.sums = torch.zeros(3, dtype=torch.float64, device=device)  # loss, weight, samples
        self.digits = to_digits(self.sums)  # the same in fixed point
        self.worst = self.sums.new_zeros(0, 4)  # rows of `Task.mistakes`, each with its sample's index
        self.updated, self.skipped = False, 0
        self.again: list[TwoPassMetric] = []

    def add(self, outcome: Any, samples: torch.Tensor, mistakes: torch.Tensor | None, number: int = 0) -> None:
        """`number` is the batch's in the whole split."""
        own = torch.zeros_like(self.sums)
        for total, value in zip(own, (outcome.loss, outcome.weight, len(samples)), strict=True):
            total += value
        self.sums += own
        if self.held:
            self.digits += to_digits(own)
            self.held.measuring, self.held.position = True, (0, 0, number)
        if mistakes is not None:
            rows = torch.cat([self.worst, torch.column_stack([mistakes.double(), samples])])
            for column in (3, 2, 1, 0):  # Ties are broken as they are between the ranks.
                rows = rows[rows[:, column].argsort(descending=True, stable=True)]
            self.worst = rows[:MISTAKES]
        for name, metric in self.metrics.items():
            if outcome.predictions is None and outcome.targets is None:
                raise UserError(f"the metric {name} needs `measure` to return predictions and targets in its Outcome.")
            metric.update(outcome.predictions, outcome.targets)
        self.updated = True

    def add_again(self, outcome: Any, real: bool) -> None:
        """For each batch of a second pass, fillers too."""
        if not self.again:
            self.again = [metric for metric in self.metrics.values() if isinstance(metric, TwoPassMetric)]
            for metric in self.again:
                metric.start_second_pass()
        if real:
            for metric in self.again:
                metric.update_again(outcome.predictions, outcome.targets)

    def compute(self) -> dict[str, Any]:
        """Numbers and lists by name, the same on every rank. A metric may give several, as a dict.

        Its values are tensors, or plain numbers and lists, such as the names of what another list scores.
        """
        sums = Sum(self.sums).tensor()
        loss, weight, samples = (from_digits(Sum(self.digits).tensor(), sums) if self.held else sums).tolist()
        scores: dict[str, Any] = {"loss": loss / weight if weight else float("nan"), "samples": int(samples)}
        skipped, worst = zip(*gather((self.skipped, self.worst.tolist())), strict=True)
        if sum(skipped):
            scores["skipped"] = sum(skipped)
        rows = sorted((row for rows in worst for row in rows), reverse=True)[:MISTAKES]
        if rows:
            scores["mistakes"] = [[confidence, *map(int, rest)] for confidence, *rest in rows if confidence > 0]
        for name, metric in self.metrics.items():
            metric.dist_sync_fn = self._gather
            with warnings.catch_warnings(action="ignore"):  # about ranks and classes without samples
                value = metric.compute()
            values = value if isinstance(value, dict) else {name: value}
            scores.update({key: each.tolist() if hasattr(each, "tolist") else each for key, each in values.items()})
        return scores

    def _gather(self, state: torch.Tensor, group: object = None) -> list[torch.Tensor]:
        """Leaves out ranks without samples, whose empty states have the wrong shape or type."""
        states = gather(state.cpu() if self.updated else None)
        return [other.to(state.device) for other in states if other is not None]
