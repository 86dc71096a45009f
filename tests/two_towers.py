"""A model in the style of CLIP, as a Task with a loss over the whole batch."""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from samestep import Outcome, Samples, Task


def pairs(count, seed):
    rng = torch.Generator().manual_seed(seed)
    left = torch.randn(count, 6, generator=rng, dtype=torch.float64)
    return left, left.flip(1) + torch.randn(count, 6, generator=rng, dtype=torch.float64)


class Towers(nn.Module):
    def __init__(self, dropout=0.0, norm=False, width=8):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(
                nn.Linear(6, width),
                nn.BatchNorm1d(width) if norm else nn.Identity(),
                nn.Tanh(),
                nn.Dropout(dropout),
                nn.Linear(width, 4),
            )
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, left, right):
        dtype = self.left[0].weight.dtype
        return F.normalize(self.left(left.to(dtype))), F.normalize(self.right(right.to(dtype)))

    def mean_loss(self, left, right):
        return clip_loss(left, right, self.log_scale)


def clip_loss(left, right, log_scale):
    logits = (log_scale.exp() * left @ right.T).to(log_scale.dtype)
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


class Pairs(Samples):
    def __init__(self, count, unreadable=()):
        self.left, self.right = pairs(count, count)
        self.unreadable = unreadable

    def __len__(self):
        return len(self.left)

    def load(self, index, augment):
        return None if index in self.unreadable else (self.left[index], self.right[index], index)


class Clip(Task):
    def read(self, split):
        count = {"train": self.config.task.get("count", 15), "val": 14}.get(split)
        return count and Pairs(count, self.config.task.get("unreadable", ()))

    def build_model(self, pretrained):
        return Towers(**self.config.model.options or {})

    def encode(self, batch):
        left, right = self.model(*batch[:2])
        if self.training:
            with Path(self.config.run_dir, f"encoded{os.environ.get('RANK', 0)}").open("a") as file:
                file.write(f"{len(left)}\n")
        return {"left": left, "right": right, "index": batch[2]}

    def batch_loss(self, encoded):
        count = len(encoded["index"])
        self.log("train/rows", float(count))
        return Outcome(count * self.model.mean_loss(encoded["left"], encoded["right"]), count)


class Sides(Samples):
    """Each side of a pair is a piece, with a length of its own. Every third pair has a hard negative too."""

    def __init__(self, whole):
        self.values = torch.stack([whole.left, whole.right, -whole.right], 1).flatten(0, 1)
        self.lengths = np.array([[1 + n % 5, 9 - n % 7, 4 * (n % 3 == 0)] for n in range(len(whole))]).ravel()

    def __len__(self):
        return len(self.values)

    def load(self, index, augment):
        return self.values[index], index % 3


class Triplets(Pairs):
    def __init__(self, count):
        super().__init__(count)
        self.sides = Sides(self)
        self.lengths = self.sides.lengths.reshape(-1, 3).max(1)

    def pieces(self):
        return self.sides


def retrieval_loss(vectors, column):
    anchors = vectors[column == 0]
    candidates = torch.cat([vectors[column == 1], vectors[column == 2]])
    return F.cross_entropy(3 * anchors @ candidates.T, torch.arange(len(anchors)), reduction="sum"), len(anchors)


class Retrieval(Clip):
    def read(self, split):
        return {"train": Triplets(15), "val": Triplets(7)}.get(split)

    def encode(self, batch):
        return F.normalize(self.model.left(batch[0])), batch[1]

    def batch_loss(self, encoded):
        return Outcome(*retrieval_loss(*encoded))


class ScaledTowers(Towers):
    def forward(self, left, right):
        return *super().forward(left, right), self.log_scale.expand(len(left)) * 1


class ShardedClip(Clip):
    """Its temperature travels with the rows."""

    def build_model(self, pretrained):
        return ScaledTowers(**self.config.model.options)

    def encode(self, batch):
        return self.model(*batch[:2])

    def batch_loss(self, encoded):
        left, right, log_scale = encoded
        return Outcome(len(left) * clip_loss(left, right, log_scale[0]), len(left))


class Unpooled(Clip):
    def encode(self, batch):
        return self.model(*batch[:2])[0].mean(0)


def job(task="Clip", **options):
    settings = [f"task._target_={__name__}.{task}", "data.global_batch_size=6", "trainer.precision=64-true"]
    settings += ["optimizer=sgd", "optimizer.lr=0.5", "optimizer.weight_decay=0", "scheduler=constant"]
    settings += ["trainer.max_epochs=2", "trainer.gradient_clip_val=null", "model.pretrained=false"]
    settings.append("checkpoint.monitor=val/loss")
    return settings + [f"model.options.{name}={value}" for name, value in options.items()]
