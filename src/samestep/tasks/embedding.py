"""Finetuning a sentence encoder. Each anchor must pick its positive from all the candidates of the global batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import Metric

from samestep.data.digests import digest
from samestep.data.embedded import docstring_pairs
from samestep.data.samples import Samples
from samestep.data.text.labelled import find_inputs
from samestep.data.text.pairs import ANCHOR, DOCUMENT, NEGATIVE, POSITIVE, QUERY, PairBatch, Pairs, find_pairs
from samestep.data.text.samples import TextBatch, Texts, list_source
from samestep.data.text.tokens import Encoded, Source, truncated_tokens
from samestep.engine.predicting import as_vectors
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.metrics.retrieval import HIGHER_IS_BETTER, RetrievalScores, Rivals, Search, blocks
from samestep.models.sentence import SentenceModel
from samestep.models.sentence_layers import SentenceEncoder
from samestep.models.text_export import PROBES, check_same_logits
from samestep.tasks.bases import TextTask

READING = 1  # in the token cache's key. Raise it when the same file must give other tokens or notes


def in_batch_loss(vectors: Search, keys: Search, scale: float) -> torch.Tensor:
    """The summed cross-entropy of each anchor's positive against its rivals, by their cosines times `scale`."""
    anchors, candidates = F.normalize(vectors.anchors), F.normalize(vectors.candidates)
    rivals = Rivals(keys, keys.candidates)

    def loss_of(block: slice) -> torch.Tensor:
        own = torch.arange(block.start, block.stop, device=anchors.device)
        counts = rivals.of(block).scatter_(1, own[:, None], True)
        with torch.autocast(anchors.device.type, enabled=False):  # The scale would magnify the rounding.
            logits = scale * anchors[block] @ candidates.T
        return F.cross_entropy(logits.masked_fill(~counts, -torch.inf), own, reduction="sum")

    first, *others = blocks(len(anchors), len(candidates))
    return sum((checkpoint(loss_of, block, use_reentrant=False) for block in others), loss_of(first))


