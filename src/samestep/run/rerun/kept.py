"""What a run that is continued keeps of its arithmetic: all that the command does not ask to change."""

import math
from typing import Any

from samestep.config.schema import Config
from samestep.engine.settings import fixes_order
from samestep.run.directory import Earlier
from samestep.run.job import Job, Kept, given_size
from samestep.run.rerun.changes import former_defaults


def with_kept_arithmetic(job: Job, earlier: Earlier | None) -> Job:
    if not earlier:
        return job
    job = job.with_settings(former_defaults(earlier, job.config))
    now, before = job.config.data, earlier.config.data
    if now.micro_batch_size == "auto" and before.micro_batch_size:
        job = job.with_settings({"data.micro_batch_size": before.micro_batch_size})
    if not fixes_order(job.config):  # Only the fixed order takes a K that the ranks do not divide.
        return job
    threads = earlier.threads if earlier.fixed_order else None
    if not _keeps_k(earlier, job.config):
        return job._replace(kept=Kept(threads=threads))
    if earlier.fixed_order and not now.eval_batch_size and now.global_batch_size in (None, before.global_batch_size):
        job = job.with_settings({"data.eval_batch_size": before.eval_batch_size})
    return job._replace(kept=Kept(micro_batches=earlier.micro_batches, threads=threads))


def kept_budget(earlier: Earlier | None, config: Config) -> dict[str, Any]:
    """It also takes the place of one that the task chooses while it reads."""
    if not earlier:
        return {}
    asked = config.data.micro_batch_tokens
    is_left_out = asked is None and "data.micro_batch_tokens" not in config.resume.allow
    if asked == "auto" or (is_left_out and earlier.fixed_order and fixes_order(config)):
        return {"data.micro_batch_tokens": earlier.config.data.micro_batch_tokens}
    return {}


def _keeps_k(earlier: Earlier, config: Config) -> bool:
    before = earlier.config
    if config.trainer.micro_batches:
        return config.trainer.micro_batches == earlier.micro_batches
    if not config.data.micro_batch_size:
        return config.trainer.accumulate_grad_batches in (1, before.trainer.accumulate_grad_batches)
    size, whole = given_size(config), before.data.global_batch_size
    if not size or config.data.global_batch_size not in (None, whole):
        return False
    return size == before.data.micro_batch_size or math.ceil(whole / size) == earlier.micro_batches
