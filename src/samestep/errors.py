"""Errors that are shown as a message, without a traceback, and the suggestions that they make."""

import importlib
import re
from collections.abc import Iterable, Sequence
from types import ModuleType

from samestep import redact

SECTION_MARK = re.compile(r"[./]")
SEPARATORS = re.compile(r"[\s./_-]")
ONE_TYPO, TWO_TYPOS = 3, 8  # the letters from which on a name is still known with so many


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
    """A sentence that suggests the known word of which this is a near miss, or nothing."""
    meant = near_miss(word, known)
    return f" Did you mean {meant}?" if meant else ""


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The one rule for suggestions: the known name with a typo or in another case, or else in another section."""
    names = [name for name in dict.fromkeys(map(str, known)) if name != word]
    typos = {name: count for name in names if (count := typos_between(word, name)) is not None}
    if typos:
        return min(typos, key=typos.__getitem__)
    last = SECTION_MARK.split(word)[-1]
    if not last.isidentifier():
        return None
    ends = {name: SECTION_MARK.split(name)[-1] for name in names}
    moved = [name for name in names if ends[name] == last]
    if not moved and len(last) >= TWO_TYPOS:
        moved = [name for name in names if typos_between(last, ends[name]) in (0, 1)]
    return moved[0] if len(moved) == 1 else None  # Many sections have a `name`.


def typos_between(word: str, name: str) -> int | None:
    """Letters that are wrong, missing, extra or swapped. Case and separators count for none. None if it is no typo."""
    if not any(map(str.isalpha, word)):  # 101 is another number than 100.
        return None
    ours, theirs = SECTION_MARK.split(word), SECTION_MARK.split(name)
    while ours and theirs and ours[0] == theirs[0]:  # A long section makes no names alike.
        ours, theirs = ours[1:], theirs[1:]
    if bool(ours) != bool(theirs):  # One is the other's section.
        return None
    first, second = (SEPARATORS.sub("", "".join(parts)).casefold() for parts in (ours, theirs))
    letters = max(len(first), len(second))
    most = (letters >= ONE_TYPO) + (letters >= TWO_TYPOS)
    if letters == 2 and first != second and first == second[::-1]:
        return 1
    return next((count for count in range(most + 1) if _is_within(first, second, count)), None)


def _is_within(first: str, second: str, typos: int) -> bool:
    if first == second:
        return True
    if not typos or abs(len(first) - len(second)) > typos:
        return False
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    rests = [(first[1:], second[1:]), (first[1:], second), (first, second[1:])]
    if first[:2] == second[:2][::-1]:
        rests.append((first[2:], second[2:]))
    return any(_is_within(*rest, typos - 1) for rest in rests)


def first_few(names: Sequence[str], count: int) -> str:
    """For a message, as in "a, b, ..."."""
    return ", ".join([*names[:count], "..."] if names[count:] else names)


def check_format(path: object, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} has format {found}, and this samestep reads up to {newest}. Upgrade it.")


def how_to_install(extra: str) -> str:
    """It never says `pip install samestep[...]`, because that name is not ours on any package index."""
    return (
        f"Repeat the pip install that gave you samestep, with the extra [{extra}]. "
        f"In a checkout or a generated project, that is: pip install -e '.[{extra}]'"
    )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is not installed. {how_to_install(extra)}") from error
