"""Label columns that hold something other than one class: a set of labels, or a number.

A reader takes one in place of the label column's name, and gives each row's answer as one text in a fixed spelling.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.data.settings import SourceSettings
from samestep.errors import UserError, did_you_mean

FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}
QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
PRINTED = re.compile(r"""(?s)\[.*\]|[({]\s*(?:['"\d].*|np\..*)?[)}]""")  # a list, a tuple or a set
SEPARATOR_WORDS = {"space": " ", "tab": "\t", "\\t": "\t"}


def is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


@dataclass(frozen=True)
class Answers:
    columns: tuple[str, ...]

    def is_missing(self, cells: Sequence[Any]) -> bool:
        """If it holds for every row, the split has no labels."""
        return all(is_empty(cell) or cell == [] for cell in cells)

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        """Whether the row is marked to be left out."""
        return False

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        """`names` are what the file's numbers stand for."""
        raise NotImplementedError


@dataclass(frozen=True)
class Numbers(Answers):
    def is_missing(self, cells: Sequence[Any]) -> bool:
        return is_empty(cells[0]) or _plain(cells[0]) in ("0", "-1")  # as in Kaggle's and the hub's test splits

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        (cell,) = cells
        try:
            number = float(str(cell))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            found = "is empty" if is_empty(cell) else f"holds {str(cell)[:40]!r}"
            raise UserError(
                f"{where}: the {self.columns[0]!r} cell {found}, and task.problem=regression needs a number such as "
                "1200.5. Mend or remove the row."
            )
        return repr(number)


@dataclass(frozen=True)
class LabelSets(Answers):
    """One column with lists or with `separator` between the labels, or a column of 0 and 1 for each label."""

    separator: str | None = None
    # The training split's labels, once they are fixed. They only bring errors forward, so no cache's key has them.
    known: frozenset[str] = field(default=frozenset(), repr=False)

    def is_missing(self, cells: Sequence[Any]) -> bool:
        return super().is_missing(cells) or (len(cells) > 1 and {*map(_plain, cells)} <= {"0", "-1"})

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        return len(cells) > 1 and {*map(_plain, cells)} == {"-1"}

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        if len(cells) > 1:
            labels = [name for name, cell in zip(self.columns, cells, strict=True) if _is_set(cell, name, where)]
        else:
            labels = [self._named(label, names, where) for label in self._labels(cells[0], where)]
        for label in labels:
            if self.known and label not in self.known:
                raise UserError(
                    f"{where}: the training data lacks the label {label!r}.{did_you_mean(label, sorted(self.known))} "
                    "Mend or remove the row, or add such samples to the training data."
                )
        return json.dumps(sorted(set(labels)))

    def _labels(self, cell: Any, where: object) -> list[str]:
        items = [] if is_empty(cell) else self._split(cell.strip()) if isinstance(cell, str) else cell
        items = items if isinstance(items, list) else [items]
        if any(isinstance(item, list | dict | bytes) for item in items):
            raise UserError(f"{where}: the {self.columns[0]!r} cell is no list of names or numbers. Mend the row.")
        items = [item for item in items if not is_empty(item)]
        labels = [_plain(item) for item in items]
        are_flags = {label.lower() for label in labels} <= {"0", "1", "false", "true"} and len({*labels}) < len(labels)
        if are_flags or any(isinstance(item, float) and not item.is_integer() for item in items):
            raise UserError(
                f"{where}: the {self.columns[0]!r} cell looks like a flag or a share for each label. List only the "
                "labels that the row has, or give each a column of 0 and 1, as in data.label_column=[first,second]."
            )
        return labels

    def _split(self, cell: str) -> list[Any]:
        if cell == "set()" or PRINTED.fullmatch(cell):
            try:
                return json.loads(cell)
            except ValueError:
                return _printed_items(cell.removeprefix("set")[1:-1])
        return cell.split(SEPARATOR_WORDS.get(self.separator, self.separator)) if self.separator else [cell]

    def _named(self, label: str, names: Sequence[str] | None, where: object) -> str:
        if names and label.isdecimal() and int(label) < len(names):
            return names[int(label)]
        if names and label not in names:
            fix = "Mend the row." if self.separator else "Mend the row, or set data.label_separator."
            raise UserError(f"{where}: {label!r} is none of the {len(names)} named labels, which count from 0. {fix}")
        return label


def answers_for(problem: str, data: SourceSettings, known: Iterable[str] = ()) -> Answers:
    """How `multilabel` or `regression` reads data.label_column."""
    given: Any = data.label_column
    columns, separator = tuple(map(str, given if isinstance(given, list) else [given])), data.label_separator
    if problem == "regression":
        if len(columns) != 1:
            raise UserError(f"task.problem=regression has one target, and data.label_column names {len(columns)}.")
        return Numbers(columns)
    if len(set(columns)) < max(len(columns), 1):
        raise UserError(f"data.label_column=[{','.join(columns)}] must name one column or more, each once.")
    if separator is not None and (len(columns) > 1 or not isinstance(separator, str) or not separator):
        raise UserError(f"data.label_separator={separator} must be a text, and splits the cells of one column.")
    return LabelSets(columns, separator, frozenset(known))


def _printed_items(inner: str) -> list[Any]:
    """Of a list as Python or NumPy prints it, the latter without commas. A nested one gives a list as its item."""
    inner = re.sub(r"""np\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""", r"\1", inner)
    items: list[Any] = ["".join(found) for found in QUOTED.findall(inner)]
    bare = QUOTED.sub("", inner)
    if re.search(r"[\[\]{}]", bare):
        return [[]]
    for word in map(str.strip, bare.split("," if "," in bare else None)):
        if word not in ("None", "nan"):
            items.append(float(word) if re.fullmatch(r"\d*\.\d+(e-?\d+)?", word) else word)
    return items


def _plain(item: Any) -> str:
    """pandas writes the label 3 as 3.0 in a column that has empty cells, and NumPy as 3. in a list of floats."""
    return re.sub(r"^(-?\d+)\.0?$", r"\1", str(item).strip())


def _is_set(cell: Any, column: str, where: object) -> bool:
    flag = FLAGS.get(str(cell).strip().lower())
    if flag is None:
        found = "is empty" if is_empty(cell) else f"holds {str(cell)[:40]!r}"
        raise UserError(f"{where}: the {column!r} cell {found}, and must be 0 or 1. Mend or remove the row.")
    return flag
