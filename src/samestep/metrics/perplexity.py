"""A language model's perplexity."""

import torch
from torchmetrics import Metric


class Perplexity(Metric):
    """A language model's perplexity, computed from summed losses.

    `update(loss, tokens)` takes a summed cross-entropy and its number of target tokens. `compute()` returns a dict with
    "perplexity" and "tokens". Unlike torchmetrics' own, it needs no logits, and it adds in float64.
    """

    higher_is_better = False
    loss: torch.Tensor
    tokens: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("tokens", torch.tensor(0), "sum")

    def update(self, loss: torch.Tensor, tokens: torch.Tensor) -> None:
        self.loss, self.tokens = self.loss + loss, self.tokens + tokens

    def compute(self) -> dict[str, torch.Tensor]:
        return {"perplexity": (self.loss / self.tokens).exp(), "tokens": self.tokens}
