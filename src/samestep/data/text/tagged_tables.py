"""Tables of tagged sentences, with a sentence or one word in each row."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from typing import Any

from samestep.data.account import NoLabels
from samestep.data.digests import digest
from samestep.data.settings import TextSettings
from samestep.data.tables import Table
from samestep.data.tables.cells import has_half_a_character, is_empty
from samestep.data.tables.columns import count_present, listed, matching
from samestep.data.tables.table_file import Record
from samestep.data.text.conll import SAMPLE, are_words
from samestep.data.text.samples import table_source
from samestep.data.text.tags import NO_TAG, TaggedSentence, is_spaced_tag
from samestep.data.text.tokens import Source
from samestep.errors import UserError

# In a CSV file, pandas writes a list with commas, and `datasets` without.
ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\b"""
WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{ITEM})[,\s]*)*\]")

SENTENCE_HEADING = re.compile(r"\W*sent(ence)?[\W_]*(id|idx|index|no|nr|num|number)?\W*", re.IGNORECASE)


class SentenceTable:
    """Each way to write sentences into a table has a subclass."""

    def __init__(self, table: Table, data: TextSettings) -> None:
        self.table = table
        self.text_column, self.label_column = data.text_column, data.label_column

    def sentences(self) -> Iterator[TaggedSentence]:
        raise NotImplementedError

    def source(self, rows: Callable[[], Iterator[list[Any]]]) -> Source:
        return table_source(self.table, self.text_column, self.label_column, rows=rows)

    def _check_label_column(self) -> None:
        with self.table.needing_labels(self.label_column):
            next(self.table.records(self.text_column, self.label_column), None)

    def _check_any_tag(self) -> None:
        if not any(items_in(cell) for _, (cell,) in self.table.copy().records(self.label_column)):
            raise NoLabels(self.table.input)


class ListRows(SentenceTable):
    def sentences(self) -> Iterator[TaggedSentence]:
        self._check_label_column()
        for where, cells in self.table.records(self.text_column, self.label_column):
            words = as_words(items_in(cells[0]), where)
            tags = items_in(cells[1])
            if words and not tags:
                self._check_any_tag()
            if len(words) != len(tags):
                raise UserError(f"{where}: {len(words)} words have {len(tags)} tags. Give each word one.")
            yield TaggedSentence(words, tags=[as_tag(tag, where) for tag in tags], places=[where] * len(words))


def is_list(cell: Any) -> bool:
    return isinstance(cell, list) or bool(WRITTEN_LIST.fullmatch(str(cell)))


def are_lists(words: Any, tags: Any) -> bool:
    """Whether two cells hold a sentence's words and their tags, and not one word and its tag."""
    if isinstance(words, list) or is_list(tags):
        return True
    return len(str(words).split()) == len(str(tags).split()) > 1 and not is_spaced_tag(str(tags).split())


def items_in(cell: Any) -> list[Any]:
    """A cell that is a text holds a list as Python writes it, or else items with spaces between them."""
    if cell is None or isinstance(cell, list):
        return cell or []
    if is_list(cell):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(ITEM, cell)]
    return str(cell).split()


def as_words(items: list[Any], where: str) -> list[str]:
    for item in items:
        if not isinstance(item, str | int | float) or item != item:
            raise UserError(f"{where}: {str(item)[:40]} stands where a word should. Fix or remove the row.")
    words = [str(getattr(item, "typed", item)) for item in items]
    if has_half_a_character("".join(words)):
        raise UserError(f"{where}: a word holds half of a character. Fix or remove the row.")
    return words


def as_tag(cell: Any, where: str) -> str:
    if cell is None:
        return NO_TAG[0]
    if not str(cell).strip():
        raise UserError(f"{where}: a tag is empty. Write O, or -100 for a word without a label.")
    return str(cell).strip()


