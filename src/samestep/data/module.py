"""From the plan to loaded steps. One Lightning batch is this rank's share of one step."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from samestep.data.cut import FILLER, Layout, Part, cost
from samestep.data.plan import Plan
from samestep.data.samples import Samples
from samestep.data.seeds import reseed
from samestep.data.streams import StreamPlan
from samestep.data.timeline import Timeline
from samestep.errors import UserError
from samestep.processes import follow_parent
from samestep.settings import Settings


class Order(NamedTuple):
    """What a loader worker is asked for."""

    parts: list[Part]
    size: int
    epoch: int | None = None  # None outside training: no augmentation
    again: bool = False  # it belongs to an evaluation's second pass


class MicroBatch(NamedTuple):
    number: int  # its place in the cut, or FILLER
    samples: torch.Tensor  # indices in the split
    batch: Any

    @property
    def real(self) -> bool:
        return self.number != FILLER


class Step(NamedTuple):
    micro_batches: list[MicroBatch]
    size: int  # samples over all ranks
    skipped: int = 0  # this and the next two count this rank's own samples
    tokens: int = 0
    padded: int = 0
    again: bool = False


class Steps(Dataset):
    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples, self.seed = samples, seed

    def __getitem__(self, order: Order) -> Step:
        micro_batches, skipped = [], 0
        for part in order.parts:
            loaded = {index: self._load(index, order.epoch) for index in part.samples.tolist()}
            kept = {index: sample for index, sample in loaded.items() if sample is not None}
            skipped += (len(loaded) - len(kept)) * (part.number != FILLER)
            batch = self.samples.collate([*kept.values()] or [self.samples.stand_in()])
            micro_batches.append(MicroBatch(part.number if kept else FILLER, torch.tensor([*kept] or [0]), batch))
        if (lengths := self.samples.lengths) is None:
            return Step(micro_batches, order.size, skipped, again=order.again)
        real = [part.samples for part in order.parts if part.number != FILLER]
        tokens, padded = sum(int(lengths[part].sum()) for part in real), sum(cost(part, lengths) for part in real)
        return Step(micro_batches, order.size, skipped, tokens, padded, order.again)

    def _load(self, index: int, epoch: int | None) -> Any:
        if epoch is not None:
            reseed(self.seed, "sample", epoch, index)
        return self.samples.load(index, augment=epoch is not None)


class Orders:
    """A sampler that asks `orders` afresh for each pass."""

    def __init__(self, orders: Callable[[], Iterator[Order]], length: int) -> None:
        self.orders, self.length = orders, length

    def __iter__(self) -> Iterator[Order]:
        return self.orders()

    def __len__(self) -> int:
        return self.length


class Data(LightningDataModule):
    trainer: Trainer

    def __init__(self, config: Settings, splits: dict[str, Samples], layout: Layout, workers: int) -> None:
        super().__init__()
        self.config, self.splits, self.layout, self.workers = config, splits, layout, workers
        self.validation_owed = False  # the run resumed between a step and its validation
        self.passes: Callable[[int], int] = lambda samples: 1  # how often the metrics must see a split of this size
        if train := splits.get("train"):
            size, pool = config.data.global_batch_size, config.sampler.pool
            kind = partial(StreamPlan, shelf=train.shelf) if train.shelf else Plan
            self.plan = kind(len(train), size, config.seed, train.lengths, pool, config.data.drop_last)
            if not len(self.plan):
                raise UserError(f"data.drop_last leaves nothing of {len(train)} samples in batches of {size}.")
            self.timeline = Timeline.of(config.trainer, len(self.plan))

    def train_dataloader(self) -> DataLoader:
        length = self.timeline.steps_per_epoch
        return self._loader("train", self._training_orders, length, self.config.data.global_batch_size)

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._evaluation_loader("predict")

    def _training_orders(self) -> Iterator[Order]:
        """What is left of the current epoch. A resume thus loads nothing that it skips."""
        epoch, done = self.trainer.current_epoch, self.trainer.global_step
        if self.validation_owed:
            yield Order([], 0)  # Lightning validates only after a batch, so give it one without work.
        first = epoch * self.timeline.steps_per_epoch
        end = min(first + self.timeline.steps_per_epoch, self.timeline.total)
        for batch in islice(self.plan.batches(epoch, done - first), max(end - done, 0)):
            yield Order(self.layout.share(batch, self.plan.lengths)[self.trainer.global_rank], len(batch), epoch)

    def _evaluation_loader(self, split: str) -> DataLoader:
        """Micro-batches that do not depend on the rank count, with fillers so that all ranks run as many."""
        samples, ranks, size = self.splits[split], self.layout.ranks, self.config.data.eval_batch_size
        order = np.arange(len(samples))
        if samples.lengths is not None:
            order = np.argsort(samples.lengths, kind="stable")[::-1].copy()
        rounds, rank = math.ceil(len(order) / (size * ranks)), self.trainer.global_rank
        passes = 1 if split == "predict" else self.passes(len(samples))

        def orders() -> Iterator[Order]:
            for number, turn in product(range(passes), range(rounds)):
                # Ranks take turns, unless each should keep to its own shards.
                mine = order[(rank * rounds + turn if samples.shelf else turn * ranks + rank) * size :][:size]
                yield Order([Part(0, mine) if len(mine) else Part(FILLER, order[-1:])], len(mine), again=number > 0)

        return self._loader(split, orders, passes * rounds, size * ranks)

    def _loader(self, split: str, orders: Callable[[], Iterator[Order]], length: int, step_size: int) -> DataLoader:
        samples = self.splits[split]
        return DataLoader(
            Steps(samples, self.config.seed),
            sampler=Orders(lambda: _announced(orders(), samples, step_size), length),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers,
            persistent_workers=self.workers > 0 and self.config.data.persistent_workers,
            multiprocessing_context=("fork" if sys.platform == "linux" else "spawn") if self.workers else None,
            worker_init_fn=partial(_start_worker, os.getpid()),
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # or starting a pass would draw from the global one
        )


def _announced(orders: Iterator[Order], samples: Samples, step_size: int) -> Iterator[Order]:
    """The same orders, each of which `samples` has been told of some steps before."""
    steps, waiting = samples.lookahead(step_size), deque[Order]()
    for order in orders:
        if steps and order.parts:
            samples.prefetch(np.concatenate([part.samples for part in order.parts]))
        waiting.append(order)
        if len(waiting) > steps:
            yield waiting.popleft()
    yield from waiting


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(rank_pid: int, _worker: int) -> None:
    follow_parent(rank_pid, ignore_stop_signals=True)
