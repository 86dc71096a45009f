"""Text classification with a Hugging Face encoder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.data.digests import digest
from samestep.data.embedded import docstrings
from samestep.data.samples import Samples
from samestep.data.splits import find_table
from samestep.data.tables import Table
from samestep.data.texts import Texts, list_source, table_source
from samestep.data.tokens import Encoded, Source
from samestep.engine.task import Outputs
from samestep.tasks.classification import Classification
from samestep.tasks.long_texts import shortened_row
from samestep.tasks.text_models import TextModel, count_truncated

FIRST_TOKEN_HEADS = ("bert", "camembert", "deberta-v2", "distilbert", "electra", "roberta", "xlm-roberta")


def keep_first_token(model: Any) -> None:
    """These heads read only the first token, so after its attention the last layer need not compute the others."""
    kind, base = model.config.model_type, model.base_model
    if kind in FIRST_TOKEN_HEADS and not getattr(model.config, "chunk_size_feed_forward", 0):
        distilled = kind == "distilbert"
        after_attention = (
            base.transformer.layer[-1].sa_layer_norm if distilled else base.encoder.layer[-1].attention.output
        )
        after_attention.register_forward_pre_hook(lambda _, inputs: tuple(states[:, :1] for states in inputs))


class TextClassification(Classification):
    @cached_property
    def source(self) -> TextModel:
        return TextModel(self.config.model, self.card, trust=self.config.get("trust_checkpoint", False))

    @property
    def limit(self) -> int | None:
        return self.source.limit(self.config.data.max_length)

    def read(self, split: str) -> Samples | None:
        data = self.config.data
        if data.root is None and split == "train":
            rows = list_source("the embedded data", docstrings())
        elif data.root and (place := find_table(data.root, split)):
            rows = table_source(Table(place, data), *self._columns(), data.label_column)
        else:
            return None
        texts = self._tokenise(rows, labelled=True)
        texts.number_labels(self.classes_of)
        return texts

    def read_inputs(self, place: str) -> Samples:
        return self._tokenise(table_source(Table(place, self.config.data), *self._columns()), labelled=False)

    def batch_of(self, items: Sequence[Any]) -> Any:
        columns = self._shortened([list(item) if len(self._columns()) == 2 else [item] for item in items])
        found = self.source.tokenizer(
            *columns, padding=True, truncation=True, max_length=self.limit, return_tensors="pt"
        )
        return dict(found), None

    def _columns(self) -> list[str]:
        return [column for column in (self.config.data.text_column, self.config.data.text_pair_column) if column]

    def _shortened(self, rows: list[list[str]]) -> list[list[str]]:
        """The rows' texts as columns, without the parts that truncation would drop anyway."""
        tokenizer, limit = self.source.tokenizer, self.limit
        return [list(column) for column in zip(*(shortened_row(tokenizer, row, limit) for row in rows), strict=True)]

    def _tokenise(self, source: Source, labelled: bool) -> Texts:
        tokenizer, limit = self.source.tokenizer, self.limit

        def encode(rows: list[list[str]]) -> Encoded:
            columns = self._shortened([row[:-1] if labelled else row for row in rows])
            labels = [row[-1].strip() for row in rows] if labelled else None
            found = tokenizer(*columns, truncation=True, max_length=limit, return_attention_mask=False)
            types = found.get("token_type_ids") if len(columns) == 2 else None
            return Encoded(found["input_ids"], count_truncated(found, limit), types, labels)

        key = digest(source.key, self.source.digest, limit, labelled)
        return Texts(
            source._replace(key=key), encode, tokenizer, self.config.data.cache_dir, tokenizer.padding_side == "left"
        )

    def build_model(self, pretrained: bool) -> nn.Module:
        labels = dict(enumerate(self.card["labels"]))
        fields = {"id2label": labels, "label2id": {name: index for index, name in labels.items()}}
        model = self.source.build("AutoModelForSequenceClassification", pretrained, fields)
        keep_first_token(model)
        return model

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**inputs).logits

    def export(self, folder: Path) -> Outputs:
        self.source.tokenizer.model_max_length = self.limit or 10**9
        return self.source.export(self.model, folder)
