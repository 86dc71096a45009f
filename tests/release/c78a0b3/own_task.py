"""A task of a user's own, beside the config. It draws its data, and has the default fingerprint."""

import torch

from samestep.data.samples import Samples
from samestep.tasks.regression import Regression, Rows


class DrawnRows(Rows):
    fingerprint = Samples.fingerprint


class Drawn(Regression):
    def read(self, split):
        self.card["scaling"] = [[4.0] * 4, [3.0] * 4]
        rows = self.card.setdefault("rows", torch.randint(9, (36, 4)))
        return DrawnRows(rows.numpy()) if split == "train" else None
