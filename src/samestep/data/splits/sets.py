"""The names of a stage's several sets, and of their scores.

The first is the split itself, such as `val`. A further one is `val/legal` if data.val_sets names it, and
`val/dataloader_idx_1` if it is a LightningModule's second loader.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")
OF_A_LOADER = re.compile(r"/dataloader_idx_(\d+)$")


def stage_of(split: str) -> str:
    return split.partition("/")[0]


def is_further(split: str) -> bool:
    return "/" in split


def sets_of(splits: Mapping[str, Value], stage: str) -> dict[str, Value]:
    """In the order in which they are scored."""
    return {split: value for split, value in splits.items() if stage_of(split) == stage}


def of_loader(name: str, number: int) -> str:
    """As Lightning names what is logged for one of several loaders."""
    return f"{name}/dataloader_idx_{number}"


def loader_of(name: str) -> int | None:
    """The number of the loader that a score or a set is named after."""
    found = OF_A_LOADER.search(name)
    return int(found[1]) if found else None


def without_loader(name: str) -> str:
    return OF_A_LOADER.sub("", name)


def score_name(split: str, metric: str) -> str:
    """Such as val/loss, val/legal/loss or val/loss/dataloader_idx_1."""
    number = loader_of(split)
    if number is None:
        return f"{split}/{metric}"
    return of_loader(f"{stage_of(split)}/{metric}", number)


def leaving_out(split: str) -> str:
    """The override with which a run goes without this one."""
    if is_further(split):
        return f"data.val_sets.{split.partition('/')[2]}=null"
    return f"data.{split}_files=[]"
