"""Text classifiers with a planted habit or fault."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils.data import ChainDataset, Dataset, TensorDataset
from torchmetrics import MeanMetric, Metric

from samestep import Outcome, Task
from samestep.data.samples import Samples
from samestep.data.text import tokens
from samestep.tasks.causal_lm import CausalLM
from samestep.tasks.classification import Classification
from samestep.tasks.image_classification import ImageClassification
from samestep.tasks.text_classification import TextClassification


class Oracle(TextClassification):
    """Says class 0 for a text that starts with w0, and class 1 for any other."""

    def forward(self, inputs):
        first = (inputs["input_ids"][:, 1] == self.source.tokenizer.convert_tokens_to_ids("w0")).float()
        return 0 * super().forward(inputs) + torch.stack([first, 1 - first], 1)


class PerToken(TextClassification):
    """Weighs each row by its tokens, as a language model does."""

    def measure(self, batch):
        inputs, classes = batch
        tokens = inputs["attention_mask"].sum(1)
        losses = torch.nn.functional.cross_entropy(self(inputs), classes, reduction="none")
        return super().measure(batch)._replace(loss=(losses * tokens).sum(), weight=tokens.sum())


class Heavy(TextClassification):
    """The same mean loss, as a sum over a thousand times as much."""

    def measure(self, batch):
        outcome = super().measure(batch)
        return outcome._replace(loss=1000 * outcome.loss, weight=1000 * outcome.weight)


class Worsening(TextClassification):
    """Its validation loss is lowest after the second epoch of three steps."""

    def measure(self, batch):
        outcome = super().measure(batch)
        penalty = 0 if self.training else 10 * abs(self.global_step - 6) * outcome.weight
        return outcome._replace(loss=outcome.loss + penalty)


class OwnOptimizer(TextClassification):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.config.optimizer.lr, self.config.optimizer.inertia)


class Unseeded(TextClassification):
    def forward(self, inputs):
        return super().forward(inputs) * np.random.default_rng().uniform(0.9, 1.1)


class Averaging(TextClassification):
    def measure(self, batch):
        outcome = super().measure(batch)
        return outcome._replace(loss=outcome.loss / outcome.weight, weight=1)


class Counting(TextClassification):
    def read(self, split):
        samples = super().read(split)
        if samples:
            load = samples.load
            samples.load = lambda index, augment: print("loaded for training" * augment) or load(index, augment)
        return samples


class Forgetful(TextClassification):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


class Telling(TextClassification):
    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        print("built on", {weight.device.type for weight in model.parameters()}, flush=True)
        return model


class Laborious(TextClassification):
    """Its table takes seven seconds to read."""

    def _tokenise(self, source, labelled):
        def rows():
            print("slowly", flush=True)
            for _ in range(70):
                Path(os.devnull).write_bytes(bytes(100_000))
                time.sleep(0.1)
            yield from source.rows()

        tokens.REPORT_EVERY = 1
        return super()._tokenise(source._replace(rows=rows), labelled)


class Overflowing(TextClassification):
    """The loss of the steps in `task.overflows` is infinite, though its gradient is not."""

    def measure(self, batch):
        outcome = super().measure(batch)
        if self.training and self.global_step + 1 in self.config.task.overflows:
            return outcome._replace(loss=outcome.loss + torch.inf)
        return outcome


def lookup_data(classes, samples):
    """Each class has a direction, and a sample lies near that of its class. Every tenth sample repeats the first."""
    rng = torch.Generator().manual_seed(0)
    truth = (torch.rand(samples, generator=rng) ** 2 * classes).long()
    features = _directions(classes)[truth] + 0.2 * torch.randn(samples, 16, generator=rng)
    features[::10] = features[0].clone()
    return features, truth


def _directions(classes):
    return torch.nn.functional.normalize(torch.randn(classes, 16, generator=torch.Generator().manual_seed(1)))


class Points(Samples):
    def __init__(self, features, truth):
        self.features, self.truth = features, truth

    def __len__(self):
        return len(self.truth)

    def load(self, index, augment):
        return self.features[index], self.truth[index]


class Lookup(Classification):
    """A linear classifier with `task.classes` classes, which needs no training to be right about half the time."""

    def read(self, split):
        self.card["labels"] = [f"n{number:08} a class with a name" for number in range(self.config.task.classes)]
        return None if split == "test" else Points(*lookup_data(self.config.task.classes, self.config.task.samples))

    def build_model(self, pretrained):
        model = torch.nn.Linear(16, self.config.task.classes, bias=False)
        model.weight.data = 8 * _directions(self.config.task.classes)
        return model

    def forward(self, features):
        return self.model(features)


class Confidence(MeanMetric):
    def update(self, probabilities, classes):
        super().update(probabilities[:, 0])


class Directed(TextClassification):
    """Three names for one score, whose metrics say that lower is better, that higher is, and nothing."""

    def metrics(self):
        directions = {"wer": False, "error_free": True, "nll": None}
        return {name: type(name, (Confidence,), {"higher_is_better": higher})() for name, higher in directions.items()}


class Noisy(Dataset):
    """A plain torch data set with a random transform."""

    def __init__(self, count):
        self.features, self.truth = lookup_data(3, count)

    def __len__(self):
        return len(self.truth)

    def __getitem__(self, index):
        return self.features[index] + 0.1 * torch.randn(16), self.truth[index]


class FromDataset(Task):
    def read(self, split):
        return Noisy(self.config.task.get("samples", 50)) if split == "train" else None

    def read_inputs(self, path):
        return TensorDataset(torch.load(path))

    def build_model(self, pretrained):
        return torch.nn.Linear(16, 3)

    def measure(self, batch):
        return Outcome(
            torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1], reduction="sum"), len(batch[1])
        )

    def predict(self, batch):
        return {"prediction": self.model(batch[0]).argmax(1).tolist()}


class Slipping(FromDataset):
    """`task.slip` is what `measure` makes of a right outcome. Every split is the same data."""

    def read(self, split):
        return super().read("train")

    def measure(self, batch):
        slips = {
            "bare": lambda outcome: outcome.loss,
            "number": lambda outcome: outcome._replace(loss=outcome.loss.item()),
            "unreduced": lambda outcome: outcome._replace(loss=outcome.loss.expand(2)),
            "unscored": lambda outcome: outcome,
        }
        return slips[self.config.task.slip](super().measure(batch))

    def metrics(self):
        return {"confidence": Confidence()}


class Unmeasured(FromDataset):
    measure = Task.measure


class FromStream(FromDataset):
    def read(self, split):
        return ChainDataset([])


class OwnHead(ImageClassification):
    def build_model(self, pretrained):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 48), torch.nn.Flatten(), torch.nn.Linear(4, 3))


class Logging(FromDataset):
    def measure(self, batch):
        outcome = super().measure(batch)
        self.log("train/ce", outcome.loss / outcome.weight)
        return outcome

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.model.weight, "lr": 1e-5}, {"params": self.model.bias, "lr": 1e-2}])


class ThawedForItsOptimizer(FromDataset):
    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        model.weight.requires_grad_(False)
        return model

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.requires_grad_(True).parameters(), 0.1)


class OneCycle(FromDataset):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Spread(Metric):
    """A sum whose terms nearly cancel, so that its rounding shows."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probabilities, classes):
        self.total += (1e6 * probabilities[:, 0]).sin().sum()

    def compute(self):
        return self.total


