"""Finding the runs that a command line names, and reading what each has written so far."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.config.schema import Config
from samestep.errors import UserError
from samestep.formats import RunRecord
from samestep.report.records import best_scores_of, read_json, read_lines, scores_of
from samestep.run.directory import RunDirectory, read_config

STATUSES = ("finished", "interrupted", "failed")
NO_RECORD = RunRecord(layout="", samestep=None, commit=None, python="", libraries={})
OF_TRAINING = (  # the beginnings of keys
    *("init_from", "optimizer.", "scheduler.", "callbacks.", "logger.", "trainer.max_", "trainer.min_"),
    *(
        "trainer.gradient_clip",
        "trainer.accumulate",
        "trainer.micro_batches",
        "trainer.log_",
        "trainer.val_check",
        "trainer.check_val",
    ),
)


@dataclass
class StoredRun:
    name: str
    config: Config | None  # None: the run failed before it wrote config.yaml.
    record: RunRecord
    result: dict[str, Any]
    lines: list[dict[str, Any]]

    @property
    def status(self) -> str:
        return self.result.get("status", "not ended")

    @property
    def step(self) -> int:
        """A failure's result has the step of the last heartbeat, which the log can be ahead of."""
        return max(self.result.get("step", 0), self.lines[-1]["step"] if self.lines else 0)

    @cached_property
    def settings(self) -> dict[str, Any]:
        if not self.config:
            return {}
        return {key: value for key, value in self.config.flat().items() if self.has_read(key)}

    @cached_property
    def written(self) -> set[tuple[str, str]]:
        """The settings as a set, with which all pairs of a large sweep are compared quickly."""
        return {(key, repr(value)) for key, value in self.settings.items()}

    def has_read(self, key: str) -> bool:
        """The config of an evaluation holds default values for training, which say nothing of its checkpoint."""
        if not self.config:
            return False
        trains = self.record.layout.startswith("global batch")
        return trains or not key.startswith(OF_TRAINING)

    @property
    def digest(self) -> str | None:
        return self.result.get("digest")

    def scores(self) -> tuple[int | None, dict[str, Any]]:
        """Those of the result, or else of the latest validation, with their step."""
        if self.status == "finished":
            return self.step, scores_of(self.result) | best_scores_of(self.result)
        for line in reversed(self.lines):
            if "val/samples" in line:
                return line["step"], {name: value for name, value in line.items() if name not in ("step", "epoch")}
        return None, {}


def read_runs(paths: list[Path]) -> tuple[list[StoredRun], list[str]]:
    """A sweep stands for its jobs. Also returns a note for each job that has written nothing."""
    folders: dict[Path, int] = {}  # with the fewest parts of its path that make a name
    notes = []
    for path in paths:
        for folder, parts in _folders(path):
            if not _is_run(folder):
                notes.append(f"{folder} is left out, because that job has not run.")
            elif folder.resolve() in map(Path.resolve, folders):
                raise UserError(f"{folder} is named twice. Give each run once; a sweep stands for all of its jobs.")
            else:
                folders[Path(os.path.abspath(folder))] = parts  # noqa: PTH100  A link keeps its own name.
    return [_read(folder, _name(folder, parts, list(folders))) for folder, parts in folders.items()], notes


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "config.yaml") or read_json(folder / "result.json").get("status") in STATUSES  # noqa: PTH113


def _folders(path: Path) -> Iterator[tuple[Path, int]]:
    if _is_run(path):
        yield path, 1
    elif os.path.isfile(path / "sweep.json"):  # noqa: PTH113  Path's own method raises in a folder that is shut.
        try:
            yield from [(path / job["folder"], 2) for job in read_json(path / "sweep.json")["jobs"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{path / 'sweep.json'} is damaged. Name the jobs' directories instead.") from error
    else:
        raise UserError(_why_no_run(path))


def _why_no_run(path: Path) -> str:
    try:
        around = next((folder for folder in path.absolute().parents[:2] if _is_run(folder)), None)
        if not path.exists():
            return f"{path} does not exist."
        if around:
            return f"{path} is a part of a run. Give the run's directory, {around}"
        if not path.is_dir():
            return f"{path} is a file. Give the directories of runs or sweeps."
        if any(map(_is_run, path.iterdir())):
            return f"{path} is no run, but holds some. To compare them all, give {path}/*/"
    except OSError as error:
        return f"cannot read {path}: {error.strerror}."
    return f"{path} holds no run and no sweep: it has no config.yaml and no sweep.json."


def _name(folder: Path, parts: int, everyone: list[Path]) -> str:
    """The shortest end of its path that no other has."""
    while sum(other.parts[-parts:] == folder.parts[-parts:] for other in everyone) > 1:
        parts += 1
    return str(Path(*folder.parts[-parts:]))


def _read(folder: Path, name: str) -> StoredRun:
    config, record = None, NO_RECORD
    if (folder / "config.yaml").exists():
        config, record = _config(folder / "config.yaml")
    result = RunDirectory(folder).result()
    if not result and (folder / "result.json").exists():
        raise UserError(f"{folder / 'result.json'} is damaged or unreadable. Without that file, the rest is compared.")
    try:
        lines = read_lines(folder / "metrics.jsonl")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {folder / 'metrics.jsonl'}: {error}.") from error
    return StoredRun(name=name, config=config, record=record, result=result, lines=lines)


def _config(path: Path) -> tuple[Config, RunRecord]:
    try:
        values, record = read_config(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path.parent} is no run: its config.yaml is damaged, or was not written by one.") from error
    changes = [redact.stored_change(change) for change in record.changes]
    return Config(redact.comparable(values)), replace(record, changes=changes)
