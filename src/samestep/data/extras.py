"""What a data set may define beside the methods of `Samples`, and the one function that asks for each.

Each has an answer for a data set without the method. One that takes `samples` also takes a `Subset` of them.
"""

import inspect
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeGuard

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


class Extras(Protocol):
    """The optional members of a data set. Define those that you need on your `Samples`, without inheriting from this.

    `sample_hashes` and `groups_by` work on a torch `Dataset` too.

    Attributes:
        target_rows: The targets of multi-label or regression data. The built-in data sets set it.
        loader_settings: The settings of the DataLoader that the data came in. `task=lightning` sets it.
        shard_layout: How the samples are divided into shards. `ImageShards` sets it.
    """

    target_rows: TargetRows | None  # if its answers are sets of labels or numbers
    loader_settings: LoaderSettings | None
    shard_layout: ShardLayout | None

    def account(self) -> Account | None:
        """Return the files and columns that the samples were read from, which are printed before training.

        If you read a `Table`, return its `account()` after you have read the rows.
        """

    def preview(self, index: int) -> dict[str, str]:
        """Return a sample as the report should show it: `{"text": ...}`, or `{"jpeg": ...}` in base64."""

    def sample_hashes(self) -> np.ndarray | None:
        """Return a whole number for each sample, which is the same only for equal inputs.

        samestep uses them to avoid scoring a sample that was trained on. Without this method it loads every sample to
        compare them, so define it if your samples are random or slow to load.
        """

    def groups_by(self, column: str) -> Sequence[Any] | np.ndarray | None:
        """Return each sample's group, where `column` is the value of `data.group_column`.

        Without this method, the samples are taken to be the rows of the table, and the column is read from there.
        """

    def first_rows(self) -> Iterator[bool] | None:
        """Yield, for each row of the table, whether it begins a sample.

        Define it if a sample spans several rows. Its group and its `predict.columns` are read from its first row.
        """

    def expected_weight(self, indices: np.ndarray) -> float | None:
        """Return what the loss of the samples at `indices` is summed over, such as their number of target tokens.

        Define it if that is not the number of samples. It keeps `trainer.precision=16-mixed` from overflowing.
        """

    def pieces(self) -> Samples | None:
        """Return the pieces of all samples, such as each one's query and document, if each is encoded by itself.

        It is for a task with `batch_loss`, whose micro-batches are then made of pieces. Every sample has the same
        number `n`, and piece `j` of sample `i` is at `i * n + j`. They need `lengths`. One of length 0 is left out.
        """

    def lookahead(self, step_size: int) -> int:
        """Return how many steps ahead `prefetch` should be called, if a step loads `step_size` samples."""

    def prefetch(self, indices: np.ndarray) -> None:
        """Start fetching the samples at `indices` from slow storage, and return without waiting for them."""

    def stand_in(self) -> Any:
        """Return any valid sample. The model runs on it, to no effect, when all of a micro-batch's are skipped."""

    def class_counts(self, classes: int) -> np.ndarray | None:
        """Return the number of samples in each of the `classes` classes, if that is quicker than listing them all."""


def _offers(data: object, name: str) -> TypeGuard[Extras]:
    """What `Samples` only pass on by `__getattr__` does not count, because they may wrap a part of other samples."""
    if isinstance(data, Samples):
        return inspect.getattr_static(data, name, None) is not None
    return hasattr(data, name)


def account_of(samples: Samples) -> Account | None:
    whole = origin(samples)
    if _offers(whole, "account"):
        return whole.account()
    return None


def preview_of(samples: Samples, index: int) -> dict[str, str]:
    whole = origin(samples)
    if _offers(whole, "preview"):
        return whole.preview(int(positions(samples, index)))
    return {}


def hashes_of(samples: Samples) -> np.ndarray | None:
    whole, own = origin(samples), own_object(samples)
    if not _offers(own, "sample_hashes") or (hashes := own.sample_hashes()) is None:
        return None
    if len(hashes) != len(whole):
        raise UserError(f"{type(own).__name__}.sample_hashes gave {len(hashes):,} numbers for {len(whole):,} samples.")
    return np.asarray(hashes)[positions(samples)]


def groups_of(whole: Samples, column: str) -> Sequence[Any] | None:
    own = own_object(whole)
    if not _offers(own, "groups_by") or (groups := own.groups_by(column)) is None:
        return None
    if len(groups) != len(whole):
        raise UserError(f"{type(own).__name__}.groups_by gave {len(groups):,} groups for {len(whole):,} samples.")
    if hasattr(groups, "tolist"):
        return groups.tolist()
    return groups


def first_rows_of(whole: Samples) -> Iterator[bool]:
    """By default, every row with a label does."""
    if _offers(whole, "first_rows") and (firsts := whole.first_rows()) is not None:
        return firsts
    account = account_of(whole)
    return account.labelled_rows() if account else repeat(True)


def expected_weight_of(samples: Samples, indices: np.ndarray) -> float | None:
    whole = origin(samples)
    if _offers(whole, "expected_weight"):
        return whole.expected_weight(positions(samples, indices))
    return None


def pieces_of(samples: Samples) -> Samples | None:
    """Of the whole data set."""
    whole = origin(samples)
    if not _offers(whole, "pieces") or (pieces := whole.pieces()) is None:
        return None
    if pieces.lengths is None or not len(pieces) or len(pieces) % len(origin(samples)):
        raise UserError(f"{type(whole).__name__}.pieces must give Samples with lengths, equally many for each sample.")
    return pieces


def lookahead_of(samples: Samples, step_size: int) -> int:
    whole = origin(samples)
    if _offers(whole, "lookahead") and _offers(whole, "prefetch"):
        return whole.lookahead(step_size)
    return 0


def prefetch(samples: Samples, indices: np.ndarray) -> None:
    """Only for samples that have a lookahead."""
    whole: Any = origin(samples)
    whole.prefetch(positions(samples, indices))


def stand_in_of(samples: Samples) -> Any:
    whole = origin(samples)
    if _offers(whole, "stand_in"):
        return whole.stand_in()
    loaded = (whole.load(index, augment=False) for index in range(len(whole)))
    return next(sample for sample in loaded if sample is not None)


def class_counts_of(samples: Samples, classes: int) -> np.ndarray | None:
    if _offers(samples, "class_counts"):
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
    """Of the whole data set."""
    whole = origin(samples)
    return whole.target_rows if _offers(whole, "target_rows") else None


def loader_settings_of(samples: Samples) -> LoaderSettings | None:
    whole = origin(samples)
    return whole.loader_settings if _offers(whole, "loader_settings") else None


def shard_layout_of(samples: Samples) -> ShardLayout | None:
    whole = origin(samples)
    layout = whole.shard_layout if _offers(whole, "shard_layout") else None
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
