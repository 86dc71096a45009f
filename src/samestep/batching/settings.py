"""The keys that decide what each step holds, and how many steps a run has."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from samestep.settings import FREE, REFUSED, TRAINING, Auto, Count, Probability, Settings, Share, Whole, key

StepCount = Annotated[Count | Literal[-1], BeforeValidator(lambda steps: -1 if steps is None else steps)]


class BatchSettings(Settings):
    global_batch_size: Count = key(32, "The samples in one optimizer step, over all ranks", TRAINING)
    micro_batch_size: Count | Auto | None = key(
        None, "The largest mean micro-batch; it derives the accumulation. auto: the largest that fits", FREE
    )
    micro_batch_tokens: Count | Auto | None = key(
        None, "The most tokens in a micro-batch, with padding. auto: 512 on a CPU, and 8,192 on a GPU", FREE
    )
    eval_batch_size: Count | None = key(None, "A rank's batch in evaluation. null: the mean micro-batch", FREE)
    drop_last: bool = key(False, "Leave out each epoch's short last batch", TRAINING)
    num_workers: Whole | Auto = key("auto", "Loader processes for each rank", FREE)
    persistent_workers: bool = key(True, "Keep the loader processes from one epoch to the next", FREE)


class SamplerSettings(Settings):
    pool: Whole = key(0, "The global batches that are sorted by length together. 0: no sorting")


class LengthSettings(Settings):
    max_epochs: Count | Literal[-1] | None = key(3, "The run's length in epochs")
    max_steps: StepCount = key(-1, "The run's length in steps. When it is set, max_epochs does not count")
    min_epochs: Whole | None = key(None, "The epochs before which no callback ends the run")
    min_steps: Whole | None = key(None, "The steps before which no callback ends the run")
    check_val_every_n_epoch: Count | None = key(1, "Validate in every so many epochs")
    val_check_interval: Count | Share = key(1.0, "Validate after this many steps, or this share of an epoch")
    limit_train_batches: Count | Share = key(1.0, "The steps of each epoch to take, or their share", REFUSED)
    limit_val_batches: Whole | Probability = key(1.0, "The batches of validation samples to score, or their share")
    limit_test_batches: Whole | Probability | None = key(1.0, "The batches of test samples to score, or their share")
