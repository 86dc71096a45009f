"""Finding a split of tagged sentences or the inputs of `predict`, and choosing its reader."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Self

from samestep.data.account import Account, NoLabels
from samestep.data.digests import digest
from samestep.data.settings import TextSettings
from samestep.data.splits import TABLES, DataRoot, find_folder, input_tables
from samestep.data.splits.file_names import BOOKKEEPING, CONLL, SPLIT_OF, in_order, parse, table_suffix
from samestep.data.splits.named_tables import tables_by_name
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import LabelSets
from samestep.data.tables.cells import is_blank
from samestep.data.tables.columns import Column, matching
from samestep.data.tables.table import NAMES_FILE
from samestep.data.tables.text_file import TextFile
from samestep.data.text.character_spans import SpanRows, holds_spans, text_within
from samestep.data.text.conll import SAMPLE, Conll, ConllFiles, are_words
from samestep.data.text.folders import folder_source
from samestep.data.text.samples import table_source
from samestep.data.text.tagged_tables import (
    SENTENCE_HEADING,
    ListRows,
    SentenceTable,
    WordRows,
    are_lists,
    as_words,
    is_list,
    items_in,
)
from samestep.data.text.tags import NO_TAG
from samestep.data.text.tokens import Source, file_digest
from samestep.errors import UserError

SPLITS = SPLIT_OF | {"devel": "val", "testa": "val", "testb": "test"}  # CoNLL-2003 has eng.testa and eng.testb.
MAYBE_CONLL = (".txt", ".tsv", ".annotated", ".dev", ".valid", ".test", "")

TABBED = (".tsv", ".tab", ".txt")


def find_tagged_files(data: TextSettings, split: str) -> list[str]:
    data_root = DataRoot(str(data.root), data)
    chosen = data_root.chosen(split)
    if chosen is not None:
        return chosen
    if filesystem.children(data_root.path) is None:
        return data_root.tables(split)
    taken = data_root.taken(split)
    root = data_root.folder
    suffixes = {parse(path).suffix for path in _named(files_in(root), "train")}
    files = [path for path in files_in(root) if path not in taken]
    sure, likely = ([path for path in files if parse(path).suffix in kinds] for kinds in (CONLL, MAYBE_CONLL))
    found = _named(sure, split)
    if not found and split == "train" and not _named(likely, split):
        found = [path for path in sure if not _split_of(path)]
    if not found:
        tables = tables_by_name(root, split, taken)
        folder = find_folder(root, split)
        if not tables and folder and folder != root:
            return files_in(folder, CONLL + MAYBE_CONLL)
        if tables:
            return tables
        alike = [path for path in _named(files, split) if parse(path).suffix in suffixes]
        found = _named(likely, split) or [path for path in alike if _is_conll(path, data)]
    if not found and split == "train":
        found = [path for path in likely if not _split_of(path) and parse(path).suffix]
    numbers = {parse(path).number for path in found} - {None}
    are_parts = len(numbers) == len(found) and len({parse(path).family for path in found}) == 1
    if found[1:] and not are_parts:
        shown = " and ".join(path.rpartition("/")[2] for path in found[:5])
        raise UserError(f"in {root}, {shown} could each be the {split} split. Choose with data.{split}_files.")
    return found


def files_in(folder: str, suffixes: tuple[str, ...] = ()) -> list[str]:
    inside = filesystem.children(folder) or {}
    names = [name for name in inside if not inside[name] and name != NAMES_FILE and not BOOKKEEPING.fullmatch(name)]
    return [filesystem.join(folder, name) for name in in_order(names) if not suffixes or parse(name).suffix in suffixes]


def _is_conll(path: str, data: TextSettings) -> bool:
    with contextlib.suppress(UserError):  # It is no text.
        return any(row[1:] and row[-1].startswith(("B-", "I-")) for row in Conll(path, data).opening)
    return False


def _named(paths: list[str], split: str) -> list[str]:
    return [path for path in paths if _split_of(path) == split]


def _split_of(path: str) -> str | None:
    """Of a name such as wnut17train.conll or emerging.dev.conll."""
    found = {SPLITS[word] for word in re.findall("[a-z]+", path.rpartition("/")[2].lower()) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


class Tagged:
    """The files of one split."""

    def __init__(self, paths: list[str], data: TextSettings, split: str) -> None:
        self.paths, self.data, self.split = paths, data, split
        _refuse_wrapped(paths[0], data)
        self.table = self._table() if _is_table(paths[0], data) else None
        self.reader = self._table_reader(self.table) if self.table else ConllFiles(paths, data)
        self.has_spans = isinstance(self.reader, SpanRows)

    @classmethod
    def find(cls, data: TextSettings, split: str) -> Self | None:
        paths = find_tagged_files(data, split)
        return cls(paths, data, split) if paths else None

    def source(self) -> Source:
        """Each row is a sentence's words, and then their tags."""
        source = self.reader.source(self._rows)
        names = self.table and self.table.label_names(LabelSets((self.data.label_column,)))
        if names:
            return source._replace(label_names=names)
        file = self._names_file()
        if not file:
            return source
        names = TextFile(file, self.data.encoding).names()
        for name in names:
            if re.search(r"\t|^\d+[\s,:]|[\s,:]\d+$", name):
                raise UserError(f"{file} has the line {name!r}. Write only a name on each, in the numbers' order.")
        return source._replace(label_names=names, account=lambda: source.account()._replace(files=[*self.paths, file]))

    def locate(self, tag: str) -> str:
        """The file and the line at which a tag first occurs. The files are read again to tell."""
        for _, tags, places in self.reader.sentences():
            if tag in tags:
                return places[tags.index(tag)]
        return ""

    def _table(self, keeps_returns: bool = False) -> Table:
        table = _table(self.paths, self.data, keeps_returns)
        return table.for_training(self.data) if self.split == "train" else table

    def _table_reader(self, table: Table) -> SentenceTable:
        """The first rows that have tags tell how the sentences are written."""
        word_rows = WordRows(table, self.data)
        records = table.records(self.data.text_column, optional=[self.data.label_column])
        tagged = ((text, tags) for _, (text, tags) in records if not is_blank(tags) and tags != "[]")
        opening = list(islice(tagged, SAMPLE))
        has_spans = bool(opening) and holds_spans(opening[0][1])
        if has_spans or any(are_lists(text, tags) for text, tags in opening):
            if word_rows.given:
                raise UserError(f"{table.name} has a whole text in each row. Leave data.sentence_column out.")
        elif word_rows.given or are_words([str(text) for text, _ in opening]):
            return word_rows
        if has_spans:
            return SpanRows(self._table(keeps_returns=True), self.data)
        return ListRows(table, self.data)

    def _rows(self) -> Iterator[list[Any]]:
        has_labels = False
        for words, tags, _ in self.reader.sentences():
            has_labels = has_labels or any(tag not in (*NO_TAG, "_") for tag in tags)
            yield [words, tags]
        if not has_labels:
            raise NoLabels(self.table.input if self.table else self.paths[0])

    def _names_file(self) -> str | None:
        """The file that says what the tags stand for, if they are numbers."""
        for folder in (posixpath.dirname(self.paths[0]) or ".", str(self.data.root)):
            if NAMES_FILE in (filesystem.children(folder) or {}):
                first = next((tags[0] for _, tags, _ in self.reader.sentences() if tags), "")
                return filesystem.join(folder, NAMES_FILE) if first.lstrip("-").isdigit() else None
        return None


