"""Image classification with a torchvision or timm model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from samestep.data.embedded import DIGITS, Digits
from samestep.data.image_sources import Sharded, find_images, is_table, list_inputs
from samestep.data.images import ImageFiles
from samestep.data.samples import Samples
from samestep.data.shard_index import read_index
from samestep.data.shards import ImageShards
from samestep.data.transforms import Preprocessing, prepare
from samestep.engine.task import Outcome, Outputs
from samestep.tasks import image_models
from samestep.tasks.classification import Classification
from samestep.tasks.image_convolutions import multiply_small_maps
from samestep.tasks.image_export import export_model


class ImageClassification(Classification):
    @property
    def preprocessing(self) -> Preprocessing:
        if "preprocessing" not in self.card:
            found = image_models.preprocessing(self.config.model, self.config.data.image_size)
            self.card["preprocessing"] = found._asdict()
        return Preprocessing(**self.card["preprocessing"])

    def read(self, split: str) -> Samples | None:
        data, how = self.config.data, self.preprocessing
        if data.root is None:
            self.classes_of(DIGITS, "the embedded data")
            return Digits(how, data) if split == "train" else None
        found = find_images(data.root, split, data)
        if isinstance(found, Sharded):
            return ImageShards(*found, self.classes_of([*found.contents["counts"]], found.folder).tolist(), how, data)
        return found and ImageFiles(found, self.classes_of(found.class_names(), found.folder), how, data)

    def read_inputs(self, place: str) -> Samples:
        data = self.config.data
        if index := read_index(place):
            return ImageShards(place, index, [0] * len(index["counts"]), self.preprocessing, data)
        return ImageFiles(list_inputs(place, data), None, self.preprocessing, data, by_row=is_table(place))

    def batch_of(self, items: Sequence[Any]) -> Any:
        images = (item if isinstance(item, Image.Image) else Image.open(item) for item in items)
        return torch.from_numpy(np.stack([prepare(image, self.preprocessing, "none") for image in images])), None

    def build_model(self, pretrained: bool) -> nn.Module:
        how = self.preprocessing
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).repeat(how.size), persistent=False) for values in (how.mean, how.std)
        )
        model = image_models.build(self.config.model, len(self.card["labels"]), how.size, pretrained)
        if self.config.model.freeze_backbone:
            image_models.freeze_backbone(model)
        multiply_small_maps(model)
        kinds = [(v2.MixUp, self.config.task.mixup), (v2.CutMix, self.config.task.cutmix)]
        self.mixers = [kind(alpha=alpha, num_classes=len(self.card["labels"])) for kind, alpha in kinds if alpha]
        return model.to(memory_format=torch.channels_last)

    def measure(self, batch: Any) -> Outcome:
        if self.training and self.mixers:  # within the micro-batch, from the generator that is seeded for it
            mixer = self.mixers[torch.randint(len(self.mixers), ())]
            pixels, shares = mixer(batch[0].permute(0, 3, 1, 2).to(self.mean.dtype), batch[1])
            batch = pixels.permute(0, 2, 3, 1), shares.to(self.mean.dtype)
        return super().measure(batch)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(self._normalised(pixels))

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """From batch x height x width x 3, which is channels-last already. Whole rows vectorise, and triples do not."""
        rows = pixels.flatten(2).to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)

    def export(self, folder: Path) -> Outputs:
        how, model, labels = self.preprocessing, self.config.model, self.card["labels"]
        pixels = torch.randint(256, (3, how.size, how.size, 3), generator=torch.Generator().manual_seed(0))
        about = {"format": 1, "model": model.name, "options": model.options.plain(), "labels": labels}
        blank = image_models.build(model, len(labels), how.size, pretrained=False)
        return Outputs(self(pixels), export_model(self.model, blank, self._normalised(pixels), how, about, folder))
