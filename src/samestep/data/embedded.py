"""The texts that are used when `data.root` is unset. They come with Python."""

import ast
import sysconfig
from pathlib import Path

from samestep import released

PACKAGES = ("asyncio", "email", "logging", "unittest")


def docstrings() -> list[list[str]]:
    """Docstrings of four packages of Python's standard library, each labelled with its package."""
    found = {}
    for package in PACKAGES:
        for path in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    found[" ".join((ast.get_docstring(node) or "").split())] = package
    del found[""]
    return [[text, package] for text, package in found.items()]


__getattr__ = released.moved_names(__name__)
