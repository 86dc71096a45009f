"""Writing rows as Parquet. A first pass finds the columns' types, which the first rows may not show."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samestep.report.cells import as_number, as_text

GROUP_BYTES = 2**23  # of the rows that are in memory at once, roughly


def write_parquet(
    path: Path, names: Sequence[str], read: Callable[[], Iterable[Sequence[Any]]], known: Mapping[str, Any]
) -> list[str]:
    """`known` has the Arrow types of some columns. Returns notes for the console."""
    import pyarrow
    import pyarrow.parquet

    types = {name: known.get(name, pyarrow.null()) for name in names}
    mixed = []
    for group in _groups(read()):
        for name, cells in zip(names, group, strict=True):
            if name not in known and name not in mixed:
                try:
                    types[name] = _widened(types[name], cells)
                except (pyarrow.ArrowException, OverflowError, UnicodeError):
                    types[name] = pyarrow.string()
                    mixed.append(name)
    schema = pyarrow.schema([(str(name), kind) for name, kind in types.items()])
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(read()):
            columns = [
                pyarrow.array(map(_text if name in mixed else _value, cells), types[name])
                for name, cells in zip(names, group, strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))
    return [f"no one Parquet type holds all the values of {name}, so they are written as texts" for name in mixed]


def _widened(kind: Any, cells: Sequence[Any]) -> Any:
    """The type that holds these cells, and all that `kind` does."""
    import pyarrow

    found = pyarrow.array([_value(cell) for cell in cells]).type
    if "struct<>" in str(found):
        raise pyarrow.ArrowNotImplementedError("Parquet has no type for an empty object")
    schemas = [pyarrow.schema([("column", each)]) for each in (kind, found)]
    return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]


def _value(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.ndim == 1:  # It keeps its type, so an embedding stays float32.
        return cell
    return cell.tolist() if hasattr(cell, "tolist") else as_number(cell)


def _text(cell: Any) -> str | None:
    return None if cell is None else as_text(cell).encode(errors="backslashreplace").decode()


def _groups(rows: Iterable[Sequence[Any]]) -> Iterator[list[tuple[Any, ...]]]:
    """The columns of some rows at a time."""
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += _size(row)
        if size >= GROUP_BYTES:
            yield list(zip(*group, strict=True))
            group, size = [], 0
    if group:
        yield list(zip(*group, strict=True))


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sys.getsizeof(value) + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return max(sys.getsizeof(value), getattr(value, "nbytes", 0))
