"""What a data set may offer beyond `Samples`. It has an extra if it has the methods, and need not derive from it."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from samestep.data.samples import Samples, sampled_digest
from samestep.data.subsets import origin


@runtime_checkable
class Previews(Protocol):
    def preview(self, index: int) -> dict[str, str]:
        """The sample for the report: as `text`, or as a `jpeg` in base64."""


@runtime_checkable
class Hashes(Protocol):
    def sample_hashes(self) -> np.ndarray | None:
        """A number for each sample, which equal samples share, to find those that are in two splits.

        Where different samples can share one too, add `exact_hash(index)`, which is asked only of the suspects.
        """


@runtime_checkable
class Prefetches(Protocol):
    def lookahead(self, step_size: int) -> int:
        """How many steps before its use a sample should be passed to `prefetch`."""

    def prefetch(self, indices: np.ndarray) -> None:
        """Start fetching one step's samples from slow storage, and return at once."""


def stand_in(samples: Samples) -> Any:
    """Any sample, for the filler that replaces a micro-batch whose samples were all skipped."""
    whole = origin(samples)[0]
    if hasattr(whole, "stand_in"):
        return whole.stand_in()
    loaded = (whole.load(index, augment=False) for index in range(len(whole)))
    return next(sample for sample in loaded if sample is not None)


def content_digest(samples: Samples) -> str | None:
    """A closer look than `fingerprint`, which cannot be made closer without disowning the runs that stored it."""
    if hasattr(samples, "content_digest"):
        return samples.content_digest()
    return sampled_digest(samples) if type(samples).fingerprint is Samples.fingerprint else None
