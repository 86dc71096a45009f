"""The classes or labels of a new model, from the distinct labels of its training split. Doubtful ones are refused."""

import contextlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from samestep.data.settings import SourceSettings
from samestep.data.splits import input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.cells import missing_labels, spelling
from samestep.data.tables.spellings import ERROR, GAP, if_missing, normal_label
from samestep.errors import UserError, did_you_mean

log = logging.getLogger(__name__)
AS_TYPED = "set data.exact_labels=true"
BOTH_CASES = 10  # letters that are labels in both cases make an alphabet, as in EMNIST, and are no slips
CODE = re.compile(r"[A-Z]+\d+\.\d+")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|\d{1,3}(,\d{3})+(\.\d+)?)([eE][-+]?\d{1,2})?")
DECIMAL = re.compile(r"[-+]?\d*\.?\d+")
VALUE = re.compile(rf"(?i){DECIMAL.pattern}|true|false|yes|no")


class FoundLabels(NamedTuple):
    labels: Sequence[str]  # the distinct ones of a split, as they are spelled
    source: object
    data: SourceSettings
    are_sets: bool = False  # whether a cell may hold several

    def classes(self, resumed: Sequence[str] | None = None) -> list[str]:
        """A run that is `resumed` goes on with the classes that it began with."""
        names = self._names(resumed)
        for hint in likely_problem(names, self.source):  # now, because an error may follow from it
            log.info(f"warning: {hint}")
        if resumed is None:
            self._check_spellings(names)
            self._check_gaps(_gaps_among_classes(names), "Those rows are then left out")
            self._remark(names)
        return names

    def label_sets(self, sets: Sequence[Collection[str]], resumed: Sequence[str] | None = None) -> list[str]:
        names = self._names(resumed)
        if resumed is None:
            together = {label for own in sets if len(own) > 1 for label in own}
            gaps = [name for name in names if ERROR.fullmatch(name) or (GAP.fullmatch(name) and name not in together)]
            self._check_gaps(gaps, "Such a cell is then an empty one")
            # A label that a list holds beside others is whole, whatever signs it has.
            doubtful = [name for name in names if self.data.label_separator or name not in together]
            self._check_lists(doubtful, {*names}, are_split=bool(together))
            self._check_spellings(names)
        return names

    def indices(self, names: Sequence[str]) -> np.ndarray:
        """Each label's place among the model's `names`. Its own spelling comes first, and then its normal form."""
        index = {name: number for number, name in enumerate(names)}
        if not self.data.exact_labels:
            normal = {normal_label(name): number for name, number in index.items()}
            for label in set(self.labels) - set(index):
                if normal_label(label) in normal:
                    index[label] = normal[normal_label(label)]
        if unseen := sorted(set(self.labels) - set(index)):
            problem = (
                f"{self.source} has labels that the training data lacks: {', '.join(map(repr, unseen[:10]))}."
                f"{did_you_mean(unseen[0], names)} Remove those samples, or add some to the training data."
            )
            if (where := self._place(unseen[0])) != str(self.source):
                problem += f" {unseen[0]!r} is in {where}."
            hints = (f" Also, {hint}" for hint in likely_problem(names, "the training data"))
            raise UserError("".join([problem, if_missing(unseen), *hints]))
        return np.fromiter((index[label] for label in self.labels), np.int32, len(self.labels))

    def _names(self, resumed: Sequence[str] | None) -> list[str]:
        """Labels that each have one spelling keep it. Beside a code such as V58.6, 250.0 may not be 250.00."""
        found = set(self.labels)
        normal = set(map(normal_label, found))
        stay_apart = self.data.exact_labels or len(normal) == len(found) or found == set(resumed or ())
        if stay_apart or any(map(CODE.fullmatch, found)):
            return label_names(found, self.source)
        return label_names(normal, self.source)

    def _check_spellings(self, names: Sequence[str]) -> None:
        seen: dict[object, str] = {}
        letters = [name.lower() for name in names if len(name) == 1]
        is_alphabet = len(letters) - len({*letters}) >= BOTH_CASES
        if self.data.exact_labels or is_alphabet:
            return
        for name in names:
            other = seen.setdefault(_likeness(name), name)
            if other != name:
                raise UserError(
                    f"the labels {other!r} ({self._place(other)}) and {name!r} ({self._place(name)}) differ only in "
                    f"how they are written. Spell them alike. If they are two labels, {AS_TYPED}."
                )

    def _check_gaps(self, gaps: Sequence[str], effect: str) -> None:
        missing = missing_labels(self.data)
        if missing is None and gaps:
            raise UserError(
                f"{self._place(gaps[0])}: {gaps[0]!r} may stand for a missing label. If so, set "
                f"'data.missing_labels={json.dumps(gaps, separators=(',', ':'))}'. {effect}. "
                "If it is a label, set 'data.missing_labels=[]'."
            )
        for label in self.labels:
            if missing and spelling(label) in missing:
                raise UserError(
                    f"{self._place(label)}: data.missing_labels leaves out only rows of tables. "
                    f"Remove the samples with the label {label!r}."
                )

    def _check_lists(self, names: Sequence[str], known: set[str], are_split: bool) -> None:
        if self.data.exact_labels:
            return
        likely = None if are_split else likely_separator(names)
        for name in names:
            joining = [sign for sign in ",;|" if sign in name]
            if are_split:  # Some rows have several labels already, so this sign may be part of a name.
                joining = [sign for sign in joining if {*map(str.strip, name.split(sign))} <= known]
            if likely and likely in name:
                joining.append(likely)
            if joining:
                raise UserError(
                    f"{self._place(name)}: {name!r} looks like several labels. Put the same sign between the labels "
                    f"of every cell, and set data.label_separator='{joining[0]}'. If it is one label, {AS_TYPED}."
                )
        opened = [name for name in names if sum(map(name.count, "([{")) > sum(map(name.count, ")]}"))]
        if opened:
            raise UserError(
                f"{self._place(opened[0])}: {opened[0]!r} looks like a piece of a list or of a label. Write the cells "
                f'as ["first", "second"], or check data.label_separator. If it is a label, {AS_TYPED}.'
            )

    def _remark(self, names: Sequence[str]) -> None:
        for label in sorted({*self.labels} - {*names})[:1]:
            log.info(f"note     labels such as {label!r} are read as {normal_label(label)!r} (data.exact_labels)")
        if self.data.missing_labels is not None:
            return
        for name in names:
            words = f"{name!r} counts as a class. If it stands for no label, set 'data.missing_labels=[\"{name}\"]'"
            is_odd_number = name == "-1" and not all(map(VALUE.fullmatch, names))
            if name.lower() in ("na", "n/a", "null") or (name == "-" and "+" not in names) or is_odd_number:
                log.info(f"warning: {words}.")
            elif normal_label(name) == "-1" and "0" in map(normal_label, names):
                log.info(f"note     {words}")

    def _place(self, label: str) -> str:
        """The first line or the folder that has it. The table is read again, so this is for errors alone."""
        source, normal = str(self.source), normal_label(label)
        within = re.compile(rf"(?<![\w.]){re.escape(normal)}(?![\w.])")
        with contextlib.suppress(UserError):
            folders = [name for name in filesystem.children(source) or () if normal_label(name) == normal]
            if folders:
                return filesystem.join(source, label if label in folders else folders[0])
            for where, (cell,) in Table(input_tables(source) or source, self.data).records(self.data.label_column):
                text = str(cell).strip()
                is_same = text == label if label in self.labels else normal_label(text) == normal
                if is_same or (self.are_sets and within.search(normal_label(text))):
                    return where
        return source


