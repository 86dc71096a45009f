"""From the plan to loaded steps. One Lightning batch is this rank's share of one step."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from samestep.batching.cut import FILLER, Layout, Part, cost, fill
from samestep.batching.plan import Plan, ShuffledPlan, StreamPlan
from samestep.batching.rows import Rows
from samestep.batching.seeding import SeededLoading
from samestep.batching.settings import BatchSettings, SamplerSettings
from samestep.batching.timeline import Timeline
from samestep.data.extras import (
    loader_settings_of,
    lookahead_of,
    pieces_of,
    prefetch,
    shard_layout_of,
    stand_in_of,
)
from samestep.data.samples import Samples
from samestep.data.splits.sets import sets_of
from samestep.errors import UserError
from samestep.processes import follow_parent

NUMBERS_PER_SET = 2**32  # The micro-batches of several sets sort by their numbers as one rank would meet them.


class MicroBatch(NamedTuple):
    number: int  # its place in the cut, or FILLER
    samples: torch.Tensor  # indices in the split
    batch: Any
    rows: torch.Tensor | None = None  # for a loss over the whole batch, their places in it

    @property
    def real(self) -> bool:
        return self.number != FILLER


class Chunks(NamedTuple):
    """What an evaluation's micro-batch holds for a loss over the whole batch: that batch, cut to be encoded."""

    micro_batches: list[MicroBatch]
    rows: int


class Step(NamedTuple):
    """This rank's share of one global batch, or one micro-batch of an evaluation."""

    micro_batches: list[MicroBatch]
    size: int  # the samples of all ranks
    leaves: int = 0  # in training, the micro-batches of all ranks
    all_tokens: int = 0  # in training, the tokens of all ranks
    weight: float | None = None  # what the loss of all ranks will be summed over, if that is known and wanted
    rows: int = 0  # for a loss over the whole batch, those of all ranks
    is_even: bool = True  # whether the micro-batches of all ranks have one size
    split: str = "train"  # or the set that is evaluated
    again: bool = False  # it belongs to an evaluation's second pass
    skipped: int = 0  # this and the next two count this rank's own samples
    tokens: int = 0
    padded: int = 0

    @property
    def divisor(self) -> float:
        """Of each summed loss, before its backward pass."""
        return self.weight or self.size

    @property
    def last_position(self) -> int:
        return len(self.micro_batches) - 1


class Request(NamedTuple):
    """What a loader worker is asked for."""

    step: Step  # what is known of it before it is loaded
    parts: list[Part]
    epoch: int | None = None  # None outside training: no augmentation
    whole: Part | None = None  # in evaluation, the batch whose `Chunks` the parts are


class Steps(Dataset):
    """Loads requests, as a rule in a worker."""

    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples = samples
        self.pieces = pieces_of(samples)
        self.loaded = self.pieces or samples
        self.seeded = SeededLoading(self.loaded, seed)

    def __getitem__(self, request: Request) -> Step:
        micro_batches = [self.micro_batch(part, request.epoch) for part in request.parts]
        real = [part.samples if part.pieces is None else part.pieces for part in request.parts if part.number != FILLER]
        loaded = sum(len(micro.samples) for micro in micro_batches if micro.real)
        if request.whole:
            micro_batches = [_joined(request.whole, micro_batches, request.step.rows)]
        step = request.step._replace(micro_batches=micro_batches, skipped=sum(map(len, real)) - loaded)
        lengths = self.loaded.lengths
        if lengths is None:
            return step
        return step._replace(
            tokens=sum(int(lengths[samples].sum()) for samples in real),
            padded=sum(cost(samples, lengths) for samples in real),
        )

    def micro_batch(self, part: Part, epoch: int | None) -> MicroBatch:
        """Samples that cannot be read are left out. If that leaves none, it is a filler."""
        if self.pieces and part.pieces is None:
            rows = Rows.of(self.samples, self.pieces, part.samples)
            part = rows.part(part.number, rows.places)
        loaded = self._load((part.samples if part.pieces is None else part.pieces).tolist(), epoch)
        kept = [place for place, sample in enumerate(loaded) if sample is not None]
        if not kept:
            return MicroBatch(FILLER, torch.tensor([0]), self.loaded.collate([stand_in_of(self.loaded)]))
        batch = self.loaded.collate([loaded[place] for place in kept])
        chosen: Any = kept if len(kept) < len(loaded) else slice(None)
        places = None if part.rows is None else torch.from_numpy(part.rows[chosen].copy())
        return MicroBatch(part.number, torch.from_numpy(part.samples[chosen].astype(np.int64)), batch, places)

    def _load(self, indices: list[int], epoch: int | None) -> list[Any]:
        if epoch is None:
            return [self.loaded.load(index, augment=False) for index in indices]
        return self.seeded.load(indices, epoch)


