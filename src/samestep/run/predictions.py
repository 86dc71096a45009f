"""Predicting a data set on all ranks, into one file. Rows come out of order, and so wait on disk."""

import contextlib
import logging
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from lightning import Callback

from samestep import redact
from samestep.atomic import writing
from samestep.batching.loader import DataModule
from samestep.callbacks.stopping import Signals
from samestep.collectives import gather
from samestep.data.columns import CarriedColumns
from samestep.data.samples import Samples
from samestep.distributed.group import in_turn
from samestep.engine.settings import PredictSettings
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.report.predictions import Rows, write_rows
from samestep.run.job import Job
from samestep.run.trainer import build_trainer, loading_of

log = logging.getLogger(__name__)
ROW_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")


class Spool(Callback):
    """After each batch, rank 0 appends the rows of all ranks to its file, and notes where each one begins."""

    def __init__(self, output: Path | None, size: int, answers: bool, carried: Sequence[str]) -> None:
        """Only rank 0 has an `output`. No column may have one of the `carried` names."""
        self.output, self.answers, self.carried = output, answers, carried
        self.file: IO[bytes] | None = None
        if output:  # The temp folder may be in memory. The file has no name, so a kill leaves nothing of it.
            with writing(output):
                output.parent.mkdir(parents=True, exist_ok=True)
                self.file = tempfile.TemporaryFile(dir=output.parent)  # noqa: SIM115
        self.offsets = np.full(size if output else 0, -1, np.int64)
        self.names: list[str] = []
        self.count = 0

    def on_predict_batch_end(self, trainer: Any, task: Any, outputs: Any, step: Any, *_: Any) -> None:
        columns = dict(outputs or {})
        indices = columns.pop("id", [])
        if columns and self.answers:
            columns |= task.answers(step.micro_batches[0].batch)
        for names, rows in gather((list(columns), _pickled(indices, columns))):
            if rows:
                self._add(names, rows)

    def row(self, index: int) -> Sequence[Any]:
        """The cells of a sample that was skipped are None."""
        assert self.file
        if self.offsets[index] < 0:
            return [None] * len(self.names)
        self.file.seek(int(self.offsets[index]))
        return pickle.load(self.file)

    def close(self) -> None:
        if self.file:
            with contextlib.suppress(OSError):  # A full disk has been reported by now.
                self.file.close()

    def _add(self, names: list[str], rows: dict[int, bytes]) -> None:
        if not self.count:
            check_clashes(self.carried, names)
            self.names = names
        if names != self.names:
            raise UserError(f"predict gave the columns {self.names}, and then {names}. Return the same for each batch.")
        self.count += len(rows)
        if self.file:
            with writing(self.output):
                for index, row in rows.items():
                    self.offsets[index] = self.file.tell()
                    self.file.write(row)


def _pickled(indices: Sequence[int], columns: Mapping[str, Sequence[Any]]) -> dict[int, bytes]:
    for name, cells in columns.items():
        if len(cells) != len(indices):
            raise UserError(
                f"the column {name} has {len(cells)} values for {len(indices)} samples. Return one for each."
            )
    return {index: pickle.dumps(cells) for index, *cells in zip(indices, *columns.values(), strict=True)}


def carried_names(settings: PredictSettings) -> list[str]:
    """The input's columns to carry along."""
    return list(dict.fromkeys(map(str, settings.columns)))


def carried_columns(task: Task, samples: Samples, source: str | None = None) -> CarriedColumns | None:
    """Those of predict.columns, checked against the table that `samples` come from. `source` is its path."""
    names = carried_names(task.config.predict)
    return CarriedColumns(samples, task.config.data, names, source) if names else None


def check_clashes(carried: Sequence[str], made: Iterable[str]) -> None:
    for name in made:
        if name in carried:
            raise UserError(
                f"predict.columns names {name!r}, and the predictions have a column of that name. "
                "Rename it in the input, or leave it out."
            )


def predict_to_file(
    job: Job,
    task: Task,
    samples: Samples,
    path: Path,
    callbacks: Sequence[Callback] = (),
    fold: int | None = None,
) -> int:
    """On every rank at once. Writes a row for each sample, in order, and returns how many of them were not skipped.

    A row has `id`, the columns of predict.columns, the task's, and for a `fold` its answers and that number.
    """
    is_first, is_fold = job.topology.rank == 0, fold is not None
    with in_turn(job.topology, name=f"opened {path}"):
        carried = carried_columns(task, samples, job.config.input) if is_first else None
    spool = Spool(path if is_first else None, len(samples), is_fold, carried_names(task.config.predict))
    with contextlib.closing(spool):
        trainer = build_trainer(job, [spool, *callbacks, Signals(job.stop, None)])
        data = DataModule({"predict": samples}, loading_of(job, task), predicts_as_scored=is_fold)
        trainer.predict(task, data, return_predictions=False)
        if not spool.count:
            raise UserError(f"none of the inputs in {job.config.input or job.config.data.root} can be read.")
        with in_turn(job.topology, name=f"wrote {path}"):
            if is_first:
                rows = _rows(samples, carried, spool, {"fold": fold} if is_fold else {})
                for note in write_rows(path, rows, job.config.predict.excel):
                    log.info(f"note     {note}")
    return spool.count


def _rows(samples: Samples, carried: CarriedColumns | None, spool: Spool, constants: Mapping[str, Any]) -> Rows:
    """A carried column named `id` takes the place of ours."""
    own = carried.names if carried else []
    names = ["id", *(name for name in own if name != "id"), *spool.names, *constants]
    numbered = all(ROW_NUMBER.fullmatch(str(samples.name(index))) for index in range(len(samples)))

    def read() -> Iterator[list[Any]]:
        for index, cells in enumerate(carried.rows() if carried else repeat([], len(samples))):
            name = samples.name(index)
            name = redact.urls(name) if isinstance(name, str) else name
            given = {"id": int(name) if numbered else name} | dict(zip(own, cells, strict=True))
            yield [*given.values(), *spool.row(index), *constants.values()]

    return Rows(names, read, own, carried.types() if carried else {})
