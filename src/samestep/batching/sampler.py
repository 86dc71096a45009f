"""The plan and the cut as a batch sampler for a plain PyTorch loop."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from samestep.batching.cut import FILLER, Layout, Part
from samestep.batching.plan import ShuffledPlan


class BucketedDistributedSampler(DistributedSampler):
    """A batch sampler for a plain PyTorch loop, which groups samples of similar length.

    Pass it as a DataLoader's `batch_sampler`, and call `set_epoch` before each epoch. It yields this rank's
    micro-batches as lists of indices. The global batches are the same for any number of ranks.

    Micro-batches differ in size, so multiply each one's *summed* loss by its entry in `scales()`. DDP's average over
    ranks is then the mean over the global batch.

    Args:
        dataset: The data set. Only its length is used.
        lengths: Each sample's length, such as its number of tokens.
        global_batch_size: The number of samples in one optimizer step, over all ranks together.
        accumulation: The micro-batches that each rank runs in one step.
        num_replicas: The number of ranks. By default it is taken from the process group.
        rank: This process's rank. By default it is taken from the process group.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of that order, which must be the same on all ranks.
        drop_last: Whether to leave out the last global batch of an epoch if it is short.
        pool: How many global batches are sorted by length together. 0 turns sorting off.
    """

    def __init__(
        self,
        dataset: Any,
        lengths: Sequence[int] | np.ndarray,
        global_batch_size: int,
        *,
        accumulation: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pool: int = 50,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        if len(lengths) != len(dataset):
            raise ValueError(f"got {len(lengths)} lengths for {len(dataset)} samples")
        if min(global_batch_size, accumulation) < 1:
            raise ValueError("global_batch_size and accumulation must be 1 or more")
        self.plan = ShuffledPlan(
            len(dataset),
            global_batch_size,
            seed=seed,
            drop_last=drop_last,
            lengths=np.asarray(lengths),
            pool=pool,
            shuffle=shuffle,
        )
        self.layout = Layout(self.num_replicas, accumulation)

    def __len__(self) -> int:
        return len(self.plan) * self.layout.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        return (part.samples.tolist() for part, _ in self._parts())

    def scales(self) -> list[float]:
        """Return the factor for the summed loss of each of this rank's micro-batches in this epoch.

        If a batch has too few samples for every rank, a rank repeats some to keep pace. Their factor is 0.
        """
        return [0.0 if part.number == FILLER else self.num_replicas / size for part, size in self._parts()]

    def _parts(self) -> Iterator[tuple[Part, int]]:
        for batch in self.plan.batches(self.epoch):
            for part in self.layout.share(batch, self.plan.lengths)[self.rank]:
                yield part, len(batch)
