"""Tables with a sentence's words and their tags in each row, and what all tables of sentences share."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from samestep.data.account import NoLabels
from samestep.data.settings import TextSettings
from samestep.data.tables import Table
from samestep.data.tables.cells import has_half_a_character
from samestep.data.text.samples import table_source
from samestep.data.text.tags import NO_TAG, TaggedSentence, is_spaced_tag
from samestep.data.text.tokens import Source
from samestep.errors import UserError

# In a CSV file, pandas writes a list with commas, and `datasets` without.
ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\b"""
WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{ITEM})[,\s]*)*\]")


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
            next(self.table.records(self.text_column, self.label_column))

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
            raise UserError(f"{where}: {str(item)[:40]} stands where a word should. Mend or remove the row.")
    words = [str(getattr(item, "typed", item)) for item in items]
    if has_half_a_character("".join(words)):
        raise UserError(f"{where}: a word holds half of a character. Mend or remove the row.")
    return words


def as_tag(cell: Any, where: str) -> str:
    if cell is None:
        return NO_TAG[0]
    if not str(cell).strip():
        raise UserError(f"{where}: a tag is empty. Write O, or -100 for a word without a label.")
    return str(cell).strip()
