"""Parquet and Arrow files, and what Hugging Face's `datasets` keeps in their metadata."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.data.splits.file_names import parse, table_suffix
from samestep.data.storage import filesystem
from samestep.data.tables.columns import Column, matching
from samestep.data.tables.table_file import Record, Scan, TableFile, picked
from samestep.errors import UserError

SUFFIXES = (".parquet", ".arrow")
BATCH_ROWS, BATCH_BYTES = 2048, 2**24


class ArrowFile(TableFile):
    def headings(self, expected: Sequence[Column]) -> list[str]:
        return schema(self.path).names

    def records(self, scan: Scan) -> Iterator[Record]:
        headings = self.headings(scan.required)
        names = picked(headings, scan.positions(headings, self.path))
        for number, row in enumerate(_rows(self.path, [name for name in names if name is not None])):
            yield Record(f"{self.path}, row {number}", [row.get(name) for name in names])


def schema(path: str) -> Any:
    with _reader(path) as reader:
        return reader.schema_arrow if hasattr(reader, "schema_arrow") else reader.schema


def holds_json(field: Any) -> bool:
    """`datasets` stores values of mixed types, such as a tool call's arguments, as JSON texts."""
    return "arrow.json" in str(field.type)


def features(path: str) -> dict[str, Any]:
    """How `datasets` describes each column, if it wrote the file."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        found = schema(path)
        described = json.loads(found.metadata[b"huggingface"])["info"]["features"]
        # The metadata outlives a change of the column's type, as when pandas makes floats of whole numbers.
        stale = [field.name for field in found if str(field.type) in ("float", "double", "bool")]
        return {name: about for name, about in dict(described).items() if name not in stale}
    return {}


def class_names(paths: Sequence[str], column: Column, in_lists: bool) -> list[str] | None:
    """What the numbers in a column stand for, or those in its lists, if `datasets` has recorded that."""
    found = {}
    for path in paths:
        if table_suffix(path) in SUFFIXES:
            feature = _feature(path, column, in_lists)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
                found[tuple(map(str, feature["names"]))] = path
    if len(found) > 1:
        raise UserError(f"{' and '.join([*found.values()][:2])} name their labels differently. Keep one data set.")
    return next(map(list, found), None)


def _feature(path: str, column: Column, in_lists: bool) -> Any:
    described = features(path)
    positions = matching(column, list(described))
    if not positions:
        return None
    feature = list(described.values())[positions[0]]
    if not in_lists:
        return feature
    if isinstance(feature, list):
        return next(iter(feature), None)
    return feature.get("feature", feature)  # a Sequence or a List


def _rows(path: str, names: Sequence[str]) -> Iterator[dict[Any, Any]]:
    for batch in _batches(path, list(dict.fromkeys(names))):
        json_fields = list(filter(holds_json, batch.schema))
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                for field in json_fields:
                    row[field.name] = _decoded(row[field.name], field.type)
                yield row


def _batches(path: str, names: list[str]) -> Iterator[Any]:
    with _reader(path) as reader:
        if hasattr(reader, "iter_batches"):
            yield from reader.iter_batches(_rows_at_once(reader.metadata), columns=names)
        elif hasattr(reader, "get_batch"):
            yield from (reader.get_batch(number).select(names) for number in range(reader.num_record_batches))
        else:
            yield from (batch.select(names) for batch in reader)


def _decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    return value


@contextlib.contextmanager
def _reader(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    name = parse(path)
    kind = "Parquet" if name.suffix == ".parquet" else "Arrow"
    with filesystem.with_retries(path, lambda: filesystem.open_file(path)) as file:
        head = file.read(24)
        file.seek(0)
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
        try:
            if kind == "Parquet":
                yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            elif head.startswith(b"ARROW1"):
                yield pyarrow.ipc.open_file(file)
            else:
                yield pyarrow.ipc.open_stream(file)
        except (pyarrow.ArrowException, OSError) as error:
            fix = " If it is compressed as a whole, unpack it." if name.compression else ""
            raise UserError(f"{path} cannot be read as {kind}: {error}{fix}") from None


def _rows_at_once(metadata: Any) -> int:
    """Of a Parquet file, so that a batch stays small however the file was written."""
    groups = (metadata.row_group(number) for number in range(metadata.num_row_groups))
    largest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return max(1, min(BATCH_ROWS, BATCH_BYTES // max(largest, 1)))
