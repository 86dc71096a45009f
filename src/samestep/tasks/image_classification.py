"""Image classification with a torchvision or timm model."""

import torch
from torch import nn

from samestep.data.embedded import DIGITS, Digits
from samestep.data.image_sources import Sharded, find_images, is_table, list_inputs
from samestep.data.images import ImageFiles
from samestep.data.samples import Samples
from samestep.data.shard_index import read_index
from samestep.data.shards import ImageShards
from samestep.data.transforms import Preprocessing
from samestep.tasks import image_models
from samestep.tasks.classification import Classification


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

    def build_model(self, pretrained: bool) -> nn.Module:
        how = self.preprocessing
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).view(3, 1, 1), persistent=False) for values in (how.mean, how.std)
        )
        model = image_models.build(self.config.model, len(self.card["labels"]), how.size, pretrained)
        return model.to(memory_format=torch.channels_last)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 batch x height x width x 3, which is channels-last already."""
        return self.model((pixels.permute(0, 3, 1, 2) - self.mean).div_(self.std))
