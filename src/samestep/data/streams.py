"""The plan for samples in shards: independent of the layout, yet each node reads only its own shards.

An epoch lays the shuffled shards end to end, and cuts that line into a fixed number of streams. Each stream is
shuffled within windows of a few shards, and fills a fixed slice of every global batch. The cut keeps slices
together, so a rank stays with the same streams. Nothing here grows with the number of samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samestep.data.plan import Plan
from samestep.data.seeds import generator


class Shelf(NamedTuple):
    """How a data set is stored, and how it is best walked."""

    counts: np.ndarray  # samples in each shard, in index order
    streams: int
    window: int  # shards


def arrange(counts: np.ndarray, mixed: bool, streams: int | str, window: int | str) -> Shelf:
    """By default about an eighth of the shards are in use at once, and at most 64."""
    in_use = max(len(counts) // 8, 2)
    count = streams if isinstance(streams, int) else min(2 ** int(np.log2(in_use)), 16) if mixed else 1
    return Shelf(
        counts, count, window if isinstance(window, int) else min(max(in_use // count, 1), 4) if mixed else 256
    )


@dataclass(frozen=True, kw_only=True)
class StreamPlan(Plan):
    shelf: Shelf

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        counts, streams = self.shelf.counts, self.shelf.streams
        order = generator(self.seed, "shards", epoch).permutation(len(counts))
        firsts = (np.cumsum(counts) - counts)[order]  # of each shard on the line, as an index into the data
        edges = np.concatenate([[0], np.cumsum(counts[order])])  # the same, as a position on the line
        full, rest = divmod(self.size, self.global_batch_size)
        slices, last = (np.diff(np.arange(streams + 1) * size // streams) for size in (self.global_batch_size, rest))
        bounds = np.concatenate([[0], np.cumsum(full * slices + last)])

        def windows(stream: int) -> Iterator[np.ndarray]:
            low, high = bounds[stream : stream + 2]
            position = low + min(start, full) * slices[stream]
            cuts = np.unique(
                [low, *edges[(edges > low) & (edges < high)][self.shelf.window - 1 :: self.shelf.window], high]
            )
            for number in range(np.searchsorted(cuts, position, "right") - 1, len(cuts) - 1):
                places = generator(self.seed, "window", epoch, stream, number).permutation(
                    cuts[number + 1] - cuts[number]
                )
                places = places[max(position - cuts[number], 0) :] + cuts[number]
                shards = np.searchsorted(edges, places, "right") - 1
                yield firsts[shards] + places - edges[shards]

        sources, held = [windows(stream) for stream in range(streams)], [np.zeros(0, np.int64)] * streams
        for batch in range(start, len(self)):
            taken = []
            for stream, count in enumerate((slices if batch < full else last).tolist()):
                while len(held[stream]) < count:
                    held[stream] = np.concatenate([held[stream], next(sources[stream])])
                taken.append(held[stream][:count])
                held[stream] = held[stream][count:]
            yield np.concatenate(taken)