def _gaps_among_classes(names: Sequence[str]) -> list[str]:
    """NA can be North America, but not among numbers. Many data sets have -1, 0 and 1, but none -1 to 2."""
    others = [name for name in names if not (ERROR.fullmatch(name) or GAP.fullmatch(name))]
    are_values = len(others) > 1 and all(map(VALUE.fullmatch, others))
    gaps = [name for name in names if ERROR.fullmatch(name) or (are_values and GAP.fullmatch(name))]
    negative = [name for name in others if re.fullmatch(r"-[\d.]+", name)]
    if are_values and len(negative) == 1 and normal_label(negative[0]) in ("-1", "-99", "-100", "-999"):
        is_sign = normal_label(negative[0]) == "-1" and {*map(normal_label, others)} <= {"-1", "0", "1", "+1"}
        if not is_sign:
            gaps += negative
    return gaps


def _likeness(label: str) -> object:
    """What labels share if they differ only in case, width, spacing, brackets, a final stop or a number's zeros."""
    visible = "".join(sign for sign in unicodedata.normalize("NFKC", label) if unicodedata.category(sign) != "Cf")
    plain = re.sub(r"""^[(\["'](.+)[)\]"']$|(?<=\w\w)\.$""", r"\1", " ".join(visible.lower().split()))
    return Decimal(plain) if DECIMAL.fullmatch(plain) else plain