class Embedding(TextTask):
    """`task=embedding`: finetuning a sentence encoder on pairs or triplets, with in-batch negatives.

    A batch is (inputs, roles, keys), for single texts of any rows. Texts with the same tokens have the same key.
    """

    predict_keys = ("embeddings",)

    @cached_property
    def source(self) -> SentenceModel:
        """The `TextModel` for `model.name`, which holds the tokenizer and builds the network."""
        source = SentenceModel(self.config.model, self.card, trust=self.config.trust_checkpoint)
        self.settle_length(source)
        return source

    def continue_from(self, card: dict[str, Any]) -> None:
        """The run keeps the pooling and the prompts that it began with."""
        if "modules" in card:
            self.card["modules"] = card["modules"]
        super().continue_from(card)

    @property
    def limit(self) -> int | None:
        return self.source.limit(self.config.data.max_length)

    @cached_property
    def prompts(self) -> dict[str, str]:
        """What is put before a "query" and before a "document"."""
        task, modules = self.config.task, self.source.modules
        prompts = {QUERY: modules.prompt(QUERY), DOCUMENT: modules.prompt(DOCUMENT, "passage", "corpus")}
        given = {QUERY: task.query_prompt, DOCUMENT: task.document_prompt}
        prompts |= {kind: prompt for kind, prompt in given.items() if prompt is not None}
        for kind, prompt in prompts.items():
            if prompt and self.limit and len(self.source.tokenizer(prompt)["input_ids"]) >= self.limit:
                raise UserError(
                    f"the prompt {prompt!r} leaves no room for a text within data.max_length={self.limit}. "
                    f"Raise that, or set a shorter task.{kind}_prompt."
                )
        return prompts

    @cached_property
    def _unpooled(self) -> dict[str, int]:
        return {kind: self.source.unpooled(prompt) for kind, prompt in self.prompts.items()}

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        modules = self.source.modules
        steps = [f"{' and '.join(modules.poolings)} pooling", *(layer["kind"] for layer in modules.layers)]
        if modules.truncate_dim:
            steps.append(f"the first {modules.truncate_dim} values")
        yield f"vectors  {', then '.join(steps)}"
        if any(self.prompts.values()):
            pooled = "" if modules.include_prompt else ". They are not pooled"
            yield f"prompts  {self.prompts[QUERY]!r} for anchors, {self.prompts[DOCUMENT]!r} for the others{pooled}"
        if modules.similarity != "cosine":
            yield f"note     the model was published for {modules.similarity} similarity, and is trained for cosine"

    def read(self, split: str) -> Samples | None:
        """Return the rows of `split` under `data.root`, or the built-in data if that is not set."""
        data = self.config.data
        if data.root is None:
            rows = list_source("the built-in data", docstring_pairs()) if split == "train" else None
        else:
            rows = find_pairs(data, split)
        return self.tokenise(rows) if rows else None

    def tokenise(self, rows: Source) -> Samples:
        """Tokenise `rows` and return them as samples.

        Each row is `[anchor, positive, *negatives]`. All are equally long, with None for a missing negative.
        """
        pairs = Pairs(self._keyed(rows, "pairs"), self._encode, self.source.tokenizer, self.config.data.cache_dir)
        self.source.vocabulary.check(pairs.arrays["tokens"])
        return pairs

    def read_inputs(self, path: str) -> Samples:
        data, kind = self.config.data, self.config.task.predict_as
        found = find_inputs(data.replace({"text_pair_column": None}), path)
        rows = self._keyed(found, kind)._replace(rows=lambda: ([text, kind] for (text,) in found.rows()))
        return Texts(rows, self._encode, self.source.tokenizer, data.cache_dir, pad_left=False)

    def batch_of(self, items: Sequence[Any]) -> Any:
        entries = [self._entry(item) for item in items]
        encoded = self._encode(entries)
        inputs = dict(self.source.tokenizer.pad({"input_ids": encoded.tokens}, return_tensors="pt"))
        inputs["is_query"] = torch.tensor([kind == QUERY for _, kind in entries])
        return TextBatch(inputs, list(encoded.cut))

    def _entry(self, item: Any) -> list[str]:
        if isinstance(item, str):
            return [item, self.config.task.predict_as]
        if isinstance(item, Mapping) and len(item) == 1:
            ((kind, text),) = item.items()
            if kind in self.prompts and isinstance(text, str):
                return [text, kind]
        raise UserError(f'cannot embed {item!r:.80}. Give a text, {{"query": text}} or {{"document": text}}.')

    def _keyed(self, rows: Source, form: str) -> Source:
        source = self.source
        key = digest(rows.key, source.digest, source.modules.do_lower_case, self.limit, self.prompts, form, READING)
        return rows._replace(key=key)

    def _encode(self, entries: list[list[Any]]) -> Encoded:
        """Each is [text, "query" or "document"]. None for a text gives no token, and any text at least one."""
        tokenizer = self.source.tokenizer
        texts = [["" if text is None else self.prompts[kind] + text] for text, kind in entries]
        encoded = truncated_tokens(tokenizer, texts, self.limit)
        encoded.tokens = [
            [] if text is None else tokens or [tokenizer.pad_token_id]
            for (text, _), tokens in zip(entries, encoded.tokens, strict=True)
        ]
        encoded.labels = [kind for _, kind in entries]
        return encoded

    def prepare_baseline(self, with_data: bool) -> list[str]:
        """The model's files say all that is needed, so no training split is read."""
        return []

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the transformer of `model.name`, with its pooling and the layers after that."""
        return self.source.build_encoder(pretrained)

    def forward(self, inputs: dict[str, torch.Tensor], is_query: torch.Tensor) -> torch.Tensor:
        """Return a vector for each text in a tokenizer's tensors. `is_query` says which prompt each begins with."""
        unpooled = torch.where(is_query, self._unpooled[QUERY], self._unpooled[DOCUMENT])
        return self.model(inputs["input_ids"], inputs["attention_mask"], unpooled)

    def encode(self, batch: PairBatch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the texts' vectors, roles and keys."""
        return self(batch.inputs, batch.roles == ANCHOR), batch.roles, batch.keys

    def batch_loss(self, encoded: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> Outcome:
        """Return the loss summed over the anchors. The texts are in the order of their rows."""
        found, roles, own = encoded
        places = [(roles == role).nonzero()[:, 0] for role in (ANCHOR, POSITIVE, NEGATIVE)]
        vectors, keys = (Search(*(values.index_select(0, each) for each in places)) for values in (found, own))
        return Outcome(in_batch_loss(vectors, keys, self.config.task.scale), len(vectors.anchors), vectors, keys)

    def metrics(self) -> dict[str, Metric]:
        """Return the scores of a search among all the candidates of the split."""
        return {"retrieval": RetrievalScores()}

    def higher_is_better(self, score: str) -> bool | None:
        return True if score in HIGHER_IS_BETTER else super().higher_is_better(score)

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        inputs = batch[0]
        as_queries = torch.full_like(inputs["input_ids"][:, 0], self.config.task.predict_as == QUERY, dtype=torch.bool)
        vectors = self(inputs, inputs.get("is_query", as_queries))
        return {"embedding": as_vectors(vectors, len(vectors))}

    def export(self, folder: Path) -> Outputs:
        return self._export(folder, self.source.export)

    def export_adapter(self, folder: Path) -> Outputs:
        return self._export(folder, self.source.export_adapter)

    def _export(self, folder: Path, write: Callable[[Any, Path], Outputs]) -> Outputs:
        if type(self.model) is not SentenceEncoder:
            raise UserError(
                f"sentence-transformers would not build a {type(self.model).__name__} from an export. "
                "Use samestep.load with the checkpoint and your project in its place."
            )
        inputs = self.batch_of([{DOCUMENT: text} for text in PROBES]).inputs
        check_same_logits(self(inputs, inputs["is_query"]), Embedding.forward(self, inputs, inputs["is_query"]))
        modules = self.source.modules
        self.source.tokenizer.model_max_length = self.limit or 10**9
        prompts = {**modules.prompts, **self.prompts}
        modules = modules._replace(prompts=prompts, max_seq_length=self.limit, similarity="cosine")
        return self.source.export_encoder(self.model, folder, write, modules)
