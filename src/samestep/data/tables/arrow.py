"""Parquet and Arrow files, and what Hugging Face's `datasets` keeps in their metadata."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.data.file_names import parse
from samestep.data.storage import filesystem
from samestep.errors import UserError

SUFFIXES = (".parquet", ".arrow")


def schema(path: str) -> Any:
    with _reader(path) as reader:
        return reader.schema_arrow if hasattr(reader, "schema_arrow") else reader.schema


def batches(path: str, names: Sequence[str]) -> Iterator[Any]:
    """Record batches of these columns. Those of a Parquet file hold about 16 MB at most, however it was written."""
    names = list(dict.fromkeys(names))
    with _reader(path) as reader:
        if hasattr(reader, "iter_batches"):
            yield from reader.iter_batches(_rows_at_once(reader.metadata), columns=names)
        elif hasattr(reader, "get_batch"):
            yield from (reader.get_batch(number).select(names) for number in range(reader.num_record_batches))
        else:
            yield from (batch.select(names) for batch in reader)


def rows(path: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for batch in batches(path, names):
        holding_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(batch), 2048):
            for row in batch.slice(start, 2048).to_pylist():
                for field in holding_json:
                    row[field.name] = _decoded(row[field.name], field.type)
                yield row


def features(path: str) -> dict[str, Any]:
    """How `datasets` describes each column, if it wrote the file."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        found = schema(path)
        described = json.loads(found.metadata[b"huggingface"])["info"]["features"]
        # The metadata outlives a change of the column's type, as when pandas makes floats of whole numbers.
        stale = [field.name for field in found if str(field.type) in ("float", "double", "bool")]
        return {name: about for name, about in dict(described).items() if name not in stale}
    return {}


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types, such as a tool call's arguments, as JSON texts."""
    if isinstance(value, list):
        return [_decoded(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    is_json = isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json else value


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
            else:
                yield pyarrow.ipc.open_file(file) if head.startswith(b"ARROW1") else pyarrow.ipc.open_stream(file)
        except (pyarrow.ArrowException, OSError) as error:
            fix = " If it is compressed as a whole, unpack it." if name.compression else ""
            raise UserError(f"{path} cannot be read as {kind}: {error}{fix}") from None


def _rows_at_once(metadata: Any) -> int:
    """Of a Parquet file: 2,048, or fewer where rows are large."""
    groups = (metadata.row_group(number) for number in range(metadata.num_row_groups))
    largest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return max(1, min(2048, 2**24 // max(largest, 1)))
