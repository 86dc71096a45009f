"""`task.problem=multilabel`: a sample has any number of the labels, and each output says yes or no to one."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric

from samestep.data.labels import count_labels, label_names, likely_separator, named_labels
from samestep.data.samples import Samples
from samestep.data.subsets import origin
from samestep.data.targets import LabelRows
from samestep.engine.step import Outcome
from samestep.errors import UserError
from samestep.metrics.labels import AveragePrecision, LabelScores
from samestep.tasks.problems.base import Problem
from samestep.tasks.ranked import ranked_columns


class MultiLabel(Problem):
    hub_name = "multi_label_classification"
    predict_keys = ("top_k", "probabilities", "embeddings")
    higher_is_better = {"f1_micro": True, "f1_macro": True, "map": True}  # noqa: RUF012

    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> LabelRows:
        """A table's labels have been read by now. Those of folders, shards and a task's own rows have not."""
        column = self.label_column()
        sets = [json.loads(column.text([label], source)) for label in labels]
        found, numbered = {name for own in sets for name in own}, names or self.card.get("label_numbers")
        if numbered and not found <= {*numbered}:  # They are numbers, in shards or in a split without the metadata.
            sets = [named_labels(own, numbered, source) for own in sets]
        if "labels" not in self.card:
            if len({frozenset(own) for own in sets}) < 2:
                raise UserError(f"every row of {source} has the labels {sets[0][:10]}. Check data.label_column.")
            listed = column.columns if len(column.columns) > 1 and self.config.data.root else names
            self.card["labels"] = list(dict.fromkeys(listed)) if listed else label_names(found, source)
            if names:
                self.card["label_numbers"] = names
        index = {name: number for number, name in enumerate(self.card["labels"])}
        return LabelRows([{index[name] for name in own} for own in sets], len(index))

    def describe(self, train: Samples) -> Iterator[str]:
        labels, rows = self.card["labels"], origin(train).target_rows
        if rows is None:
            return
        totals, sizes = rows.totals(), rows.label_rows().sizes
        yield f"labels   {count_labels(labels, totals)}"
        mean, without = totals.sum() / rows.counts.sum(), rows.counts[sizes == 0].sum()
        yield f"note     a sample has {mean:.2f} labels on average, and {without:,} have none"
        if sizes.max() <= 1:
            separator = likely_separator(labels)
            fix = f"set data.label_separator='{separator}'" if separator else "check data.label_separator"
            yield f"warning: no sample has more than one label. If some should, {fix}."

    def balanced_weights(self, train: Samples) -> np.ndarray | None:
        """The samples that have a label then weigh as much as those that lack it."""
        rows = origin(train).target_rows
        if rows is None:
            raise UserError("task.class_weights=true cannot count this data's labels. Give a list of weights.")
        return (rows.counts.sum() - rows.totals()).clip(1) / rows.totals().clip(1)

    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        """The mean over samples and labels, as in transformers. In training, `targets` may also be shares."""
        wanted, smoothing = targets.to(logits.dtype), self.config.task.label_smoothing
        if training and smoothing:
            wanted = wanted * (1 - smoothing) + smoothing / 2
        loss = F.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weights, reduction="sum")
        return Outcome(loss / logits.shape[1], len(targets), logits.detach().double().sigmoid(), targets)

    def metrics(self) -> dict[str, Metric]:
        count = len(self.card["labels"])
        return {"labels": LabelScores(count, self.config.task.threshold), "map": AveragePrecision(count)}

    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]:
        """The labels above the threshold, in the order of the card, and the probability of each."""
        probabilities = logits.sigmoid()
        said = probabilities > self.config.task.threshold
        confidence = [row[kept].tolist() for row, kept in zip(probabilities, said, strict=True)]
        more = ranked_columns(probabilities, self.card["labels"], self.config, first=1)
        return {"prediction": self.answers(said), "confidence": confidence, **more}

    def answers(self, targets: torch.Tensor) -> list[Any]:
        labels = self.card["labels"]
        return [[labels[number] for number in row.nonzero()[:, 0].tolist()] for row in targets.cpu()]

    def about(self) -> dict[str, Any]:
        return super().about() | {"threshold": self.config.task.threshold}
