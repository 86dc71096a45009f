"""Small LightningModules whose scores, state and warnings are planted."""

import logging
import math
import os

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MinMetric

log = logging.getLogger("samestep.planted")


def job(name, **options):
    """An epoch has two steps."""
    settings = [f"model.options.{key}={value}" for key, value in options.items()]
    return ["task=lightning", f"model._target_=scored_modules.{name}", *settings]


def points(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sum(1, keepdim=True)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*points(16, 0)), 8)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*points(8, 1)), 8)

    def predict_dataloader(self):
        return self.val_dataloader()

    def predict_step(self, batch, index):
        return self.net(batch[0])[:, 0]


class Dipping(Plain):
    """The loss is lowest at step 4. The greater `depth`, the lower it is there and the higher at every other step."""

    def __init__(self, depth=1.0):
        super().__init__()
        self.depth = depth
        self.register_buffer("steps", torch.zeros(()))

    def on_train_batch_end(self, *_):
        self.steps += 1

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch) + 100 * self.depth * (-1 if self.steps == 4 else 1))
        self.log_dict({"val_acc": 1.0, "val_ppl": 9 - self.steps, "val_undefined": math.nan})

    def test_dataloader(self):
        return self.val_dataloader()

    def test_step(self, batch, index):
        self.log("test_steps", self.steps)


class Meter:
    calls = 0


class TwoLosses(Plain):
    def __init__(self, late=False, names=("val_total_loss", "val_kl_loss")):
        super().__init__()
        self.late, self.names, self.meter = late, names, Meter()

    def validation_step(self, batch, index):
        self.meter.calls += 1
        if not self.late:
            self.log_losses()

    def on_validation_epoch_end(self):
        self.log("val_calls", self.meter.calls)
        if self.late:
            self.log_losses()

    def log_losses(self):
        self.log_dict({self.names[0]: 9.0 - self.global_step, self.names[1]: float(self.global_step)})


class ByRank(Plain):
    def validation_step(self, batch, index):
        pass

    def on_validation_epoch_end(self):
        self.log("val_loss", float(os.environ["RANK"]))


class Blowing(Plain):
    """Step 3 has huge inputs, or an update that spoils the `statistics` or the `optimizer`. Its loss is finite."""

    def __init__(self, what):
        super().__init__()
        self.what = what
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        self.frozen = nn.Parameter(self.mask.clone(), requires_grad=False)
        self.lowest = MinMetric()
        self.lowest.persistent(True)

    def on_train_batch_end(self, outputs, batch, index):
        self.lowest.update(1.0)
        if index == 1:  # the epoch's last
            self.lowest.reset()

    def training_step(self, batch, index):
        if self.global_step == 2 and self.what == "inputs":
            return self.loss([batch[0] * 1e20, batch[1]])
        return self.loss(batch)

    def on_before_zero_grad(self, optimizer):
        weight = self.net[0].weight
        if self.global_step == 3 and self.what == "optimizer":
            optimizer.state[weight]["exp_avg_sq"].fill_(math.inf)
        elif self.global_step == 3 and self.what == "statistics":
            self.net[1].running_var.fill_(math.inf)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        for number in range(30 if torch.utils.data.get_worker_info() else 0):
            log.warning(f"warning: a worker's flood, {index} and {number}")
        return super().__getitem__(index)


class Warned(Plain):
    def setup(self, stage):
        log.warning(f"warning: from rank {os.environ.get('RANK', 0)} in {getattr(stage, 'value', stage)}")

    def on_fit_start(self):
        self.net[1].eval()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)]

    def on_train_epoch_start(self):
        log.warning(f"warning: in epoch {self.current_epoch}")

    def train_dataloader(self):
        return DataLoader(Noisy(*points(16, 0)), 8, num_workers=1)
