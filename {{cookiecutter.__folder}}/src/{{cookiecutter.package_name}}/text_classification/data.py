"""Where the texts and their labels come from."""

from samestep import Table
from samestep.data.embedded import docstrings
from samestep.data.settings import TextSettings
from samestep.data.text.samples import list_source, table_source
from samestep.data.text.tokens import Source


def read_rows(split: str, data: TextSettings) -> Source | None:
    """Rows of [text, label] from a table under `data.root`. Without one, docstrings of Python's own library.

    To filter or rewrite rows, or to take them from elsewhere, return `list_source(a name, the rows)`.
    """
    if data.root is None:
        return list_source("the embedded data", docstrings()) if split == "train" else None
    table = Table.find(data, split)
    if table is None:
        return None
    texts = [data.text_column, data.text_pair_column] if data.text_pair_column else [data.text_column]
    return table_source(table, *texts, data.label_column)
