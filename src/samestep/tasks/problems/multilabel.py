"""`task.problem=multilabel`: a sample has any number of the labels, and each output says yes or no to one."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torchmetrics import Metric

from samestep.data.classes import FoundLabels, count_labels, named_labels
from samestep.data.extras import target_rows_of
from samestep.data.samples import Samples
from samestep.data.targets import LabelRows
from samestep.engine.step import Outcome
from samestep.errors import UserError
from samestep.metrics.classes import AveragePrecision, LabelScores
from samestep.tasks.problems.base import RowProblem


class MultiLabel(RowProblem):
    name = "multilabel"
    hub_name = "multi_label_classification"
    higher_is_better = {"f1_micro": True, "f1_macro": True, "map": True}  # noqa: RUF012

    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> LabelRows:
        """A table's labels have been read by now. Those of folders, shards and a task's own rows have not."""
        column = self.label_column()
        columns = [*column.columns] if self.config.data.root else []
        sets, unsure = zip(*(column.sets(label, source) for label in labels), strict=True)
        numbered = names or self.card.get("label_numbers")
        if numbered and not {*chain(*sets)} <= {*numbered}:  # They are numbers, in shards or without the metadata.
            sets = tuple(named_labels(own, numbered, source) for own in sets)
        found = FoundLabels(sorted({*chain(*sets, *unsure)}), source, self.config.data, are_sets=True)
        if "labels" not in self.card:
            if len({frozenset(own) for own in sets}) < 2 and not any(unsure):
                raise UserError(f"every row of {source} has the labels {sets[0][:10]}. Check data.label_column.")
            listed = columns if len(columns) > 1 else names
            self.card["labels"] = [*dict.fromkeys(listed or found.label_sets(sets, self.resumed_card.get("labels")))]
            if names:
                self.card["label_numbers"] = names
        outputs = self.card["labels"]
        numbers = found._replace(labels=self.task.respelt(found.labels)).indices(outputs)
        index = dict(zip(found.labels, numbers.tolist(), strict=True))
        own, unknown = ([{index[name] for name in row} for row in rows] for rows in (sets, unsure))
        if len(columns) > 1:  # Such a table says nothing of a model's outputs that it has no column for.
            stated = {*self.task.respelt(columns), *(outputs[number] for number in numbers)}
            absent = {number for number, name in enumerate(outputs) if name not in stated}
            unknown = [row | absent for row in unknown]
        return LabelRows(own, len(outputs), unknown)

    def describe(self, train: Samples) -> Iterator[str]:
        yield from super().describe(train)
        labels, rows = self.card["labels"], target_rows_of(train)
        if rows is None:
            return
        totals, sizes = rows.totals(), rows.label_rows().sizes
        yield f"labels   {count_labels(labels, totals)}"
        mean, without = totals.sum() / rows.counts.sum(), rows.counts[sizes == 0].sum()
        yield f"note     a sample has {mean:.2f} labels on average, and {without:,} have none"
        if unsure := rows.unsure_totals().sum():
            yield f"note     {unsure:,} training cells are unsure, such as -1. Those count in no loss and no score"
        if sizes.max() <= 1:
            yield "warning: no sample has more than one label. If some should, check data.label_separator."

    def balanced_weights(self, train: Samples, dtype: torch.dtype) -> torch.Tensor:
        """The samples that have a label then weigh as much as those that lack it."""
        rows = target_rows_of(train)
        if rows is None:
            raise UserError("task.class_weights=true cannot count this data's labels. Give a list of weights.")
        lacking = rows.counts.sum() - rows.totals() - rows.unsure_totals()
        return torch.from_numpy(lacking.clip(1) / rows.totals().clip(1)).to(dtype)

    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        """The mean over samples and labels, as in transformers, without the targets that are NaN.

        In training, `targets` may also be shares. A mix of an unsure flag with any other is unsure.
        """
        wanted, smoothing = targets.to(logits.dtype), self.config.task.label_smoothing
        if training and smoothing:
            wanted = wanted * (1 - smoothing) + smoothing / 2
        known, weight = None, float(len(targets))
        if targets.is_floating_point() and (unsure := int(targets.isnan().sum())):
            known = (~targets.isnan()).to(logits.dtype)
            weight = (targets.numel() - unsure) / logits.shape[1]
            wanted = wanted.nan_to_num()
        loss = F.binary_cross_entropy_with_logits(logits, wanted, known, pos_weight=weights, reduction="sum")
        return Outcome(loss / logits.shape[1], weight, logits.detach().double().sigmoid(), targets)

    def metrics(self) -> dict[str, Metric]:
        count = len(self.card["labels"])
        return {"labels": LabelScores(count, self.config.task.threshold), "map": AveragePrecision(count)}

    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]:
        """The labels above the threshold, in the order of the card, and the probability of each."""
        probabilities = logits.sigmoid()
        said = probabilities > self.config.task.threshold
        confidence = [row[kept].tolist() for row, kept in zip(probabilities, said, strict=True)]
        ranked = self.ranked_columns(probabilities, first=1)
        return {"prediction": self._names(said), "confidence": confidence, **ranked}

    def answers(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        columns = {"target": self._names(targets)}
        if targets.is_floating_point():
            columns["unsure"] = self._names(targets.isnan())
        return columns

    def _names(self, flags: torch.Tensor) -> list[list[str]]:
        labels = self.card["labels"]
        return [[labels[number] for number in row.nonzero()[:, 0].tolist()] for row in flags.cpu() > 0]

    def about(self) -> dict[str, Any]:
        return super().about() | {"threshold": self.config.task.threshold}
