"""Training a few rows of frozen embeddings and of a language model's head.

What is trained is added to the rows and starts at zero, as LoRA's adapters do, so it suits weights that are loaded
later. peft's trainable tokens replace the rows, copy the whole matrix in each pass, and exclude LoRA on that layer.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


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
