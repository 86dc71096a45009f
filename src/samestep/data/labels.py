"""Label names and their indices."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from samestep.errors import UserError, did_you_mean


def label_names(found: Iterable[str], source: object) -> list[str]:
    """The distinct labels in a fixed order: by value if all are whole numbers, else by name."""
    names = sorted(set(found))
    if len(names) < 2:
        raise UserError(f"{source} has only the labels {names}. Classification needs two or more.")
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in names) else names


def named_labels(numbers: Sequence[str], names: Sequence[str], source: object) -> list[str]:
    known = {name: name for name in names} | {str(number): name for number, name in enumerate(names)}
    for number in numbers:
        if number not in known:
            raise UserError(
                f"{source} has the label {number}, but its metadata names only {len(names)}. Mend those rows."
            )
    return [known[number] for number in numbers]


def label_indices(found: Sequence[str], labels: Sequence[str], source: object) -> np.ndarray:
    index = {name: number for number, name in enumerate(labels)}
    unseen = sorted(set(found) - set(index))
    if unseen:
        raise UserError(
            f"{source} has labels that the training data lacks: {', '.join(map(repr, unseen[:10]))}."
            f"{did_you_mean(unseen[0], labels)} Remove those samples, or add some to the training data."
        )
    return np.fromiter((index[name] for name in found), np.int32, len(found))
