"""Putting predictions in input order. Batches are sorted by length and dealt to the ranks, so rows wait on disk."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from lightning import Callback

from samestep.atomic import writing
from samestep.engine.collectives import gather
from samestep.errors import UserError


class Spool(Callback):
    """After each batch, rank 0 appends the rows of all ranks to its file, and notes where each one begins."""

    def __init__(self, output: Path | None, size: int, answers: bool, check: Callable[[Sequence[str]], None]) -> None:
        """Only rank 0 has an `output`. `check` is given the columns' names as soon as they are known."""
        self.output, self.answers, self.check = output, answers, check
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
            self.check(names)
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
