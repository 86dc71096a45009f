"""LightningModules with several loaders, with loaders from a function, and with means over tokens."""

from collections import defaultdict

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from ordinary_modules import pictures
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchmetrics import MeanSquaredError, SpearmanCorrCoef


def samples(count, seed):
    images, classes = pictures(count, seed)
    return TensorDataset(images.flatten(1), classes)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 3)

    def loss(self, batch):
        return F.cross_entropy(self.layer(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Glue(Plain):
    """It logs for each loader in each of Lightning's ways."""

    def __init__(self):
        super().__init__()
        self.errors = nn.ModuleList(MeanSquaredError().set_dtype(torch.float64) for _ in range(2))
        self.shared = SpearmanCorrCoef()
        self.outputs, self.order, self.epochs = defaultdict(list), [], 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + dataloader_idx / 10, batch[1]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        said = self.layer(batch[0])
        self.outputs[dataloader_idx].append(said.argmax(1) == batch[1])
        self.errors[dataloader_idx].update(said[:, 0], batch[1].double())
        self.shared.update(said[:, 0], said[:, 1])
        self.log("val_loss", self.loss(batch))
        self.log("val_mean", said.mean(), on_step=True, on_epoch=True)
        self.log(f"val_index_{dataloader_idx}", float(batch_idx), reduce_fx="sum", add_dataloader_idx=False)
        self.log("val_error", self.errors[dataloader_idx])
        self.log("val_shared", self.shared)

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.order.append(10 * dataloader_idx + batch_idx)

    def on_validation_epoch_end(self):
        self.epochs += not self.trainer.sanity_checking
        for number, name in enumerate(["matched", "mismatched"]):
            self.log(f"accuracy_{name}", torch.cat(self.outputs[number]).double().mean())
        self.log("val_order", float(sum(place * each for place, each in enumerate(self.order))))
        self.log("val_epochs", float(self.epochs + 100 * self.trainer.num_val_batches[1]))
        self.outputs.clear()
        self.order.clear()

    def test_step(self, batch, batch_idx, dataloader_idx):
        self.log("test_loss", self.loss(batch))


class NamesItsLosses(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log(f"val_loss_{'za'[dataloader_idx]}", self.loss(batch), add_dataloader_idx=False)


class Mnli(L.LightningDataModule):
    def __init__(self, form="list", leaks=False, seed=2):
        super().__init__()
        self.form, self.train, self.second = form, samples(12, 0), samples(7, seed)
        if leaks:
            self.second = ConcatDataset([self.second, Subset(self.train, [0, 1])])

    def train_dataloader(self):
        return DataLoader(self.train, 12, shuffle=True)

    def val_dataloader(self):
        first, second = DataLoader(samples(11, 1), 4), DataLoader(self.second, 2)
        return {
            "list": [first, second],
            "tuple": (first, second),
            "dict": {"z": first, "a": second},
            "combined": CombinedLoader({"z": first, "a": second}, "sequential"),
            "cycled": CombinedLoader([first, second], "max_size_cycle"),
        }[self.form]

    def test_dataloader(self):
        return [DataLoader(samples(5, 3), 2), DataLoader(samples(3, 4), 4)]


def loaders(keys=None):
    """As a script has them before `trainer.fit`. The training samples are sorted by class."""
    train = samples(30, 0)
    given = DataLoader(Subset(train, train.tensors[1].argsort().tolist()), 10), DataLoader(samples(11, 1), 4)
    return dict(zip(keys, given, strict=True)) if keys else given


class Metered(Plain):
    def on_validation_epoch_start(self):
        self.meter = AverageMeter()

    def validation_step(self, batch, batch_idx):
        self.meter.update(self.loss(batch).item(), len(batch[1]))

    def on_validation_epoch_end(self):
        self.log("val_error", self.meter.avg)


class AverageMeter:
    def __init__(self):
        self.sum = self.count = self.avg = 0

    def update(self, value, count):
        self.sum += value * count
        self.count += count
        self.avg = self.sum / self.count


class Masked(Plain):
    """Each pixel is a token, and the dark ones are padding."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def loss(self, batch):
        logits = batch[0].unsqueeze(2) * self.layer.weight.T
        mask, targets = batch[0] > 0.5, batch[1].unsqueeze(1).expand(-1, 64)
        each = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return {
            "ignored": lambda: F.cross_entropy(logits.flatten(0, 1), targets.where(mask, -100).flatten()),
            "divided": lambda: 0.5 * (each * mask).sum() / mask.sum() + logits.square().mean(),
            "indexed": lambda: each[mask].mean(),
            "by sample": lambda: ((each * mask).sum(1) / mask.sum(1)).mean() / 2 + each.sum() / len(each),
        }[self.way]()
