"""Label names and their indices."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from samestep.errors import UserError, did_you_mean

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d{1,3}(,\d{3})+(\.\d+)?)([eE][-+]?\d{1,2})?")
# What programs write in place of a missing value, and what they write that may also be a word or a sign.
ERROR = re.compile(r"#N/A|#NV|#[A-Z/0]+[!?]|NaN|nan|NAN|<NA>|\\N")
GAP = re.compile(r"(?i:n/?a|n\.a\.|null|nil)|None|[-.?\u2013\u2014]|--")


def normal_label(label: str) -> str:
    """The one spelling of equal Unicode and of equal whole numbers. Codes such as 01 and 1.10 stay as they are."""
    whole = re.fullmatch(r"(-?\d+)\.0*", label)
    return whole[1] if whole else unicodedata.normalize("NFC", label)


def folded_label(label: str) -> str:
    """The same in any letter case, for matching a model's names to the data's."""
    return normal_label(normal_label(label).casefold())


def label_names(found: Iterable[str], source: object) -> list[str]:
    """The distinct labels in a fixed order: by value if all are whole numbers, else by name."""
    names = sorted(set(found))
    if len(names) < 2:
        raise UserError(f"{source} has only the labels {names}. Classification needs two or more.")
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in names) else names


def named_labels(numbers: Sequence[str], names: Sequence[str], source: object) -> list[str]:
    known = {name: name for name in names} | {str(number): name for number, name in enumerate(names)}
    numbers = [number if number in known else normal_label(number) for number in numbers]
    for number in numbers:
        if number not in known:
            raise UserError(
                f"{source} has the label {number}, but its metadata names only {len(names)}. Mend those rows."
            )
    return [known[number] for number in numbers]


def label_indices(
    found: Sequence[str],
    labels: Sequence[str],
    source: object,
    exact: bool = False,
    place: Callable[[str], str] | None = None,
) -> np.ndarray:
    """A label's own spelling comes first, and then its normal form. `place` tells where a label is, for an error."""
    index = {name: number for number, name in enumerate(labels)}
    normal = {} if exact else {normal_label(name): number for name, number in index.items()}
    index |= {name: normal[normal_label(name)] for name in {*found} - {*index} if normal_label(name) in normal}
    unseen = sorted(set(found) - set(index))
    if unseen:
        where = place(unseen[0]) if place else str(source)
        raise UserError(
            f"{source} has labels that the training data lacks: {', '.join(map(repr, unseen[:10]))}."
            f"{did_you_mean(unseen[0], labels)} Remove those samples, or add some to the training data."
            + (f" {unseen[0]!r} is in {where}." if where != str(source) else "")
            + if_missing(unseen)
            + "".join(f" Also, {hint}" for hint in likely_problem(labels, "the training data"))
        )
    return np.fromiter((index[name] for name in found), np.int32, len(found))


def if_missing(cells: Iterable[object]) -> str:
    """A sentence for an error, if any of the cells looks like a missing value."""
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    gaps = [text for text in texts if ERROR.fullmatch(text) or GAP.fullmatch(text) or normal_label(text) in ("", "-1")]
    listed = json.dumps(gaps, separators=(",", ":"))
    return f" If that stands for no label, set 'data.missing_labels={listed}'." if gaps else ""


def count_labels(labels: Sequence[str], counts: np.ndarray) -> str:
    """For the console: the most and the least common ones."""
    parts = [f"{labels[number][:30]} {counts[number]:,}" for number in np.argsort(-counts, kind="stable")]
    return ", ".join(parts if len(parts) <= 8 else [*parts[:4], f"... ({len(parts):,} in all)", *parts[-3:]])


def likely_separator(labels: Sequence[str]) -> str | None:
    """The sign that joins some of the labels into others, as in "a", "b" and "a,b"."""
    for separator in ",;| /+":
        sets = [{part.strip() for part in label.split(separator)} for label in labels]
        counts = Counter(part for parts in sets for part in parts)
        joined = [parts for parts in sets if len(parts) > 1]
        alone = {part for parts in sets if len(parts) == 1 for part in parts}
        is_usual = separator in ",;|" or 2 * len(counts) < len(labels)  # or a few words make many labels
        recurring = {part for part in counts if counts[part] > 1} if is_usual else set()
        if joined and 2 * sum(parts <= alone | recurring for parts in joined) >= len(joined):
            return separator
    return None


def likely_problem(labels: Sequence[str], source: object) -> Iterator[str]:
    """A sentence if labels that are taken for classes look like something else."""
    example = max(labels, key=len)[:40]
    values = [float(label.replace(",", "")) for label in labels if NUMBER.fullmatch(label)]
    has_commas = len(labels) > 10 and all(re.fullmatch(r"-?\d+,\d+", label) for label in labels)  # decimal ones
    if has_commas or len(values) > 0.9 * len(labels):
        is_sparse = len(values) > 10 and max(values) - min(values) >= (1.1 if len(values) > 50 else 10) * len(values)
        if has_commas or is_sparse or not all(value.is_integer() for value in values):
            yield (
                f"the labels of {source} are numbers such as {example}, and each of the {len(labels):,} counts as a "
                "class. To predict a quantity, set task.problem=regression."
            )
        return
    are_lists = all(label.startswith("[") and label.endswith("]") for label in labels)
    separator = None if are_lists else likely_separator(labels)
    if are_lists or separator:
        keys = "task.problem=multilabel" + (f" data.label_separator='{separator}'" if separator else "")
        yield f"labels of {source} such as {example!r} count as one class. If they are several, set {keys}"