def _joined(whole: Part, chunks: list[MicroBatch], rows: int) -> MicroBatch:
    real = [micro for micro in chunks if micro.real]
    if not real:
        return chunks[0]._replace(batch=Chunks(chunks[:1], rows))
    kept = whole.samples[np.isin(whole.samples, torch.cat([micro.samples for micro in real]))]
    return MicroBatch(whole.number, torch.from_numpy(kept), Chunks(real, rows))


class Requests:
    """A sampler that asks `requests` afresh for each pass."""

    def __init__(self, requests: Callable[[], Iterator[Request]], length: int) -> None:
        self.requests = requests
        self.length = length

    def __iter__(self) -> Iterator[Request]:
        return self.requests()

    def __len__(self) -> int:
        return self.length


def plan_for(train: Samples, settings: BatchSettings, sampler: SamplerSettings, seed: int) -> Plan:
    size = settings.global_batch_size
    own = loader_settings_of(train)
    drop_last = settings.drop_last or bool(own and own.drop_last)
    plan: Plan
    if shards := shard_layout_of(train):
        plan = StreamPlan(len(train), size, seed=seed, drop_last=drop_last, shards=shards)
    else:
        shuffle = not own or own.shuffle
        plan = ShuffledPlan(
            len(train), size, seed=seed, drop_last=drop_last, lengths=train.lengths, pool=sampler.pool, shuffle=shuffle
        )
    if not len(plan):
        raise UserError(f"data.drop_last leaves nothing of {len(train)} samples in batches of {size}.")
    return plan


def eval_batch_size(samples: Samples, settings: BatchSettings) -> int:
    own = loader_settings_of(samples)
    return settings.eval_batch_size or (own.batch_size if own else 1)


@dataclass(frozen=True)
class Loading:
    """How a job loads any of its splits."""

    settings: BatchSettings
    seed: int
    layout: Layout
    workers: int
    passes: Callable[[int], int]  # how often the metrics must see a split of a given size
    whole_batches: bool = False  # whether the task's loss is one over the whole batch


