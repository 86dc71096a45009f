"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from samestep.data.account import NoLabels
from samestep.data.settings import TextSettings
from samestep.data.tables.columns import matching
from samestep.data.tables.text_file import TextFile
from samestep.data.text.tags import is_tag
from samestep.errors import UserError

SAMPLE = 400  # lines, from which the layout is judged
DOCUMENT = "-DOCSTART-"
COMMENT = re.compile(r"# (id \S{2}|[\w .-]+ = )")  # as MultiCoNER and CoNLL-U have them
CONLL_U = 10  # columns
NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids of a contraction and of an elided word
USUAL = {"text_column": ("tokens", 0), "label_column": ("ner_tags", -1)}  # each key's default, and what it means here


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    places: list[str]  # of each word: the file and the line


class Conll:
    def __init__(self, path: str, data: TextSettings) -> None:
        self.path, self.data, self.file = path, data, TextFile(path, data.encoding)
        self.comments = 0

    @cached_property
    def opening(self) -> list[list[str]]:
        """The cells of the first lines, but for those that may be comments. An empty line has none."""
        lines = islice(self.file.lines(), SAMPLE)
        return [self._cells(line) for line in lines if not line.startswith(("# ", "#\t", DOCUMENT))]

    @cached_property
    def width(self) -> int:
        """The count of columns that most lines have."""
        return next((width for width, _ in Counter(map(len, filter(None, self.opening))).most_common(1)), 2)

    @cached_property
    def header(self) -> list[str]:
        """The first line, if it names the column of the words and that of the tags."""
        first, names = next(iter(self.opening), []), [self.data.text_column, self.data.label_column]
        return first if all(matching(name, first) and not str(name).isdigit() for name in names) else []

    def column(self, key: str) -> int:
        given, (name, usual) = str(self.data[key]), USUAL[key]
        if self.header:
            return matching(given, self.header)[0]
        if given == name:
            return usual % self.width
        if not re.fullmatch(r"-?\d+", given) or not -self.width <= int(given) < self.width:
            raise UserError(
                f"{self.path} is a CoNLL file, so data.{key}={given} must be a position from 0 to {self.width - 1}."
            )
        return int(given) % self.width

    def has_a_word_on_each_line(self, tags: Sequence[str]) -> bool:
        """False for running text, and for a table with a sentence in each row. `tags` are those that are known."""
        rows = list(filter(None, self.opening[bool(self.header) :]))
        if self.width == 1:  # Paragraphs of Chinese have no spaces either, but they are longer.
            are_words = all(len(row) == 1 for row in rows) and 2 * sum(len(row[0]) > 15 for row in rows) < len(rows)
            return are_words and not all(self.opening[:-1])
        return 2 * sum(len(row) == self.width and any(cell in tags for cell in row) for row in rows) > len(rows)

    def sentences(self, labelled: bool) -> Iterator[Sentence]:
        if labelled and self.width == 1:
            raise NoLabels(self.path)
        word = self.column("text_column")
        tag = self.column("label_column") if labelled else word
        self._check_words(word)
        sentence, self.comments = Sentence([], [], []), 0
        for number, line in islice(enumerate(self.file.lines(), 1), bool(self.header), None):
            cells = self._cells(line)
            if not cells or cells[0] == DOCUMENT:
                if sentence.words:
                    yield sentence
                sentence = Sentence([], [], [])
            elif not sentence.words and self._is_comment(line, cells):
                self.comments += 1
            elif len(cells) != self.width:
                raise UserError(
                    f"{self.path}, line {number}: {line.strip()[:60]!r} has {len(cells)} of the file's {self.width} "
                    "columns. Each line needs a word and its tag, with an empty line between sentences."
                )
            elif not (self.width == CONLL_U and word and NO_WORD.fullmatch(cells[0])):
                sentence.words.append(cells[word])
                sentence.tags.append(cells[tag])
                sentence.places.append(f"{self.path}, line {number}")
        if sentence.words:
            yield sentence

    def _cells(self, line: str) -> list[str]:
        """Only ASCII spaces separate cells, because a no-break space can be a word. Between tabs, so can any text."""
        if not line.strip():
            return []
        separator = {"tab": "\t", "\\t": "\t", None: "\t"}.get(self.data.separator, self.data.separator)
        line = line.rstrip(" \t\r\n")
        if separator and separator != " " and separator in line:
            first, *rest = (cell.strip(" ") for cell in line.split(separator))
            return [first, *filter(None, rest)]
        return list(filter(None, line.split(" ")))

    def _is_comment(self, line: str, cells: list[str]) -> bool:
        """A # can also be a sentence's first word. Its line then looks like the others."""
        if not line.startswith(("# ", "#\t")):
            return False
        return len(cells) != self.width or (bool(COMMENT.match(line)) and not is_tag(cells[-1]))

    def _check_words(self, column: int) -> None:
        """Some files begin each line with the tag or with the word's number, which would train without an error."""
        words = [row[column] for row in self.opening if len(row) == self.width]
        if len(words) >= 10 and self.width > 1:
            if all(map(is_tag, words)):
                fix = "holds tags. Give the right positions, as in data.text_column=1 data.label_column=0"
            elif self.width > 2 and words[:2] == ["1", "2"] and all(word[:1].isdigit() for word in words):
                keys = f"data.text_column=1 data.label_column={3 if self.width == CONLL_U else 2}"
                fix = f"numbers the words. Give the right positions, as in {keys}"
            else:
                return
            raise UserError(f"column {column} of {self.path} is taken for the words, but it {fix}.")
