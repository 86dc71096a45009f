"""Finding the texts to classify: in a table, or one in each file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.data.digests import digest
from samestep.data.settings import TextSettings
from samestep.data.tables import Table
from samestep.data.targets import TargetRows
from samestep.data.text.folders import folder_source, text_folder
from samestep.data.text.samples import Texts, table_source
from samestep.data.text.tokens import Source
from samestep.errors import UserError


class LabelledTexts(Texts):
    """Each has a class, or a row of targets."""

    target_rows: TargetRows | None = None

    def number_labels(self, classes_of: Callable[[list[str], object], np.ndarray]) -> None:
        found = classes_of(self.about["labels"], self.source_name)
        codes = self.arrays["codes"]
        if found.ndim > 1:
            self.target_rows = TargetRows.of(found, codes)
            found = self.target_rows.strata()
        self.classes = found[codes]

    def load(self, index: int, augment: bool) -> tuple[slice, int]:
        if self.classes is None:
            return super().load(index, augment)
        numbers = self.arrays["codes"] if self.target_rows else self.classes
        return self.span(index), int(numbers[index])

    def collate(self, samples: list[Any]) -> Any:
        inputs, numbers = super().collate(samples)
        return inputs, self.target_rows.batch(numbers) if self.target_rows else numbers


def text_columns(data: TextSettings) -> list[str]:
    if data.text_pair_column in (None, ""):
        return [data.text_column]
    return [data.text_column, str(data.text_pair_column)]


def find_labelled(data: TextSettings, split: str) -> Source | None:
    """Return the labelled texts of `split` under `data.root`, or None if there is no such split.

    `data` is the task's `data_settings`. Each row is [text, label] or [text, second text, label].
    """
    table = Table.find(data, split)
    if table:
        columns: list[Any] = [*text_columns(data), data.label_column]
        source = table_source(table, *columns, rows=lambda: table.labelled(*columns))
        names = table.label_names(columns[-1])  # They may come from another file, and so belong in the key.
        return source._replace(key=digest(source.key, "labelled", names), label_names=names)
    folder = text_folder(str(data.root), split, data)
    return _files(folder, data, labelled=True) if folder else None


def find_inputs(data: TextSettings, path: str) -> Source:
    table = Table.find_input(data, path)
    if table:
        return table_source(table, *text_columns(data))
    return _files(path, data, labelled=False)


def _files(folder: str, data: TextSettings, labelled: bool) -> Source:
    if len(text_columns(data)) > 1:
        raise UserError(f"{folder} holds one text in each file, so it has no pairs. Unset data.text_pair_column.")
    return folder_source(folder, labelled, data.encoding)
