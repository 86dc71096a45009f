"""Scoring one split: every sample counts once, and a rank that saw none adds nothing."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from samestep.batching.cut import FILLER
from samestep.batching.loader import MicroBatch, Step
from samestep.errors import UserError
from samestep.metrics.base import TwoPassMetric
from samestep.scores.metric_states import HeldMetrics, metrics_in
from samestep.seeds import reseed

MISTAKES = 21  # kept for the report


def passes(metrics: Mapping[str, Metric], samples: int) -> int:
    again = any(isinstance(metric, TwoPassMetric) and metric.needs_second_pass(samples) for metric in metrics.values())
    return 2 if again else 1


class MeanLoss(Metric):
    """With the counts of the samples that were scored and skipped."""

    sums: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), "sum")

    def update(self, loss: Any = 0, weight: Any = 0, samples: int = 0, skipped: int = 0) -> None:
        for total, value in zip(self.sums, (loss, weight, samples, skipped), strict=True):
            total += value

    def compute(self) -> dict[str, float]:
        loss, weight, samples, skipped = self.sums.tolist()
        scores = {"loss": loss / weight if weight else math.nan, "samples": int(samples)}
        if skipped:
            scores["skipped"] = int(skipped)
        return scores


class WorstMistakes(Metric):
    """The rows of `Task.mistakes` with the highest confidence, each with its sample's index."""

    is_order_free = True
    rows: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", [], "cat")

    def update(self, mistakes: torch.Tensor, samples: torch.Tensor) -> None:
        self.rows = [self._worst(torch.column_stack([mistakes.double(), samples]))]

    def compute(self) -> dict[str, Any]:
        if not self.rows:
            return {}
        rows = self._worst().tolist()
        return {"mistakes": [[confidence, *map(int, rest)] for confidence, *rest in rows if confidence > 0]}

    def _worst(self, *more: torch.Tensor) -> torch.Tensor:
        rows = torch.cat([*self.rows, *more])
        for column in (3, 2, 1, 0):
            rows = rows[rows[:, column].argsort(descending=True, stable=True)]
        return rows[:MISTAKES]


class Evaluation:
    def __init__(
        self,
        metrics: Mapping[str, Metric],
        mistakes: Callable[[Any], torch.Tensor | None],
        held: HeldMetrics,
        samples: int,
        seed: int,
        device: torch.device,
    ) -> None:
        """`metrics` and `mistakes` are the task's, and `samples` is the size of the split."""
        self.metrics = dict(metrics)
        self.mistakes = mistakes
        self.held = held
        self.seed = seed
        self.device = device
        self.loss = MeanLoss()
        self.worst = WorstMistakes()
        self.two_pass = [metric for metric in metrics.values() if isinstance(metric, TwoPassMetric)]
        self.in_second_pass = False
        for metric in self.two_pass:
            metric.expect(samples)
        everything = nn.ModuleList([self.loss, self.worst, *self.metrics.values()])
        held.make_exact(metrics_in(everything.to(device)))

    def run(self, step: Step, measure: Callable[[MicroBatch], Any]) -> None:
        """One batch of the split. `measure` returns its Outcome."""
        (micro,) = step.micro_batches
        reseed(self.seed, "evaluation", micro.number, cuda=self.device.type != "cpu")
        if step.again:  # As a filler, so that nothing is logged twice.
            self._add_again(measure(micro._replace(number=FILLER)), micro.real)
            return
        outcome = measure(micro)
        with self.held.micro_batch((0, 0, micro.number)):
            if step.skipped:
                self.loss.update(skipped=step.skipped)
            if micro.real:
                self._add(outcome, micro.samples)

    def _add(self, outcome: Any, samples: torch.Tensor) -> None:
        self.loss.update(outcome.loss, outcome.weight, len(samples))
        mistakes = self.mistakes(outcome)
        if mistakes is not None:
            self.worst.update(mistakes, samples)
        for name, metric in self.metrics.items():
            if outcome.predictions is None and outcome.targets is None:
                raise UserError(f"the metric {name} needs `measure` to return predictions and targets in its Outcome.")
            metric.update(outcome.predictions, outcome.targets)

    def _add_again(self, outcome: Any, real: bool) -> None:
        if not self.in_second_pass:
            self.in_second_pass = True
            for metric in self.two_pass:
                metric.start_second_pass()
        if real:
            for metric in self.two_pass:
                metric.update_again(outcome.predictions, outcome.targets)

    def compute(self) -> dict[str, Any]:
        """Numbers and lists by name, the same on every rank. A metric may give several, as a dict.

        Its values are tensors, or plain numbers and lists, such as the names of what another list scores.
        """
        scores: dict[str, Any] = {}
        for name, metric in [("loss", self.loss), ("mistakes", self.worst), *self.metrics.items()]:
            with warnings.catch_warnings(action="ignore"):  # about ranks and classes without samples
                found = metric.compute()
            values = found if isinstance(found, dict) else {name: found}
            for key, value in values.items():
                scores[key] = value.tolist() if hasattr(value, "tolist") else value
        return scores
