"""What a finished training run leaves: its result.json, and the closing lines on the console."""

import logging
from typing import Any

from samestep.callbacks.checkpoints import Checkpoints
from samestep.callbacks.journal import Journal
from samestep.callbacks.skipped_steps import SkippedSteps
from samestep.engine.task import Task, numbers
from samestep.report.console import table
from samestep.report.scores import score_rows, whose_scores
from samestep.run.job import Job

log = logging.getLogger(__name__)


def conclude(
    job: Job,
    task: Task,
    *,
    step: int,
    digest: str,
    tested: bool,
    checkpoints: Checkpoints,
    journal: Journal,
    skipped: SkippedSteps,
    advice: list[str],
    facts: dict[str, Any] | None = None,
) -> None:
    """On every rank. If the run was `tested`, the task holds the scores of that, by best.ckpt if there is one.

    `facts` go into result.json as they are.
    """
    result: dict[str, Any] = dict(task.logged_values.latest)
    if checkpoints.state["validated"] == step:  # A resume can turn validation off.
        result |= checkpoints.state["scores"]
    result |= _counts(job, step, journal, skipped)
    test = {}
    if tested:
        # A module whose test_step calls its validation_step logs both under one name.
        test = {f"test/{name}" if name in result else name: value for name, value in numbers(task.scores).items()}
    result |= test
    own_names = [name for name in test if not name.startswith("test/")]
    if own_names:  # such as a module's test_acc, which would otherwise pass for a score of the final weights
        result["from_test"] = own_names
    if checkpoints.best():
        result["best"] = {"step": checkpoints.state["best_step"], **checkpoints.state["best_scores"], **test}
    if job.topology.rank == 0:
        job.directory.write_result("finished", step, job.topology.size, {"digest": digest} | result | (facts or {}))

    result["step"] = step
    log.info(f"\n{table(score_rows(result))}\n")
    whose = whose_scores(result)
    if whose:
        log.info(f"scores   {whose}")
    for sentence in advice:
        log.info(f"speed    {sentence}")
    log.info(f"digest   {digest}")
    log.info(f"finished step {step} at {journal.samples_per_second:.1f} samples/s: {job.config.run_dir}")


def _counts(job: Job, step: int, journal: Journal, skipped: SkippedSteps) -> dict[str, float]:
    counts = {"train/samples_per_second": journal.samples_per_second}
    if journal.skipped:
        counts["train/skipped"] = journal.skipped
        log.warning(f"warning: training skipped an unreadable sample {journal.skipped:,} times. logs/ names each.")
    if job.config.trainer.precision == "16-mixed":
        counts["train/skipped_steps"] = count = int(skipped.count)
        label = "warning:" if count == step else "note    "
        log.info(f"{label} the loss scaler skipped {count:,} of {step:,} steps")
    return counts
