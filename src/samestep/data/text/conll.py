"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from samestep.data.account import Account, NoLabels
from samestep.data.digests import digest
from samestep.data.settings import TextSettings
from samestep.data.tables.columns import matching
from samestep.data.tables.delimited import TAB_WORDS
from samestep.data.tables.text_file import TextFile
from samestep.data.text.tags import OUTSIDE, WITHIN, TaggedSentence, is_spaced_tag, is_tag, respelt
from samestep.data.text.tokens import Source, file_digest
from samestep.errors import UserError

SAMPLE = 400  # lines, from which the layout is judged
DOCUMENT = "-DOCSTART-"
COMMENT = re.compile(r"# (id \S{2}|[\w .-]+ = )")  # as MultiCoNER and CoNLL-U have them
CONLL_U = 10  # columns
NO_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ids of a contraction and of an elided word
USUAL = {"text_column": ("tokens", 0), "label_column": ("ner_tags", -1)}  # each key's default, and what it means here


def are_words(cells: Sequence[str]) -> bool:
    """Paragraphs of Chinese have no spaces either, but they are longer."""
    return 2 * sum(len(cell) > 15 or " " in cell.strip() for cell in cells) < len(cells)


class ConllFiles:
    def __init__(self, paths: list[str], data: TextSettings, labelled: bool = True) -> None:
        self.paths, self.data, self.labelled = paths, data, labelled
        self.files = [Conll(path, data) for path in paths]

    def sentences(self) -> Iterator[TaggedSentence]:
        for file in self.files:
            yield from file.sentences(self.labelled)

    def inputs(self) -> Source:
        return self.source(lambda: ([sentence.words] for sentence in self.sentences()))

    def source(self, rows: Callable[[], Iterator[list[Any]]]) -> Source:
        settings = [self.data[key] for key in ("text_column", "label_column", "encoding", "separator", "quoted")]
        return Source(
            name=posixpath.commonprefix(self.paths) + ("*" if len(self.paths) > 1 else ""),
            key=digest(*map(file_digest, self.paths), "conll", repr(settings)),
            rows=rows,
            notes=lambda: [note for file in self.files for note in file.notes(self.labelled)],
            account=self._account,
        )

    def _account(self) -> Account:
        first = self.files[0]
        used = [first.column("text_column")]
        if self.labelled and first.width > 1:
            used.append(first.column("label_column"))
        return Account(
            files=self.paths,
            columns=[f"column {column}" for column in used],
            other_columns=[f"column {column}" for column in range(first.width) if column not in used],
        )


