"""What a run knows of the samples that its weights have seen: their keys, in four bytes each, and nothing of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from samestep.data.identity import Keys, union
from samestep.errors import check_format

FORMAT = 1
NO_KEYS = np.zeros(0, np.int64)
KEY_SETS = ("trained", "held", "overlap")


class Seen(NamedTuple):
    """Of a run and all those that it was resumed or started from. `Seen()` is that of new weights."""

    trained: np.ndarray = NO_KEYS  # Every sample of a training split counts, however short the run was.
    held: np.ndarray = NO_KEYS  # held out by `division`. If `opaque`, also those of the data's own val and test
    overlap: np.ndarray = NO_KEYS  # trained, and also in the latest run's validation or test split
    division: dict[str, Any] | None = None  # the keys of `data` that chose the held-out samples
    data: str | None = None  # the fingerprint of the latest run's training split
    root: str | None = None  # a digest of its data.root
    by_content: bool = True  # False: no sample can be found again in other data than that
    opaque: bool = False  # A trained sample would have another key in a split of its own, as without its transforms.
    sizes: Mapping[str, int] = {}  # the distinct samples of the latest run's splits, before any hold-out
    ignores_copies: bool = False  # It was split with no regard to equal samples and groups, and a resume repeats that.

    def with_scored(self, split: str, keys: Keys, trained: np.ndarray, overlap: np.ndarray) -> Self:
        """Adds a validation or test split. The masks are those that earlier runs and this one were trained on."""
        scored = keys.key_set(~trained)
        return self._replace(
            trained=union(self.trained, keys.key_set(trained)) if trained.any() else self.trained,
            held=union(self.held, scored) if self.opaque else self.held,
            overlap=union(self.overlap, keys.key_set(overlap)),
            sizes={**self.sizes, split: len(scored)},
        )

    def packed(self) -> dict[str, Any]:
        """For a checkpoint."""
        return self._asdict() | {name: _packed(getattr(self, name)) for name in KEY_SETS} | {"format": FORMAT}

    @classmethod
    def unpacked(cls, stored: dict[str, Any]) -> Self:
        check_format("the checkpoint's record of its samples", stored["format"], FORMAT)
        values: dict[str, Any] = {name: stored[name] for name in cls._fields}
        values |= {name: _unpacked(**stored[name]) for name in KEY_SETS}
        return cls(**values)


def _packed(key_set: np.ndarray) -> dict[str, torch.Tensor]:
    """The keys ascend, so their high bits come in runs."""
    highs, counts = np.unique(key_set >> 32, return_counts=True)
    parts = {"highs": highs, "counts": counts, "lows": key_set}
    return {name: torch.from_numpy(part.astype(np.int32)) for name, part in parts.items()}


def _unpacked(highs: torch.Tensor, counts: torch.Tensor, lows: torch.Tensor) -> np.ndarray:
    return np.repeat(highs.numpy().astype(np.int64), counts.numpy()) << 32 | lows.numpy().view(np.uint32)
