"""Sentences with a tag for each word, from CoNLL files or from tables, and the inputs of `predict`."""

import ast
import contextlib
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Self

from samestep.data.account import Account, NoLabels
from samestep.data.digests import digest
from samestep.data.file_names import CONLL, table_suffix
from samestep.data.settings import TextSettings
from samestep.data.splits import TABLES, input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import LabelSets, is_empty
from samestep.data.tables.columns import Column, MissingColumn, matching
from samestep.data.tables.table import NAMES_FILE, Record
from samestep.data.tables.text_file import TextFile
from samestep.data.text.character_spans import SpanRows, holds_spans, text_within
from samestep.data.text.conll import SAMPLE, Conll, Sentence, are_words
from samestep.data.text.folders import folder_source
from samestep.data.text.samples import table_source
from samestep.data.text.tagged_files import files_in, find_tagged_files
from samestep.data.text.tags import NO_TAG, is_spaced_tag
from samestep.data.text.tokens import Source, file_digest
from samestep.data.text.word_rows import SENTENCE_HEADING, WordRows
from samestep.errors import UserError

TABBED = (".tsv", ".tab", ".txt")
# In a CSV file, pandas writes a list with commas, and `datasets` without.
ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\b"""
WRITTEN_LIST = re.compile(rf"\[\s*(?:(?:{ITEM})[,\s]*)*\]")


class Tagged:
    """The files of one split."""

    def __init__(self, paths: list[str], data: TextSettings, split: str) -> None:
        self.paths, self.data, self.split = paths, data, split
        _refuse_wrapped(paths[0], data)
        self.table = self._table() if _is_table(paths[0], data) else None
        self.files = [] if self.table else [Conll(path, data) for path in paths]

    @classmethod
    def find(cls, data: TextSettings, split: str) -> Self | None:
        paths = find_tagged_files(data, split)
        return cls(paths, data, split) if paths else None

    def _table(self, keeps_returns: bool = False) -> Table:
        table = _table(self.paths, self.data, keeps_returns)
        return table.for_training(self.data) if self.split == "train" else table

    @cached_property
    def layout(self) -> WordRows | SpanRows | None:
        """None for CoNLL files, and for a table with a sentence's words and their tags in each row."""
        if not self.table:
            return None
        words = WordRows(self.table, self.data)
        records = self.table.records(self.data.text_column, optional=[self.data.label_column])
        labelled = (cells for _, cells in records if not is_empty(cells[1]) and cells[1] not in ([], "[]"))
        opening = list(islice(labelled, SAMPLE))
        if opening and holds_spans(opening[0][1]):
            found: WordRows | SpanRows | None = SpanRows(self._table(keeps_returns=True), self.data)
        elif any(_are_lists(*cells) for cells in opening):
            found = None
        else:
            return words if words.given or are_words([str(word) for word, _ in opening]) else None
        if words.given:
            raise UserError(f"{self.table.name} has a whole text in each row. Leave data.sentence_column out.")
        return found

    def source(self) -> Source:
        """Each row is a sentence's words, and then their tags."""
        columns = self.data.text_column, self.data.label_column
        if self.table:
            source = _laid_out(table_source(self.table, *columns, rows=self._rows), self.layout)
        else:
            source = _conll_source(self.files, labelled=True)._replace(rows=self._rows)
        names = self.table.label_names(LabelSets((columns[1],))) if self.table else None
        file, account = None if names else self._names_file(), source.account
        if not (file and account):
            return source._replace(label_names=names)
        names = [line.strip() for line in TextFile(file, self.data.encoding).lines() if line.strip()]
        for name in names:
            if re.search(r"\t|^\d+[\s,:]|[\s,:]\d+$", name):
                raise UserError(f"{file} has the line {name!r}. Write only a name on each, in the numbers' order.")
        return source._replace(label_names=names, account=lambda: account()._replace(files=[*self.paths, file]))

    def locate(self, tag: str) -> str:
        """The file and the line at which a tag first occurs. The files are read again to tell."""
        return next((found.places[found.tags.index(tag)] for found in self._sentences() if tag in found.tags), "")

    def _rows(self) -> Iterator[list[Any]]:
        has_labels = False
        for words, tags, _ in self._sentences():
            has_labels = has_labels or any(tag not in (*NO_TAG, "_") for tag in tags)
            yield [words, tags]
        if not has_labels:
            raise NoLabels(self.table.input if self.table else self.paths[0])

    def _sentences(self) -> Iterator[Sentence]:
        for file in self.files:
            yield from file.sentences(labelled=True)
        if not self.table:
            return
        columns, count = (self.data.text_column, self.data.label_column), 0
        try:
            if isinstance(self.layout, SpanRows):
                yield from self.layout.sentences()
                return
            if self.layout:
                yield from map(self._of_rows, self.layout.sentences(columns[1]))
                return
            for count, (where, cells) in enumerate(self.table.records(*columns), 1):  # noqa: B007
                words, tags = _words(_listed(cells[0]), where), _listed(cells[1])
                if not tags and words and not self._has_any_tag():
                    raise NoLabels(self.table.input)
                if len(words) != len(tags):
                    raise UserError(f"{where}: {len(words)} words have {len(tags)} tags. Give each word one.")
                yield Sentence(words, [_tag(tag, where) for tag in tags], [where] * len(words))
        except MissingColumn as error:
            if count or error.column != columns[1]:
                raise
            raise NoLabels(self.table.input, str(error)) from None

    def _of_rows(self, rows: list[Record]) -> Sentence:
        for where, (word, tag) in rows:
            if " " in str(tag) and _are_lists(word, tag):
                raise UserError(f"{where}: this row holds a sentence, and others hold one word. Mend it.")
        words = _words([cells[0] for _, cells in rows], rows[0].where)
        if is_empty(rows[0].cells[1]) and not self._has_any_tag():
            raise NoLabels(self.paths[0])
        return Sentence(words, [_tag(cells[1], where) for where, cells in rows], [where for where, _ in rows])

    def _has_any_tag(self) -> bool:
        return any(_listed(cells[0]) for _, cells in Table(self.paths, self.data).records(self.data.label_column))

    def _names_file(self) -> str | None:
        """The file that says what the tags stand for, if they are numbers."""
        for folder in (posixpath.dirname(self.paths[0]) or ".", str(self.data.root)):
            if NAMES_FILE in (filesystem.children(folder) or {}):
                first = next((found.tags[0] for found in self._sentences() if found.tags), "")
                return filesystem.join(folder, NAMES_FILE) if first.lstrip("-").isdigit() else None
        return None


