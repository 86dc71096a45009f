"""Joining the predictions of a sweep's folds into one file."""

import heapq
import json
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from samestep.config.schema import Config
from samestep.errors import UserError, check_format
from samestep.report.records import read_json
from samestep.run.directory import FOLD, FOLD_FORMAT, FOLD_PREDICTIONS
from samestep.sweep.results import SEED, JobResult, Repeats

NAME = "out_of_fold.csv"
Row = dict[str, Any]
Block = tuple[Row, list[JobResult]]  # the swept values, and the folds of one experiment and seed


def check_carried(configs: Sequence[Config]) -> None:
    """Before any job starts. The file has a column for each key in which the jobs differ, such as `seed`."""
    values = [config.flat() for config in configs]
    for name in _carried([config for config in configs if config.data.folds]):
        if len({repr(each.get(name)) for each in values}) > 1:
            raise UserError(
                f"predict.columns names {name!r}, and {NAME} needs that column for the jobs' own {name}. "
                "Rename it in the table, or leave it out."
            )


def write_out_of_fold(folder: Path, experiments: Sequence[Repeats]) -> list[str]:
    """For each experiment and seed, the rows in the data's order. Returns notes for the console.

    What is missing from an experiment's rows is added to its own notes.
    """
    seeds = {job.seed for repeats in experiments for job in repeats.finished}
    blocks = [block for repeats in experiments for block in _blocks(repeats, with_seed=len(seeds) > 1)]
    if not blocks:
        (folder / NAME).unlink(missing_ok=True)
        return []
    from samestep.report.predictions import Rows, write_rows  # It imports torch, which no other sweep needs.

    jobs = [job for _, folds in blocks for job in folds]
    own = [name for job in jobs for name in next(_rows(job))[1]]
    clashes = sorted({*own} & {*blocks[0][0]})
    if clashes:  # A task's own column, or one of jobs that an earlier command ran. Their scores are still ranked.
        (folder / NAME).unlink(missing_ok=True)
        return [
            f"{NAME} is not written: the predictions have a column {clashes[0]!r}, and the jobs differ in a key of "
            f"that name. Each job's are in its {FOLD_PREDICTIONS}"
        ]
    names = list(dict.fromkeys(["id", "fold", *blocks[0][0], *own]))
    if "target" in names and "prediction" in names:  # side by side, however many columns the task adds
        names.remove("target")
        names.insert(names.index("prediction"), "target")

    def read() -> Iterator[list[Any]]:
        for swept, folds in blocks:
            for _, row in heapq.merge(*map(_rows, folds), key=itemgetter(0)):
                yield [swept.get(name, row.get(name)) for name in names]

    configs = [job.config for job in jobs if job.config]
    excel = any(config.predict.excel for config in configs)
    return write_rows(folder / NAME, Rows(names, read, _carried(configs)), excel)


def _carried(configs: Sequence[Config]) -> set[str]:
    return {str(name) for config in configs for name in config.predict.columns}


def _blocks(repeats: Repeats, with_seed: bool) -> Iterator[Block]:
    by_seed: dict[str, list[JobResult]] = {}
    for job in repeats.finished:
        if job.folds and _has_predictions(job, repeats):
            by_seed.setdefault(job.seed, []).append(job)
    for seed, folds in by_seed.items():
        records = [read_json(job.folder / FOLD) for job in folds]
        positions = [position for record in records for position in record["validated"]]
        of_seed = f" with seed {seed}" if with_seed else ""
        if len(set(positions)) < len(positions) or len({record["samples"] for record in records}) > 1:
            repeats.note(f"the jobs{of_seed} divided the data in different ways, so {NAME} leaves them out")
            continue
        if len(positions) < records[0]["samples"]:
            repeats.note(f"{NAME} has only {len(positions):,} of the {records[0]['samples']:,} samples{of_seed}")
        yield repeats.settings | ({SEED: seed} if with_seed else {}), folds


def _has_predictions(job: JobResult, repeats: Repeats) -> bool:
    record, path = read_json(job.folder / FOLD), job.folder / FOLD_PREDICTIONS
    if record:
        check_format(job.folder / FOLD, record["format"], FOLD_FORMAT)
    if record.get("no_predictions"):
        repeats.note(record["no_predictions"])
        return False
    if record and path.exists():
        with path.open("rb") as file:
            if sum(line.endswith(b"\n") for line in file) == len(record["validated"]):
                return True
    repeats.note(
        f"the predictions of job {job.folder.name} are missing or damaged. "
        "To have them written again, delete its result.json and run the sweep again"
    )
    return False


def _rows(job: JobResult) -> Iterator[tuple[int, Row]]:
    """Each with its sample's position in the training split."""
    with (job.folder / FOLD_PREDICTIONS).open("rb") as file:
        yield from zip(read_json(job.folder / FOLD)["validated"], map(json.loads, file), strict=True)
