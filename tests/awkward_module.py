"""A LightningModule with what users do to gradients. Each step's are kept, as its hooks find them."""

import hashlib
import itertools
import json
import weakref
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from samestep.parallel.exchange import Exchange
from samestep.parallel.rows import SMALLEST

ROWS, SPARSE_ROWS = SMALLEST // 8, 50_000


class Awkward(L.LightningModule):
    def __init__(self, habit=None, plain=False):
        """`plain` avoids what torch gets wrong: gradients that share their memory, and a sparse one without notice."""
        super().__init__()
        self.habit, self.plain, self.calls = habit, plain, itertools.count()
        self.first = nn.Linear(8, 8)
        self.table, self.bag = nn.Embedding(ROWS, 8), nn.EmbeddingBag(SPARSE_ROWS, 8, mode="sum", sparse=True)
        self.picked = nn.Parameter(torch.randn(9, 8))  # Nothing tells beforehand that its gradient is sparse.
        self.twins = nn.ParameterList([torch.randn(2, 4), torch.randn(4, 2)])
        self.halves = nn.ParameterList([torch.randn(3), torch.randn(5)])
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.tied, self.rare, self.late = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self.tied.weight = self.first.weight
        self.head = nn.Linear(8, 1)
        self.never = nn.Linear(2, 2)  # The last parameters are in the first bucket.
        self.tied.bias.register_hook(lambda gradient: gradient * 0.5)
        self.table.weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(ROWS - 1), -0.0))

    def training_step(self, batch, batch_idx):
        inputs, rows, true = batch
        if self.global_step == 1 and (self.habit != "late" or next(self.calls)):
            self.late.requires_grad_(True)
        hidden = self.first(inputs) + self.bag(rows * 999) + F.embedding(rows[:, 0], self.picked, sparse=not self.plain)
        one, other = (twin.view(8) * 1 if self.plain else twin.view(8) for twin in self.twins)
        hidden = hidden * (one + other) + torch.cat([*self.halves])
        if rows[0, 0] % 3:
            hidden = hidden + self.table(rows * 999).sum(1)
        if rows[0, 1] == 0:
            hidden = self.rare(hidden)
        for _ in range(2 * (self.habit == "reentrant" and rows[0, 2] % 2)):
            hidden = checkpoint(self.tied, hidden, use_reentrant=True)
        hidden = self.convolution(F.pad(hidden.view(-1, 2, 2, 2), (0, 1, 0, 1))).flatten(1)
        return F.mse_loss(self.head(self.late(self.tied(hidden.tanh())))[:, 0], true)

    def on_after_backward(self):
        found = {}
        for name, weight in self.named_parameters():
            if weight.grad is not None:
                content = weight.grad.to_dense().numpy().tobytes()
                found[name] = [weight.grad.is_sparse, hashlib.sha256(content).hexdigest()]
        assert self.convolution.weight.grad.is_contiguous(memory_format=torch.channels_last)
        keep(self.trainer, "gradients", found)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=self.habit != "zeroing")

    def train_dataloader(self):
        rng = torch.Generator().manual_seed(0)
        inputs = torch.randn(75, 8, generator=rng)
        return DataLoader(TensorDataset(inputs, torch.randint(9, (75, 3), generator=rng), inputs.sum(1).sin()), 24)


class Traffic(L.Callback):
    """Keeps the length of each bucket, and how many had left when the last pass reached the first layer."""

    def on_train_start(self, trainer, task):
        self.lengths, self.early, start = [], [], Exchange.start

        def watched(exchange, leaves, nodes):
            if nodes[0].dtype == torch.float32:
                self.lengths.append(len(nodes[0]))
            start(exchange, leaves, nodes)

        Exchange.start = watched
        task.first.bias.register_hook(lambda _: self.early.append(len(self.lengths)))

    def on_train_batch_end(self, trainer, *_):
        keep(trainer, "traffic", {"lengths": self.lengths, "early": self.early})
        self.lengths, self.early = [], []


class Storage(L.Callback):
    """Keeps how many of autograd's gradients are alive as each arrives, and how many the optimizer is given."""

    def on_train_start(self, trainer, task):
        self.made, self.alive = [], []
        for weight in task.parameters():
            weight.register_post_accumulate_grad_hook(self.arrived)

    def arrived(self, weight):
        self.made.append(weakref.ref(weight.grad))
        self.alive.append(sum(gradient() is not None for gradient in self.made))

    def on_before_optimizer_step(self, trainer, task, _):
        own = [any(weight.grad is gradient() for gradient in self.made) for weight in task.parameters()]
        keep(trainer, "storage", {"most": max(self.alive), "own": own})


class Deep(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(10)))

    def training_step(self, batch, batch_idx):
        return self.layers(batch[0]).square().mean()

    configure_optimizers, train_dataloader = Awkward.configure_optimizers, Awkward.train_dataloader


def keep(trainer, name, value):
    with Path(trainer.default_root_dir, f"{name}{trainer.global_rank}").open("a") as file:
        print(json.dumps(value), file=file)
