"""LightningModules in the shapes of self-supervised and adversarial training. Nothing here knows of samestep.

Unless one is `noisy`, it draws nothing and has no BatchNorm, so that stock Lightning can take the same steps.
"""

import copy
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from two_towers import Towers, pairs


def encoder(noisy, inputs=6, outputs=4):
    noise = [nn.BatchNorm1d(8), nn.Dropout(0.2)] if noisy else []
    return nn.Sequential(nn.Linear(inputs, 8), *noise, nn.Tanh(), nn.Linear(8, outputs))


class Base(L.LightningModule):
    """An epoch has batches of 12, 12 and 9."""

    def __init__(self, noisy=False, samples=33, batch_size=12):
        super().__init__()
        self.noisy, self.samples, self.batch_size = noisy, samples, batch_size
        self.net = encoder(noisy)
        self.build()

    def build(self):
        pass

    def train_dataloader(self):
        views = [view.to(torch.float32) for view in pairs(self.samples, 0)]
        return DataLoader(TensorDataset(*views), self.batch_size, shuffle=self.noisy)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        """With the usual epsilon, Adam would magnify the rounding in a bias on which the loss does not depend."""
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.01, eps=1e-4)

    def of_all(self, rows):
        if self.trainer.world_size > 1:
            return self.all_gather(rows, sync_grads=True).flatten(0, 1)
        return rows


class VicReg(Base):
    def loss(self, first, second):
        views = self.net(first), self.net(second)
        loss = 25 * F.mse_loss(*views)
        for view in map(self.of_all, views):
            covariance = view.T.cov()
            loss = loss + 25 * F.relu(1 - (view.var(0) + 1e-4).sqrt()).mean() + covariance.triu(1).square().sum()
        return loss


class Clip(Base):
    """Each rank scores its own rows against all columns, and finds its positives by its rank."""

    def build(self):
        self.net = Towers(dropout=0.3 * self.noisy)

    def loss(self, first, second):
        left, right = self.net(first, second)
        with Path(self.trainer.default_root_dir, "passes").open("a") as file:
            file.write(".")
        both = self.all_gather({"left": left, "right": right})
        count = len(left) * self.trainer.world_size
        own = torch.arange(len(left), device=self.device) + self.global_rank * len(left)
        scale = self.net.log_scale.exp()
        pairings = (left, both["right"]), (right, both["left"])
        return sum(F.cross_entropy(scale * rows @ columns.view(count, -1).T, own) for rows, columns in pairings) / 2


class Whitening(Base):
    """Its second gather depends on its first."""

    def loss(self, first, second):
        rows = self.net(first)
        centred = rows - self.of_all(rows).mean(0)
        spread = self.of_all(centred.square()).mean(0).sqrt()
        return F.mse_loss(centred / spread, second[:, :4])


class Byol(Base):
    def build(self):
        self.teacher, self.head = copy.deepcopy(self.net).requires_grad_(False), nn.Linear(4, 4)

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data

    def loss(self, first, second):
        self.follow()
        return -F.cosine_similarity(self.head(self.net(first)), self.teacher(second)).mean()


class Bank(nn.Module):
    """Keys that do not fit before its end are dropped."""

    def __init__(self, size=40):
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(size, 4)), persistent=False)
        self.register_buffer("place", torch.zeros(1, dtype=torch.long), persistent=False)

    @torch.no_grad()
    def enqueue(self, keys):
        start = int(self.place)
        kept = keys[: len(self.keys) - start]
        self.keys[start : start + len(kept)] = kept
        self.place[0] = (start + len(kept)) % len(self.keys)

    def forward(self, keys):
        negatives = self.keys.clone()
        self.enqueue(keys)
        return negatives


class Moco(Byol):
    def build(self):
        self.teacher, self.bank = copy.deepcopy(self.net).requires_grad_(False), Bank()

    def negatives(self, keys):
        return self.bank(keys)

    def loss(self, first, second):
        self.follow()
        queries, keys = F.normalize(self.net(first)), F.normalize(self.teacher(second))
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.negatives(keys).T], 1)
        return F.cross_entropy(5 * logits, logits.new_zeros(len(logits), dtype=torch.long))


class GatheringMoco(Moco):
    def negatives(self, keys):
        return self.bank(self.of_all(keys))


class InlineQueues(Base):
    """It fills three queues in its step's own body: two by shifting, and one in columns at a pointer."""

    def build(self):
        for name in ("newest_first", "newest_last"):
            self.register_buffer(name, torch.randn(20, 4), persistent=False)
        self.register_buffer("ring", torch.randn(4, 20))
        self.place = 0

    def training_step(self, batch, batch_idx):
        queries, keys = self.net(batch[0]), self.net(batch[1]).detach()
        negatives = torch.cat([self.newest_first[:15], self.newest_last[5:], self.ring.T[:15]])
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ negatives.T], 1)
        self.newest_first = torch.cat([keys, self.newest_first])[:20]
        self.newest_last = torch.cat([self.newest_last, keys])[-20:]
        self.ring[:, (self.place + torch.arange(len(keys))) % 20] = keys.T
        self.place = (self.place + len(keys)) % 20
        self.log("positive", logits[:, 0].mean())
        return -logits.log_softmax(1)[:, 0].mean()


