"""Text classification with a Hugging Face encoder."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from samestep.data.embedded import docstrings
from samestep.data.samples import Samples
from samestep.data.splits import find_table
from samestep.data.tables import read_table
from samestep.data.texts import Texts
from samestep.tasks.classification import Classification
from samestep.tasks.text_models import TextModel


class TextClassification(Classification):
    @cached_property
    def source(self) -> TextModel:
        return TextModel(self.config.model, self.card)

    def read(self, split: str) -> Samples | None:
        data = self.config.data
        if data.root is None and split == "train":
            texts, labels = docstrings()
            return self._tokenise(texts, self.classes_of(labels, "the embedded data"))
        if data.root is None or not (path := find_table(Path(data.root), split)):
            return None
        texts, labels = read_table(path, [data.text_column, data.label_column])
        return self._tokenise(texts, self.classes_of(labels, path))

    def read_inputs(self, path: Path) -> Samples:
        (texts,) = read_table(path, [self.config.data.text_column])
        return self._tokenise(texts, None)

    def _tokenise(self, texts: list[str], classes: np.ndarray | None) -> Texts:
        return Texts(texts, classes, self.source.tokenizer, self.source.limit(self.config.data.max_length))

    def build_model(self, pretrained: bool) -> nn.Module:
        labels = dict(enumerate(self.card["labels"]))
        fields = {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
        return self.source.build("AutoModelForSequenceClassification", pretrained, fields)

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**inputs).logits
