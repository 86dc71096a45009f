"""Callbacks, tasks and models for the tests on a GPU, real or stand-in."""

import itertools
import json
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
import transformers
from ordinary_modules import Autoencoder, Net, pictures
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric, MeanSquaredError

import samestep
from samestep.tasks.causal_lm import CausalLM
from samestep.tasks.text_classification import TextClassification

SOURCE = Path(samestep.__file__).parent


def probe(name):
    return f"+callbacks.{name}={{_target_:gpu_probes.{name}}}"


def seen(run, name, rank=0):
    return json.loads((run.path / f"{name}{rank}.json").read_text())


class Probe(L.Callback):
    def keep(self, trainer, value):
        Path(trainer.default_root_dir, f"{type(self).__name__}{trainer.global_rank}.json").write_text(json.dumps(value))


class Placement(Probe):
    def on_fit_start(self, trainer, task):
        self.pinned, move = set(), task.transfer_batch_to_device

        def watched(step, *more):
            self.pinned |= {micro.batch[1].is_pinned() for micro in step.micro_batches}
            return move(step, *more)

        task.transfer_batch_to_device = watched

    def teardown(self, trainer, task, stage):
        """Lightning has torn its strategy down by now."""
        states = [value for state in trainer.optimizers[0].state.values() for value in state.values() if value.ndim]
        module = torch.get_device_module(trainer.strategy.root_device)
        found = {
            "pinned": sorted(self.pinned),
            "workers": trainer.train_dataloader.num_workers,
            "on_cpu_at_the_end": any(tensor.is_cpu for tensor in (*task.parameters(), *states)),
            "uuid": str(module.get_device_properties(trainer.strategy.root_device).uuid),
            "backend": torch.distributed.get_backend() if torch.distributed.is_initialized() else None,
            "tf32": [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32],
            "fused": trainer.optimizers[0].param_groups[0].get("fused"),
        }
        self.keep(trainer, found)


class Logging(TextClassification):
    """It logs in every way that needs an exact sum."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = MeanMetric(nan_strategy="disable")

    def measure(self, batch):
        outcome = super().measure(batch)
        self.mean.update(outcome.loss.detach()[None], torch.ones_like(outcome.loss)[None])
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        self.log("train/summed", outcome.loss, on_step=True, on_epoch=True)
        self.log("train/largest", outcome.loss, reduce_fx="max")
        return outcome


class Scoring(L.LightningModule):
    """It logs values and holds metrics. With `tallies` it also keeps sums and a list, on the device and on the host."""

    def __init__(self, tallies=False, unused=False, batch_size=8, fused=True):
        super().__init__()
        self.fused = fused
        self.spare = nn.Linear(1, 1) if unused else None
        self.net, self.batch_size = Net(batch_norm=True), batch_size
        self.error, self.mean = MeanSquaredError(), MeanMetric(nan_strategy="disable")
        self.tallies, self.total, self.right, self.seen, self.losses = tallies, 0.0, 0, 0, []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.error(logits[:, 0], batch[1])
        self.mean.update(loss[None], torch.ones_like(loss)[None])
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.log("train_error", self.error, on_epoch=True)
        self.log("train_mean", self.mean, on_step=False, on_epoch=True)
        self.log("largest", logits.max(), reduce_fx="max")
        if self.tallies:
            self.total += loss.detach()
            self.right += (logits.argmax(1) == batch[1]).sum()
            self.seen += len(logits)
            self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        if self.tallies:
            self.log_dict({"total": self.total, "right": self.right, "seen": self.seen, "second": self.losses[1]})

    def train_dataloader(self):
        return DataLoader(TensorDataset(*pictures(96, 0)), self.batch_size, pin_memory=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


class Waits(Probe):
    """Keeps each wait of the host for the GPU in step 6, whoever causes it: its line, and whether it drains the GPU.

    The first steps are left out, because samestep observes the model in them.
    """

    first = 5

    def __init__(self):
        self.kept = SimpleNamespace(found=[])  # For a change in its own attributes, samestep would wait.

    def on_train_start(self, trainer, task):
        """It goes from one update to the next. For a hook of the batch, each step's logged values would be read."""
        done = itertools.count(1)
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.watch(trainer, task, next(done)))

    def watch(self, trainer, task, done):
        module = torch.get_device_module(task.device)
        if done == self.first:
            self.kept.catching = warnings.catch_warnings(action="always")
            self.kept.catching.__enter__()
            warnings.showwarning = self.note
            module.set_sync_debug_mode("warn")
        elif done == self.first + 1:
            module.set_sync_debug_mode("default")
            self.kept.catching.__exit__()
            self.keep(trainer, self.kept.found)

    def note(self, message, category, filename, line, *_):
        if "called a synchronizing" in str(message):
            ours = [frame for frame in traceback.extract_stack() if Path(frame.filename).is_relative_to(SOURCE)]
            callers = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(ours[-3:])]
            place = {"place": f"{Path(filename).name}:{line}", "callers": callers}
            self.kept.found.append(
                place | {"ours": Path(filename).is_relative_to(SOURCE), "drains": "drains" in str(message)}
            )


class ScoringWaits(Waits):
    """The same from the start of the third batch of a validation to the start of the fourth."""

    first = 2

    def on_train_start(self, *_):
        pass

    def on_validation_batch_start(self, trainer, task, _, index):
        self.watch(trainer, task, index)


