"""LightningModules as people write them, in the styles of Lightning's tutorials and of lightning-hydra-template.

Nothing here knows of samestep, but for `Tagger.batch_weight` and `Sentences.lengths`, which Lightning passes over.
"""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchmetrics import MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import Accuracy, BinaryAUROC, F1Score, JaccardIndex


def pictures(count, seed):
    """Noise of 8 x 8 pixels, with a bright band whose place is the class."""
    rng = torch.Generator().manual_seed(seed)
    classes = torch.randint(3, (count,), generator=rng)
    images = torch.rand(count, 1, 8, 8, generator=rng, dtype=torch.float32)
    for image, place in zip(images, classes, strict=True):
        image[0, 2 * place : 2 * place + 2] += 0.4
    return images, classes


class Net(nn.Module):
    def __init__(self, width=4, dropout=0.0, batch_norm=False):
        super().__init__()
        norm = nn.BatchNorm2d(width) if batch_norm else nn.Identity()
        self.layers = nn.Sequential(
            nn.Conv2d(1, width, 3, bias=not batch_norm),
            norm,
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(36 * width, 3),
        )

    def forward(self, images):
        return self.layers(images)


class Classifier(L.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.train_acc, self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=3) for _ in range(3))
        self.train_loss, self.val_loss = MeanMetric(), MeanMetric()
        self.val_acc_best = MaxMetric()

    def forward(self, images):
        return self.net(images)

    def on_train_start(self):
        for metric in (self.val_loss, self.val_acc, self.val_acc_best):  # of the sanity check
            metric.reset()

    def score(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]), logits.argmax(1), batch[1]

    def training_step(self, batch, batch_idx):
        loss, said, true = self.score(batch)
        self.train_loss(loss)
        self.train_acc(said, true)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, said, true = self.score(batch)
        self.val_loss(loss)
        self.val_acc(said, true)
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc}, prog_bar=True)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.test_acc(*self.score(batch)[1:])
        self.log("test/acc", self.test_acc)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0])
        return {"class": logits.argmax(1), "logits": logits}

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss", "frequency": 1}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Pictures(L.LightningDataModule):
    def __init__(self, batch_size=31, shuffle=False):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage=None):
        if self.hparams.batch_size % self.trainer.world_size:
            raise RuntimeError("the batch cannot be divided among the devices")
        self.each = self.hparams.batch_size // self.trainer.world_size
        self.sets = random_split(TensorDataset(*pictures(53, 0)), [31, 13, 9], torch.Generator().manual_seed(42))

    def train_dataloader(self):
        return DataLoader(self.sets[0], self.each, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(self.sets[1], self.each)

    def test_dataloader(self):
        return DataLoader(self.sets[2], self.each)

    predict_dataloader = test_dataloader


class CosineWarmup(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, warmup, length):
        self.warmup, self.length = warmup, length
        super().__init__(optimizer)

    def get_lr(self):
        factor = (1 + np.cos(np.pi * self.last_epoch / self.length)) / 2 * min(1, (self.last_epoch + 1) / self.warmup)
        return [rate * factor for rate in self.base_lrs]


class Autoencoder(L.LightningModule):
    """It holds its own data, and collects its validation outputs in a list."""

    def __init__(self, latent=3, lr=1e-2, noise=0.0, batch_size=31, shuffle=False):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Dropout(noise), nn.Linear(64, latent), nn.Tanh())
        self.decoder = nn.Linear(latent, 64)
        self.errors, self.lowest = [], float("inf")

    def setup(self, stage):
        self.images = pictures(44, 1)[0]

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.images[:31]), self.hparams.batch_size, self.hparams.shuffle)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.images[31:]), batch_size=5)

    def forward(self, images):
        return self.encoder(images)

    def error(self, images):
        codes = self(images)
        if self.training:
            codes = codes + self.hparams.noise * torch.randn_like(codes)
        return F.mse_loss(self.decoder(codes), images.flatten(1), reduction="none").mean(1)

    def training_step(self, batch):
        loss = self.error(*batch).mean()
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.errors.append(self.error(*batch))
        self.log("val_loss", self.errors[-1].mean())

    def on_validation_epoch_end(self):
        errors = torch.cat(self.errors)
        self.errors.clear()
        self.lowest = min(self.lowest, errors.median().item())
        self.log_dict({"val_median": errors.median(), "val_first": errors[0], "val_last": errors[-1]})
        self.log("val_lowest", torch.tensor(self.lowest, dtype=torch.float64))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [CosineWarmup(optimizer, 2, self.trainer.max_epochs)]


