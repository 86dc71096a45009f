"""Image classification with a torchvision or timm model."""

from pathlib import Path

import torch
from torch import nn

from samestep.data.embedded import DIGITS, Digits
from samestep.data.images import ImageFiles, folder_labels, list_images
from samestep.data.samples import Samples
from samestep.data.splits import find_folder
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
        data = self.config.data
        if data.root is None:
            self.classes_of(DIGITS, "the embedded data")
            return Digits(self.preprocessing, data.augment) if split == "train" else None
        if not (folder := find_folder(Path(data.root), split)):
            return None
        names = list_images(folder)
        classes = self.classes_of(folder_labels(folder, names), folder)
        return ImageFiles(folder, names, classes, self.preprocessing, data.augment)

    def read_inputs(self, path: Path) -> Samples:
        folder, names = (path, list_images(path)) if path.is_dir() else (path.parent, [path.name])
        return ImageFiles(folder, names, None, self.preprocessing, "none")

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