def find_untagged(data: TextSettings, path: str, tags: Sequence[str]) -> tuple[Source, WordRows | None]:
    """Each row holds a text, or a list of words. `tags` are the model's, which tell a CoNLL file from running text."""
    paths = input_tables(path)
    if not paths and filesystem.children(path) is not None:
        paths = files_in(path, CONLL)
        if not paths:
            return folder_source(path, False, data.encoding), None
    paths = paths or [path]
    files = [Conll(each, data) for each in paths]
    suffix = table_suffix(paths[0])
    is_plain = suffix not in TABLES or suffix == ".tsv"
    if _is_table(paths[0], data):
        words = WordRows(_table(paths, data), data)
        if words.fits_without_tags():
            return _word_inputs(words), words
    if suffix in CONLL or (is_plain and files[0].has_a_word_on_each_line(tags)):
        return _conll_source(files, labelled=False), None
    if suffix in TABLES:
        return _table_inputs(Table(paths, data), (str(data.text_column), "text")), None
    lines = Source(
        path,
        digest(*map(file_digest, paths), "lines", data.encoding),
        lambda: ([line.rstrip("\n")] for each in files for line in each.file.lines()),
        lambda: ["each line is taken for one text"],
        lambda: Account(paths),
    )
    return lines, None


def _laid_out(source: Source, layout: WordRows | SpanRows | None) -> Source:
    if isinstance(layout, WordRows):
        return source._replace(key=digest(source.key, repr(layout.given), "words"), account=layout.account)
    return source._replace(notes=layout.notes, account=layout.account) if layout else source


def _word_inputs(words: WordRows) -> Source:
    def rows() -> Iterator[list[Any]]:
        for records in words.sentences():
            yield [_words([cells[0] for _, cells in records], records[0].where)]

    return _laid_out(table_source(words.table, words.word_column, rows=rows), words)


def _table_inputs(table: Table, column: Column) -> Source:
    def rows() -> Iterator[list[Any]]:
        for where, (cell,) in table.records(column):
            is_list = isinstance(cell, list) or (isinstance(cell, str) and WRITTEN_LIST.fullmatch(cell))
            if is_list:
                yield [_words(_listed(cell), where)]
            else:
                yield [table.text(text_within(cell), column, where) if str(cell or "").strip() else ""]

    return table_source(table, column, rows=rows)


