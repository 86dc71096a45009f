"""The plans: which samples form each global batch of an epoch. They know nothing of the layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np

from samestep.data.samples import ShardLayout
from samestep.seeds import generator


@dataclass(frozen=True)
class Plan(ABC):
    """An epoch's global batches, as a pure function of the seed."""

    size: int
    global_batch_size: int
    _: KW_ONLY
    seed: int = 0
    drop_last: bool = False

    def __len__(self) -> int:
        """Global batches in an epoch."""
        full, rest = divmod(self.size, self.global_batch_size)
        return full + (rest > 0 and not self.drop_last)

    @abstractmethod
    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """The epoch's global batches, from the `start`-th on."""


@dataclass(frozen=True, kw_only=True)
class ShuffledPlan(Plan):
    """For samples that can be read in any order."""

    lengths: np.ndarray | None = None
    pool: int = 0  # global batches sorted by length together
    shuffle: bool = True

    def epoch(self, epoch: int) -> np.ndarray:
        """The epoch's samples in order: global batch b is the b-th run of `global_batch_size`."""
        rng = generator(self.seed, "plan", epoch)
        order = rng.permutation(self.size) if self.shuffle else np.arange(self.size)
        full = order[: self.size - self.size % self.global_batch_size]
        if self.pool and self.lengths is not None and len(full):
            # The short last batch stays out of the sorting: drop_last must not favour a length.
            batches = full.reshape(-1, self.global_batch_size)
            for pool in np.array_split(batches, max(1, round(len(batches) / self.pool))):
                samples = pool.reshape(-1)
                samples[:] = samples[np.argsort(self.lengths[samples], kind="stable")]
            if self.shuffle:
                rng.shuffle(batches)
        return full if self.drop_last else order

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        order, size = self.epoch(epoch), self.global_batch_size
        return (order[first : first + size] for first in range(start * size, len(order), size))


@dataclass(frozen=True, kw_only=True)
class StreamPlan(Plan):
    """For samples in shards. It is independent of the layout, yet each node reads only its own shards.

    An epoch lays the shuffled shards end to end, and cuts that line into a fixed number of streams. Each stream is
    shuffled within windows of a few shards, and fills a fixed slice of every global batch. The cut keeps slices
    together, so a rank stays with the same streams. Nothing here grows with the number of samples.
    """

    shards: ShardLayout

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        counts, streams = self.shards.counts, self.shards.streams
        order = generator(self.seed, "shards", epoch).permutation(len(counts))
        firsts = (np.cumsum(counts) - counts)[order]  # of each shard on the line, as an index into the data
        edges = np.concatenate([[0], np.cumsum(counts[order])])  # the same, as a position on the line
        full, rest = divmod(self.size, self.global_batch_size)
        slices, last = (np.diff(np.arange(streams + 1) * size // streams) for size in (self.global_batch_size, rest))
        bounds = np.concatenate([[0], np.cumsum(full * slices + last)])

        def windows(stream: int) -> Iterator[np.ndarray]:
            """The stream's samples from batch `start` on, a shuffled window at a time."""
            low, high = bounds[stream : stream + 2]
            position = low + min(start, full) * slices[stream]
            cuts = np.unique(
                [low, *edges[(edges > low) & (edges < high)][self.shards.window - 1 :: self.shards.window], high]
            )
            for number in range(np.searchsorted(cuts, position, "right") - 1, len(cuts) - 1):
                positions = generator(self.seed, "window", epoch, stream, number).permutation(
                    cuts[number + 1] - cuts[number]
                )
                positions = positions[max(position - cuts[number], 0) :] + cuts[number]
                shards = np.searchsorted(edges, positions, "right") - 1
                yield firsts[shards] + positions - edges[shards]

        sources, held = [windows(stream) for stream in range(streams)], [np.zeros(0, np.int64)] * streams
        for batch in range(start, len(self)):
            taken = []
            for stream, count in enumerate((slices if batch < full else last).tolist()):
                while len(held[stream]) < count:
                    held[stream] = np.concatenate([held[stream], next(sources[stream])])
                taken.append(held[stream][:count])
                held[stream] = held[stream][count:]
            yield np.concatenate(taken)
