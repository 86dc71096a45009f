"""The tokens that a model has no row for or has never learnt, and training those rows under LoRA.

The tokens that a model has no row for, or has never learnt.

What a run settles is card["vocabulary"]: the `size` that its embeddings are enlarged to, or 0, and the `rows` that
LoRA trains, as one list for each run that added some. With `keeps_padding`, the published padding stays wherever it
gives right results. With `allows_untied`, LoRA may part tied layers.

Training a few rows of frozen embeddings and of a language model's head.

What is trained is added to the rows and starts at zero, as LoRA's adapters do, so it suits weights that are loaded
later. peft's trainable tokens replace the rows, copy the whole matrix in each pass, and exclude LoRA on that layer.
"""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from samestep.collectives import gather
from samestep.errors import UserError

log = logging.getLogger(__name__)

SAMPLE = 2**22  # the tokens of a split in which its special ones are looked for
# As a share of a usual row's distance from the mean. SmolLM2's <|im_end|> is 0.02 from its nearest row in the base
# model and 0.2 in the instruct model, where ordinary tokens are over 0.5.
ALIKE = 0.1


def inherit(card: dict[str, Any], earlier: dict[str, Any], resumed: bool) -> None:
    """Before the task loads its tokenizer. The weights of the `earlier` run must find their places."""
    if not earlier.keys() >= {"files", "vocabulary"}:  # It had no text model.
        return
    settled = earlier["vocabulary"]
    if resumed:
        card["vocabulary"] = settled
    else:
        card["vocabulary"] = {"size": settled.get("size", 0), "earlier_rows": settled.get("rows", [])}


def keep_as_published(card: dict[str, Any]) -> None:
    """For a model that will not be trained, in which new rows could only be guesses."""
    card["vocabulary"] = {"size": 0, "rows": []}


class Vocabulary:
    def __init__(self, name: str, config: Any, tokenizer: Any, settled: dict[str, Any], is_pretrained: bool) -> None:
        """`settled` is the card's entry, which the first model to be built completes."""
        self.name, self.tokenizer, self.settled = name, tokenizer, settled
        self.is_pretrained = is_pretrained
        self.keeps_padding: bool = settled.get("keeps_padding", False)
        self.allows_untied: bool = settled.get("allows_untied", False)
        self.published: int = getattr(config.get_text_config(), "vocab_size", None) or 10**9
        self.largest: int | None = None  # of the data's tokens, if the task tells them
        self.inputs: set[int] = set()
        self.targets: set[int] = set()

    @property
    def size(self) -> int | None:
        """The rows of the embeddings, once that is settled."""
        return max(self.published, self.settled["size"]) if "size" in self.settled else None

    @property
    def is_enlarged(self) -> bool:
        return self.settled.get("size", 0) > self.published

    @property
    def needed(self) -> int:
        return max(len(self.tokenizer), max(self.tokenizer.added_tokens_decoder, default=0) + 1)

    def note(self, arrays: Mapping[str, np.ndarray]) -> None:
        """A language model's split, as in the token cache. Only the tokens that it has then need trained rows."""
        tokens, ends = arrays["tokens"][:SAMPLE], arrays["ends"][:SAMPLE]
        added = list(self.tokenizer.added_tokens_decoder)
        is_added = np.isin(tokens, added)
        self.targets |= set(np.unique(tokens[is_added & (arrays["types"][:SAMPLE] > 0)]).tolist())
        is_added[ends[ends <= len(tokens)] - 1] = False  # Nothing is predicted from a row's last token.
        self.inputs |= set(np.unique(tokens[is_added]).tolist())
        largest = int(arrays["tokens"].max()) if self.needed > self.published else 0
        self.largest = max(self.largest or 0, largest, self.tokenizer.pad_token_id)
        self.check(arrays["tokens"])

    def check(self, tokens: np.ndarray | torch.Tensor) -> None:
        """That each has a row, if the embeddings can grow no more."""
        if self.size and self.needed > self.size and (token := int(tokens.max())) >= self.size:
            raise UserError(
                f"{self._mismatch(self.size)}, so these weights know nothing of {self.named([token])}. "
                "Take it out of the texts, or train on texts that have it, without init_from and model.weights."
            )

    def for_loading(self, config: Any) -> Any:
        """A copy of `config` for the model as it is published, whose embeddings refuse a padding id beyond them."""
        config = copy.deepcopy(config)
        text = config.get_text_config()
        if self.is_enlarged:
            text.vocab_size = self.published
        if (getattr(text, "pad_token_id", None) or 0) >= self.published:
            text.pad_token_id = None
        return config

    def settle_size(self) -> None:
        """Some models are published with a token too many, such as one for images, which no text has."""
        if "size" in self.settled:
            return
        fits = self.needed <= self.published or (self.largest is not None and self.largest < self.published)
        if not fits and self.is_pretrained and self.tokenizer.vocab_size > self.published:
            raise UserError(
                f"{self._mismatch(self.published)}, and they are not just added tokens, so it may be another model's "
                "tokenizer. Save the right one there, or a model on which resize_token_embeddings was called."
            )
        self.settled["size"] = 0 if fits else self.needed

    def report(self) -> None:
        if self.is_enlarged:
            log.info(f"note     {self._mismatch(self.published)}, so it gets new rows")

    @torch.no_grad()
    def fit(self, model: Any, stops: Sequence[int]) -> None:
        """New rows start near the mean of the others, where they hardly change what the model says."""
        if self.is_enlarged:
            model.resize_token_embeddings(self.size, mean_resizing=False)
            for weight in {weight for table in tables(model) for weight in table.parameters(recurse=False)}:
                new = weight[self.published :]
                new.copy_(new / 10 + weight[: self.published].mean(0, dtype=torch.float32))
        if stops and not self.keeps_padding and getattr(model.get_input_embeddings(), "padding_idx", None) in stops:
            model.get_input_embeddings().padding_idx = None  # Its row would get no gradient.
        if self.size and self.needed > self.size:
            for table in tables(model):
                if isinstance(table, nn.Embedding):
                    table.register_forward_pre_hook(self._check_tokens)

    def rows_to_train(self, model: Any, pretrained: bool, stops: Sequence[int]) -> list[list[int]]:
        """Under LoRA, on every rank at once. If the first weights are yet to come, any of them may be untrained."""
        if "rows" not in self.settled:
            tokens = set(range(self.published, self.size or 0))
            if stops:
                targets = set(stops) if self.largest is None else self.targets
                untrained = self.inputs | targets
                if pretrained:
                    untrained = _untrained(model.get_input_embeddings().weight, self.inputs)
                    untrained |= _untrained(model.get_output_embeddings().weight, targets)
                tokens |= gather(untrained)[0]  # Under FSDP only rank 0 has the weights.
            earlier = self.settled.pop("earlier_rows", [])
            new = sorted(token for token in tokens.difference(*earlier) if token < (self.size or 0))
            self.settled["rows"] = [*earlier, new] if new else earlier
        return self.settled["rows"]

    def named(self, tokens: list[int]) -> str:
        more = f" and {len(tokens) - 5:,} more" if len(tokens) > 5 else ""
        return ", ".join(f"{self.tokenizer.convert_ids_to_tokens(token)} ({token})" for token in tokens[:5]) + more

    def _check_tokens(self, table: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        """For texts that no split has, as from Python."""
        if not table.training or self.largest is None:  # That spares a GPU's host a wait in each step.
            self.check(arguments[0])

    def _mismatch(self, rows: int) -> str:
        return f"the tokenizer of model.name={self.name} has {self.needed:,} tokens and the model {rows:,}"


@torch.no_grad()
def _untrained(table: torch.Tensor, tokens: set[int]) -> set[int]:
    """Those whose row is almost zero, the mean or another token's. No hidden state can tell such rows apart."""
    chosen = sorted(token for token in tokens if token < len(table))
    if not chosen:
        return set()
    rows, sample = table[chosen].float(), table[:: len(table) // 4096 + 1].float()
    mean = table.mean(0, dtype=torch.float32)
    parts = (*table.split(8192), torch.stack([mean, torch.zeros_like(mean)]))
    distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], 1)
    nearest = distances.kthvalue(2, 1).values  # The first is the row itself.
    usual = (sample - mean).norm(dim=1).median()
    return {token for token, distance in zip(chosen, nearest, strict=True) if distance < ALIKE * usual}


