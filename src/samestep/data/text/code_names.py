"""The embedded data of token classification: the names of code in Python's docstrings, tagged by a pattern."""

import re

from samestep.data.embedded import docstrings
from samestep.data.text.words import located_words

NAMES = re.compile(
    r"\b(?:(?P<standard>(?:RFC|PEP) ?\d+)|(?P<function>[A-Za-z_][\w.]*\(\))"
    r"|(?P<exception>[A-Z]\w*(?:Error|Exception)\b)|(?P<class>[A-Z][a-z]+[A-Z][A-Za-z]+\b))"
)


def tagged_docstrings() -> list[list[list[str]]]:
    """Each row is a docstring's words, and then their tags in IOB2."""
    rows = []
    for text, _ in docstrings():
        words, tags, names = [], [], list(NAMES.finditer(text))
        for start, end in located_words(text)[1]:
            name = next((name for name in names if name.start() <= start < name.end()), None)
            words.append(text[start:end])
            if name is None:
                tags.append("O")
            elif start == name.start():
                tags.append(f"B-{name.lastgroup}")
            else:
                tags.append(f"I-{name.lastgroup}")
        rows.append([words, tags])
    return rows
