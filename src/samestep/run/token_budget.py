"""What `data.micro_batch_tokens` becomes for a run, once its samples are known."""

from collections.abc import Iterator

from samestep.data.samples import Samples
from samestep.errors import UserError
from samestep.run.job import Job


def settle_budget(job: Job, train: Samples) -> None:
    """Replace `auto` in the run's config, so that checkpoints record the number."""
    data = job.config.data
    if train.lengths is None and data.micro_batch_tokens not in (None, "auto"):
        raise UserError(
            "data.micro_batch_tokens needs samples that have `lengths`, and this task's have none. "
            "Set data.micro_batch_size instead."
        )
    data["micro_batch_tokens"] = None if train.lengths is None else job.micro_batch_tokens


def budget_remarks(job: Job, train: Samples) -> Iterator[str]:
    tokens = job.micro_batch_tokens
    if tokens and train.lengths is not None and train.lengths.max() > tokens:
        yield (
            f"note     {(train.lengths > tokens).sum():,} samples exceed data.micro_batch_tokens={tokens}, with up to "
            f"{train.lengths.max():,} tokens. Each is a micro-batch of its own"
        )