def _conll_source(files: list[Conll], labelled: bool) -> Source:
    paths, data = [each.path for each in files], files[0].data

    def notes() -> list[str]:
        found = []
        for each in files:
            name, guess = posixpath.basename(each.path), each.file.guess()
            if guess:
                found.append(f"{name} is read as {guess}. If that is wrong, set data.encoding.")
            if data.quoted:
                found.append(f"data.quoted has no effect on {name}, which is a CoNLL file")
            if data.get("sentence_column") is not None and labelled:
                found.append(f"data.sentence_column has no effect on {name}, which is a CoNLL file")
            if each.comments:
                found.append(f"{each.comments:,} lines of {name} begin with # and are taken for comments")
        return found

    def account() -> Account:
        keys = ["text_column", "label_column"] if labelled and files[0].width > 1 else ["text_column"]
        used = [files[0].column(key) for key in keys]
        others = [f"column {column}" for column in range(files[0].width) if column not in used]
        return Account(paths, [f"column {column}" for column in used], others)

    keys = ("text_column", "label_column", "encoding", "separator", "quoted")
    key = digest(*map(file_digest, paths), "conll", repr([data[name] for name in keys]))
    name = paths[0] if len(paths) == 1 else f"{posixpath.commonprefix(paths)}*"
    return Source(
        name, key, lambda: ([found.words] for each in files for found in each.sentences(False)), notes, account
    )


def _refuse_wrapped(path: str, data: TextSettings) -> None:
    """NER Annotator, which many use for spaCy, writes one object."""
    opening = islice(TextFile(path, data.encoding).pieces(1000), SAMPLE) if table_suffix(path) == ".json" else ()
    if re.match(r'\{"classes":\[.*?\],"annotations":\[(\[|null)', "".join("".join(opening).split())):
        raise UserError(
            f'{path} has its rows within "annotations". Save that list as a file of its own, without any null, and '
            "set data.header=false data.text_column=0 data.label_column=1"
        )


def _is_table(path: str, data: TextSettings) -> bool:
    """A TSV file can be either. A table has a header, and no empty lines between its rows."""
    file, suffix = Conll(path, data), table_suffix(path)
    if suffix in TABLES and suffix != ".tsv":
        return True
    if _names_sentences(file):
        return True
    if suffix != ".tsv":
        return False
    rows = file.opening[:-1] or file.opening
    if file.header and any('""""' in row for row in rows):  # A program has quoted the cells, as CoNLL files do not.
        return True
    if file.header and any(
        len(row) == len(file.header) and holds_spans(row[file.column("label_column")]) for row in rows
    ):
        return True
    has_sentences = any(" " in cell or cell.startswith("[") for row in rows for cell in row[1:])
    return all(rows) and (has_sentences or len(file.header) > 2)


def _names_sentences(file: Conll) -> bool:
    """Whether it has a column that tells each word's sentence, as no CoNLL file does."""
    if table_suffix(file.path) not in TABBED or not file.opening or file.width == 1:
        return False
    if "\t" not in next(file.file.lines()):
        return False
    first, given = file.opening[0], file.data.get("sentence_column")
    if given is not None:
        return file.data.header is False or bool(matching(given, first))
    return bool(matching(file.data.text_column, first)) and any(map(SENTENCE_HEADING.fullmatch, first))


def _table(paths: list[str], data: TextSettings, keeps_returns: bool = False) -> Table:
    """Between tabs, a quotation mark that stands alone is a word, so such a file quotes nothing."""
    has_tabs = data.quoted is None and table_suffix(paths[0]) in TABBED
    if has_tabs and any('"' in row for row in Conll(paths[0], data).opening):
        return Table(paths, {**data, "quoted": False}, keeps_returns)
    return Table(paths, data, keeps_returns)


def _are_lists(words: Any, tags: Any) -> bool:
    """Whether two cells hold a sentence's words and their tags, and not one word and its tag."""
    if isinstance(words, list) or isinstance(tags, list) or WRITTEN_LIST.fullmatch(str(tags)):
        return True
    return len(str(words).split()) == len(str(tags).split()) > 1 and not is_spaced_tag(str(tags).split())


def _tag(cell: Any, where: str) -> str:
    if cell is None:
        return NO_TAG[0]
    if not str(cell).strip():
        raise UserError(f"{where}: a tag is empty. Write O, or -100 for a word without a label.")
    return str(cell).strip()


def _listed(cell: Any) -> list[Any]:
    """A cell that is a text holds a list as Python writes it, or else items with spaces between them."""
    if cell is None or isinstance(cell, list):
        return cell or []
    if not WRITTEN_LIST.fullmatch(str(cell)):
        return str(cell).split()
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError):
        return [ast.literal_eval(item) for item in re.findall(ITEM, cell)]
    return cell.split()


def _words(items: list[Any], where: str) -> list[str]:
    for item in items:
        if not isinstance(item, str | int | float) or item != item:
            raise UserError(f"{where}: {str(item)[:40]} stands where a word should. Mend or remove the row.")
    words = [str(getattr(item, "typed", item)) for item in items]
    try:
        "".join(words).encode()
    except UnicodeError:
        raise UserError(f"{where}: a word holds half of a character. Mend or remove the row.") from None
    return words
