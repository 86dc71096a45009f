"""How label columns are read: as one class, a number, or a set of labels.

A reader takes `Answers` in place of the label column's name, and gives each row's answer as a text in a fixed spelling.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any, Self

from samestep.data.settings import SourceSettings
from samestep.data.tables.cells import (
    NumberText,
    cell_text,
    currency_of,
    is_blank,
    is_empty,
    missing_labels,
    readings,
    spelling,
)
from samestep.data.tables.columns import first_name
from samestep.data.tables.delimited import TAB_WORDS
from samestep.data.tables.spellings import folded_label, if_missing
from samestep.errors import UserError, did_you_mean

FIRST_ROWS = 1000  # at least, from which a table's way of writing its answers is taken
YES, NO = {"1", "true", "yes", "y", "t"}, {"", "0", "false", "no", "n", "f"}
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list, a tuple or a set, as Python, NumPy, R or PostgreSQL prints it. (other) is a label.
PRINTED = re.compile(r"""(?s)\[(.*)\]|\{(.*)\}|(?:c|set)?\((\s*|\s*['"\d].*|np\..*|[^()]*,[^()]*)\)""")
OUR_NUMBER = re.compile(r"-?(\d+\.0|\d+\.\d*[1-9]|\d([.,]\d+)?e[-+]\d+)")  # a text of Numbers
BY_KEY = "data.decimal says"
SEPARATOR_WORDS = {"space": " ", **TAB_WORDS}
TOTAL = re.compile(r"(?i)((grand )?total[es]?|totaal|sum|summ[ae]|gesamt\w*|ergebnis|итого|合计|合計)\s*(:|\(.*\))?")


def is_total(cells: Sequence[Any], labels: Iterable[Any]) -> bool:
    """Of a file's last row. A spreadsheet's sum has a word such as Total for its input, and a number or no label.

    `labels` are those of the whole file. A number that several rows above have too is a label, and no sum.
    """
    if not (isinstance(cells[0], str) and TOTAL.fullmatch(cells[0].strip())):
        return False
    own = spelling(cells[-1])
    return not own or (bool(readings(str(cells[-1]))) and sum(spelling(label) == own for label in labels) <= 2)


@dataclass(frozen=True)
class Answers:
    columns: tuple[str, ...]
    missing: tuple[str, ...] | None = None  # data.missing_labels

    def for_table(self, name: str, rows: Iterable[Sequence[Any]], separators: Iterator[str]) -> Self:
        """What reads one table. Its rows are read until they have shown how it writes its answers.

        `separators` are those between the cells of its files.
        """
        return self

    def is_missing(self, cells: Sequence[Any]) -> bool:
        """If it holds for every row, the split has no labels."""
        return all(is_blank(cell) or self._is_marked(cell) for cell in cells)

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        """Whether the row is marked to be left out."""
        return False

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        """`names` are what the file's numbers stand for."""
        raise NotImplementedError

    def _is_marked(self, cell: Any) -> bool:
        return bool(self.missing and spelling(cell) in self.missing)


@dataclass(frozen=True)
class Classes(Answers):
    are_named: bool = False  # by the metadata of `datasets`, which marks a row without a label by -1 or null

    def is_missing(self, cells: Sequence[Any]) -> bool:
        return is_empty(cells[0]) or self.is_unlabelled(cells)

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        return (self.are_named and cells[0] in (None, -1)) or self._is_marked(cells[0])

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        if isinstance(cells[0], list):
            raise UserError(
                f"{where}: the {first_name(self.columns[0])!r} cell holds a list, not one value. "
                "For several labels in a row, set task.problem=multilabel."
            )
        return cell_text(cells[0], self.columns[0], where)


@dataclass(frozen=True)
class Numbers(Answers):
    """Its texts keep a decimal comma, by which the other splits are held to it."""

    decimal: str | None = None  # "point" or "comma"
    reason: str = field(default=BY_KEY, repr=False)  # for that mark
    currency: str = field(default="", repr=False)
    is_plain: bool = field(default=True, repr=False)  # whether 1.200 is 1.2 where nothing else shows the mark

    def for_table(self, name: str, rows: Iterable[Sequence[Any]], separators: Iterator[str]) -> Self:
        found: dict[str, dict[str, float]] = {}  # the readings of each distinct cell
        is_settled = bool(self.decimal)
        for count, (cell,) in enumerate(rows, 1):
            if _is_typed(cell) and cell not in found and not self._is_marked(cell):
                found[cell] = readings(cell)
                is_settled = is_settled or len(found[cell]) == 1
            if count >= FIRST_ROWS and (is_settled or not found):
                break
        own = replace(self, currency=next(filter(None, map(currency_of, found)), ""))
        if self.decimal:
            return own
        for cell, fitting in found.items():
            if len(fitting) == 1:
                return replace(own, decimal=next(iter(fitting)), reason=f"{cell.strip()!r} shows")
        # Programs write 1.200 for 1.2. Spreadsheets that write it for 1200 put no comma between the cells.
        doubtful = [cell for cell, fitting in found.items() if len(set(fitting.values())) > 1]
        has_whole_numbers = len(doubtful) < sum(map(bool, found.values()))
        separator = next(separators, ",")
        is_plain = separator == "," or not (separator == ";" or has_whole_numbers)
        if not is_plain or own.currency or any("," in cell for cell in doubtful):
            return replace(own, is_plain=False)
        if doubtful:
            return replace(own, decimal="point", reason=f"{doubtful[0].strip()!r} suggests")
        return own

    def is_missing(self, cells: Sequence[Any]) -> bool:
        return super().is_missing(cells) or spelling(cells[0]) in ("0", "-1")  # as in Kaggle's and the hub's tests

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        return self._is_marked(cells[0])

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        (cell,) = cells
        found = readings(str(cell))
        problem = f"{where}: the {self.columns[0]!r} cell {_holding(cell)}"
        if not found:
            fix = "Write 12% as 12 or as 0.12." if "%" in str(cell) else f"Fix or remove the row.{if_missing([cell])}"
            raise UserError(f"{problem}, and task.problem=regression needs a number such as 1200.5. {fix}")
        if not _is_typed(cell):
            return repr(found["point"])
        if self.currency and currency_of(cell) not in ("", self.currency):
            raise UserError(f"{problem}, and others are in {self.currency}. Give all targets in one unit.")
        if self.decimal:
            mark = self.decimal
        elif len({*found.values()}) == 1 or (self.is_plain and "," not in cell):
            mark = next(iter(found))
        else:
            raise UserError(
                f"{problem}, which is {found['point']:g} with data.decimal=point, and {found['comma']:g} with "
                "data.decimal=comma. Set one of them."
            )
        if mark not in found:
            raise UserError(
                f"{problem}, but the column has a decimal {mark}, as {self.reason}. Write all targets with one "
                "decimal mark, and name it in data.decimal."
            )
        if mark == "comma":
            return f"{found[mark]:.16e}".replace(".", ",")
        return repr(found[mark])

    def numbers(self, texts: Sequence[str], source: object) -> tuple[list[float], str | None]:
        """Of a split's distinct texts, and the decimal mark that they show. A folder's name is read as a cell."""
        names = [[text] for text in texts if not OUR_NUMBER.fullmatch(text)]
        own = self.for_table(str(source), names, separators=iter(()))
        texts = [text if OUR_NUMBER.fullmatch(text) else own.text([text], source) for text in texts]
        numbers = [float(text.replace(",", ".")) for text in texts]
        marks = {"comma" for text in texts if "," in text}
        marks |= {"point" for text, number in zip(texts, numbers, strict=True) if "," not in text and number % 1}
        if self.reason == BY_KEY and self.decimal:
            return numbers, self.decimal
        if len(marks) > 1:
            raise UserError(
                f"{source} has targets with a decimal point, and others with a comma. Write all with one, and name it "
                "in data.decimal."
            )
        return numbers, next(iter(marks), None)


@dataclass(frozen=True)
class LabelSets(Answers):
    """One column with lists or with `separator` between the labels, or a column of 0 and 1 for each label.

    A row's text is a JSON list of its labels. With flags that are unsure, it is {"labels": [...], "unsure": [...]}.
    """

    separator: str | None = None
    # The training split's labels, once they are fixed. They only bring errors forward, so no cache's key has them.
    known: frozenset[str] = field(default=frozenset(), repr=False)

    def for_table(self, name: str, rows: Iterable[Sequence[Any]], separators: Iterator[str]) -> Self:
        if len(self.columns) == 1 or self.missing == () or self._is_marked(-1):
            return self
        # The flags of each column that has shown no 0 so far.
        flags: dict[int, set[str]] = {position: set() for position in range(len(self.columns))}
        for cells in filterfalse(self.is_unlabelled, rows):
            for position, seen in flags.items():
                seen.add(spelling(cells[position]))
            flags = {position: seen for position, seen in flags.items() if seen.isdisjoint(NO)}
            if not flags or (self.known and len(flags) < len(cells)):  # A small split may lack a 0 in some column.
                return self
        for position, seen in flags.items():
            if "-1" in seen:
                raise UserError(
                    f"{name}: the column {self.columns[position]!r} has -1 and no 0. If -1 means no, set "
                    "'data.missing_labels=[]'. If it means unsure, set 'data.missing_labels=[-1]'."
                )
        return self

    def is_missing(self, cells: Sequence[Any]) -> bool:
        if len(cells) == 1:
            return super().is_missing(cells)
        return all(spelling(cell) in ("", "0", "-1") or self._is_marked(cell) for cell in cells)

    def is_unlabelled(self, cells: Sequence[Any]) -> bool:
        return len(cells) > 1 and all(self._is_unsure(spelling(cell)) for cell in cells)

    def text(self, cells: Sequence[Any], where: object, names: Sequence[str] | None = None) -> str:
        if len(cells) > 1:
            labels, unsure = self._flagged(cells, where)
        else:
            labels, unsure = [self._named(label, names, where) for label in self._labels(cells[0], where)], []
        for label in labels + unsure:
            if self.known and folded_label(label) not in self.known:
                raise UserError(
                    f"{where}: the training data lacks the label {label!r}.{did_you_mean(label, sorted(self.known))} "
                    f"Fix or remove the row, or add such samples to the training data.{if_missing([label])}"
                )
        listed = sorted(set(labels))
        return json.dumps({"labels": listed, "unsure": unsure} if unsure else listed)

    def sets(self, text: str, source: object) -> tuple[list[str], list[str]]:
        """The labels and the unsure ones, from a row's text. A folder's name or a shard's label is read as a cell."""
        if text.startswith('{"labels": '):
            found = json.loads(text)
            return found["labels"], found["unsure"]
        return json.loads(self.text([text], source)), []

    def _is_unsure(self, flag: str) -> bool:
        return self.missing != () and (flag == "-1" or flag in (self.missing or ()))

    def _flagged(self, cells: Sequence[Any], where: object) -> tuple[list[str], list[str]]:
        """The labels that are set, and those that are unsure."""
        labels, unsure = [], []
        for column, cell in zip(self.columns, cells, strict=True):
            flag = spelling(cell)
            if self._is_unsure(flag):
                unsure.append(column)
            elif flag in YES:
                labels.append(column)
            elif flag not in NO and flag != "-1":
                raise UserError(
                    f"{where}: the {column!r} cell {_holding(cell)}, and must be 0 or 1. Fix or remove the row. "
                    f"If it means unsure, set 'data.missing_labels={json.dumps([str(cell).strip()[:40]])}'."
                )
        return labels, unsure

    def _labels(self, cell: Any, where: object) -> list[str]:
        if is_empty(cell):
            return []
        if isinstance(cell, str):
            items = self._split(cell.strip())
        elif isinstance(cell, list):
            items = cell
        else:
            items = [cell]
        if any(isinstance(item, list | dict | bytes) for item in items):
            raise UserError(f"{where}: the {self.columns[0]!r} cell is no list of names or numbers. Fix the row.")
        items = [item for item in items if not is_empty(item) and not self._is_marked(item)]
        labels = [_plain(item) for item in items]
        are_flags = {label.lower() for label in labels} <= {"0", "1", "false", "true"} and len({*labels}) < len(labels)
        if are_flags or any(isinstance(item, float) and not item.is_integer() for item in items):
            raise UserError(
                f"{where}: the {self.columns[0]!r} cell looks like a flag or a share for each label. List only the "
                "labels that the row has, or give each a column of 0 and 1, as in data.label_column=[first,second]."
            )
        return labels

    def _split(self, cell: str) -> list[Any]:
        separator = SEPARATOR_WORDS.get(self.separator or "", self.separator)
        inside = _inside(cell)
        if inside is None:
            return _split(cell, separator)
        if cell.startswith("["):
            with contextlib.suppress(ValueError):
                return json.loads(cell)
        return _printed_items(inside, separator)

    def _named(self, label: str, names: Sequence[str] | None, where: object) -> str:
        if names and label.isdecimal() and int(label) < len(names):
            return names[int(label)]
        if names and label not in names:
            fix = "Fix the row." if self.separator else "Fix the row, or set data.label_separator."
            raise UserError(f"{where}: {label!r} is none of the {len(names)} named labels, which count from 0. {fix}")
        return label


def answers_for(problem: str, data: SourceSettings, known: Iterable[str] = ()) -> Answers:
    """How `multilabel` or `regression` reads data.label_column."""
    given: Any = data.label_column
    if not isinstance(given, list):
        given = [given]
    columns = tuple(map(str, given))
    separator = data.label_separator
    if problem == "regression":
        if len(columns) != 1:
            raise UserError(f"task.problem=regression has one target, and data.label_column names {len(columns)}.")
        return Numbers(columns, missing_labels(data), decimal=data.decimal)
    if len(set(columns)) < max(len(columns), 1):
        raise UserError(f"data.label_column=[{','.join(columns)}] must name one column or more, each once.")
    if separator is not None and (len(columns) > 1 or not isinstance(separator, str) or not separator):
        raise UserError(f"data.label_separator={separator} must be a text, and splits the cells of one column.")
    return LabelSets(columns, missing_labels(data), separator=separator, known=frozenset(map(folded_label, known)))


def _split(text: str, separator: str | None) -> list[str]:
    return text.split(separator) if separator else [text]


def _inside(cell: str) -> str | None:
    """The items of a printed list, between its brackets if it has any. None if the cell is no such list."""
    if cell == "character(0)":
        return ""
    if re.fullmatch(rf"({QUOTED})(\s*[,;|]?\s*({QUOTED}))*", cell):
        return cell
    printed = PRINTED.fullmatch(cell)
    return "".join(printed.groups("")) if printed else None


def _printed_items(inside: str, separator: str | None) -> list[Any]:
    """NumPy puts no comma between numbers, or between texts in quotes. A nested list gives a list as its item."""
    inside = re.sub(rf"np\.\w+\(({QUOTED}|[^()]*)\)", r"\1", inside)
    quoted = re.compile(rf"(?<![^\s,;|])({QUOTED})(?![^\s,;|])[;|]?")
    items: list[Any] = [re.sub(r"""\\(['"])""", r"\1", found[1:-1]) for found in quoted.findall(inside)]
    bare = quoted.sub("", inside)
    if re.search(r"""[\[\]{}]|['"]:""", bare):
        return [[]]
    if "," in bare:
        words = bare.split(",")
    elif items or re.fullmatch(r"(nan|None|True|False|[-+\d.e\s])*", bare):
        words = bare.split()
    else:
        words = _split(bare, separator)
    for word in map(str.strip, words):
        if word not in ("None", "nan", "NULL"):
            items.append(float(word) if re.fullmatch(r"\d*\.\d+(e-?\d+)?", word) else word)
    return items


def _plain(item: Any) -> str:
    """pandas writes the label 3 as 3.0 in a column that has empty cells, and NumPy as 3. in a list of floats."""
    return re.sub(r"^(-?\d+)\.0?$", r"\1", str(item).strip())


def _is_typed(cell: Any) -> bool:
    """Whether the file stores it as text, and not as a number."""
    return isinstance(cell, str) and not isinstance(cell, NumberText)


def _holding(cell: Any) -> str:
    return "is empty" if is_empty(cell) else f"holds {str(cell)[:40]!r}"
