"""The column of a table that holds images or their paths, and its rows."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from samestep.data.file_names import is_image
from samestep.data.tables import Table, arrow
from samestep.data.tables.columns import Column, matching
from samestep.data.tables.table_file import Record
from samestep.data.tables.text_file import TextFile
from samestep.errors import UserError

PATH_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "img")


class Row(NamedTuple):
    table: str  # the file
    where: str  # the file and the line
    path: str
    label: str
    # Of an image that the table holds as bytes, in the copy that stored.py makes:
    offset: int = -1
    size: int = 0
    checksum: int = 0


class Part(NamedTuple):
    """The rows of a table whose paths begin with one of `starts`, or else all the others."""

    starts: tuple[str, ...]
    is_within: bool
    root: str

    def has(self, path: Any) -> bool:
        path = plain_path(str(path)).removeprefix("./")
        return (path.startswith(self.starts) or below(self.root, path).startswith(self.starts)) == self.is_within


def plain_path(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def below(top: str, path: str) -> str:
    """What follows the name of the folder `top`, with which a table's paths may begin."""
    return f"/{path}".partition(f"/{posixpath.basename(top.rstrip('/'))}/")[2]


def image_column_of(table: Table, chosen: Column | None) -> Column:
    """A column of images comes before one of paths, which often holds only the names that they once had."""
    if chosen is not None and chosen != "":
        return chosen
    if table.suffix in arrow.SUFFIXES:
        features = arrow.features(table.path)
        names = [name for name, about in features.items() if isinstance(about, dict) and about.get("_type") == "Image"]
        if len(names) == 1:
            return names[0]
        for name in ("image", "img"):
            if holds_bytes(table, name):
                return name
    return PATH_COLUMNS


def holds_bytes(table: Table, column: Column) -> bool:
    """Whether the column is binary, or has the `bytes` and `path` in which Hugging Face's `datasets` keeps images."""
    import pyarrow

    if table.suffix not in arrow.SUFFIXES:
        return False
    schema = arrow.schema(table.path)
    kinds = [schema.types[position] for position in matching(column, schema.names)]
    return any(pyarrow.types.is_struct(kind) or "binary" in str(kind) for kind in kinds)


def is_annotations(path: str) -> bool:
    """Tiny ImageNet's val_annotations.txt has no header. Each line is a file, its class and a box, between tabs."""
    if not posixpath.basename(path).lower().endswith("annotations.txt"):
        return False
    return is_image(next(TextFile(path).lines(), "").partition("\t")[0])


class ImageTable(Table):
    """A table whose images are taken as they are stored, while its labels are read as any table's."""

    def __init__(
        self, table: Table, image_column: Column | None, label_column: Column | None, part: Part | None = None
    ) -> None:
        super().__init__(table.paths, table.dialect)
        self.part = part
        self.image_column = image_column_of(table, image_column)
        self.label_column = label_column
        if self.image_column == label_column:
            raise UserError(f"data.image_column and data.label_column are both {label_column}. Change one.")

    def records(self, *columns: Column, optional: Sequence[Column] = ()) -> Iterator[Record]:
        records = super().records(*columns, optional=optional)
        return (record for record in records if not self.part or self.part.has(record.cells[0]))

    def text(self, cell: Any, column: Column, where: str) -> Any:
        if column == self.image_column:
            return Record(where, [cell])
        return super().text(cell, column, where)

    def images(self) -> Iterator[tuple[str, str, Any, str]]:
        """The file, the place, the image cell and the label of each row that counts."""
        if self.label_column is None:
            rows = self.rows(self.image_column)
        else:
            rows = self.labelled(self.image_column, self.label_column)
        paths = iter(self.paths)
        path = next(paths)
        for cells in rows:
            record: Any = cells[0]
            where, image = record.where, record.cells[0]
            while not where.startswith(f"{path}, "):
                path = next(paths)
            yield path, where, image, "".join(cells[1:]).strip()

    def path_rows(self) -> Iterator[Row]:
        for path, where, image, label in self.images():
            yield Row(path, where, super().text(image, self.image_column, where), label)