class DataModule(LightningDataModule):
    """For evaluation and prediction."""

    trainer: Trainer

    def __init__(self, splits: dict[str, Samples], loading: Loading, *, predicts_as_scored: bool = False) -> None:
        super().__init__()
        self.splits = splits
        self.loading = loading
        self.settings = loading.settings
        self.layout = loading.layout
        self.predicts_as_scored = predicts_as_scored  # in the micro-batches of a validation, so that both round alike

    def val_dataloader(self) -> list[DataLoader]:
        return self._loaders_of("val")

    def test_dataloader(self) -> list[DataLoader]:
        return self._loaders_of("test")

    def predict_dataloader(self) -> DataLoader:
        return self._evaluation_loader("predict")

    def _loaders_of(self, stage: str) -> list[DataLoader]:
        sets = sets_of(self.splits, stage)
        return [self._evaluation_loader(split, place * NUMBERS_PER_SET) for place, split in enumerate(sets)]

    def _evaluation_loader(self, split: str, first: int = 0) -> DataLoader:
        """Micro-batches that do not depend on the rank count, with fillers so that all ranks run as many.

        Their numbers begin at `first`.
        """
        samples, ranks = self.splits[split], self.layout.ranks
        size = eval_batch_size(samples, self.settings)
        # Predictions have no token budget, because generating a token at a time is slow for few prompts.
        tokens = self.layout.tokens if split != "predict" or self.predicts_as_scored else None
        order, edges = _evaluation_cut(len(samples), samples.lengths, size, tokens)
        is_whole = self.loading.whole_batches and split != "predict"
        if is_whole:  # Which samples meet decides the loss, so no key for memory may change that.
            order, edges = _evaluation_cut(len(samples), None, self.settings.global_batch_size, None)
        pieces = pieces_of(samples)
        count = len(edges) - 1
        rounds = math.ceil(count / ranks)
        passes = 1 if split == "predict" else self.loading.passes(len(samples))
        rank = self.trainer.global_rank
        is_sharded = shard_layout_of(samples) is not None

        def request(part: Part, step: Step) -> Request:
            if not is_whole:
                return Request(step, parts=[part])
            rows = Rows.of(samples, pieces, part.samples)
            places, ends = _evaluation_cut(len(rows.samples), rows.lengths, size, tokens)
            chunks = [rows.part(number, places[start:end]) for number, (start, end) in enumerate(pairwise(ends))]
            return Request(step._replace(rows=len(places)), parts=chunks, whole=part)

        def requests() -> Iterator[Request]:
            for done, turn in product(range(passes), range(rounds)):
                # Ranks take turns, unless each should keep to its own shards.
                number = rank * rounds + turn if is_sharded else turn * ranks + rank
                # Lightning counts these batches on each rank, and here they count over all.
                is_spare = self.trainer.sanity_checking and turn * ranks + rank >= self.trainer.num_sanity_val_steps
                if number < count and not is_spare:
                    part = Part(first + number, order[edges[number] : edges[number + 1]])
                    yield request(part, Step([], size=len(part.samples), split=split, again=done > 0))
                else:
                    yield request(Part(FILLER, order[-1:]), Step([], size=0, split=split, again=done > 0))

        return self._loader(split, requests, passes * rounds, size * ranks)

    def _loader(self, split: str, requests: Callable[[], Iterator[Request]], length: int, step_size: int) -> DataLoader:
        samples, own = self.splits[split], loader_settings_of(self.splits[split])
        workers = own.workers if own and self.settings.num_workers == "auto" else self.loading.workers
        return DataLoader(
            Steps(samples, self.loading.seed),
            sampler=Requests(lambda: with_prefetch(requests(), samples, step_size), length),
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0 and self.settings.persistent_workers and (not own or own.persistent),
            multiprocessing_context=("fork" if sys.platform == "linux" else "spawn") if workers else None,
            worker_init_fn=partial(_start_worker, os.getpid(), own and own.start_worker),
            pin_memory=self.trainer.strategy.root_device.type != "cpu",
            generator=torch.Generator(),  # or starting a pass would draw from the global one
        )


