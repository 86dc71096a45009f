"""What the job of one fold leaves for the sweep: which samples it validated on, and its predictions for them."""

import json
from typing import Any

import numpy as np

from samestep import atomic
from samestep.data.samples import Samples, Subset
from samestep.engine.protocols import Answers, Predicts
from samestep.engine.task import Task
from samestep.run.directory import FOLD, FOLD_FORMAT, FOLD_PREDICTIONS
from samestep.run.job import Job
from samestep.run.predictions import carried_columns, carried_names, check_clashes, predict_to_file


def check_fold_predictions(task: Task, splits: dict[str, Samples]) -> list[str]:
    """Before training, so that no run fails at its end for a wrong key. Returns lines for the console."""
    if not task.config.data.folds:
        return []
    if _why_not(task):
        return [f"note     {_why_not(task)}"]
    check_clashes(carried_names(task.config.predict), ["fold", "target", "prediction", "confidence"])
    carried_columns(task, splits["val"])
    return []


def predict_fold(job: Job, task: Task, splits: dict[str, Samples]) -> None:
    """On every rank at once, with the weights that were validated last, and before result.json is written."""
    folds, fold = task.config.data.folds, task.config.data.fold
    if not folds:
        return
    folder, why_not = job.directory.path, _why_not(task)
    if not why_not:
        predict_to_file(job, task, splits["val"], folder / FOLD_PREDICTIONS, fold=fold)
    if job.topology.rank == 0:
        train: Any = splits["train"]
        about = {"format": FOLD_FORMAT, "fold": fold, "folds": folds, "no_predictions": why_not}
        samples = {"samples": len(train.whole), "validated": _positions(splits["val"], train.whole).tolist()}
        atomic.write_text(folder / FOLD, json.dumps(about | samples) + "\n")


def _why_not(task: Task) -> str | None:
    """Only a task that gives `answers` is known to predict a labelled batch. A language model would continue it."""
    if not task.config.trainer.limit_val_batches:
        return "no fold is scored or predicted, because of trainer.limit_val_batches=0"
    needed = {"predict(batch)": Predicts, "answers(batch)": Answers}
    lacking = [method for method, ability in needed.items() if not isinstance(task, ability)]
    if not lacking:
        return None
    return f"there are no out-of-fold predictions, because {type(task).__name__} defines no {' and no '.join(lacking)}"


def _positions(part: Samples, whole: Samples) -> np.ndarray:
    """Those of a fold's samples within the training split. trainer.limit_val_batches takes a part of the fold."""
    positions = np.arange(len(part))
    while part is not whole and isinstance(part, Subset):
        positions = part.indices[positions]
        part = part.whole
    return positions
