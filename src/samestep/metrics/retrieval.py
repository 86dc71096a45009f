"""Finding each anchor's positive among candidates: which of those are its rivals, and how it ranks among them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchmetrics import Metric

from samestep.collectives import gather, rank, ranks

BLOCK = 2**22  # similarities that are held at once
TIE = 1e-12  # Equal vectors can get cosines that differ by the rounding of float64.
HIGHER_IS_BETTER = ("recall_at_1", "recall_at_10", "mrr")


class Search(NamedTuple):
    """The vectors of some rows' texts, or a key for each that equal texts share."""

    anchors: torch.Tensor
    positives: torch.Tensor  # one for each anchor
    negatives: torch.Tensor  # any number

    @property
    def candidates(self) -> torch.Tensor:
        return torch.cat([self.positives, self.negatives])


def blocks(anchors: int, candidates: int) -> list[slice]:
    size = max(BLOCK // max(anchors, candidates), 1)
    return [slice(first, min(first + size, anchors)) for first in range(0, anchors, size)]


class Rivals:
    """Every candidate is an anchor's rival, except the anchor's own text and the positives of any row that has it."""

    def __init__(self, keys: Search, candidates: torch.Tensor) -> None:
        """`candidates` are keys too."""
        texts, numbers = torch.cat([keys.anchors, keys.positives, candidates]).unique(return_inverse=True)
        self.texts = len(texts)
        self.anchors, self.positives, self.candidates = numbers.split([len(keys.anchors)] * 2 + [len(candidates)])

    def of(self, block: slice) -> torch.Tensor:
        """A mask of those anchors x the candidates."""
        anchors = self.anchors[block, None]
        is_rival = torch.ones(len(anchors), self.texts, dtype=torch.bool, device=anchors.device)
        own, rows = (anchors == self.anchors).nonzero().T
        is_rival[own, self.positives[rows]] = False
        return is_rival.scatter_(1, anchors, False)[:, self.candidates]


class RetrievalScores(Metric):
    """Each row's positive is ranked by cosine among all distinct candidates of the split. It loses every tie.

    The vectors are kept, and the ranks share out the blocks of similarities.
    """

    def __init__(self) -> None:
        super().__init__()
        for name in Search._fields:
            self.add_state(name, [], "cat")
            self.add_state(f"keys_of_{name}", [], "cat")

    def update(self, vectors: Search, keys: Search) -> None:
        for name, found, own in zip(Search._fields, vectors, keys, strict=True):
            getattr(self, name).append(found.detach())
            getattr(self, f"keys_of_{name}").append(own)

    def compute(self) -> dict[str, float]:
        vectors, keys = (
            Search(*(torch.cat(getattr(self, prefix + name)) for name in Search._fields)) for prefix in ("", "keys_of_")
        )
        distinct, numbers = keys.candidates.unique(return_inverse=True)
        # Copies of a text can differ in their last bits, by the batch that they were in. The first stands for all.
        by_text = numbers.argsort(stable=True)
        firsts = by_text[torch.searchsorted(numbers[by_text], torch.arange(len(distinct), device=numbers.device))]
        candidates = F.normalize(vectors.candidates[firsts].double())
        own = list(_places(vectors.anchors, candidates, numbers, Rivals(keys, distinct)))
        places = torch.cat([part for parts in gather(own) for part in parts]).sort().values.numpy()
        return {
            "recall_at_1": float((places <= 1).mean()),
            "recall_at_10": float((places <= 10).mean()),
            "mrr": float((1 / places).mean()),
            "candidates": len(distinct),
        }


def _places(
    anchors: torch.Tensor, candidates: torch.Tensor, positives: torch.Tensor, rivals: Rivals
) -> Iterator[torch.Tensor]:
    """Of the positives in this rank's blocks, from 1. A cosine that is NaN counts against the anchor."""
    for block in blocks(len(anchors), len(candidates))[rank() :: ranks()]:
        cosines = F.normalize(anchors[block].double()) @ candidates.T
        is_behind = cosines < cosines.gather(1, positives[block, None]) - TIE
        yield 1 + (rivals.of(block) & ~is_behind).sum(1).cpu()
