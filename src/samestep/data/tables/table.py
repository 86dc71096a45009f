"""Reading columns of a CSV, TSV, JSONL or Parquet file, a row at a time. Cells stay the text that was typed."""

import codecs
import io
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from samestep.data.splits import ALSO, FORMATS, find_table
from samestep.data.storage import filesystem
from samestep.data.tables import encodings
from samestep.data.tables.columns import Column, Rows, find_columns, first_name
from samestep.data.tables.delimited import read_delimited
from samestep.errors import UserError

DIALECT = ("encoding", "separator", "quoted")  # keys of `data` that settle how a file is read
LINE_LIMIT = 2**26  # characters


class Table:
    def __init__(self, place: str | Path, data: Mapping[str, Any] | None = None) -> None:
        """`place` is a path or a URL, and `data` is the config's section of that name."""
        self.path = self.place = str(place)
        self.dialect = {key: (data or {}).get(key) for key in DIALECT}
        self.suffix = posixpath.splitext(self.path)[1].lower()
        if self.suffix not in FORMATS + ALSO:
            raise UserError(f"{place} is not a table that can be read. Save it as one of: {', '.join(FORMATS)}.")

    @classmethod
    def find(cls, data: Mapping[str, Any], split: str) -> Self | None:
        """The split's table under `data.root`, such as train.csv or dev.jsonl. None if there is none."""
        path = find_table(data["root"], split) if data["root"] else None
        return cls(path, data) if path else None

    @cached_property
    def encoding(self) -> str:
        chosen = self.dialect["encoding"]
        if chosen:
            try:
                return codecs.lookup(chosen).name
            except LookupError:
                raise UserError(f"data.encoding={chosen} is unknown. Try {encodings.OTHERS}.") from None
        with self._open() as file:
            return "utf-8" if self.suffix == ".parquet" else encodings.detect(file, self.path)

    def notes(self) -> list[str]:
        guessed = not self.dialect["encoding"] and not self.encoding.startswith("utf")
        return [f"{self.path} is read as {self.encoding}. If that is wrong, set data.encoding."] if guessed else []

    def rows(self, *columns: Column, nested: bool = False) -> Iterator[list[Any]]:
        """Each row's cells in `columns`, as text. With `nested`, a cell may also be a list."""
        if self.suffix == ".parquet":
            source = self._parquet(columns)
        elif "json" in self.suffix:
            source = self._jsonl(columns)
        else:
            source = read_delimited(self.path, self.lines, columns, self.dialect["separator"], self.dialect["quoted"])
        where = None
        for where, cells in source:
            yield [
                cell if nested and cell and isinstance(cell, list) else self._text(cell, column, where)
                for column, cell in zip(columns, cells, strict=True)
            ]
        if where is None:
            raise UserError(f"{self.path} has no rows.")

    def _text(self, cell: Any, column: Column, where: str) -> str:
        problem = f"holds a {type(cell).__name__}, not one value" if isinstance(cell, list | dict | bytes) else ""
        text = str(cell).lower() if isinstance(cell, bool) else str(cell)
        if cell is None or cell != cell or not text.strip():
            problem = "is empty"
        elif not text.isascii() and len(text.encode(errors="ignore").decode()) < len(text):
            problem = "holds half of a character"
        if problem:
            raise UserError(f"{self.path}, {where}: the {first_name(column)!r} cell {problem}. Mend or remove the row.")
        return text

    def _open(self) -> Any:
        return filesystem.with_retries(self.path, lambda: filesystem.open_file(self.path))

    def lines(self) -> Iterator[str]:
        number, encoding = 0, self.encoding
        errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            with io.TextIOWrapper(self._open(), encoding, errors) as file:
                for line in iter(partial(file.readline, LINE_LIMIT), ""):
                    if len(line) == LINE_LIMIT:
                        raise UserError(f"{self.path}, line {number + 1}: longer than {LINE_LIMIT:,} characters.")
                    line.encode()  # fails on a byte that the encoding had no meaning for
                    number += 1
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise UserError(
                f"{self.path}, line {number + 1}: not {encoding} text. Mend the line, or set data.encoding."
            ) from error

    def _jsonl(self, columns: Sequence[Column]) -> Rows:
        keys, wanted = None, []
        for number, line in enumerate(self.lines(), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line, parse_int=str, parse_float=str, strict=False)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise UserError(f"{self.path}, line {number}: not one JSON object. JSONL has one {{...}} on each line.")
            if list(row) != keys:
                keys = list(row)
                wanted = [keys[position] for position in find_columns(columns, keys, f"{self.path}, line {number},")]
            yield f"line {number}", [row[key] for key in wanted]

    def _parquet(self, columns: Sequence[Column]) -> Rows:
        import pyarrow
        import pyarrow.parquet

        try:
            with self._open() as source:
                file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                names = file.schema_arrow.names
                wanted = [names[position] for position in find_columns(columns, names, self.path)]
                batches = file.iter_batches(_rows_at_once(file.metadata), columns=list(dict.fromkeys(wanted)))
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    yield f"row {number}", [row[name] for name in wanted]
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{self.path} cannot be read as Parquet: {error}") from error


def _rows_at_once(metadata: Any) -> int:
    """Of a Parquet file: 2,048, or fewer where rows are large."""
    groups = (metadata.row_group(number) for number in range(metadata.num_row_groups))
    largest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return max(1, min(2048, 2**24 // max(largest, 1)))
