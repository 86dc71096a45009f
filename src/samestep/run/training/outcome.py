"""The end of a training run: the last scores, result.json and the closing lines on the console."""

import logging
from typing import Any

from lightning import Trainer

from samestep.checkpoint import format as checkpoint
from samestep.collectives import gather
from samestep.data.splits.sets import sets_of
from samestep.report.baseline import baseline_note
from samestep.report.console import table
from samestep.report.records import describe_bits, read_json, score_rows, whose_scores
from samestep.report.rounding import rounded
from samestep.run.data.truncation import truncation_counts
from samestep.run.rerun.changes import check_unchanged, input_changes, setting_changes
from samestep.run.trainer import score_again, without_overlap
from samestep.run.training.callbacks import RunCallbacks
from samestep.run.training.repeat import repeat_overrides
from samestep.run.training.resolve import Run
from samestep.scores.names import numbers

log = logging.getLogger(__name__)


def score_after_training(run: Run, trainer: Trainer, callbacks: RunCallbacks) -> None:
    """On every rank at once. Validation scores join those in the run's state, and test scores are left in the task."""
    job, task, state = run.job, run.task, run.state
    rest = without_overlap(run.splits, run.splits.overlap)
    rescores_val = run.data.validates and bool(sets_of(rest, "val"))
    tests = "test" in run.splits
    best = callbacks.checkpoints.best()
    best_is_final = not best or state.best_step == trainer.global_step

    def score_rest(split: str) -> dict[str, float]:
        return score_again(job, task, split, rest, callbacks.own)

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
        found = score_rest("test")
        trainer.test(task, run.data, verbose=False)
        task.scores |= found


def has_nothing_left(run: Run) -> bool:
    """On every rank at once. Whether the run directory holds this run's result, where `has_finished` could not tell."""
    config, directory, start = run.job.config, run.job.directory, run.start
    finished, result = gather((directory.finished_run(), directory.result()))[0]
    if not finished:
        return False
    if run.data.timeline.total > result["step"]:
        if not start.is_resume:
            log.info("note     the finished run here has no checkpoint, so this one starts at step 0")
        return False
    finished = finished._replace(inputs=start.inputs | finished.inputs)
    found = setting_changes(finished, config) + input_changes(finished, config, run.inputs)
    check_unchanged(found, config.run_dir, result["step"])
    if not start.is_resume:
        return True
    if start.step != result["step"]:  # The last checkpoint was damaged, and is made again.
        return False
    return not run.data.validation_owed and all(change.key == "layout" for change in run.changes)


def conclude(run: Run, callbacks: RunCallbacks, step: int, digest: str) -> None:
    """On every rank. If the run has a test split, the task holds its scores, by best.ckpt if there is one."""
    job, state = run.job, run.state
    callbacks.skipped_steps.check_whole_run(step)
    run.claim.share()
    result: dict[str, Any] = dict(run.task.logged_values.latest)
    if state.validated == step:  # A resume can turn validation off.
        result |= state.scores
    result |= _counts(run, callbacks, step)
    test = {}
    if "test" in run.splits:
        for name, value in numbers(run.task.scores).items():
            if name in result:  # A module whose test_step calls its validation_step logs both under one name.
                name = f"test/{name}"
            test[name] = value
    result |= test
    own_names = [name for name in test if not name.startswith("test/")]
    if own_names:  # such as a module's test_acc, which would otherwise pass for a score of the final weights
        result["from_test"] = own_names
    if callbacks.checkpoints.best():
        result["best"] = {"step": state.best_step, **state.best_scores, **test}
    bits: dict[str, Any] = {"digest": digest, "same_bits": run.claim.holds, "repeat": []}
    if run.claim.holds:
        bits["repeat"] = repeat_overrides(job, has_lengths=run.splits["train"].lengths is not None)
    stopped_early = callbacks.stopping.reason()
    if stopped_early:
        result["reason"] = stopped_early
        log.info(f"note     {stopped_early}")
    if job.topology.rank == 0:
        values = bits | result | truncation_counts(run.splits)
        job.directory.write_result("finished", step, job.topology.size, values)

    result["step"] = step
    log.info(f"\n{table(score_rows(result))}\n")
    whose = whose_scores(result)
    if whose:
        log.info(f"scores   {whose}")
    note = baseline_note(result, read_json(job.directory.path / "details.json")) if job.topology.rank == 0 else ""
    if note:
        log.info(f"note     {note}")
    for sentence in callbacks.monitor.advice:
        log.info(f"speed    {sentence}")
    log.info(f"digest   {digest}")
    log.info(f"bits     {describe_bits(bits)}")
    speed = rounded(callbacks.journal.samples_per_second)
    log.info(f"finished step {step} at {speed} samples/s: {job.config.run_dir}")


def _counts(run: Run, callbacks: RunCallbacks, step: int) -> dict[str, float]:
    journal = callbacks.journal
    counts = {"train/samples_per_second": journal.samples_per_second}
    if journal.skipped:
        counts["train/skipped"] = journal.skipped
        log.warning(f"warning: training skipped an unreadable sample {journal.skipped:,} times. logs/ names each.")
    skipped = callbacks.skipped_steps
    if skipped.bad:
        log.info(f"note     {skipped.bad:,} of {step:,} steps were skipped. result.json names them and their samples")
    if run.job.config.trainer.precision == "16-mixed":
        counts["train/skipped_steps"] = skipped.bad + skipped.overflows
        label = "warning:" if counts["train/skipped_steps"] == step else "note    "
        log.info(f"{label} the loss scaler skipped {skipped.overflows:,} of {step:,} steps")
    return counts