class HeldForBackward(Probe):
    """Keeps the bytes that the last forward pass leaves on the GPU, and those of the whole model in float32."""

    def on_train_batch_start(self, *_):
        self.before = torch.accelerator.memory_allocated()

    def on_before_backward(self, trainer, task, loss):
        whole = sum(4 * weight.numel() for weight in task.parameters())
        self.keep(trainer, [torch.accelerator.memory_allocated() - self.before, whole])


class Activations(Probe):
    """Keeps how many activations a forward pass runs."""

    def on_train_start(self, trainer, task):
        self.count = 0
        for layer in task.modules():
            if isinstance(layer, nn.SiLU):
                layer.register_forward_hook(lambda *_: setattr(self, "count", self.count + 1))

    def on_before_backward(self, trainer, *_):
        self.keep(trainer, self.count)


class Streams(Probe):
    def on_train_end(self, trainer, task):
        self.keep(trainer, torch.standin.variable("streams").value)


class Contexts(Probe):
    """Keeps the GPUs that any thread of the rank has used, on each of which CUDA would hold half a gigabyte."""

    def teardown(self, trainer, task, stage):
        used = torch.standin.variable("contexts").value
        self.keep(trainer, [index for index in range(torch.standin.device_count()) if used >> index & 1])


class Attention(Probe):
    def on_train_batch_start(self, trainer, *_):
        self.keep(trainer, torch.backends.cuda.cudnn_sdp_enabled())


class HubKernels(Probe):
    def on_validation_start(self, trainer, task):
        self.keep(trainer, [task.model.use_kernels])


class OwnLoading(CausalLM):
    def build_model(self, pretrained):
        return transformers.AutoModelForCausalLM.from_pretrained(self.config.model.name).train()


class Greedy(TextClassification):
    """Asks for 16 TB in the part of the work that `task.greedy_in` names."""

    def on_fit_start(self):
        self.is_last = self.global_rank == self.trainer.world_size - 1  # Asking within a step would cost the claim.

    def ask(self, part):
        if self.config.task.greedy_in == part and self.is_last:
            torch.empty(2**42, device=self.device)

    def measure(self, batch):
        self.ask("training" if self.training else "evaluation")
        return super().measure(batch)

    def on_before_optimizer_step(self, optimizer):
        self.ask("update")


class Bulky(TextClassification):
    """The tokens of four long rows fit. For more it asks for 16 TB, which takes nothing from other tests on the GPU."""

    def measure(self, batch):
        if self.training and batch[0]["input_ids"].numel() > 170:
            torch.empty(2**42, device=self.device)
        return super().measure(batch)


class LossInFloat64:
    """Logs how far the task's loss is from that of the same logits in float64."""

    def measure(self, batch):
        with torch.random.fork_rng(device_type=self.device.type, devices=[self.device]):  # for the same dropout
            logits = self.model(**batch[0]).logits.detach().double()
        outcome = super().measure(batch)
        exact = nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten(), reduction="sum")
        self.log("loss_error", (outcome.loss.detach() / exact - 1).abs(), reduce_fx="max")
        return outcome


class CheckedText(LossInFloat64, TextClassification):
    pass


class CheckedLM(LossInFloat64, CausalLM):
    pass


class Moving(Autoencoder):
    """Lightning promises that a batch is still on the host in the first of its transfer hooks."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        assert batch[0].is_cpu
        return batch


class Routed(nn.Module):
    """A block that reads weights in float32, as the router of a mixture of experts does."""

    def __init__(self):
        super().__init__()
        self.gain, self.router, self.expert = nn.Parameter(torch.ones(3)), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, hidden):
        hidden = nn.functional.layer_norm(hidden.float(), (3,), self.gain)
        with torch.autocast(hidden.device.type, enabled=False):
            shares = nn.functional.linear(hidden, self.router.weight, self.router.bias).softmax(1)
        return self.expert(hidden) * shares


class Unaware(Routed):
    """It takes the weight while autocast is still on."""

    def forward(self, hidden):
        weight = self.router.weight
        with torch.autocast(hidden.device.type, enabled=False):
            return self.expert(hidden.float() @ weight) * self.gain


def routed(num_classes, aware=True):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), Routed() if aware else Unaware())


def wide_blocks(num_classes):
    """Its weights are far larger than its activations."""
    blocks = [nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.LayerNorm(512), nn.ReLU()) for _ in range(8)]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 512)
    return nn.Sequential(*ends, *blocks, nn.Linear(512, num_classes))


def hoarding(num_classes, megabytes):
    """Its weights take 8 MB. It keeps `megabytes` for each sample, until the backward pass has made every gradient."""

    class Hoard(nn.Module):
        def forward(self, features):
            return features * features.new_ones(len(features), megabytes * 250_000 + 1)[:, :1]

    blocks = [nn.Linear(512, 512) for _ in range(8)]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 512), Hoard()
    model = nn.Sequential(*ends, *blocks, nn.Linear(512, num_classes))
    model.register_forward_pre_hook(lambda *_: print(f"kernels: {torch.get_deterministic_debug_mode()}"))
    return model


def sampling(num_classes):
    """It has a kernel with no deterministic backward pass on CUDA, and no way round it."""

    class Warp(nn.Module):
        def forward(self, maps):
            return nn.functional.grid_sample(maps, maps.new_zeros(len(maps), 1, 1, 2), align_corners=False).flatten(1)

    return nn.Sequential(nn.Conv2d(3, num_classes, 1), Warp())
