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
ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")  # of a list as Python or NumPy prints it
SEPARATOR_WORDS = {"space": " ", "tab": "\t", "\\t": "\t"}


def is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


@dataclass(frozen=True)
class Answers:
    columns: tuple[str, ...]

    def is_missing(self, cells: Sequence[Any]) -> bool:
        """If it holds for every row, the split has no labels."""
        return all(is_empty(cell) or cell == [] for cell in cells)

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        """`names` are what the file's numbers stand for."""
        raise NotImplementedError


@dataclass(frozen=True)
class Numbers(Answers):
    def is_missing(self, cells: Sequence[Any]) -> bool:
        return is_empty(cells[0]) or str(cells[0]) in ("-1", "-1.0")  # as in the hub's test splits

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
        if any(item is None or isinstance(item, list | dict | bytes) for item in items):
            raise UserError(f"{where}: the {self.columns[0]!r} cell is no list of names or numbers. Mend the row.")
        labels = [label for item in items if (label := _plain(item))]
        if len(labels) > 2 and {label.lower() for label in labels} <= {"0", "1", "false", "true"}:
            raise UserError(
                f"{where}: the {self.columns[0]!r} cell looks like a 0 or 1 for each label. List only the labels that "
                "the row has, or give each label a column, as in data.label_column=[first,second]."
            )
        return labels

    def _split(self, cell: str) -> list[Any]:
        if cell.startswith("[") and cell.endswith("]"):
            try:
                return json.loads(cell)
            except ValueError:
                if "," in cell and not re.search("['\"]", cell):  # [science fiction, drama]
                    return cell[1:-1].split(",")
                return ["".join(item) for item in ITEM.findall(cell[1:-1])]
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


def _plain(item: Any) -> str:
    """pandas writes the label 3 as 3.0 in a column that has empty cells."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(item).strip())


def _is_set(cell: Any, column: str, where: object) -> bool:
    flag = FLAGS.get(str(cell).strip().lower())
    if flag is None:
        found = "is empty" if is_empty(cell) else f"holds {str(cell)[:40]!r}"
        raise UserError(f"{where}: the {column!r} cell {found}, and must be 0 or 1. Mend or remove the row.")
    return flag
