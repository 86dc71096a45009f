"""Tasks that build or change their models in their own ways."""

import torch
import torchvision
import transformers
from lightning import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep.models import images
from samestep.tasks.image_classification import ImageClassification
from samestep.tasks.text_classification import TextClassification


def _loaded(task):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(task.config.model.name, num_labels=len(task.card["labels"]))


class Loaded(TextClassification):
    def build_model(self, pretrained):
        return _loaded(self)


class LoadedToTrain(TextClassification):
    def build_model(self, pretrained):
        return _loaded(self).train()


class Commented(TextClassification):
    def build_model(self, pretrained):
        # The runner loads config.model.weights afterwards.
        return super().build_model(pretrained)


class WithOwnKey(TextClassification):
    def build_model(self, pretrained):
        self.card["version"] = getattr(self.config.model, "weigh" + "ts")
        return super().build_model(pretrained)


class WithTeacher(TextClassification):
    def build_model(self, pretrained):
        model = nn.ModuleDict({"student": _loaded(self), "teacher": _loaded(self).requires_grad_(False)})
        model["steady"] = nn.BatchNorm1d(3).eval()
        return model


class WideHead(TextClassification):
    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        model.classifier = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, len(self.card["labels"])))
        return model


class Tempered(TextClassification):
    def forward(self, inputs):
        return super().forward(inputs) / 2


class OtherPooling(ImageClassification):
    """Its weights have the stock model's names and shapes."""

    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        model.global_pool.pool = nn.AdaptiveMaxPool2d(1)
        return model


class FrozenInEvalMode(ImageClassification):
    def build_model(self, pretrained):
        model = torchvision.models.squeezenet1_1(num_classes=3)
        model.features[1] = nn.BatchNorm2d(64)
        images.freeze_backbone(model)
        return model.eval()


class Thaw(Callback):
    """Changes a frozen weight after the first step."""

    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step == 1:
            task.model.get_input_embeddings().weight.data.add_(0.1)


class Probing(LightningModule):
    """A frozen layer from a file, a frozen one by chance, and a head."""

    def __init__(self, file):
        super().__init__()
        self.loaded, self.drawn, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.loaded.load_state_dict(torch.load(file))
        self.loaded.requires_grad_(False), self.drawn.requires_grad_(False)

    def training_step(self, batch):
        return self.head(self.drawn(self.loaded(batch[0]))).square().mean()

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.eye(4)), batch_size=2)
