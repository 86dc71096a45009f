"""Tasks that write down which rows they are trained on and scored on."""

import os
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from samestep import Outcome, Samples, Table, Task


class Numbers(Samples):
    def __init__(self, rows):
        self.rows = rows
        self.classes = np.array([number % 2 for number, _ in rows])

    def __len__(self):
        return len(self.rows)

    def load(self, index, augment):
        return self.rows[index][0]

    def groups_by(self, column):
        return [group for _, group in self.rows]


class Recording(Task):
    """Its tables have the columns `number` and `group`. A row's loss is its number."""

    def read(self, split):
        table = Table.find(self.config.data, split)
        return table and Numbers([(int(number), group) for number, group in table.rows("number", "group")])

    def build_model(self, pretrained):
        return torch.nn.Linear(1, 1)

    def measure(self, batch):
        with Path(os.environ["ROWS_LOG"], "trained" if self.training else "scored").open("a") as file:
            file.write("".join(f"{number}\n" for number in batch.tolist()))
        return Outcome(batch.sum() + 0 * self.model(batch[:, None].float()).sum(), len(batch))


class InMemory(Task):
    def read(self, split):
        labels = torch.arange(50_000) % 2
        labels[1:41] ^= int(os.environ.get("FLIP", 0))
        return TensorDataset(torch.arange(50_000.0)[:, None], labels) if split == "train" else None

    def build_model(self, pretrained):
        return torch.nn.Linear(1, 2)

    def measure(self, batch):
        return Outcome(
            torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1], reduction="sum"), len(batch[1])
        )


class Closable(TensorDataset):
    closed = False

    def __getitem__(self, index):
        assert not self.closed
        return super().__getitem__(index)


class Overlapping(lightning.LightningDataModule):
    def setup(self, stage):
        self.parts = Closable(torch.arange(8.0)[:, None]), Closable(torch.tensor([[0.0], [1], [30], [40]]))

    def teardown(self, stage):
        Closable.closed = True
        print("closed")

    def train_dataloader(self):
        return DataLoader(self.parts[0], 4)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 2)


class MeanOfInputs(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).mean()

    def validation_step(self, batch):
        self.log("val_loss", batch[0].mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Shaken(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + torch.rand(1),)


class SplitBySeed(lightning.LightningDataModule):
    def __init__(self, seed=0):
        super().__init__()
        self.numbers = torch.randperm(200, generator=torch.Generator().manual_seed(seed)).float()[:, None]

    def train_dataloader(self):
        return DataLoader(Shaken(self.numbers[50:] / 200), 50)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.numbers[:50]), 50)


class RandomSplit(lightning.LightningDataModule):
    def setup(self, stage):
        self.numbers = torch.randperm(200).float()[:, None]
        print("held", *self.numbers[:50, 0].int().tolist())

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.numbers[50:]), 150)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.numbers[:50]), 50)
