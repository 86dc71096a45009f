"""What a data set may define beside the methods of `Samples`. It need not inherit from any class here.

Each protocol is followed by the one function that asks for it, which has an answer for a data set without the method.
A function that takes `samples` also takes a `Subset` of them.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Protocol, runtime_checkable

import numpy as np

from samestep.data.account import Account
from samestep.data.samples import (
    DatasetSamples,
    LoaderSettings,
    Samples,
    ShardLayout,
    origin,
    positions,
    sampled_digest,
)
from samestep.data.targets import TargetRows
from samestep.errors import UserError


@runtime_checkable
class HasAccount(Protocol):
    def account(self) -> Account | None:
        """The files and columns that the samples come from, for the console."""


def account_of(samples: Samples) -> Account | None:
    whole = origin(samples)
    if isinstance(whole, HasAccount):
        return whole.account()
    return None


@runtime_checkable
class HasPreview(Protocol):
    def preview(self, index: int) -> dict[str, str]:
        """The sample for the report: as `text`, or as a `jpeg` in base64."""


def preview_of(samples: Samples, index: int) -> dict[str, str]:
    whole = origin(samples)
    if isinstance(whole, HasPreview):
        return whole.preview(int(positions(samples, index)))
    return {}


@runtime_checkable
class HasHashes(Protocol):
    def sample_hashes(self) -> np.ndarray | None:
        """A whole number for each sample, which only equal inputs share. Without it, all are loaded to tell."""


def hashes_of(samples: Samples) -> np.ndarray | None:
    whole, own = origin(samples), own_object(samples)
    if not isinstance(own, HasHashes) or (hashes := own.sample_hashes()) is None:
        return None
    if len(hashes) != len(whole):
        raise UserError(f"{type(own).__name__}.sample_hashes gave {len(hashes):,} numbers for {len(whole):,} samples.")
    return np.asarray(hashes)[positions(samples)]


@runtime_checkable
class HasGroups(Protocol):
    def groups_by(self, column: str) -> Sequence[Any] | np.ndarray | None:
        """Each sample's group, for `data.group_column`. Without it, the samples are the rows of the table."""


def groups_of(whole: Samples, column: str) -> Sequence[Any] | None:
    own = own_object(whole)
    if not isinstance(own, HasGroups) or (groups := own.groups_by(column)) is None:
        return None
    if len(groups) != len(whole):
        raise UserError(f"{type(own).__name__}.groups_by gave {len(groups):,} groups for {len(whole):,} samples.")
    if hasattr(groups, "tolist"):
        return groups.tolist()
    return groups


@runtime_checkable
class HasFirstRows(Protocol):
    def first_rows(self) -> Iterator[bool] | None:
        """Whether each row of the table begins a sample, for its group and its carried cells."""


def first_rows_of(whole: Samples) -> Iterator[bool]:
    """By default, every row with a label does."""
    if isinstance(whole, HasFirstRows) and (firsts := whole.first_rows()) is not None:
        return firsts
    account = account_of(whole)
    return account.labelled_rows() if account else repeat(True)


@runtime_checkable
class HasWeight(Protocol):
    def expected_weight(self, indices: np.ndarray) -> float | None:
        """What these samples' loss is summed over, if not the samples. It keeps `16-mixed` from overflowing."""


def expected_weight_of(samples: Samples, indices: np.ndarray) -> float | None:
    whole = origin(samples)
    if isinstance(whole, HasWeight):
        return whole.expected_weight(positions(samples, indices))
    return None


@runtime_checkable
class Prefetches(Protocol):
    def lookahead(self, step_size: int) -> int:
        """How many steps before its use a sample should be passed to `prefetch`."""

    def prefetch(self, indices: np.ndarray) -> None:
        """Start fetching one step's samples from slow storage, and return at once."""


def lookahead_of(samples: Samples, step_size: int) -> int:
    whole = origin(samples)
    if isinstance(whole, Prefetches):
        return whole.lookahead(step_size)
    return 0


def prefetch(samples: Samples, indices: np.ndarray) -> None:
    """Only for samples that have a lookahead."""
    whole: Any = origin(samples)
    whole.prefetch(positions(samples, indices))


@runtime_checkable
class HasStandIn(Protocol):
    def stand_in(self) -> Any:
        """Any sample, for the filler that replaces a micro-batch whose samples were all skipped."""


def stand_in_of(samples: Samples) -> Any:
    whole = origin(samples)
    if isinstance(whole, HasStandIn):
        return whole.stand_in()
    loaded = (whole.load(index, augment=False) for index in range(len(whole)))
    return next(sample for sample in loaded if sample is not None)


def class_counts_of(samples: Samples, classes: int) -> np.ndarray | None:
    """A data set with `class_counts` knows them without each sample's class."""
    if hasattr(samples, "class_counts"):
        return samples.class_counts(classes)
    if samples.classes is None:
        return None
    return np.bincount(samples.classes, minlength=classes)


def content_digest_of(whole: Samples) -> str | None:
    """A closer look than `fingerprint`, which cannot be made closer without disowning the runs that stored it."""
    if hasattr(whole, "content_digest"):
        return whole.content_digest()
    if type(whole).fingerprint is Samples.fingerprint:
        return sampled_digest(whole)
    return None


def target_rows_of(samples: Samples) -> TargetRows | None:
    """Of the whole data set, if its answers are sets of labels or numbers."""
    return getattr(origin(samples), "target_rows", None)


def loader_settings_of(samples: Samples) -> LoaderSettings | None:
    return getattr(origin(samples), "loader_settings", None)


def shard_layout_of(samples: Samples) -> ShardLayout | None:
    whole = origin(samples)
    layout = getattr(whole, "shard_layout", None)
    if layout is None or samples is whole:
        return layout
    ends = np.searchsorted(positions(samples), np.cumsum(layout.counts))
    return layout._replace(counts=np.diff(ends, prepend=0))


def own_object(samples: Samples) -> object:
    """What the task returned: its `Samples`, or its torch `Dataset`."""
    whole = origin(samples)
    if isinstance(whole, DatasetSamples):
        return whole.dataset
    return whole