class TrainingData(DataModule):
    """A run's plan and timeline, from the step at which this process starts."""

    def __init__(
        self,
        splits: dict[str, Samples],
        loading: Loading,
        *,
        plan: Plan,
        timeline: Timeline,
        validates: bool = True,
        validation_owed: bool = False,
        step_weight: Callable[[Samples, np.ndarray], float | None] | None = None,
    ) -> None:
        super().__init__(splits, loading)
        self.plan = plan
        self.timeline = timeline
        self.validates = validates
        self.validation_owed = validation_owed  # The latest step is yet to be validated.
        self.step_weight = step_weight  # Losses are divided by what it gives, and else by the number of samples.
        self.pieces = pieces_of(splits["train"])

    @property
    def total_steps(self) -> int:
        return self.timeline.planned

    def first_epoch(self, done: int) -> int:
        """The epoch in which a process starts after `done` steps."""
        if self.validation_owed:
            return self.timeline.epoch_of(done)
        return self.timeline.epoch_of(done + 1)

    def end_early(self, step: int) -> None:
        """A callback has asked by `step` to end the run."""
        self.timeline = self.timeline.ended_early(step)

    def owe_validation(self) -> None:
        """The next pass then begins with an empty batch, which leads to the validation."""
        self.validation_owed = True

    def end_batch(self) -> None:
        """Any validation that was owed comes next."""
        self.validation_owed = False

    def train_dataloader(self) -> DataLoader:
        length = self.timeline.steps_per_epoch
        return self._loader("train", self._training_requests, length, self.settings.global_batch_size)

    def _training_requests(self) -> Iterator[Request]:
        """What is left of the current epoch. A resume thus loads nothing that it skips."""
        epoch, done = self.trainer.current_epoch, self.trainer.global_step
        if self.validation_owed:  # Lightning validates only after a batch, so give it one without work.
            yield Request(Step([], size=0), parts=[])
        first = epoch * self.timeline.steps_per_epoch
        end = min(first + self.timeline.steps_per_epoch, self.timeline.total)
        for batch in islice(self.plan.batches(epoch, done - first), max(end - done, 0)):
            yield self._request(batch, epoch)

    def _request(self, batch: np.ndarray, epoch: int) -> Request:
        train, rank = self.splits["train"], self.trainer.global_rank
        rows = Rows.of(train, self.pieces, batch)
        if self.loading.whole_batches:
            hands = self.layout.share(rows.places, rows.lengths)
            parts = [rows.part(part.number, part.samples) for part in hands[rank]]
        else:
            hands = self.layout.share(batch, train.lengths)
            parts = hands[rank]
        sizes = [len(part.samples) for hand in hands for part in hand if part.number != FILLER]
        step = Step(
            micro_batches=[],
            size=len(batch),
            leaves=len(sizes),
            all_tokens=0 if rows.lengths is None else int(rows.lengths.sum()),
            weight=self.step_weight(train, batch) if self.step_weight else None,
            rows=len(rows.samples),
            is_even=len(set(sizes)) == 1,
        )
        return Request(step, parts=parts, epoch=epoch)

    def load_again(self) -> Step:
        """The step under way, by the layout of now, and still on the host."""
        epoch = self.trainer.current_epoch
        batch = next(self.plan.batches(epoch, self.trainer.global_step - epoch * self.timeline.steps_per_epoch))
        return Steps(self.splits["train"], self.loading.seed)[self._request(batch, epoch)]

    def cut_evenly(self) -> None:
        """From now on, the micro-batches of a step have one size. Steps that are loaded already do not."""
        most = math.ceil(self.settings.global_batch_size / self.layout.micro_batches)
        self.layout = self.layout._replace(even=max(most, self.layout.smallest))


def _evaluation_cut(
    count: int, lengths: np.ndarray | None, size: int, tokens: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The samples in order, longest first if they have lengths, and where each micro-batch starts and ends."""
    if lengths is None:
        order = np.arange(count)
    else:
        order = np.argsort(lengths, kind="stable")[::-1].copy()
        if tokens:
            return order, np.array(fill(lengths[order], tokens, size))
    return order, np.append(np.arange(0, len(order), size), len(order))


def training_data(trainer: Trainer) -> TrainingData:
    """During `fit`."""
    return trainer.datamodule  # type: ignore[attr-defined]


def with_prefetch(requests: Iterator[Request], samples: Samples, step_size: int) -> Iterator[Request]:
    """The same requests, each of which the data set has been told of some steps before, if it prefetches."""
    waiting = deque[Request]()
    steps = lookahead_of(samples, step_size)
    for request in requests:
        if steps and request.parts:
            prefetch(samples, np.concatenate([part.samples for part in request.parts]))
        waiting.append(request)
        if len(waiting) > steps:
            yield waiting.popleft()
    yield from waiting


def _unchanged(step: Any) -> Any:
    return step


def _start_worker(rank_pid: int, own: Callable[[int], None] | None, worker: int) -> None:
    follow_parent(rank_pid, ignore_stop_signals=True)
    if own:
        own(worker)
