"""Text classification and regression with a Hugging Face encoder."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.data.digests import digest
from samestep.data.embedded import labelled_docstrings
from samestep.data.samples import Samples
from samestep.data.text.labelled import LabelledTexts, find_inputs, find_labelled, text_columns
from samestep.data.text.samples import TextBatch, list_source
from samestep.data.text.tokens import Encoded, Source, shortened_columns, truncated_tokens, were_truncated
from samestep.engine.task import Outputs
from samestep.models.text import PROBES, TextModel, keep_first_token
from samestep.models.token_loss import asks_for_balance
from samestep.tasks.bases import HubOutputs, TextTask
from samestep.tasks.classification import PROBLEMS, Classification

READING = 4  # in the token cache's key. Raise it when the same file must give other tokens or notes
LONG_TEXT, LONG_TEXT_BUDGET = 512, 8192  # tokens


class TextClassification(TextTask, HubOutputs, Classification):
    """`task=text_classification`: classification, multi-label or regression of texts or pairs of texts.

    The model is from Hugging Face. This class also has the members of `Classification`.
    """

    problems = tuple(PROBLEMS)

    @cached_property
    def source(self) -> TextModel:
        """The `TextModel` for `model.name`, which holds the tokenizer and builds the network."""
        source = TextModel(self.config.model, self.card, trust=self.config.trust_checkpoint)
        self.settle_length(source)
        return source

    @property
    def limit(self) -> int | None:
        return self.source.limit(self.config.data.max_length)

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        yield from super().describe_data(splits)
        if asks_for_balance(self.source.config):
            yield "warning: output_router_logits has no effect, because a classifier computes no balancing loss."

    def read(self, split: str) -> Samples | None:
        """Return the texts of `split` under `data.root`, or the built-in data if that is not set."""
        data = self.data_settings
        if data.root is None:
            rows = list_source("the built-in data", labelled_docstrings(data)) if split == "train" else None
        else:
            rows = find_labelled(data, split)
        return self.tokenise(rows) if rows else None

    def tokenise(self, rows: Source) -> Samples:
        """Tokenise `rows` and return them as samples. Each row is [text, label] or [text, second text, label]."""
        texts = self._tokenise(rows, labelled=True)
        texts.number_labels(partial(self.named_classes, names=rows.label_names))
        data, trainer = self.config.data, self.config.trainer
        accumulates = trainer["accumulate_grad_batches"] > 1 or trainer["micro_batches"]
        has_own_cut = data.micro_batch_size or data.micro_batch_tokens or accumulates
        if self.chose_length and texts.lengths.max() > LONG_TEXT and not has_own_cut:
            data["micro_batch_tokens"] = LONG_TEXT_BUDGET  # A global batch of them can take hundreds of gigabytes.
        return texts

    def read_inputs(self, path: str) -> Samples:
        return self._tokenise(find_inputs(self.config.data, path), labelled=False)

    def batch_of(self, items: Sequence[Any]) -> Any:
        tokenizer = self.source.tokenizer
        rows = [list(item) if len(text_columns(self.config.data)) == 2 else [item] for item in items]
        for row in rows:  # With no token to attend to, a decoder would read its batch's padding.
            if not "".join(row).strip() and not tokenizer(*row)["input_ids"]:
                row[0] = tokenizer.pad_token
        columns = shortened_columns(tokenizer, rows, self.limit)
        found = tokenizer(*columns, padding=True, truncation=True, max_length=self.limit, return_tensors="pt")
        return TextBatch(dict(found), were_truncated(tokenizer, found, columns, self.limit))

    def _tokenise(self, source: Source, labelled: bool) -> LabelledTexts:
        tokenizer, limit = self.source.tokenizer, self.limit

        def encode(rows: list[list[str]]) -> Encoded:
            encoded = truncated_tokens(tokenizer, [row[:-1] if labelled else row for row in rows], limit)
            encoded.labels = [str(row[-1]).strip() for row in rows] if labelled else None
            return encoded

        key = digest(source.key, self.source.digest, limit, labelled, READING)
        texts = LabelledTexts(
            source._replace(key=key), encode, tokenizer, self.config.data.cache_dir, tokenizer.padding_side == "left"
        )
        self.source.vocabulary.check(texts.arrays["tokens"])
        return texts

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the sequence classifier of `model.name`, with one output for each label."""
        model = self.build_with_labels("AutoModelForSequenceClassification", pretrained)
        keep_first_token(model)
        return model

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Run the model on a tokenizer's tensors, and return logits of batch x labels. Call it as `self(inputs)`."""
        return self.model(**inputs).logits

    def pool(self, features: torch.Tensor, batch: Any) -> torch.Tensor:
        """A decoder's head sees every token, and transformers keeps its output for the last that is no padding."""
        if features.ndim != 3 or features.shape[1] == 1:
            return features
        real = batch[0]["input_ids"] != self.source.config.pad_token_id
        last = (real * torch.arange(real.shape[1], device=real.device)).argmax(1)
        return features[torch.arange(len(last)), last]

    def export(self, folder: Path) -> Outputs:
        return self._export(partial(self.source.export, self.model, folder))

    def export_adapter(self, folder: Path) -> Outputs:
        return self._export(partial(self.source.export_adapter, self.model, folder))

    def _export(self, write: Callable[[], Outputs]) -> Outputs:
        self.source.check_forward(self.model, self)
        tokenizer = self.source.tokenizer
        tokenizer.model_max_length = self.limit or 10**9
        model: Any = self.model
        self.problem.mark(model.config)
        return self.problem.export(model, lambda: self(dict(tokenizer(PROBES[0], return_tensors="pt"))), write)
