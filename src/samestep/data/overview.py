"""What a person should know about the data before training starts."""

from collections.abc import Iterator

import numpy as np

from samestep.data.samples import Samples, content_digest
from samestep.data.subsets import origin

MOST_HASHED = 5000  # files read to confirm that samples are equal


def overview(splits: dict[str, Samples]) -> Iterator[str]:
    for note in dict.fromkeys(note for samples in splits.values() for note in samples.notes()):
        yield f"note     {note}"
    for split in ("val", "test"):
        shared, complete = (
            overlap(splits["train"], splits[split]) if split in splits and "train" in splits else ([], True)
        )
        if shared:
            yield (
                f"warning: {'' if complete else 'at least '}{len(shared):,} of {len(splits[split]):,} {split} samples "
                f"are also in train, which flatters the scores. One is sample {splits[split].name(shared[0])}."
            )


def overlap(train: Samples, other: Samples) -> tuple[list[int], bool]:
    """The samples of `other` that `train` holds too, and whether all were compared."""
    ours, theirs = train.sample_hashes(), other.sample_hashes()
    if ours is None or theirs is None:  # A task's `read` may still have given the very same data for both.
        whole = origin(other)
        alike = len(whole) == len(train) and whole.fingerprint() == train.fingerprint()
        same = alike and content_digest(whole) == content_digest(train)
        return (list(range(len(other))), True) if same else ([], False)
    order = np.argsort(ours)
    first, last = (np.searchsorted(ours, theirs, side, order) for side in ("left", "right"))
    suspects = np.flatnonzero(last > first)
    if not len(suspects) or other.exact_hash(int(suspects[0])) is None:
        return suspects.tolist(), True
    shared: list[int] = []
    exact: dict[int, set[str | None]] = {}  # of the training samples with each of the cheap hashes
    reads = 0
    for index in suspects[np.argsort((last - first)[suspects], kind="stable")].tolist():  # the cheapest first
        twins = [] if theirs[index] in exact else order[first[index] : last[index]].tolist()
        reads += 1 + len(twins)
        if reads > MOST_HASHED:
            return shared, False
        if other.exact_hash(index) in exact.setdefault(theirs[index], {train.exact_hash(twin) for twin in twins}):
            shared.append(index)
    return shared, True
