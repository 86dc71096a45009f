"""What is scored once training has ended: the test split, by the best weights, and the splits without their overlap."""

from lightning import Trainer

from samestep.engine import checkpoint
from samestep.run.fold_predictions import AtStep
from samestep.run.overlap import score_again, without_overlap
from samestep.run.resolve import Run
from samestep.run.run_callbacks import RunCallbacks


def score_after_training(run: Run, trainer: Trainer, callbacks: RunCallbacks) -> None:
    """On every rank at once. Validation scores join those in the run's state, and test scores are left in the task."""
    job, task, state = run.job, run.task, callbacks.state
    rest = without_overlap(run.splits, run.splits.overlap)
    rescores_val = run.data.validates and "val" in rest
    tests = "test" in run.splits
    best = callbacks.checkpoints.best()
    best_is_final = not best or state.best_step == trainer.global_step

    def score_rest(split: str) -> dict[str, float]:
        return score_again(job, task, split, rest[split], [AtStep(trainer.global_step), *callbacks.own])

    found = {}
    if rescores_val:
        found = score_rest("val")
        state.scores = state.scores | found
    if best and (tests or rescores_val):
        checkpoint.load_verified(best, job.config.trust_checkpoint)
        checkpoint.read_weights(best, task, job.config.trust_checkpoint)
    if best and rescores_val:
        if not best_is_final:
            found = score_rest("val")
        state.best_scores = state.best_scores | found
    if tests:
        found = score_rest("test") if "test" in rest else {}
        trainer.test(task, run.data, verbose=False)
        task.scores |= found
