"""Finding the texts to classify: in a table, or one in each file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.data.digests import digest
from samestep.data.settings import TextSettings
from samestep.data.splits import input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers
from samestep.data.targets import TargetRows
from samestep.data.text.folders import folder_source, text_folder
from samestep.data.text.samples import Texts, labelled_source, table_source
from samestep.data.text.tokens import Source
from samestep.errors import UserError


class LabelledTexts(Texts):
    """Each has a class, or a row of targets."""

    target_rows: TargetRows | None = None

    def number_labels(self, classes_of: Callable[[list[str], object], np.ndarray]) -> None:
        found, codes = classes_of(self.about["labels"], self.source_name), self.arrays["codes"]
        self.target_rows = TargetRows.of(found, codes) if found.ndim > 1 else None
        self.classes = (self.target_rows.strata() if self.target_rows else found)[codes]

    def load(self, index: int, augment: bool) -> tuple[slice, int]:
        span, number = super().load(index, augment)
        return span, int(self.arrays["codes"][index]) if self.target_rows else number

    def collate(self, samples: list[Any]) -> Any:
        inputs, numbers = super().collate(samples)
        return inputs, self.target_rows.batch(numbers) if self.target_rows else numbers


def text_columns(data: TextSettings) -> list[str]:
    return [data.text_column] if data.text_pair_column in (None, "") else [data.text_column, str(data.text_pair_column)]


def find_labelled(data: TextSettings, split: str) -> Source | None:
    """The split under `data.root`. Each row is a text, or a pair of texts, and then its label."""
    table = Table.find(data, split)
    if table:
        column: Any = data.label_column
        source = labelled_source(table, *text_columns(data), column)
        # Sets of labels are cached by their names, which may come from another file.
        return source._replace(key=digest(source.key, source.label_names)) if isinstance(column, Answers) else source
    folder = text_folder(str(data.root), split, data)
    return _files(folder, data, labelled=True) if folder else None


def find_inputs(data: TextSettings, path: str) -> Source:
    tables = input_tables(path)
    if tables or filesystem.children(path) is None:
        return table_source(Table(tables or path, data), *text_columns(data))
    return _files(path, data, labelled=False)


def _files(folder: str, data: TextSettings, labelled: bool) -> Source:
    if len(text_columns(data)) > 1:
        raise UserError(f"{folder} holds one text in each file, so it has no pairs. Unset data.text_pair_column.")
    return folder_source(folder, labelled, data.encoding)
