"""A tag for each word, such as a named entity's, with a Hugging Face encoder."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import Metric

from samestep.data.digests import digest
from samestep.data.extras import expected_weight_of
from samestep.data.samples import Samples, origin
from samestep.data.text.samples import list_source
from samestep.data.text.sentences import Sentences, Windows, WordEncoder, Words, aligned, spans, tagged_docstrings
from samestep.data.text.tagged import Tagged, find_untagged
from samestep.data.text.tags import (
    Locate,
    Scheme,
    all_tags,
    describe_respellings,
    describe_types,
    model_tags,
    named_tags,
    respelt,
    tag_indices,
)
from samestep.data.text.tokens import Source
from samestep.engine.head_names import TAGS, HeadNames
from samestep.engine.step import Outcome, at_least_float32
from samestep.engine.task import Outputs
from samestep.metrics.entities import EntityScores
from samestep.models.text import PROBES, Tagger, check_same_logits, logits_at
from samestep.tasks.bases import HubOutputs
from samestep.tasks.settings import BuiltInConfig

log = logging.getLogger(__name__)
READING = 2  # in the token cache's key. Raise it when the same file must give other tokens or notes


class TokenClassification(HubOutputs):
    """`task=token_classification`: a tag for each word, as for named entities, with a Hugging Face model.

    A batch is (inputs, words). A word's tag is read from the model's output at its first token.
    """

    config: BuiltInConfig
    problem_name = TAGS

    @cached_property
    def source(self) -> Tagger:
        return Tagger(self.config.model, self.card, trust=self.config.trust_checkpoint)

    @cached_property
    def encoder(self) -> WordEncoder:
        return WordEncoder(self.source.tokenizer, self.card.get("cuts_unspaced", False))

    @cached_property
    def windows(self) -> Windows:
        return Windows(self.source.tokenizer, self.source.limit(self.config.data.max_length))

    @cached_property
    def scheme(self) -> Scheme:
        return Scheme(model_tags(self.card["labels"]))

    def read(self, split: str) -> Samples | None:
        """Return the sentences of `split` under `data.root`, or the built-in data if that is not set."""
        if self.config.data.root is None:
            return self.tokenise(list_source("the built-in data", tagged_docstrings())) if split == "train" else None
        files = Tagged.find(self.config.data, split)
        if not files:
            return None
        if "labels" not in self.card and files.has_spans:
            self.card["cuts_unspaced"] = True
        return self.tokenise(files.source(), files.locate)

    def tokenise(self, rows: Source, locate: Locate | None = None) -> Samples:
        """Tokenise `rows` and return them as samples. Each row is [list of words, list of their tags].

        The first split to be read fixes the set of tags. `locate` says where a tag occurs, for error messages.
        """
        sentences, names = self._tokenise(rows, "tagged"), rows.label_names or self.card.get("label_numbers")
        named, place_named = named_tags(sentences.found_tags, names, locate or (lambda _: rows.name))
        known = model_tags(self.card.get("labels", ()))
        commonest = "" if known else named[np.bincount(sentences.arrays["codes"]).argmax()]
        written = [*(names or ()), *named] if named != sentences.found_tags else named
        usual = dict(zip(written, respelt(written, known, commonest), strict=True))
        found = [usual[tag] for tag in named]
        sentences.respellings = describe_respellings(named, found)

        def place(tag: str) -> str:
            return place_named(named[found.index(tag)])

        if not known:
            tags = all_tags(found, place, self.config.data.exact_labels)
            head = HeadNames.of_hub(self.source.files.published)
            published = list(head.spellings[0]) if head and head.problem == TAGS else []
            if named != sentences.found_tags:
                self.card["label_numbers"], tags = names, list(dict.fromkeys(usual[name] for name in names or ()))
            self.card["labels"] = published if set(published) == set(tags) else tags  # A trained head keeps its order.
        sentences.tag_indices = tag_indices(found, model_tags(self.card["labels"]), place)
        return sentences

    def read_inputs(self, path: str) -> Samples:
        rows = find_untagged(self.config.data, path, model_tags(self.card["labels"]))
        return self._tokenise(rows, "untagged")

    def _tokenise(self, rows: Source, kind: str) -> Sentences:
        rows = rows._replace(key=digest(rows.key, self.source.digest, kind, self.encoder.cuts_unspaced, READING))
        sentences = Sentences(rows, self.encoder, self.windows, self.config.data.cache_dir)
        self.source.vocabulary.check(sentences.arrays["tokens"])
        return sentences

    def batch_of(self, items: Sequence[Any]) -> Any:
        return self.windows.batch(aligned(items, self.encoder))

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        whole = origin(splits["train"])
        if isinstance(whole, Sentences):
            yield from describe_types(self.card["labels"], whole.entity_counts(self.scheme))

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the token classifier of `model.name`, with one output for each tag."""
        changes = describe_respellings(self.card["labels"], model_tags(self.card["labels"]))
        if changes:
            log.warning(f"warning: among the model's outputs, the tag {changes}.")
        return self.build_with_labels("AutoModelForTokenClassification", pretrained)

    def forward(self, inputs: dict[str, torch.Tensor], words: Words) -> torch.Tensor:
        """The logits of each word. A few long documents are many windows, which evaluation takes a part at a time."""
        count, strategy = len(inputs["input_ids"]), self.config.strategy
        if self.training and not (strategy.compile or strategy.activation_checkpointing):  # They would miss its hook.
            return logits_at(self.model, inputs, words.positions)
        at_once = self.training or strategy.name == "fsdp"  # Its ranks must make equally many passes.
        size = count if at_once else max(len(words.written), self.config.data.eval_batch_size or 1)
        parts = ({name: rows[first : first + size] for name, rows in inputs.items()} for first in range(0, count, size))
        return torch.cat([self.model(**part).logits for part in parts]).flatten(0, 1)[words.positions]

    def step_weight(self, samples: Samples, indices: np.ndarray) -> float | None:
        return expected_weight_of(samples, indices)

    def measure(self, batch: Any) -> Outcome:
        inputs, words = batch
        logits = at_least_float32(self(inputs, words))
        smoothing = self.config.task.label_smoothing if self.training else 0.0
        loss = F.cross_entropy(logits, words.tags, reduction="sum", label_smoothing=smoothing)
        return Outcome(loss, (words.tags >= 0).sum(), logits.argmax(1), words)

    def metrics(self) -> dict[str, Metric]:
        return {"entities": EntityScores(model_tags(self.card["labels"]))}

    def higher_is_better(self, score: str) -> bool | None:
        return score.startswith("entity_") or score == "accuracy" or super().higher_is_better(score)

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        """An entity's confidence is the mean of its words' probabilities."""
        inputs, words = batch
        confidence, tags = self(inputs, words).cpu().double().softmax(1).max(1)  # Apple's MPS has no float64.
        found = spans(words, tags.numpy(), self.scheme)
        return {
            "prediction": [[span for span, _ in entities] for entities in found],
            "confidence": [[confidence[members].mean().item() for _, members in entities] for entities in found],
        }

    def answers(self, batch: Any) -> dict[str, list[Any]]:
        found = spans(batch[1], batch[1].tags.cpu().numpy(), self.scheme)
        return {"target": [[span for span, _ in entities] for entities in found]}

    def export(self, folder: Path) -> Outputs:
        self._prepare_export()
        return self.source.export(self.model, folder)

    def export_adapter(self, folder: Path) -> Outputs:
        self._prepare_export()
        return self.source.export_adapter(self.model, folder)

    def _prepare_export(self) -> None:
        inputs, words = self.batch_of(PROBES[:1])
        check_same_logits(self(inputs, words), self.model(**inputs).logits.flatten(0, 1)[words.positions])
        self.source.tokenizer.model_max_length = self.source.limit(self.config.data.max_length) or 10**9
