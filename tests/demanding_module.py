"""A LightningModule with all that makes a fixed order hard, and with each kind of metric state."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def points(count, seed):
    rng = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 5, generator=rng, dtype=torch.float32)
    return TensorDataset(inputs, torch.randint(9, (count,), generator=rng), inputs.sum(1).sin())


class Spread(tm.Metric):
    """It keeps its samples, adds them up in the order in which it has them, and also has an array of float32 sums."""

    def __init__(self):
        super().__init__()
        self.add_state("errors", [], "cat")
        self.add_state("moments", torch.zeros(2), "sum")

    def update(self, said, true):
        self.errors.append(said - true)
        self.moments += torch.stack([said.sum(), said.square().sum()])

    def compute(self):
        errors = torch.cat(self.errors)
        return (errors * torch.arange(len(errors), device=errors.device)).sum() + self.moments.sum()


def scores(prefix):
    kinds = [tm.MeanSquaredError(), tm.R2Score(), tm.PearsonCorrCoef(), tm.SpearmanCorrCoef(), Spread()]
    return tm.MetricCollection(kinds, prefix=prefix, compute_groups=False)


class Demanding(L.LightningModule):
    def __init__(self, habit=None):
        super().__init__()
        self.habit = habit
        self.body = nn.Sequential(nn.Linear(5, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
        self.table = nn.Embedding(9, 16, sparse=habit == "sparse")
        self.rare, self.never, self.head = nn.Linear(16, 16), nn.Linear(2, 2), nn.Linear(16, 1)
        self.gain = nn.Parameter(torch.ones((), dtype=torch.float64))
        if habit == "spectral":
            self.head = nn.utils.parametrizations.spectral_norm(self.head)
        self.body[0].requires_grad_(False)
        self.train_scores, self.val_scores = scores("train/"), scores("val/")
        self.window = tm.RunningMean(3) if habit == "spectral" else None
        self.seen, self.error, self.val_error = 0, 0.0, 0.0

    def forward(self, inputs, rows):
        hidden = self.body(inputs) + self.table(rows)
        if rows[0] == 0:  # Most micro-batches leave it out, and so do some whole steps.
            hidden = self.rare(hidden)
        for _ in range(2 * (self.habit == "reentrant")):
            hidden = checkpoint(self.rare, hidden, use_reentrant=True)
        return self.head(hidden)[:, 0] * self.gain.to(hidden.dtype)

    def training_step(self, batch, batch_idx):
        said, true = self(*batch[:2]), batch[2]
        loss = F.mse_loss(said, true) * (1 + self.seen / 1000)
        self.seen += len(true)
        self.error += loss.item() / 3
        self.train_scores.update(said.detach(), true)
        self.log_dict(self.train_scores, on_step=False, on_epoch=True)
        self.log("third", loss.double() / 3, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        said, true = self(*batch[:2]), batch[2]
        self.val_scores.update(said, true)
        self.val_error += F.l1_loss(said, true).item() / 3
        self.log_dict(self.val_scores)
        self.log("val/loss", F.mse_loss(said.double(), true.double()) / 3)

    def on_train_epoch_end(self):
        self.log_dict({"seen": self.seen, "error": self.error})
        self.body[0].requires_grad_(True)

    def on_validation_epoch_end(self):
        self.log("val/error", self.val_error)
        self.val_error = 0.0

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05, 0.5, weight_decay=0 if self.habit == "sparse" else 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3, factor=0.7)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "third_epoch"}}

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if self.habit != "keeping" or batch_idx % 2:
            optimizer.zero_grad()

    def train_dataloader(self):
        return DataLoader(points(77, 0), 24, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(43, 1), 4)