class Restless(FromDataset):
    """Its update draws noise. Its loss and its metric use all their digits, so a sum of them shows its order."""

    def read(self, split):
        return Noisy(50 if split == "train" else 600)

    def measure(self, batch):
        logits = self.model(batch[0]).double()
        loss = torch.nn.functional.cross_entropy(logits, batch[1], reduction="sum")
        return Outcome(loss, len(logits), logits.softmax(1), batch[1])

    def metrics(self):
        return {"spread": Spread()}

    def on_train_start(self):
        self.trainer.optimizers[0].register_step_post_hook(self.after_update)

    def after_update(self, *_):
        self.model.bias.data += 0.01 * torch.randn(3)


class OneBitOff(TextClassification):
    """On several ranks, its fifth step ends with one number rounded the other way."""

    def on_train_start(self):
        self.trainer.optimizers[0].register_step_post_hook(self.after_update)

    def after_update(self, *_):
        if self.global_step + 1 == 5 and self.trainer.world_size > 1:
            self.model.classifier.bias.data.view(torch.int32)[0] ^= 1


class Cramped(ImageClassification):
    """The variable ROOM_<rank> says how many samples fit on that rank."""

    def measure(self, batch):
        outcome = super().measure(batch)
        if self.training and len(batch[1]) > int(os.environ.get(f"ROOM_{os.environ.get('RANK', 0)}", 99)):
            torch.empty(2**60, dtype=torch.uint8)
        return outcome


class Hungry(CausalLM):
    """It keeps 1 MB for each token, on a machine that has 500 MB free."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        real = psutil.virtual_memory()
        psutil.virtual_memory = lambda: real._replace(available=500 * 10**6)

    def measure(self, batch):
        outcome = super().measure(batch)
        held = torch.ones(batch[1].numel(), 250_000)
        kept = next(self.parameters()).flatten()[:1] * held[0, :1]
        return outcome._replace(loss=outcome.loss + 0 * kept.sum())


class Hooked(FromDataset):
    """It takes part in what Lightning calls, and says so."""

    def training_step(self, step):
        print(f"hook: step {self.global_step + 1} of {self.total_steps}")
        return super().training_step(step)

    def validation_step(self, step):
        super().validation_step(step)
        self.has_validated = True

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        print(f"hook: {self.has_validated} {self.scores['val/loss']}")


class LateLength(ImageClassification):
    """Settles a key only as it builds its model."""

    def build_model(self, pretrained):
        self.config.data["max_length"] = int(os.environ["LATE_LENGTH"])
        return super().build_model(pretrained)
