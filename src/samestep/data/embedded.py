"""The texts that are used when `data.root` is unset. They come with Python."""

import ast
import json
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.data.tables.answers import LabelSets, Numbers

PACKAGES = ("asyncio", "email", "logging", "unittest")
Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def docstrings() -> list[list[str]]:
    """Return the built-in texts as rows of [text, label].

    They are the docstrings of four packages of Python's standard library, each labelled with its package.
    """
    return [[text, package] for text, (package, _) in _definitions().items()]


def labelled_docstrings(data: Mapping[str, Any]) -> list[list[str]]:
    """Return the built-in texts as rows of [text, label], with labels that suit `task.problem`.

    `data` is the task's `data_settings`. The label is the package. For multi-label, `class` and `private` are added
    where they apply. For regression, it is the number of lines.
    """
    if isinstance(data["label_column"], LabelSets):
        return [[text, json.dumps([package, *_traits(node)])] for text, (package, node) in _definitions().items()]
    if isinstance(data["label_column"], Numbers):
        lines = {text: str(ast.get_docstring(node)).splitlines() for text, (_, node) in _definitions().items()}
        return [[text, str(len(own))] for text, own in lines.items()]
    return docstrings()


def docstring_pairs() -> list[list[str]]:
    """Return the built-in texts as rows of [anchor, positive]: a docstring's first sentence, and the rest of it."""
    parts = (text.partition(". ") for text in _definitions())
    return [[f"{first}.", rest] for first, _, rest in parts if rest]


def _definitions() -> dict[str, tuple[str, Definition]]:
    found = {}
    for package in PACKAGES:
        for path in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, Definition):
                    found[" ".join((ast.get_docstring(node) or "").split())] = package, node
    del found[""]
    return found


def _traits(node: Definition) -> list[str]:
    return ["class"] * isinstance(node, ast.ClassDef) + ["private"] * node.name.startswith("_")
