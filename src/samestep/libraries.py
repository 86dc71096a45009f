"""Importing Lightning without the libraries that it and torchmetrics bring along for features that few jobs use."""

import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any


@cache
def import_lightning() -> None:
    """torchmetrics imports transformers for BERTScore, and scipy.signal to give one of its functions a second name."""
    with _postponed("transformers", "AutoModel", "AutoTokenizer"), _postponed("scipy.signal", "hamming"):
        importlib.import_module("torchmetrics")
    from fsspec.implementations.local import LocalFileSystem
    from lightning.fabric.utilities import cloud_io

    is_object_storage = cloud_io._is_object_storage  # It imports the clients of three clouds.
    cloud_io._is_object_storage = lambda fs: not isinstance(fs, LocalFileSystem) and is_object_storage(fs)


class _Postponed:
    """A class or a function that is imported when it is first used."""

    def __init__(self, full_name: str) -> None:
        self._full_name = full_name

    def __getattr__(self, name: str) -> Any:
        return getattr(pkgutil.resolve_name(self._full_name), name)


@contextlib.contextmanager
def _postponed(module: str, *names: str) -> Iterator[None]:
    """Meanwhile, to take these `names` from the module does not import it. To take any other does."""
    if module in sys.modules:
        yield
        return
    stand_in = ModuleType(module)
    package, _, tail = module.rpartition(".")
    above = vars(importlib.import_module(package)) if package else {}

    def withdraw() -> None:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]
            above.pop(tail, None)

    def from_the_real_one(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        withdraw()
        return getattr(importlib.import_module(module), name)

    vars(stand_in).update({name: _Postponed(f"{module}.{name}") for name in names}, __getattr__=from_the_real_one)
    stand_in.__spec__ = importlib.util.find_spec(module)
    sys.modules[module] = above[tail] = stand_in
    try:
        yield
    finally:
        withdraw()