def label_names(found: Iterable[str], source: object) -> list[str]:
    """The distinct labels in a fixed order: by value if all are whole numbers, else by name."""
    names = sorted(set(found))
    if len(names) < 2:
        raise UserError(f"{source} has only the labels {names}. Classification needs two or more.")
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        names.sort(key=int)
    return names


def named_labels(numbers: Sequence[str], names: Sequence[str], source: object) -> list[str]:
    known = {name: name for name in names} | {str(number): name for number, name in enumerate(names)}
    numbers = [number if number in known else normal_label(number) for number in numbers]
    for number in numbers:
        if number not in known:
            raise UserError(
                f"{source} has the label {number}, but its metadata names only {len(names)}. Fix those rows."
            )
    return [known[number] for number in numbers]


def count_labels(labels: Sequence[str], counts: np.ndarray) -> str:
    """For the console: the most and the least common ones."""
    parts = [f"{labels[number][:30]} {counts[number]:,}" for number in np.argsort(-counts, kind="stable")]
    if len(parts) > 8:
        parts = [*parts[:4], f"... ({len(parts):,} in all)", *parts[-3:]]
    return ", ".join(parts)


def likely_separator(labels: Sequence[str]) -> str | None:
    """The sign that joins some of the labels into others, as in "a", "b" and "a,b"."""
    for separator in ",;| /+":
        sets = [{part.strip() for part in label.split(separator)} for label in labels]
        counts = Counter(part for parts in sets for part in parts)
        joined = [parts for parts in sets if len(parts) > 1]
        alone = {part for parts in sets if len(parts) == 1 for part in parts}
        is_usual = separator in ",;|" or 2 * len(counts) < len(labels)  # or a few words make many labels
        recurring = {part for part in counts if is_usual and counts[part] > 1}
        if joined and 2 * sum(parts <= alone | recurring for parts in joined) >= len(joined):
            return separator
    return None


def likely_problem(labels: Sequence[str], source: object) -> Iterator[str]:
    """A sentence if labels that are taken for classes look like something else."""
    example = max(labels, key=len)[:40]
    values = [float(label.replace(",", "")) for label in labels if NUMBER.fullmatch(label)]
    has_commas = len(labels) > 10 and all(re.fullmatch(r"-?\d+,\d+", label) for label in labels)  # decimal ones
    if has_commas or len(values) > 0.9 * len(labels):
        spacing = 1.1 if len(values) > 50 else 10
        is_sparse = len(values) > 10 and max(values) - min(values) >= spacing * len(values)
        if has_commas or is_sparse or not all(value.is_integer() for value in values):
            yield (
                f"the labels of {source} are numbers such as {example}, and each of the {len(labels):,} counts as a "
                "class. To predict a quantity, set task.problem=regression."
            )
        return
    hint = f"labels of {source} such as {example!r} count as one class. If they are several, set"
    if all(label.startswith("[") and label.endswith("]") for label in labels):
        yield f"{hint} task.problem=multilabel"
    elif separator := likely_separator(labels):
        yield f"{hint} task.problem=multilabel data.label_separator='{separator}'"
