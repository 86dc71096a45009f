"""Telling which files and columns make each split, and which files are left over."""

import contextlib
import fnmatch
import posixpath
from collections.abc import Iterator, Sequence
from itertools import groupby

from samestep.data.account import Account
from samestep.data.file_names import ALSO, BOOKKEEPING, CONLL, FORMATS, IMAGES, UNREAD, in_order, parse
from samestep.data.samples import Samples
from samestep.data.settings import SourceSettings
from samestep.data.storage import filesystem
from samestep.data.subsets import origin
from samestep.data.tables.columns import matching
from samestep.errors import UserError

OTHER_FORMATS = tuple(
    f".{kind}"
    for kind in "tar tgz 7z rar feather avro orc npy npz h5 hdf5 mat pkl pickle pt tfrecord sqlite db xml".split()  # noqa: SIM905
)
DATA = (*FORMATS, *ALSO, *CONLL, *UNREAD, *IMAGES, *OTHER_FORMATS)
DEPTH = 4  # of the folders in which a file that looks like data is sought


def describe_sources(
    splits: dict[str, Samples], root: str | None, held_out: str = "", group_column: str | None = None
) -> Iterator[str]:
    """For each split, its files and columns, and the rows that were left out.

    `held_out` says how the validation samples were taken from train, unless that was by the plain hold-out.
    """
    for split, samples in splits.items():
        account = samples.account()
        if split == "val" and held_out:
            yield f"{split:<9}{held_out}"
            continue
        if not account:
            continue
        if split != "train" and "train" in splits and origin(samples) is origin(splits["train"]):
            yield f"{split:<9}held out from train (data.val_fraction)"
            continue
        if split == "train" and group_column is not None:
            grouping = [account.other_columns[at] for at in matching(group_column, account.other_columns)]
            others = [name for name in account.other_columns if name not in grouping]
            account = account._replace(columns=[*account.columns, *grouping], other_columns=others)
        parts = [_listed(account.files, root)]
        if account.columns:
            parts.append(f"uses {', '.join(account.columns)}")
        if account.other_columns:
            more = f" and {len(account.other_columns) - 20:,} more" if account.other_columns[20:] else ""
            parts.append(f"ignores {', '.join(account.other_columns[:20])}{more}")
        yield f"{split:<9}{'; '.join(parts)}"
        for reason, count in account.left_out.items():
            yield f"note     {count:,} {'row' if count == 1 else 'rows'} of {split} left out: {reason}"


def check_parts(samples: Samples, split: str, data: SourceSettings) -> None:
    """Files such as train-00000-of-00004.parquet tell when a download was cut short."""
    account = samples.account()
    if not account or data[f"{split}_files"] is not None or [*account.files] == [data.root]:
        return
    numbered = [name for name in map(parse, account.files) if name.total]
    if numbered and len(numbered) < (numbered[0].total or 0):
        raise UserError(
            f"{split} has only {len(numbered):,} of its {numbered[0].total:,} numbered files: "
            f"{_listed([name.name for name in numbered], data.root)}. Fetch the others, or name those to use with "
            f"data.{split}_files."
        )


def describe_unused(accounts: Sequence[Account | None], root: str | None, also_known: Sequence[str]) -> Iterator[str]:
    """`also_known` are paths or patterns that the console names elsewhere. Without every account, nothing is known."""
    if root and all(accounts):
        used = {filesystem.normal(path) for account in accounts if account for path in account.files}
        holding = {folder for path in [*used, *map(filesystem.normal, also_known)] for folder in _above(path)}

        def is_known(path: str) -> bool:
            return path in used or any(
                path == filesystem.normal(known) or fnmatch.fnmatchcase(path, known) for known in also_known
            )

        def unused(folder: str) -> Iterator[str]:
            for name, is_folder in (filesystem.children(folder) or {}).items():
                path = filesystem.normal(filesystem.join(folder, name))
                if is_known(path):
                    continue
                if is_folder and path in holding:
                    yield from unused(path)
                elif _holds_data(path, DEPTH) if is_folder else _is_data(name):
                    yield f"{path}/" if is_folder else path

        found = [] if is_known(filesystem.normal(root)) else list(unused(root))
        if found:
            yield f"warning: these look like data, and are not used: {_listed(found, root)}"


def _listed(paths: Sequence[str], root: str | None) -> str:
    """Relative to `root`. Of many files that differ only in a number, or of many images, the first and the last."""
    start = f"{filesystem.normal(root)}/" if root else ""
    names = in_order([path.removeprefix(start) if path != root else posixpath.basename(path) or path for path in paths])

    def kind(name: str) -> tuple[str, ...]:
        found = parse(name)
        return posixpath.dirname(name), *(["images"] if found.suffix in IMAGES else [found.family, found.suffix])

    groups = [list(group) for _, group in groupby(sorted(names, key=kind), kind)]
    return ", ".join(
        ", ".join(group) if len(group) <= 4 else f"{group[0]} to {group[-1]} ({len(group):,} files)" for group in groups
    )


def _is_data(name: str) -> bool:
    return name.lower().endswith(DATA) and not BOOKKEEPING.fullmatch(name)


def _holds_data(folder: str, depth: int) -> bool:
    with contextlib.suppress(UserError):  # It may not be ours to read.
        inside = filesystem.children(folder) or {}
        if any(_is_data(name) for name in inside if not inside[name]):
            return True
        folders = [filesystem.join(folder, name) for name in inside if inside[name]]
        return depth > 1 and any(_holds_data(path, depth - 1) for path in folders)
    return False


def _above(path: str) -> Iterator[str]:
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path
