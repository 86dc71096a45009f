"""Reading what is scored beside a split: the sets of data.val_sets, or a LightningModule's further loaders."""

import contextlib
from collections.abc import Iterator

from samestep.adapter.evaluating import check_takes_loader
from samestep.data.samples import Samples, as_samples
from samestep.data.settings import SourceSettings, named_sets
from samestep.data.splits import DataRoot
from samestep.data.splits.sets import leaving_out, of_loader
from samestep.engine.protocols import WrapsModule, read_and_inspect
from samestep.engine.task import Task
from samestep.errors import UserError


def read_further_sets(task: Task, stage: str) -> dict[str, Samples]:
    """A task reads a set as it would read its validation split if data.val_files named that set's files."""
    if isinstance(task, WrapsModule):
        return {of_loader(stage, number): samples for number, samples in enumerate(task.further_loaders(stage), 1)}
    names = named_sets(task.config.data)
    if stage != "val" or not names:
        return {}
    _check_follows_key(task)
    check_takes_loader(task, "validation_step")
    return {f"val/{name}": _read(task, name) for name in names}


def settings_for(data: SourceSettings, split: str) -> SourceSettings:
    """Those under which the split was read."""
    patterns = named_sets(data).get(split.partition("/")[2])
    return data.replace({"val_files": patterns}) if patterns else data


def _read(task: Task, name: str) -> Samples:
    data = task.config.data
    patterns = named_sets(data)[name]
    try:
        DataRoot(str(data.root), data).files_of_set(name)
    except UserError as error:
        raise UserError(f"{error} To go without that set, add {leaving_out(f'val/{name}')}") from error
    try:
        with _validating_on(data, patterns):
            samples = as_samples(read_and_inspect(task, "val"))
    except UserError as error:
        raise UserError(f"data.val_sets.{name}={patterns} cannot be read: {error}") from error
    if not samples:
        raise UserError(
            f"{type(task).__name__} finds no samples in data.val_sets.{name}={patterns}. "
            'Name a table or a folder that its read("val") would take as data.val_files.'
        )
    return samples


def _check_follows_key(task: Task) -> None:
    """Otherwise the task's own validation split would be scored under each set's name."""
    if not task.config.data.root:
        raise UserError("data.val_sets names files within data.root, which is not set. Set it, or leave the sets out.")
    with _validating_on(task.config.data, []):
        has_split = as_samples(task.read("val"))
    if has_split:
        raise UserError(
            f'data.val_sets is refused, because {type(task).__name__}.read("val") does not follow data.val_files. '
            "Find the split with Table.find(self.config.data, split) or find_images, in each call of read."
        )


@contextlib.contextmanager
def _validating_on(data: SourceSettings, patterns: str | list[str]) -> Iterator[None]:
    before, data["val_files"] = data.val_files, patterns
    try:
        yield
    finally:
        data["val_files"] = before
