"""A LightningModule that keeps its own tallies, in many spellings. Tests also run it where it has no source file."""

from collections import Counter, defaultdict

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset


def count_rows(module, rows):
    module.by_helper += rows


class Tallies(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.gain, self.shift, self.width = 0.5, torch.full((4,), 0.25), 4
        self.seen, self.history, self.debug = 0, [], False
        self.on_validation_epoch_start()

    def on_validation_epoch_start(self):
        self.by_helper, self.reversed, self.chained, self.countdown, self.latest = 0, 0.0, 0, 100, 0.0
        self.from_zero, self.from_none, self.small = 0, None, np.float32(0)
        self.in_place, self.by_item, self.array = torch.zeros(2), torch.zeros(3, 2), np.zeros(3)
        self.counter, self.default, self.table = Counter(), defaultdict(float), dict.fromkeys(range(150), 0)
        self.by_get, self.joined = {}, torch.zeros(0)

    def forward(self, inputs):
        return self.layer(self.shift + inputs[:, : self.width] * self.gain)[:, 0]

    def training_step(self, batch, batch_idx):
        self.seen = len(batch[0]) + self.seen
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        said, classes = self(batch[0]), batch[1].long()
        self.log("val_loss", (said - batch[1]).square().mean())
        self.log_dict({"val_gain": self.gain, "val_width": self.width + 1, "val_shift": self.shift[0]})
        count_rows(self, len(said))
        self.reversed = said.sum().item() + self.reversed
        self.chained = self.chained + len(said) + batch_idx
        self.countdown -= len(said)
        self.latest = said[0].item()
        if self.debug:
            self.latest += 1
        self.from_zero += said.sum()
        self.from_none = said.sum() if self.from_none is None else self.from_none + said.sum()
        self.small += np.float32(len(said))
        self.in_place.add_(torch.tensor([len(said), batch_idx]))
        np.add.at(self.array, classes.numpy(), 1)
        self.counter.update(classes.tolist())
        self.joined = torch.cat([self.joined, said])
        self.history.append({"width": self.width, "batch": batch_idx})
        for label in classes.tolist():
            self.by_item[label, batch_idx % 2] += 1
            self.default[label] += 0.5
            self.table[label] += 1
            self.by_get[label] = self.by_get.get(label, 0) + 2

    def on_validation_epoch_end(self):
        assert all(type(each["width"]) is int for each in self.history) and type(self.in_place) is torch.Tensor
        names = (
            "seen by_helper reversed chained countdown latest from_zero from_none small in_place by_item array joined"
        )
        kept = {name: getattr(self, name) for name in names.split()}
        for name in ("counter", "default", "table", "by_get"):
            kept[name] = [getattr(self, name)[label] for label in range(3)]
        kept["history"] = [each["batch"] for each in self.history]
        for name, value in kept.items():
            values = torch.as_tensor(value, dtype=torch.float64).flatten()
            self.log(f"kept_{name}", (values * torch.arange(1, len(values) + 1)).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(points(25), 12)

    def val_dataloader(self):
        return DataLoader(points(23), 5)


def points(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, torch.arange(count).float() % 3)