def tables(model: Any) -> list[Any]:
    """The layers with a row for each token, without peft's wrappers. BART has three that share their weight."""
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    weights = {getattr(layer, "base_layer", layer).weight for layer in ends}
    kinds = (nn.Embedding, nn.Linear)
    return [layer for layer in model.modules() if isinstance(layer, kinds) and layer.weight in weights]


class _Embedding(nn.Embedding):
    lora_rows: nn.ParameterList
    places: torch.Tensor  # for each token, its place among the trained rows, counted from 1, or 0

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        found = super().forward(tokens)
        changes = F.pad(torch.cat(list(self.lora_rows)), (0, 0, 1, 0))
        return found + F.embedding(self.places[tokens], changes).to(found.dtype)


class _Head(nn.Linear):
    lora_rows: nn.ParameterList
    tokens: torch.Tensor

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = super().forward(hidden)
        changes = F.linear(hidden, torch.cat(list(self.lora_rows)).to(hidden.dtype))
        return logits.index_add(-1, self.tokens, changes.to(logits.dtype))


@cache
def _with_rows(kind: type) -> type:
    """Ours comes last, so that a subclass such as Gemma's scales the sum."""
    ours = _Embedding if issubclass(kind, nn.Embedding) else _Head
    return ours if kind in (nn.Embedding, nn.Linear) else type(kind.__name__, (kind, ours), {})


def add_rows(layers: list[Any], groups: list[list[int]]) -> None:
    """Each group of tokens is one parameter, so that `init_from` finds an earlier run's. Tied layers share them."""
    shared: dict[torch.Tensor, nn.ParameterList] = {}
    tokens = torch.tensor([token for group in groups for token in group])
    for layer in layers:
        count, width = layer.weight.shape
        if layer.weight not in shared:
            shared[layer.weight] = nn.ParameterList(nn.Parameter(torch.zeros(len(group), width)) for group in groups)
        kind: type = type(layer)
        layer.__class__ = _with_rows(kind)
        layer.lora_rows = shared[layer.weight]
        places = torch.zeros(count, dtype=torch.long).index_copy(0, tokens, torch.arange(1, len(tokens) + 1))
        layer.register_buffer("places", places, persistent=False)
        layer.register_buffer("tokens", tokens.clone(), persistent=False)


@torch.no_grad()
def merge_rows(layers: list[Any]) -> None:
    """Into the weights. The layers are then what they were before `add_rows`."""
    for weight, layer in {layer.weight: layer for layer in layers}.items():
        weight[layer.tokens] += torch.cat(list(layer.lora_rows))
    for layer in layers:
        del layer.lora_rows, layer.places, layer.tokens
        layer.__class__ = type(layer).__bases__[0]