class Segmenter(L.LightningModule):
    def __init__(self, width=4, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.GroupNorm(2, width), nn.Dropout2d(dropout))
        self.head = nn.Conv2d(width, 1, 1)
        scores = MetricCollection({"iou": JaccardIndex("binary"), "f1": F1Score("binary"), "auroc": BinaryAUROC()})
        self.train_scores, self.val_scores = scores.clone(prefix="train_"), scores.clone(prefix="val_")
        self.right = self.seen = 0

    def forward(self, image):
        return self.head(self.body(image).relu())[:, 0]

    def step(self, batch, scores):
        logits = self(batch["image"])
        scores(logits.sigmoid(), batch["mask"])
        self.log_dict(scores)
        return F.binary_cross_entropy_with_logits(logits, batch["mask"].to(logits.dtype)), logits

    def training_step(self, batch, batch_idx):
        loss, logits = self.step(batch, self.train_scores)
        self.log("largest_logit", logits.max(), reduce_fx="max")
        return {"loss": loss, "names": batch["name"]}

    def validation_step(self, batch, batch_idx):
        loss, logits = self.step(batch, self.val_scores)
        self.right += ((logits > 0) == batch["mask"]).sum()
        self.seen += batch["mask"].numel()
        self.log("val_loss", loss, batch_size=len(logits))

    def on_validation_epoch_end(self):
        self.log("val_pixels", self.right.double() / self.seen)
        self.right = self.seen = 0

    def on_before_optimizer_step(self, optimizer):
        self.log("head_gradient", self.head.weight.grad.norm())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([{"params": self.body.parameters()}, {"params": self.head.parameters()}], 0.1)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.5], total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Bands(Dataset):
    """Its augmentation has a generator of its own, as albumentations has."""

    def __init__(self, count, flips):
        (self.images, self.classes), self.flips = pictures(count, count), flips
        self.rng = np.random.default_rng()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, mask = self.images[index], torch.zeros(8, 8, dtype=torch.long)
        mask[2 * self.classes[index] : 2 * self.classes[index] + 2] = 1
        if self.flips and self.rng.random() < 0.5:
            image, mask = image.flip(1), mask.flip(0)
        return {"image": image, "mask": mask, "name": f"band {index}"}


class Masks(L.LightningDataModule):
    def __init__(self, batch_size=31, shuffle=False):
        super().__init__()
        self.batch_size, self.shuffle = batch_size, shuffle

    def setup(self, stage):
        if stage == "fit":
            self.train_set, self.val_set = Bands(31, self.shuffle), Bands(10, False)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, self.shuffle)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=6)


class Tagger(L.LightningModule):
    """Its loss is a mean over tokens."""

    def __init__(self, dropout=0.0, lr=3e-2):
        super().__init__()
        self.save_hyperparameters()
        self.embedding, self.dropout = nn.Embedding(20, 6, padding_idx=0), nn.Dropout(dropout)
        self.rnn, self.head = nn.GRU(6, 6, batch_first=True), nn.Linear(6, 2)

    def batch_weight(self, batch):
        return (batch[1] != -100).sum()

    def loss(self, tokens, tags):
        logits = self.head(self.rnn(self.dropout(self.embedding(tokens)))[0])
        return F.cross_entropy(logits.flatten(0, 1), tags.flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("train_loss", loss, batch_size=len(batch[0]))
        self.log("tokens", (batch[0] > 0).sum().double(), reduce_fx="sum", on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.embedding.requires_grad_(False)
        if self.current_epoch == 1:
            self.embedding.requires_grad_(True)
            self.dropout.p *= 0.5

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 1}]


class Sentences(Dataset):
    def __init__(self, count):
        rng = torch.Generator().manual_seed(count)
        self.lengths = torch.randint(1, 15, (count,), generator=rng).tolist()
        self.rows = [torch.randint(1, 20, (length,), generator=rng) for length in self.lengths]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.rows[index] % 2


def pad(rows):
    tokens, tags = zip(*rows, strict=True)
    return pad_sequence(tokens, batch_first=True), pad_sequence(tags, batch_first=True, padding_value=-100)


class Texts(L.LightningDataModule):
    def __init__(self, batch_size=31, shuffle=False):
        super().__init__()
        self.batch_size, self.shuffle = batch_size, shuffle

    def setup(self, stage):
        self.train_set, self.val_set = random_split(Sentences(42), [31, 11], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, self.shuffle, collate_fn=pad)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.batch_size, collate_fn=pad)

    def test_dataloader(self):
        return DataLoader(Sentences(7), self.batch_size, collate_fn=pad)


def job(name, noisy=False):
    """The settings for one of the four. Unless it is `noisy`, a step is the whole set and nothing is random."""
    data = {"classifier": "Pictures", "segmenter": "Masks", "tagger": "Texts"}.get(name)
    settings = ["task=lightning", f"model._target_={__name__}.{name.capitalize()}"]
    settings += [f"data._target_={__name__}.{data}"] if data else []
    if name == "classifier":
        plateau = "torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0,threshold:0.2,factor:0.5"
        settings += [
            f"model.options.net={{_target_:{__name__}.Net,dropout:{0.2 * noisy},batch_norm:{noisy}}}",
            "model.options.optimizer={_target_:torch.optim.Adam,_partial_:true,lr:0.01}",
            f"model.options.scheduler={{_partial_:true,_target_:{plateau}}}",
        ]
    elif noisy:
        settings.append("model.options.noise=0.2" if name == "autoencoder" else "model.options.dropout=0.2")
    if noisy:  # An epoch's last step has three samples, and leaves some ranks without any.
        owner = "data" if data else "model"
        settings += [f"{owner}.options.batch_size=14", f"{owner}.options.shuffle=true"]
    return settings


NAMES = ("classifier", "autoencoder", "segmenter", "tagger")
