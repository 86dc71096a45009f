"""Predicting a number from the other columns of a table."""

from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torchmetrics import MeanAbsoluteError, Metric

from samestep import Outcome, Samples, Table, Task


class Rows(Samples):
    """The target is the last column."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = torch.from_numpy(values).float()

    def __len__(self) -> int:
        return len(self.values)

    def load(self, index: int, augment: bool) -> torch.Tensor:
        return self.values[index]


class Regression(Task):
    def read(self, split: str) -> Samples | None:
        table = Table.find(self.config.data, split)
        if self.config.data.root is None and split == "train":
            values = np.column_stack(load_diabetes(return_X_y=True))
        elif table:
            values = np.array(list(table.rows(*self.config.task.columns)), float)
        else:
            return None
        self.card.setdefault("scaling", [values.mean(0).tolist(), (values.std(0) + 1e-9).tolist()])
        return Rows(values)

    def build_model(self, pretrained: bool) -> nn.Module:
        self.scaling = nn.Buffer(torch.tensor(self.card["scaling"]))
        inputs, width = self.scaling.shape[1] - 1, self.config.model.width
        return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1))

    def measure(self, batch: Any) -> Outcome:
        mean, spread = self.scaling
        scaled = (batch - mean) / spread
        guess = self.model(scaled[:, :-1]).squeeze(1)
        loss = (guess - scaled[:, -1]).square().sum()  # summed, with the count beside it
        return Outcome(loss, len(batch), guess.detach().double() * spread[-1] + mean[-1], batch[:, -1].double())

    def metrics(self) -> dict[str, Metric]:
        return {"mae": MeanAbsoluteError().set_dtype(torch.float64)}
