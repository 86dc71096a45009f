"""LightningModules with a rare habit, or with one that is refused."""

from collections import Counter

import lightning as L
import numpy as np
import pytorch_lightning
import torch
import torch.nn.functional as F
from ordinary_modules import Autoencoder, Pictures, pictures
from torch.utils import data
from torchmetrics import MeanSquaredError, PearsonCorrCoef


class Hooked(pytorch_lightning.LightningModule):
    """From Lightning's other package, with every hook that can change the result."""

    def __init__(self):
        super().__init__()
        self.mse, self.pearson = (kind().set_dtype(torch.float64) for kind in (MeanSquaredError, PearsonCorrCoef))

    def prepare_data(self):
        print("downloading on rank", self.global_rank, flush=True)

    def setup(self, stage):
        self.layer = torch.nn.Linear(self.trainer.datamodule.sets[0][0][0].numel(), 1)
        for weight in self.layer.parameters():
            weight.data = torch.linspace(-0.1, 0.1, weight.numel()).view_as(weight)
        self.register_buffer("teacher", torch.zeros(1))
        self.length = self.trainer.estimated_stepping_batches if stage == "fit" else 0

    def on_train_start(self):
        self.teacher.copy_(self.layer.bias.detach())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].flatten(1) - 0.5, batch[1].to(batch[0].dtype)

    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["weight_decay"] += 0.01

    def training_step(self, batch, batch_idx):
        said = self.layer(batch[0])[:, 0] + self.teacher
        self.mse(said, batch[1])
        self.log("mse", self.mse, on_step=False, on_epoch=True)
        self.log("batch_idx", float(batch_idx))
        return F.mse_loss(said, batch[1])

    def on_after_backward(self):
        self.layer.bias.grad *= 2

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.2, "value")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = 0.1 * (self.global_step + 1) / self.length
        optimizer.step(closure=optimizer_closure)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.lerp_(self.layer.bias.detach() + outputs["loss"], 0.1)

    def validation_step(self, batch, batch_idx):
        self.pearson.update(self.layer(batch[0])[:, 0], batch[1])
        self.log("val_pearson", self.pearson)
        if batch_idx == 1:
            self.example = batch[0][0]
        self.log("val_index", float(batch_idx), reduce_fx=torch.sum)

    def on_validation_epoch_end(self):
        self.logger.experiment.log_hparams({"example": self.example.tolist()})
        self.log("val_example", self.example.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def configure_callbacks(self):
        return [Spy(), pytorch_lightning.callbacks.LearningRateMonitor()]


class Spy(pytorch_lightning.Callback):
    def __init__(self):
        self.classes, self.epochs = [], 0

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.classes.append(batch[1])
        self.rebound = self.rebound + batch[1].tolist()
        self.joined = torch.cat(
            [self.joined, batch[1]],
        )
        for label in batch[1].long().tolist():
            self.counts[label] += 1
            self.table[label] += batch_idx

    def on_validation_epoch_start(self, trainer, pl_module):
        self.rebound, self.joined, self.counts, self.table = [], torch.zeros(0), Counter(), np.zeros(3)

    def on_validation_epoch_end(self, trainer, pl_module):
        self.epochs += 1
        pl_module.log("val_seen", torch.cat(self.classes)[:7].sum() + self.epochs + pl_module.layer.bias.sum())
        self.classes = []
        parts = (self.rebound, self.joined.tolist(), [self.counts[label] for label in range(3)], self.table)
        pl_module.log("val_kept", float(sum(n * value for part in parts for n, value in enumerate(part, 1))))
        if trainer.checkpoint_callback:
            print("best so far:", trainer.checkpoint_callback.best_model_path)


class OtherPictures(pytorch_lightning.LightningDataModule):
    """An epoch is three steps in a fixed order, of 12, 12 and 7 samples."""

    def setup(self, stage):
        self.sets = [data.TensorDataset(*pictures(count, count)) for count in (31, 13)]

    def train_dataloader(self):
        return data.DataLoader(self.sets[0], 12)

    def val_dataloader(self):
        return data.DataLoader(self.sets[1], 5)


class Bare(L.LightningModule):
    """The least that Lightning trains, but for the optimizer."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 3)

    def forward(self, batch):
        return self.layer(batch[0].flatten(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch), batch[1])


class Summing(Autoencoder):
    def training_step(self, batch):
        return self.error(*batch).sum()


class Skipping(Autoencoder):
    def training_step(self, batch):
        return None


class Outdated(Autoencoder):
    def validation_epoch_end(self, outputs): ...


class Averaged(Autoencoder):
    def configure_callbacks(self):
        return [L.pytorch.callbacks.StochasticWeightAveraging(0.1)]


class Noise(data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.draw()


class Loaders(Pictures):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        samples = self.sets[0]
        return {
            "stream": lambda: data.DataLoader(data.ChainDataset([]), 4),
            "weighted": lambda: data.DataLoader(samples, 4, sampler=data.WeightedRandomSampler([1] * 31, 31)),
            "replacing": lambda: data.DataLoader(samples, 4, sampler=data.RandomSampler(samples, True)),
            "batched": lambda: data.DataLoader(samples, batch_sampler=[[0, 1]]),
            "several": lambda: {"a": data.DataLoader(samples), "b": data.DataLoader(samples)},
            "unseeded": lambda: data.DataLoader(Noise(lambda: np.random.default_rng().random())),
            "list": lambda: iter([]),
            "subset": lambda: data.DataLoader(samples, 4, sampler=data.SubsetRandomSampler(range(10)), drop_last=True),
        }[self.kind]()


class Thawing(L.LightningModule):
    """It warms up, freezes and unfreezes within its steps. The third has one sample, and so leaves ranks idle."""

    def __init__(self, sparse=True):
        super().__init__()
        self.table, self.unused = torch.nn.Embedding(5, 4, sparse=sparse), torch.nn.Linear(2, 2)
        self.first, self.second, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        self.requires_grad_(False).head.requires_grad_(True)

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
        if self.global_step == 2:
            self.first.requires_grad_(True)
        if self.global_step == 6:
            self.first.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        if self.global_step == 3:
            for part in (self.table, self.unused, self.second):
                part.requires_grad_(True)
        inputs, rows = batch
        hidden = self.second(self.first(inputs + self.table(rows)).tanh())
        loss = F.mse_loss(self.head(hidden)[:, 0], inputs.sum(1))
        self.log("mse", loss)
        return loss

    def configure_optimizers(self):
        dense = [weight for name, weight in self.named_parameters() if name != "table.weight"]
        return torch.optim.SGD([{"params": dense, "weight_decay": 0.1}, {"params": self.table.parameters()}], 0.1)

    def train_dataloader(self):
        inputs = torch.randn(25, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        return data.DataLoader(data.TensorDataset(inputs, torch.arange(25) % 5), 12)
