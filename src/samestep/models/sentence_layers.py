"""What turns a transformer's token states into one vector for each text."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from samestep.engine.step import at_least_float32
from samestep.models.unpadded import token_states

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish")


def _at(states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return states[torch.arange(len(states), device=states.device), positions]


def _numbered(mask: torch.Tensor) -> torch.Tensor:
    """Each token's position from 1, and 0 for those that do not count."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def _weighted(states: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    weights = weights[..., None].to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1) ** power


# By sentence-transformers' names. Each takes the states, and a mask of the tokens that count.
POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.int().argmax(1)),
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted(states, mask, power=0.5),
    "weightedmean": lambda states, mask: _weighted(states, _numbered(mask)),
    "lasttoken": lambda states, mask: _at(states, _numbered(mask).argmax(1)),
}


# The layers that may follow the pooling. Their arguments and weights have the names of sentence-transformers' files.


class Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        name = activation_function.rpartition(".")[2]
        if not activation_function.startswith("torch.") or name not in ACTIVATIONS:
            raise ValueError(f"its activation_function is {activation_function}")
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation = getattr(nn, name)()
        self.residual: nn.Module | None = None
        if use_residual:
            is_square = in_features == out_features
            self.residual = nn.Identity() if is_square else nn.Linear(in_features, out_features, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        found = self.activation(self.linear(vectors))
        return found if self.residual is None else found + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.norm(vectors)


class Dropout(nn.Dropout):
    def __init__(self, dropout: float = 0.2) -> None:
        super().__init__(dropout)


class Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.normalize(at_least_float32(vectors))


LAYERS: dict[str, Callable[..., nn.Module]] = {kind.__name__: kind for kind in (Dense, LayerNorm, Dropout, Normalize)}


class SentenceHead(nn.Module):
    def __init__(self, poolings: list[str], layers: dict[str, nn.Module], width: int | None) -> None:
        """Several `poolings` are laid side by side. `width` keeps only so many of a vector's first values."""
        super().__init__()
        self.poolings, self.width = poolings, width
        self.layers = nn.ModuleDict(layers)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = at_least_float32(states)
        vectors = torch.cat([POOLINGS[name](states, mask) for name in self.poolings], 1)
        for layer in self.layers.values():
            vectors = layer(vectors)
        return at_least_float32(vectors[:, : self.width].clone() if self.width else vectors)


class SentenceEncoder(nn.Module):
    """A Hugging Face model as `transformer`, and the pooling with the layers after it as `head`."""

    def __init__(self, transformer: Any, head: SentenceHead) -> None:
        super().__init__()
        self.transformer, self.head = transformer, head

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, unpooled: torch.Tensor) -> torch.Tensor:
        """The texts are padded on the right. `unpooled` says how many of each one's first tokens the pooling skips."""
        states = token_states(self.transformer, input_ids, attention_mask)
        first = unpooled.minimum(attention_mask.sum(1) - 1)  # Truncation may have left little but the prompt.
        is_pooled = torch.arange(input_ids.shape[1], device=first.device) >= first[:, None]
        return self.head(states, attention_mask.bool() & is_pooled)
