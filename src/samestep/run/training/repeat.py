"""The overrides that repeat a run, and what a resume can do that leaves none."""

from collections.abc import Iterator

from samestep.batching.plan import Plan
from samestep.batching.timeline import Timeline
from samestep.config.schema import Config
from samestep.config.unread import BUILT_IN
from samestep.engine.schedules import rate_factor
from samestep.run.directory import Earlier
from samestep.run.job import Job
from samestep.run.rerun.changes import Change
from samestep.run.rerun.resume import Start
from samestep.run.tasks import wraps_module

BESIDE_THE_WEIGHTS = ("checkpoint", "ckpt_path", "test", "trainer.enable_checkpointing", "trainer.limit_test_batches")
JUDGED_APART = ("layout", "strategy", "trainer.deterministic", "trainer.benchmark", "trainer.threads")
OF_THE_LENGTH = ("trainer.max_epochs", "trainer.max_steps", "trainer.min_epochs", "trainer.min_steps")
OF_VALIDATION = ("val", "trainer.limit_val_batches", "trainer.val_check_interval", "trainer.check_val_every_n_epoch")


def repeat_overrides(job: Job, has_lengths: bool) -> list[str]:
    """All that the run took from its devices or from its earlier starts. Each wins over the command's own keys."""
    arithmetic, data = job.arithmetic, job.config.data
    overrides = [f"trainer.micro_batches={arithmetic.micro_batches}", f"trainer.threads={arithmetic.threads}"]
    if has_lengths:
        overrides.append(f"data.micro_batch_tokens={arithmetic.micro_batch_tokens or 'null'}")
    if wraps_module(job.config):  # Its loader may size its batches by the devices.
        overrides.append(f"data.global_batch_size={data.global_batch_size}")
    derived = job.with_settings({"data.eval_batch_size": None}).with_eval_batch_size().config.data.eval_batch_size
    if data.eval_batch_size != derived:
        overrides.append(f"data.eval_batch_size={data.eval_batch_size}")
    return overrides


def reasons_against_repeat(
    job: Job, start: Start, plan: Plan, platforms: list[str], changes: list[Change]
) -> Iterator[str]:
    """Each withdraws the run's claim to equal bits. `platforms` are the different ones that its ranks have."""
    if not job.arithmetic.fixed_order:
        return
    if len(platforms) > 1:
        yield f"the ranks are on {' and on '.join(platforms)}. Use one kind of device, and one version."
    earlier = start.earlier
    if not earlier:
        return
    before = earlier.inputs.get("platform")
    if before and before not in platforms:
        yield f"this run was on {before} until step {start.step}, and is now on {platforms[0]}."

    # A scheduler, a callback and the user's own hooks can all act on the scores, and on the run's length.
    config = job.config
    has_hooks = wraps_module(config) or config.task._target_ not in BUILT_IN
    scores_steer = has_hooks or bool(config.callbacks or config.scheduler._target_)
    names = list(_changed_arithmetic(job, earlier, scores_steer))
    if not scores_steer and _had_these_rates(earlier.config, config, plan, start.step):
        changes = [change for change in changes if not change.within(*OF_THE_LENGTH)]
    for change in changes:
        if _alters_weights(change, job, earlier, scores_steer):
            names.append(change.record(start.step)["what"])
    if names:
        yield f"no single command repeats this run: {', '.join(dict.fromkeys(names))} changed after step {start.step}."


def _had_these_rates(before: Config, now: Config, plan: Plan, done: int) -> bool:
    """Whether the first `done` steps of a run of today's length have the learning rates that they had."""
    old, new = (Timeline.of(config.trainer, len(plan)) for config in (before, now))
    if old.total == new.total:
        return True
    return done <= new.total and all(
        rate_factor(before.scheduler, step, old.total, old.steps_per_epoch)
        == rate_factor(now.scheduler, step, new.total, new.steps_per_epoch)
        for step in range(done)
    )


def _changed_arithmetic(job: Job, earlier: Earlier, scores_steer: bool) -> Iterator[str]:
    arithmetic, before = job.arithmetic, earlier.config.data
    compared = {
        "K": (earlier.micro_batches, arithmetic.micro_batches),
        "the token budget": (before.micro_batch_tokens, arithmetic.micro_batch_tokens),
    }
    if earlier.fixed_order:
        compared["the threads"] = earlier.threads, arithmetic.threads
    if scores_steer:
        compared["data.eval_batch_size"] = before.eval_batch_size, job.config.data.eval_batch_size
    for name, (was, now) in compared.items():
        if was != now:
            yield f"{name} (from {was or 'none'} to {now or 'none'})"


def _alters_weights(change: Change, job: Job, earlier: Earlier, scores_steer: bool) -> bool:
    if change.within(*OF_VALIDATION):
        return scores_steer
    if change.within("callbacks"):  # What the user's own do is as unknown as any edit of their code.
        target = ".".join([*change.key.split(".")[:2], "_target_"])
        return any(str(config.flat().get(target)).startswith("lightning.") for config in (earlier.config, job.config))
    if change.key == "init_from" and change.now is None:
        return False
    return not change.within(*BESIDE_THE_WEIGHTS, *JUDGED_APART)
