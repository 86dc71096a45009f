"""What a person should know about the data before training starts."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from samestep.data.samples import Samples

SHOWN = 8  # classes
MOST_PROOFS = 5000  # files read to confirm that samples are equal


def overview(splits: dict[str, Samples], labels: list[str] | None) -> Iterator[str]:
    if labels and (counts := splits["train"].class_counts(len(labels))) is not None:
        order = np.argsort(-counts, kind="stable")
        parts = [f"{labels[number][:30]} {counts[number]:,}" for number in order]
        yield f"classes  {', '.join(parts if len(parts) <= SHOWN else [*parts[:4], '...', *parts[-3:]])}"
    for note in dict.fromkeys(note for samples in splits.values() for note in samples.notes()):
        yield f"note     {note}"
    spellings = defaultdict(list)
    for label in labels or ():
        spellings[label.casefold().removesuffix(".0")].append(label)
    for alike in (found for found in spellings.values() if len(found) > 1):
        yield f"warning: the labels {' and '.join(map(repr, alike))} count as different classes."
    for split in ("val", "test"):
        shared, complete = overlap(splits["train"], splits[split]) if split in splits else ([], True)
        if len(shared):
            yield (
                f"warning: {'at least ' * (not complete)}{len(shared):,} of {len(splits[split]):,} {split} samples "
                f"are also in train, which flatters the scores. One is sample {splits[split].name(shared[0])}."
            )


def overlap(train: Samples, other: Samples) -> tuple[list[int], bool]:
    """The samples of `other` that `train` holds too, and whether all were compared."""
    if (theirs := other.marks()) is None or (ours := train.marks()) is None:
        return [], False
    order = np.argsort(ours)
    first, last = (np.searchsorted(ours, theirs, side, order) for side in ("left", "right"))
    suspects = np.flatnonzero(last > first)
    if not len(suspects) or other.proof(int(suspects[0])) is None:
        return suspects.tolist(), True
    shared: list[int] = []
    proofs: dict[int, set[str | None]] = {}
    reads = 0
    for index in suspects[np.argsort((last - first)[suspects], kind="stable")].tolist():  # the cheapest first
        twins = [] if theirs[index] in proofs else order[first[index] : last[index]].tolist()
        if (reads := reads + 1 + len(twins)) > MOST_PROOFS:
            return shared, False
        if other.proof(index) in proofs.setdefault(theirs[index], {train.proof(twin) for twin in twins}):
            shared.append(index)
    return shared, True