class Conll:
    def __init__(self, path: str, data: TextSettings) -> None:
        self.path, self.data = path, data
        self.text = TextFile(path, data.encoding)
        self.separator = "\t" if data.separator is None else TAB_WORDS.get(data.separator, data.separator)
        self.comments = 0  # lines, in the latest pass

    @cached_property
    def opening(self) -> list[list[str]]:
        """The cells of the first lines, but for those that may be comments. An empty line has none."""
        lines = islice(self.text.lines(), SAMPLE)
        return [self._cells(line) for line in lines if not line.startswith(("# ", "#\t", DOCUMENT))]

    @cached_property
    def width(self) -> int:
        """The count of columns that most lines have. Those that end in O can have no type with spaces in it."""
        rows = list(filter(None, self.opening))
        outside = [row for row in rows if row[1:] and row[-1] == OUTSIDE]
        return next((width for width, _ in Counter(map(len, outside or rows)).most_common(1)), 2)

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
        if key == "label_column" and self.named_attribute:
            return self.width - 1
        if not re.fullmatch(r"-?\d+", given) or not -self.width <= int(given) < self.width:
            raise UserError(
                f"{self.path} is a CoNLL file, so data.{key}={given} must be a position from 0 to {self.width - 1}."
            )
        return int(given) % self.width

    @cached_property
    def named_attribute(self) -> str | None:
        """data.label_column, if it is no position, and the last column holds pairs such as name=B-LOC."""
        given = str(self.data.label_column)
        is_name = not self.header and given != USUAL["label_column"][0] and not re.fullmatch(r"-?\d+", given)
        return given if is_name and self._holds_attributes(self.width - 1) else None

    @cached_property
    def attribute(self) -> str | None:
        """The name under which the tags are, if their column holds pairs. The whole file is read to tell."""
        column = self.column("label_column")
        if not self._holds_attributes(column):
            return None
        values = defaultdict(set)
        for cell in {cells[column] for cells in map(self._cells, self.text.lines()) if len(cells) == self.width}:
            for name, value in _attributes(cell).items():
                values[name].add(value)
        if self.named_attribute:
            names = [name for name in values if name == self.named_attribute]
        else:
            names = [name for name in values if all(map(is_tag, values[name]))]
        if len(names) == 1:
            return names[0]
        listed = ", ".join(sorted(names or values)[:12]) or "none"
        problem = f"{self.path} has pairs such as NER=B-LOC in column {column}. Set data.label_column to the name that "
        problem += f"holds the tags. It has: {listed}."
        raise UserError(problem) if names else NoLabels(self.path, problem)

    def has_a_word_on_each_line(self, tags: Sequence[str]) -> bool:
        """False for running text, and for a table with a sentence in each row. `tags` are those that are known."""
        rows = list(filter(None, self.opening[bool(self.header) :]))
        if self.width == 1:
            is_narrow = all(len(row) == 1 for row in rows)
            return is_narrow and are_words([row[0] for row in rows]) and not all(self.opening[:-1])
        full = [row for row in map(self._joined, rows) if len(row) == self.width]
        cells = list({cell for row in full for cell in row})
        known = {cell for cell, tag in zip(cells, respelt(cells, tags), strict=True) if tag in tags}
        return 2 * sum(not known.isdisjoint(row) for row in full) > len(rows)

    def sentences(self, labelled: bool) -> Iterator[TaggedSentence]:
        if labelled and self.width == 1:
            raise NoLabels(self.path)
        word = self.column("text_column")
        tag = self.column("label_column") if labelled else word
        self._check_words(word)
        attribute = self.attribute if labelled else None
        spaced: defaultdict[str, list[int]] = defaultdict(list)  # the lines of each type with spaces in it
        tags: set[str] = set()
        sentence, self.comments = TaggedSentence([], [], []), 0
        for number, line in islice(enumerate(self.text.lines(), 1), bool(self.header), None):
            cells = self._cells(line)
            if len(cells) > self.width and "\t" not in line:
                cells = self._joined(cells)
                if len(cells) == self.width:
                    spaced[cells[-1][2:]].append(number)
            if not cells or cells[0] == DOCUMENT:
                if sentence.words:
                    tags.update(sentence.tags)
                    yield sentence
                sentence = TaggedSentence([], [], [])
            elif not sentence.words and self._is_comment(line, cells):
                self.comments += 1
            elif len(cells) != self.width:
                raise UserError(
                    f"{self.path}, line {number}: {line.strip()[:60]!r} has {len(cells)} of the file's {self.width} "
                    "columns. Each line needs a word and its tag, with an empty line between sentences."
                )
            elif not (self.width == CONLL_U and word and NO_WORD.fullmatch(cells[0])):
                sentence.words.append(cells[word])
                if attribute:
                    cells[tag] = _attributes(cells[tag]).get(attribute, OUTSIDE)
                sentence.tags.append(cells[tag])
                sentence.places.append(f"{self.path}, line {number}")
        if sentence.words:
            yield sentence
        types = {each[2:] for each in tags.union(sentence.tags)}
        for name, lines in spaced.items():
            if len(lines) == 1 and name.split()[0] in types:
                raise UserError(
                    f"{self.path}, line {lines[0]}: {name!r} is a type that no other line has, or a type and a stray "
                    "cell. Fix the line, or put tabs between the columns."
                )

    def notes(self, labelled: bool) -> Iterator[str]:
        name = posixpath.basename(self.path)
        yield from self.text.notes()
        if self.data.quoted:
            yield f"data.quoted has no effect on {name}, which is a CoNLL file"
        if labelled and self.data.get("sentence_column") is not None:
            yield f"data.sentence_column has no effect on {name}, which is a CoNLL file"
        if self.comments:
            yield f"{self.comments:,} lines of {name} begin with # and are taken for comments"

    def _joined(self, cells: list[str]) -> list[str]:
        """Where spaces separate the columns, a last tag such as B-Company Name falls into several cells."""
        if is_spaced_tag(cells[self.width - 1 :]):
            return [*cells[: self.width - 1], " ".join(cells[self.width - 1 :])]
        return cells

    def _holds_attributes(self, column: int) -> bool:
        """As CoNLL-U's last column does. Its features, such as Case=Nom|Number=Sing, are tags as they are."""
        cells = [row[column] for row in self.opening if len(row) == self.width]
        is_misc = column == CONLL_U - 1 and all(cell == "_" or "=" in cell for cell in cells)
        return is_misc or any(map(WITHIN.search, cells))

    def _cells(self, line: str) -> list[str]:
        """Only ASCII spaces separate cells, because a no-break space can be a word. Between tabs, so can any text."""
        if not line.strip():
            return []
        line = line.rstrip(" \t\r\n")
        if self.separator not in ("", " ") and self.separator in line:
            first, *rest = (cell.strip(" ") for cell in line.split(self.separator))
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
        if len(words) < 10 or self.width == 1:
            return
        problem = f"column {column} of {self.path} is taken for the words, but it"
        fix = "Give the right positions, as in data.text_column=1 data.label_column="
        if all(map(is_tag, words)):
            raise UserError(f"{problem} holds tags. {fix}0.")
        if self.width > 2 and words[:2] == ["1", "2"] and all(word[:1].isdigit() for word in words):
            position = 3 if self.width == CONLL_U else 2
            if any(WITHIN.search(row[-1]) for row in self.opening if row):
                position = self.width - 1
            raise UserError(f"{problem} numbers the words. {fix}{position}.")


def _attributes(cell: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in cell.split("|") if "=" in pair)