def find_untagged(data: TextSettings, path: str, tags: Sequence[str]) -> Source:
    """Each row holds a text, or a list of words. `tags` are the model's, which tell a CoNLL file from running text."""
    paths = input_tables(path)
    if not paths and filesystem.children(path) is not None:
        paths = files_in(path, CONLL)
        if not paths:
            return folder_source(path, encoding=data.encoding)
    paths = paths or [path]
    if _is_table(paths[0], data):
        word_rows = WordRows(_table(paths, data), data)
        if word_rows.fits_without_tags():
            return word_rows.inputs()
    suffix = table_suffix(paths[0])
    may_be_conll = suffix not in TABLES or suffix == ".tsv"
    if suffix in CONLL or (may_be_conll and Conll(paths[0], data).has_a_word_on_each_line(tags)):
        return ConllFiles(paths, data, labelled=False).inputs()
    if suffix in TABLES:
        return _table_inputs(Table(paths, data), (str(data.text_column), "text"))
    return Source(
        name=path,
        key=digest(*map(file_digest, paths), "lines", data.encoding),
        rows=lambda: ([line.rstrip("\n")] for each in paths for line in TextFile(each, data.encoding).lines()),
        notes=lambda: ["each line is taken for one text"],
        account=lambda: Account(paths),
    )


def _table_inputs(table: Table, column: Column) -> Source:
    def rows() -> Iterator[list[Any]]:
        for where, (cell,) in table.records(column):
            if is_list(cell):
                yield [as_words(items_in(cell), where)]
            elif str(cell or "").strip():
                yield [table.text(text_within(cell), column, where)]
            else:
                yield [""]

    return table_source(table, column, rows=rows)


def _refuse_wrapped(path: str, data: TextSettings) -> None:
    """NER Annotator, which many use for spaCy, writes one object."""
    if table_suffix(path) != ".json":
        return
    opening = "".join(islice(TextFile(path, data.encoding).pieces(1000), SAMPLE))
    if re.match(r'\{"classes":\[.*?\],"annotations":\[(\[|null)', "".join(opening.split())):
        raise UserError(
            f'{path} has its rows within "annotations". Save that list as a file of its own, without any null, and '
            "set data.header=false data.text_column=0 data.label_column=1"
        )


def _is_table(path: str, data: TextSettings) -> bool:
    """A TSV file can be either. A table has a header, and no empty lines between its rows."""
    suffix = table_suffix(path)
    if suffix in TABLES and suffix != ".tsv":
        return True
    file = Conll(path, data)
    if suffix in TABBED and _names_sentences(file):
        return True
    if suffix != ".tsv":
        return False
    rows = file.opening[:-1] or file.opening
    if file.header:
        if any('""""' in row for row in rows):  # A program has quoted the cells, as CoNLL files do not.
            return True
        if any(len(row) == len(file.header) and holds_spans(row[file.column("label_column")]) for row in rows):
            return True
    has_sentences = any(" " in cell or cell.startswith("[") for row in rows for cell in row[1:])
    return all(rows) and (has_sentences or len(file.header) > 2)


def _names_sentences(file: Conll) -> bool:
    """Whether it has a column that tells each word's sentence, as no CoNLL file does."""
    if not file.opening or file.width == 1 or "\t" not in next(file.text.lines()):
        return False
    first = file.opening[0]
    given = file.data.get("sentence_column")
    if given is not None:
        return file.data.header is False or bool(matching(given, first))
    return bool(matching(file.data.text_column, first)) and any(map(SENTENCE_HEADING.fullmatch, first))


def _table(paths: list[str], data: TextSettings, keeps_returns: bool = False) -> Table:
    """Between tabs, a quotation mark that stands alone is a word, so such a file quotes nothing."""
    has_tabs = data.quoted is None and table_suffix(paths[0]) in TABBED
    if has_tabs and any('"' in row for row in Conll(paths[0], data).opening):
        return Table(paths, {**data, "quoted": False}, keeps_returns)
    return Table(paths, data, keeps_returns)