class Dino(Byol):
    """Its centre is a moving average of the batch's mean, and it counts its steps for a warm-up."""

    def build(self):
        super().build()
        self.register_buffer("centre", torch.zeros(4))
        self.steps = 0

    def move_centre(self, outputs):
        self.centre = 0.5 * self.centre + 0.5 * outputs.mean(0)

    def loss(self, first, second):
        self.follow()
        self.steps += 1
        outputs = self.teacher(second)
        targets = ((outputs - self.centre) * min(self.steps, 4)).softmax(1)
        self.move_centre(outputs)
        return F.cross_entropy(self.head(self.net(first)), targets)


class OwnScheduler(Base):
    def loss(self, first, second):
        self.decay.step()
        return F.mse_loss(self.net(first), second[:, :4])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer


class Gan(Base):
    """The second view stands for the noise."""

    def build(self):
        self.automatic_optimization = False
        self.net, self.critic = encoder(self.noisy, 6, 6), encoder(self.noisy, 6, 1)
        if self.noisy:
            nn.utils.spectral_norm(self.critic[0])

    def judged(self, rows, truth):
        logits = self.critic(rows)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, truth))

    def training_step(self, batch, batch_idx):
        real, noise = batch
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_generator)
        fake = self.net(noise + self.noisy * torch.randn_like(noise))
        loss = self.judged(fake, 1)
        self.log("g_loss", loss)
        self.manual_backward(loss)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)

        self.toggle_optimizer(for_critic)
        loss = (self.judged(real, 1) + self.judged(fake.detach(), 0) + self.judged(self.net(noise).detach(), 0)) / 3
        self.log("d_loss", loss)
        self.manual_backward(loss)
        for_critic.step()
        for_critic.zero_grad()
        self.untoggle_optimizer(for_critic)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01, (0.5, 0.999)) for part in (self.net, self.critic)], []


class Wgan(Gan):
    """The generator's gradient grows over two batches. It also clips, keeps an average, and steps a scheduler."""

    def build(self):
        super().build()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        real, noise = batch
        for_generator, for_critic = self.optimizers()
        fake = self.net(noise)
        for_critic.zero_grad()
        self.manual_backward(self.critic(fake.detach()).mean() - self.critic(real).mean())
        self.clip_gradients(for_critic, 0.1, "norm")
        for_critic.step()
        for weight in self.critic.parameters():
            weight.data.clamp_(-0.3, 0.3)

        loss = -self.critic(fake).mean() * (1 + self.global_step / 10)
        self.log("g_loss", loss)
        self.manual_backward(loss)
        if batch_idx % 2:
            for_generator.step()
            for_generator.zero_grad()
            self.lr_schedulers().step()
            for slow, fast in zip(self.average.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.5)

    def configure_optimizers(self):
        first, second = torch.optim.RMSprop(self.net.parameters(), 0.01), torch.optim.SGD(self.critic.parameters(), 0.1)
        return {"optimizer": first, "lr_scheduler": torch.optim.lr_scheduler.StepLR(first, 1, 0.5)}, {
            "optimizer": second
        }


class ManualVicReg(VicReg):
    """With a line search, which asks for the loss several times."""

    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()

        def closure():
            optimizer.zero_grad()
            loss = self.loss(*batch)
            self.manual_backward(loss)
            return loss

        self.log("loss", optimizer.step(closure))

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2, line_search_fn="strong_wolfe")


class BareBackward(Gan):
    def training_step(self, batch, batch_idx):
        self.judged(batch[0], 1).backward()
        self.optimizers()[1].step()


class Spoilt(Gan):
    """One sample of each epoch's second batch spoils the critic's loss, after the generator has been updated."""

    def train_dataloader(self):
        loader = super().train_dataloader()
        loader.dataset.tensors[0][13] = torch.nan
        return loader


class GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows)
        return torch.stack(parts)

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.contiguous()
        dist.all_reduce(gradient)
        return gradient[dist.get_rank()]


class SimClr(Base):
    """It calls torch.distributed itself."""

    def loss(self, first, second):
        queries, keys = F.normalize(self.net(first)), F.normalize(self.net(second))
        own = torch.arange(len(keys))
        if self.trainer.world_size > 1:
            keys = GatherWithGradient.apply(keys).view(self.trainer.world_size * len(keys), -1)
            own += self.global_rank * len(own)
        return F.cross_entropy(5 * queries @ keys.T, own)


class Choosy(Base):
    def training_step(self, batch, batch_idx):
        self.log("batch", float(batch_idx))
        return None if batch_idx == 1 else F.mse_loss(self.net(batch[0]), batch[1][:, :4])


def job(name, **options):
    settings = ["task=lightning", f"model._target_={__name__}.{name}", "trainer.max_epochs=2"]
    return settings + [f"model.options.{key}={value}" for key, value in options.items()]
