"""What is scored once training has ended: the test split, by the best weights, and the splits without their overlap."""

from collections.abc import Sequence

from lightning import Callback, Trainer

from samestep.batching.loader import DataModule
from samestep.callbacks.checkpoints import Checkpoints
from samestep.data.samples import Samples
from samestep.engine import checkpoint
from samestep.engine.task import Task
from samestep.run.fold_predictions import AtStep
from samestep.run.job import Job
from samestep.run.overlap import score_again


def score_after_training(
    job: Job,
    task: Task,
    *,
    trainer: Trainer,
    data: DataModule,
    rest: dict[str, Samples],
    checkpoints: Checkpoints,
    callbacks: Sequence[Callback],
) -> None:
    """On every rank at once. `rest` is from `without_overlap`.

    Validation scores join those in the state of `checkpoints`, and test scores are left in the task.
    """
    state, best, tested = checkpoints.state, checkpoints.best(), "test" in data.splits
    callbacks = [AtStep(trainer.global_step), *callbacks]
    best_is_final = not best or state["best_step"] == trainer.global_step
    found = {}
    if "val" in rest:
        found = score_again(job, task, "val", rest["val"], callbacks, used_later=tested or not best_is_final)
        state["scores"] = state["scores"] | found
    if best and (tested or "val" in rest):
        checkpoint.load_verified(best, job.config.trust_checkpoint)
        checkpoint.read_weights(best, task, job.config.trust_checkpoint)
    if best and "val" in rest:
        if not best_is_final:
            found = score_again(job, task, "val", rest["val"], callbacks, used_later=tested)
        state["best_scores"] = state["best_scores"] | found
    if tested:
        found = score_again(job, task, "test", rest["test"], callbacks, used_later=True) if "test" in rest else {}
        data.used_later = False
        trainer.test(task, data, verbose=False)
        task.scores |= found
