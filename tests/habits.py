"""Steps with one habit each, as a LightningModule and as a Task. Many break the claim of equal bits."""

import copy
import itertools
import random
import time
import warnings
from collections import deque

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.distributed import is_initialized
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

from samestep import Outcome, Task

NOISE = np.random.default_rng(0)


def points(count=24):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


class Meter:
    def __init__(self):
        self.total, self.count, self.mean = 0, 0, 0

    def update(self, value):
        self.total += value
        self.count += 1
        self.mean = self.total / self.count


class Annealing:
    def __init__(self):
        self.calls = 0

    def next(self):
        self.calls += 1
        return min(1, self.calls / 100)


class Smoothing:
    """It has two values, as a meter has."""

    def __init__(self):
        self.value, self.calls = 1.0, 0

    def next(self, value):
        self.value = 0.9 * self.value + 0.1 * value
        self.calls += 1
        return self.value / (1 - 0.9**self.calls)


class NoisyCollate:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, samples):
        inputs, targets = default_collate(samples)
        return inputs * self.generator.random(), targets


class Positions(nn.Module):
    """A cache that is made anew for each longer input."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, length):
        if length > self.length or len(self.table) < length or self.table.shape[0] < length:
            self.length = length
            self.register_buffer("table", torch.arange(length).cos().to(self.table.dtype), persistent=False)
        return self.table[:length].mean()


class SumOverRanks(torch.autograd.Function):
    """It has a collective in both passes."""

    @staticmethod
    def forward(context, value):
        value = value.clone()
        if is_initialized():
            dist.all_reduce(value)
        return value

    @staticmethod
    def backward(context, gradient):
        return SumOverRanks.forward(context, gradient)


class Net(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.rank = habit, dist.get_rank() if is_initialized() else 0
        self.student, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.extra = nn.Linear(4, 4)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.norm = {"synchronised": nn.SyncBatchNorm(4)}.get(habit, nn.BatchNorm1d(4))
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("keys", torch.zeros(8, 4), persistent=False)
        self.calls, self.recent, self.outputs, self.latest = 0, deque(maxlen=50), [], None
        self.generator, self.own_random = torch.Generator().manual_seed(1), random.Random(1)
        self.meter, self.annealing, self.positions = Meter(), Annealing(), Positions()
        self.smoothing, self.factors = Smoothing(), itertools.cycle([1, 2, 3])
        self.carried, self.spread, self.is_odd = (torch.zeros(4), torch.zeros(4)), None, False
        self.compiled = torch.compile(torch.tanh, backend="eager") if habit == "compiled" else None

    def forward(self, inputs, targets, step):
        hidden = self.norm(self.student(inputs))
        for habit in self.habit.split("-"):
            changed = getattr(self, f"with_{habit}", lambda *_: None)(hidden, step)
            hidden = hidden if changed is None else changed
        return F.mse_loss(self.head(hidden), targets)

    def with_buffer(self, hidden, step):
        self.centre.data.lerp_(hidden.detach().mean(0), 0.1)
        return hidden - self.centre

    def with_late_buffer(self, hidden, step):
        if step == 4:
            self.centre += 1

    def with_late_queue(self, hidden, step):
        if step == 4:
            self.keys[0] = hidden.detach()[0]

    def with_late_teacher(self, hidden, step):
        if step >= 100:
            return self.with_teacher(hidden, step)
        return hidden

    def with_late_freezing(self, hidden, step):
        if step == 4:
            self.extra.requires_grad_(not self.extra.weight.requires_grad)
        return self.extra(hidden)

    def with_carried(self, hidden, step):
        hidden = hidden + self.carried[0]
        self.carried = hidden.detach().mean(0), hidden.detach().std(0)
        return hidden

    def with_first_batch(self, hidden, step):
        if self.spread is None:
            self.spread = hidden.detach().std()
        return hidden / self.spread

    def with_turns(self, hidden, step):
        self.is_odd = not self.is_odd
        return hidden * (1 + self.is_odd)

    def with_iterator(self, hidden, step):
        return hidden * next(self.factors)

    def with_smoothing(self, hidden, step):
        return hidden / self.smoothing.next(hidden.abs().mean().item())

    def with_latest_in_hook(self, hidden, step):
        self.latest = hidden.detach()
        return hidden + self.keys.mean(0)

    def with_annealing_in_hook(self, hidden, step):
        return hidden * (1 + self.annealing.calls / 10)

    def end_step(self):
        if self.habit == "latest_in_hook":
            self.keys[0] = self.latest.mean(0)
        if self.habit == "annealing_in_hook":
            self.annealing.next()
        if self.habit == "generator_in_hook":
            self.head.bias.data += torch.randn(1, generator=self.generator)
        if self.habit == "harmless":
            self.teacher.weight.data.lerp_(self.student.weight.data.to(self.latest), 0.1)
            self.shown = self.latest.mean()
            self.annealing.next()

    def with_teacher(self, hidden, step):
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.student.weight.data
        return hidden + self.teacher(hidden)

    def with_queue(self, hidden, step):
        self.keys = torch.cat([hidden.detach(), self.keys])[:8]
        return hidden + self.keys.mean(0)

    def with_queue_in_place(self, hidden, step):
        self.keys[step] = hidden.detach()[0]

    def with_deque(self, hidden, step):
        self.recent.append(hidden.detach())
        return hidden + torch.cat(list(self.recent)).mean(0)

    def with_counter(self, hidden, step):
        self.calls += 1
        return hidden * min(1, self.calls / 100)

    def with_annealing(self, hidden, step):
        return hidden * self.annealing.next()

    def with_generator(self, hidden, step):
        return hidden + torch.randn(4, generator=self.generator)

    def with_own_random(self, hidden, step):
        return hidden + self.own_random.random()

    def with_global_generator(self, hidden, step):
        return hidden + NOISE.random()

    def with_collective(self, hidden, step):
        return hidden + SumOverRanks.apply(hidden.mean(0))

    def with_late_collective(self, hidden, step):
        if step >= 3:
            return self.with_collective(hidden, step)
        return hidden

    def with_compiled(self, hidden, step):
        return self.compiled(hidden)

    def with_reentrant(self, hidden, step):
        return checkpoint(self.extra, hidden, use_reentrant=True)

    def with_put(self, hidden, step):
        """Late, on one rank, and with the warning turned off."""
        if step == 4 and self.rank == 1:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    def with_harmless(self, hidden, step):
        self.latest = hidden.detach()
        self.outputs.append((hidden.detach(), len(hidden)))
        self.meter.update(hidden.mean().item())
        self.head.bias.data.clamp_(-100, 100)
        noise = torch.randn(4, generator=self.generator.manual_seed(step + 2))
        return self.teacher(hidden) + noise + self.positions(step + 1) * self.positions(step + 2) + torch.rand(4)


class Module(L.LightningModule):
    def __init__(self, habit, samples=24, norm=True):
        super().__init__()
        self.habit, self.samples, self.net = habit, samples, Net(habit)
        if not norm:
            self.net.norm = nn.Identity()
        self.error = torchmetrics.MeanMetric()
        self.total, self.seen, self.losses, self.joined, self.smooth = 0.0, 0, [], torch.zeros(0), 1.0
        self.weights, self.time = torch.ones((), dtype=torch.float64), time.time()

    def training_step(self, batch, batch_idx):
        loss = self.net(*batch, self.global_step)
        if self.habit == "rate":
            self.sgd.param_groups[0]["lr"] *= 0.9
        if self.habit == "inline_centre":
            self.net.centre = (self.net.centre + batch[0].mean(0)) / 2
        if self.habit == "rank":
            loss = loss * (1 + self.global_rank)
        if self.habit == "average":
            self.smooth = 0.9 * self.smooth + 0.1 * loss.item()
            loss = loss / self.smooth
        if self.habit == "harmless":
            self._keep_books(loss, len(batch[0]))
            return loss * (1 + torch.rand(()))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net.end_step()
        if self.habit == "batch_in_hook":
            self.net.centre.lerp_(batch[0].mean(0), 0.1)
        if self.habit == "scheduler_in_hook":
            self.decay.step()

    def _keep_books(self, loss, size):
        self.total += loss.item()
        self.seen += size * self.trainer.world_size
        self.losses.append(loss.detach())
        self.joined = torch.cat([self.joined, loss.detach()[None]])
        self.weights = self.weights.to(loss)
        self.sgd.param_groups[0]["lr"] = 0.05 / (1 + self.global_step)
        self.error(loss.detach())
        self.log("error", self.error)
        self.log("loss", loss, sync_dist=self.trainer.world_size > 1)
        self.log("seconds", time.time() - self.time)
        self.time = time.time()
        if self.trainer.is_global_zero:
            self.print("a step", torch.rand(()))
        if self.global_rank == 0:
            self.print("a step", torch.rand(()))

    def configure_optimizers(self):
        self.sgd = torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.05)
        if self.habit == "rate_by_ranks" and is_initialized():
            self.sgd.param_groups[0]["lr"] *= dist.get_world_size()
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.sgd, 0.5)
        return self.sgd

    def train_dataloader(self):
        return DataLoader(points(self.samples), 12, collate_fn=NoisyCollate() if self.habit == "harmless" else None)


class Validating(Module):
    def validation_step(self, batch, batch_idx):
        self.net.centre += batch[0].mean(0)

    def val_dataloader(self):
        return DataLoader(points(5), 2)


class Own(Task):
    def read(self, split):
        return points() if split == "train" else None

    def build_model(self, pretrained):
        return Net(self.config.task.habit)

    def on_train_batch_end(self, *_):
        self.model.end_step()

    def measure(self, batch):
        loss = self.model(*batch, self.global_step)
        if self.config.task.habit == "all_gather":
            loss = self.all_gather(loss, sync_grads=True).mean()
        return Outcome(loss * len(batch[0]), len(batch[0]))