class WordRows(SentenceTable):
    def __init__(self, table: Table, data: TextSettings) -> None:
        super().__init__(table, data)
        given = data.get("sentence_column")
        self.given: list[Any] = [given] if isinstance(given, str | int) else list(given or ())

    def sentences(self) -> Iterator[TaggedSentence]:
        self._check_label_column()
        for rows in self._grouped(self.label_column):
            for where, (word, tag) in rows:
                if " " in str(tag) and are_lists(word, tag):
                    raise UserError(f"{where}: this row holds a sentence, and others hold one word. Fix it.")
            words = _words_in(rows)
            if is_empty(rows[0].cells[1]):
                self._check_any_tag()
            tags = [as_tag(tag, where) for where, (_, tag) in rows]
            yield TaggedSentence(words, tags, places=[where for where, _ in rows])

    def inputs(self) -> Source:
        return self.source(lambda: ([_words_in(rows)] for rows in self._grouped()))

    def source(self, rows: Callable[[], Iterator[list[Any]]]) -> Source:
        source = super().source(rows)
        return source._replace(key=digest(source.key, repr(self.given), "words"), first_rows=self.first_rows)

    @cached_property
    def headings(self) -> list[str]:
        return self.table.headings(self.text_column)

    @cached_property
    def columns(self) -> list[Any]:
        """Those that tell the sentence."""
        headings = self.headings
        for column in self.given:
            if not matching(column, headings):
                raise UserError(f"data.sentence_column: {self.table.name} has no {column!r}, only {listed(headings)}.")
        if self.given:
            return self.given
        own = matching(self.text_column, headings)
        named = [name for at, name in enumerate(headings) if SENTENCE_HEADING.fullmatch(name) and at not in own]
        if named[1:]:
            raise UserError(
                f"in {self.table.name}, {' and '.join(map(repr, named))} could each tell a word's sentence. "
                "Choose with data.sentence_column."
            )
        return named

    def fits_without_tags(self) -> bool:
        """False for a table with a text in each row."""
        if count_present([self.text_column, *self.given], self.headings) <= len(self.given):
            return False
        words = [cells[0] for _, cells in islice(self.table.records(self.text_column), SAMPLE)]
        if any(isinstance(word, list | dict) for word in words) or not are_words([str(word) for word in words]):
            return False
        begun = sum(islice(self.first_rows(), SAMPLE))
        return begun < len(words) and (begun > 1 or bool(self.columns))

    def _grouped(self, *others: Any) -> Iterator[list[Record]]:
        """The rows of each sentence. Their cells are the word, and then those in the columns `others`."""
        if not self.columns:
            self._check_gaps(others)
        rows: list[Record] = []
        count = longest = 0
        for begins, (where, cells) in self._rows(*others):
            word = str(cells[0])
            if cells[0] in (None, ""):
                raise UserError(f"{where}: the word is empty. Fix or remove the row.")
            if "\n" in word.strip():
                raise UserError(f"{where}: the word {word[:40]!r} runs over several lines. Set data.quoted=false.")
            if begins and rows:
                yield rows
                rows = []
            rows.append(Record(where, cells))
            count += begins
            longest = max(longest, len(rows))
        if not self.given and (longest == 1 or (count == 1 and not self.columns)):
            raise UserError(
                f"{self.table.name} has one word in each row, and nothing tells its sentences apart. Name the column "
                f"that does with data.sentence_column (it has {listed(self.headings)}), "
                "or put an empty row after each sentence."
            )
        if rows:
            yield rows

    def first_rows(self) -> Iterator[bool]:
        """Whether each row begins a sentence."""
        return (begins for begins, _ in self._rows())

    def _check_gaps(self, used: Sequence[Any]) -> None:
        """A few stray empty rows must not pass for the ends of sentences, if a column divides the words further."""
        headings = self.headings
        taken = [at for column in (self.text_column, *used) for at in matching(column, headings)]
        others = [name for at, name in enumerate(headings) if at not in taken and len(matching(name, headings)) == 1]
        rows = [cells[1:] for _, cells in islice(self.table.records(self.text_column, optional=others), SAMPLE)]
        begun = sum(islice(self.first_rows(), SAMPLE))
        for name, cells in zip(others, zip(*rows, strict=True), strict=True):
            runs = [value for value, _ in groupby(str(cell) for cell in cells if not is_empty(cell))]
            if 1 < begun < len(set(runs)) == len(runs) <= len(rows) / 2:
                raise UserError(
                    f"in {self.table.name}, the empty rows and the column {name!r} could each tell a word's sentence. "
                    f"Set data.sentence_column={name}, or remove that column."
                )

    def _rows(self, *others: Any) -> Iterator[tuple[bool, Record]]:
        """A sentence's name may be in each of its rows, or only in the first."""
        count = 1 + len(others)
        above, file, next_line = None, None, 0  # The row before tells these: its sentence, its file, and where it ends.
        seen: set[str] = set()  # the file's sentences so far
        for where, cells in self.table.records(self.text_column, *others, optional=self.columns):
            place, _, line = where.rpartition(" ")
            if place != file:
                seen.clear()
            after_gap = place != file or int(line) > next_line
            name = ""
            if not all(map(is_empty, cells[count:])):
                name = " ".join(str(cell).strip() for cell in cells[count:])
            if above is None and self.columns and not name:
                raise UserError(
                    f"{where}: the {self.columns[0]!r} cell is empty. Fill it, or set data.sentence_column."
                )
            begins = name not in ("", above) if self.columns else after_gap
            if begins and name and not self.given:
                if name in seen and not after_gap:
                    raise UserError(
                        f"{where}: sentence {name!r} has had other rows further up. Keep its rows together. If the "
                        "numbers start again in each document, set data.sentence_column to the list of both columns."
                    )
                seen.add(name)
            above, file, next_line = name, place, int(line) + 1 + str(cells[0]).count("\n")
            yield begins, Record(where, cells[:count])


def _words_in(rows: list[Record]) -> list[str]:
    return as_words([cells[0] for _, cells in rows], rows[0].where)
