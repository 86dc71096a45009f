"""Where the texts and their labels come from."""

from samestep.data.embedded import labelled_docstrings
from samestep.data.settings import TextSettings
from samestep.data.text.labelled import find_labelled
from samestep.data.text.samples import list_source
from samestep.data.text.tokens import Source


def read_rows(split: str, data: TextSettings) -> Source | None:
    """Rows of [text, label] from the files under `data.root`. Without it, docstrings of Python's own library.

    To filter or rewrite rows, or to take them from elsewhere, return `list_source(a name, the rows)`.
    `samestep.Table` reads any columns of a table.
    """
    if data.root is None:
        return list_source("the built-in data", labelled_docstrings(data)) if split == "train" else None
    return find_labelled(data, split)
