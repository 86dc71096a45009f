"""Telling which files and columns make each split, and which files are left over."""

import contextlib
import fnmatch
import posixpath
from collections.abc import Iterator, Sequence
from itertools import groupby

from samestep.data.account import Account
from samestep.data.extras import account_of
from samestep.data.samples import Samples
from samestep.data.settings import SourceSettings
from samestep.data.splits.file_names import ALSO, BOOKKEEPING, CONLL, FORMATS, IMAGES, UNREAD, in_order, parse
from samestep.data.storage import filesystem
from samestep.data.tables.columns import matching
from samestep.errors import UserError

OTHER_FORMATS = tuple(
    f".{kind}"
    for kind in "tar tgz 7z rar feather avro orc npy npz h5 hdf5 mat pkl pickle pt tfrecord sqlite db xml".split()  # noqa: SIM905
)
DATA = (*FORMATS, *ALSO, *CONLL, *UNREAD, *IMAGES, *OTHER_FORMATS)
DEPTH = 4  # of the folders in which a file that looks like data is sought


def describe_source(split: str, samples: Samples, root: str | None, also_used: Sequence[str] = ()) -> Iterator[str]:
    """The split's files and columns, and the rows that were left out. Columns that are `also_used` are not ignored."""
    account = account_of(samples)
    if not account:
        return
    others = account.other_columns
    more = [others[position] for name in also_used for position in matching(name, others)]
    ignored = [name for name in others if name not in more]
    line = f"{split:<8} {_listed(account.files, root)}"
    if account.columns or more:
        line += f"; uses {', '.join([*account.columns, *more])}"
    if ignored:
        line += f"; ignores {', '.join(ignored[:20])}"
    if ignored[20:]:
        line += f" and {len(ignored) - 20:,} more"
    yield line
    for reason, count in account.left_out.items():
        yield f"note     {count:,} {'row' if count == 1 else 'rows'} of {split} left out: {reason}"


def check_parts(samples: Samples, split: str, data: SourceSettings) -> None:
    """Files such as train-00000-of-00004.parquet tell when a download was cut short."""
    account = account_of(samples)
    if not account or data[f"{split}_files"] is not None or [*account.files] == [data.root]:
        return
    numbered = [name for name in map(parse, account.files) if name.total]
    if numbered and len(numbered) < (numbered[0].total or 0):
        raise UserError(
            f"{split} has only {len(numbered):,} of its {numbered[0].total:,} numbered files: "
            f"{_listed([name.name for name in numbered], data.root)}. Fetch the others, or name those to use with "
            f"data.{split}_files."
        )


def describe_unused(accounts: Sequence[Account], root: str, also_known: Sequence[str]) -> Iterator[str]:
    """`also_known` are paths or patterns that the console names elsewhere."""
    known = {filesystem.normal(path) for account in accounts for path in account.files}
    known.update(map(filesystem.normal, also_known))
    holding = {folder for path in known for folder in _above(path)}

    def is_known(path: str) -> bool:
        return path in known or any(fnmatch.fnmatchcase(path, pattern) for pattern in also_known)

    def unused(folder: str) -> Iterator[str]:
        for name, is_folder in (filesystem.children(folder) or {}).items():
            path = filesystem.normal(filesystem.join(folder, name))
            if is_known(path):
                continue
            if is_folder and path in holding:
                yield from unused(path)
            elif is_folder and _holds_data(path, DEPTH):
                yield f"{path}/"
            elif not is_folder and _is_data(name):
                yield path

    if not is_known(filesystem.normal(root)) and (found := list(unused(root))):
        yield f"warning: these look like data, and are not used: {_listed(found, root)}"


def _listed(paths: Sequence[str], root: str | None) -> str:
    """Relative to `root`. Of many files that differ only in a number, or of many images, the first and the last."""

    def relative(path: str) -> str:
        if path == root:
            return posixpath.basename(path) or path
        return path.removeprefix(f"{filesystem.normal(root)}/") if root else path

    def kind(name: str) -> tuple[str, ...]:
        found = parse(name)
        if found.suffix in IMAGES:
            return posixpath.dirname(name), "images"
        return posixpath.dirname(name), found.family, found.suffix

    shown = []
    for _, alike in groupby(sorted(in_order(list(map(relative, paths))), key=kind), kind):
        group = list(alike)
        shown += group if len(group) <= 4 else [f"{group[0]} to {group[-1]} ({len(group):,} files)"]
    return ", ".join(shown)


def _is_data(name: str) -> bool:
    return name.lower().endswith(DATA) and not BOOKKEEPING.fullmatch(name)


def _holds_data(folder: str, depth: int) -> bool:
    with contextlib.suppress(UserError):  # It may not be ours to read.
        if any(map(_is_data, filesystem.file_names(folder))):
            return True
        folders = [filesystem.join(folder, name) for name in filesystem.subfolders(folder)]
        return depth > 1 and any(_holds_data(path, depth - 1) for path in folders)
    return False


def _above(path: str) -> Iterator[str]:
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path
