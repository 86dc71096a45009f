"""Modules whose data holds bad samples. It is not shuffled, so step n has the samples from 8 * (n - 1) on."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from ordinary_modules import Net, pictures
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

BATCH = 8
PLACE = 5  # of a bad sample in its batch


def job(name="Spoilt", **options):
    given = [f"+model.options.{key}={str(value).replace(' ', '')}" for key, value in options.items()]
    return ["task=lightning", f"model._target_=spoilt_modules.{name}", "trainer.max_epochs=1", *given]


class Spoilt(L.LightningModule):
    """In the steps `nan` the loss is NaN. It is finite in the others.

    In `steep` the gradient is NaN, in `huge` BatchNorm's variance overflows, and in `spikes` the gradient jumps.
    """

    def __init__(self, steps=12, nan=(), steep=(), huge=(), spikes=(), batch_norm=True, optimizer="AdamW", fused=None):
        super().__init__()
        self.net, self.mean = Net(batch_norm=batch_norm), MeanMetric(nan_strategy="disable")
        self.kind, self.fused = optimizer, fused
        images, classes = pictures(steps * BATCH, 0)
        offsets, factors = torch.ones(2, len(images))
        planted = (nan, images, math.nan), (huge, images, 1e20), (steep, offsets, 0), (spikes, factors, 1000)
        for numbers, column, factor in planted:
            for number in numbers:
                column[(number - 1) * BATCH + PLACE] *= factor
        self.data = TensorDataset(images, classes, offsets, factors)

    def losses(self, batch):
        images, classes, offsets, factors = batch
        losses = F.cross_entropy(self.net(images), classes, reduction="none")
        return losses * factors + ((losses * 0) ** 2 + offsets).sqrt()  # A root has no slope at 0.

    def training_step(self, batch, batch_idx):
        losses = self.losses(batch)
        self.mean.update(losses.detach(), torch.ones_like(losses))
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.log("logged", losses.mean(), on_step=False, on_epoch=True)
        return losses.mean()

    def train_dataloader(self):
        return DataLoader(self.data, BATCH)

    def configure_optimizers(self):
        options = {"momentum": 0.9} if self.kind == "SGD" else {}
        return getattr(torch.optim, self.kind)(self.parameters(), 0.01, fused=self.fused, **options)


class Keeping(Spoilt):
    """It also keeps what it has seen in attributes, and in a small and a large buffer."""

    def __init__(self, **options):
        super().__init__(**options)
        self.total, self.seen, self.kept = 0.0, 0, []
        self.register_buffer("small", torch.zeros(()))
        self.register_buffer("large", torch.zeros(2**17))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.total += loss.detach() * len(batch[0])
        self.seen += len(batch[0])
        self.kept += batch[1].tolist()
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.small = self.small + outputs["loss"].to(self.small)
        self.large.data.add_(outputs["loss"])

    def on_train_epoch_end(self):
        self.log_dict({"summed": self.total / self.seen, "seen": self.seen, "kept": len(self.kept)})
