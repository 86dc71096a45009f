"""What a training loader means here, where Lightning's own Trainer would read it otherwise on several devices."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from samestep.adapter.sources import LoaderSamples
from samestep.collectives import ranks
from samestep.data.samples import spread

PROBED = 64  # samples
LABELS = ("label", "labels", "target", "y")


def differences_from_ddp(train: LoaderSamples, config: Any) -> Iterator[str]:
    own = train.loader_settings
    if not own.shuffle:
        fact = f"{train.hook} does not shuffle, so every epoch has the same order"
        fix = "Lightning shuffles such a loader under DDP, and samestep never does. Give it shuffle=True"
        if _looks_sorted(train):
            yield f"warning: {fact}, and its samples look sorted by class. {fix}."
        else:
            yield f"note     {fact}. {fix}"
    parts = ranks() * config.trainer.accumulate_grad_batches
    if parts > 1 and config.data.global_batch_size == own.batch_size:
        yield (
            f"note     batch_size={own.batch_size} is the global batch here. Lightning would give as many samples to "
            f"each of {parts} micro-batches: for that, set data.global_batch_size={own.batch_size * parts}"
        )


def _looks_sorted(train: LoaderSamples) -> bool:
    """Whether there are a few classes, each in one stretch."""
    labels = [_label_of(train.load(index, augment=False)) for index in spread(len(train), PROBED).tolist()]
    stretches = len([label for label, _ in groupby(labels)])
    return None not in labels and 1 < stretches == len(set(labels)) <= len(labels) / 3


def _label_of(sample: Any) -> int | None:
    label = None
    if isinstance(sample, Mapping):
        label = next((sample[name] for name in LABELS if name in sample), None)
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        label = sample[1]
    if getattr(label, "ndim", None) == 0:
        label = label.item()  # type: ignore[union-attr]
    return label if isinstance(label, int) else None
