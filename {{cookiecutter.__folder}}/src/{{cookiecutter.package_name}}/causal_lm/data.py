"""What the model learns from."""

from samestep.data.embedded import docstrings
from samestep.data.settings import ChatSettings
from samestep.data.text import causal
from samestep.data.text.samples import list_source
from samestep.data.text.tokens import Source


def read_rows(split: str, data: ChatSettings, asked_format: str) -> tuple[Source, str] | None:
    """Rows from a file under `data.root`, and their format. Without one, docstrings of Python's own library.

    To make rows yourself, return `list_source(a name, the rows)` with "text" for rows of [text], "pairs" for
    [prompt, completion], or "chat" for [a list of messages].
    """
    if data.root is None:
        texts = [[text] for text, _ in docstrings()]
        return (list_source("the built-in data", texts), "text") if split == "train" else None
    return causal.read_split(data, split, asked_format)
