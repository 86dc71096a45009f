"""The keys that decide what each step holds, and how many steps a run has."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from samestep.settings import FREE, REFUSED, TRAINING, Auto, Count, Probability, Settings, Share, Whole, key

StepCount = Annotated[Count | Literal[-1], BeforeValidator(lambda steps: -1 if steps is None else steps)]


class BatchSettings(Settings):
    global_batch_size: Count = key(
        32,
        "The number of samples in one optimizer step, over all ranks together. With task=lightning, "
        "null takes the batch size of train_dataloader",
        TRAINING,
    )
    micro_batch_size: Count | Auto | None = key(
        None,
        "The most samples in an average micro-batch, from which the accumulation follows. auto: the most "
        "that fit in memory",
        FREE,
    )
    micro_batch_tokens: Count | Auto | None = key(
        None,
        "The token budget: the most tokens in a micro-batch, counting padding. auto: 512 on a CPU, and 8,192 on a GPU",
        FREE,
    )
    eval_batch_size: Count | None = key(
        None, "The samples that a rank evaluates at once. null: as many as in an average micro-batch", FREE
    )
    drop_last: bool = key(False, "Leave out the last batch of an epoch if it is short", TRAINING)
    num_workers: Whole | Auto = key(
        "auto",
        "The data loader processes of each rank. auto: none on a CPU. With GPUs, one less than a rank's "
        "cores, up to 12",
        FREE,
    )
    persistent_workers: bool = key(True, "Keep the loader processes from one epoch to the next", FREE)


class SamplerSettings(Settings):
    pool: Whole = key(0, "How many global batches are sorted by length together, to save padding. 0: no sorting")


class LengthSettings(Settings):
    max_epochs: Count | Literal[-1] | None = key(3, "The run's length in epochs")
    max_steps: StepCount = key(-1, "The run's length in steps, which overrides max_epochs. -1: not set")
    min_epochs: Whole | None = key(None, "Train for at least this many epochs before a callback may stop the run")
    min_steps: Whole | None = key(None, "Train for at least this many steps before a callback may stop the run")
    check_val_every_n_epoch: Count | None = key(1, "Validate once in this many epochs")
    val_check_interval: Count | Share = key(1.0, "Validate after this many steps, or this share of an epoch")
    limit_train_batches: Count | Share = key(
        1.0, "Train on only this many steps of each epoch, or on this share of them", REFUSED
    )
    limit_val_batches: Whole | Probability = key(1.0, "Score only this many validation batches, or this share of them")
    limit_test_batches: Whole | Probability | None = key(
        1.0, "Score only this many test batches, or this share of them"
    )
