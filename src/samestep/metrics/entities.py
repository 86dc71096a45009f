"""Scores over whole entities, as seqeval defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from samestep.data.text.sentences import Words
from samestep.data.text.tags import Scheme


class EntityScores(Metric):
    """An entity is right if its first word, its last word and its type all are. Words without a label are left out."""

    is_order_free = True  # Its states are counts.
    entities: torch.Tensor
    words: torch.Tensor

    def __init__(self, tags: Sequence[str]) -> None:
        super().__init__()
        self.scheme = Scheme(tags)
        self.first_output = np.array([tags.index(tag) for tag in tags])  # Several may stand for one tag.
        self.add_state(
            "entities", torch.zeros(3, len(self.scheme.types), dtype=torch.int64), "sum"
        )  # right, said, true
        self.add_state("words", torch.zeros(2, dtype=torch.int64), "sum")  # right, all

    def update(self, predictions: torch.Tensor, targets: Words) -> None:
        """`predictions` has the index of a tag for each word."""
        columns = torch.stack([predictions, targets.tags, targets.sentences]).cpu().numpy()
        said_tags, true_tags, sentences = columns[:, columns[1] >= 0]
        said_tags, true_tags = self.first_output[said_tags], self.first_output[true_tags]
        said, true = (self.scheme.entities(tags, sentences) for tags in (said_tags, true_tags))
        _, ours, theirs = np.intersect1d(said.first, true.first, assume_unique=True, return_indices=True)
        right = ours[(said.last[ours] == true.last[theirs]) & (said.types[ours] == true.types[theirs])]
        kinds = (said.types[right], said.types, true.types)
        counts = np.stack([np.bincount(types, minlength=len(self.scheme.types)) for types in kinds])
        self.entities += self.entities.new_tensor(counts)
        self.words += self.words.new_tensor([int((said_tags == true_tags).sum()), len(true_tags)])

    def compute(self) -> dict[str, Any]:
        counts, (right_words, all_words) = self.entities.cpu().double(), self.words.tolist()
        whole, by_type = _scores(*counts.sum(1)), _scores(*counts)
        return {
            **{f"entity_{name}": value for name, value in whole.items()},
            "accuracy": right_words / max(all_words, 1),
            "label_names": self.scheme.types,
            # As lists, because torchmetrics would make a number of a tensor that holds one type.
            **{f"label_{name}": values.tolist() for name, values in by_type.items()},
            "label_support": counts[2].long().tolist(),
        }


def _scores(right: torch.Tensor, said: torch.Tensor, true: torch.Tensor) -> dict[str, torch.Tensor]:
    f1 = 2 * right / (said + true).clamp(min=1)
    return {"f1": f1, "precision": right / said.clamp(min=1), "recall": right / true.clamp(min=1)}
