"""Errors that are shown as a message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType

from samestep import redact


class UserError(Exception):
    """Bad input. The message names the cause and the fix."""

    def __str__(self) -> str:
        return redact.text(super().__str__())


class Untrusted(UserError):
    """A checkpoint names code that opening it would run."""

    def __init__(self, path: object, name: str, reason: str) -> None:
        self.name = name
        super().__init__(
            f"{path} names {name}, {reason}. Opening it could run any code. If you trust its source, "
            "set trust_checkpoint=true, or pass trust=True to samestep.load."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch's errors are known by name here, to import no torch. The CPU's allocator and cuBLAS raise a plain one."""
    kind, signs = type(error).__name__, ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    plain = kind in ("RuntimeError", "AcceleratorError")
    return kind == "OutOfMemoryError" or (plain and any(sign in str(error) for sign in signs))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_few(names: Sequence[str], count: int) -> str:
    """For a message, as in "a, b, ..."."""
    return ", ".join([*names[:count], "..."] if names[count:] else names)


def check_format(path: object, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} has format {found}, and this samestep reads up to {newest}. Upgrade it.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. In the project's folder, run: pip install -e '.[{extra}]'"
        ) from error
