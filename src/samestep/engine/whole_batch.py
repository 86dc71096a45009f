"""A task's loss over the whole global batch, in the memory of one micro-batch.

Each micro-batch is encoded, the ranks exchange the rows, and every rank takes the loss and its gradient by those rows.
Each micro-batch is then encoded again, and its rows' gradient is sent back through the model. A rank's first one is
encoded only once, because it keeps its graph.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection

from samestep.batching.loader import Chunks, MicroBatch, Step
from samestep.collectives import Sum, gather, rank, ranks
from samestep.engine.step import Outcome, Pass, Stepper, at_least_float32, checked_outcome, loss_scale
from samestep.errors import UserError
from samestep.seeds import reseed


class Encoded(NamedTuple):
    """Of one micro-batch."""

    rows: torch.Tensor | None  # their places in the whole batch. None for a filler
    tensors: list[torch.Tensor]


class WholeBatchLoss:
    joins_micro_batches = True

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.task = stepper.task
        self.early: list[Encoded] = []  # this rank's micro-batches after its first
        self.gradients: list[torch.Tensor | None] = []  # of the summed loss, by each tensor of the whole batch

    def prepare(self, step: Step) -> None:
        self.early = []
        for micro in step.micro_batches[1:]:
            with self.stepper.rehearsal(micro) as trial, self._logging(trial, step), without_saved_tensors():
                tensors = self._tensors_in(self.task.encode(trial.batch), micro)
            self.early.append(Encoded(micro.rows if micro.real else None, [each.detach() for each in tensors]))

    def forward(self, step: Step, position: int, micro: MicroBatch) -> Pass:
        with self._logging(micro, step):
            encoded = self.task.encode(micro.batch)
            if micro.real:
                self.task.logged_values.weigh(len(micro.samples))
        tensors = self._tensors_in(encoded, micro)
        outcome = Outcome(tensors[0].new_zeros((), dtype=torch.float32), 0)
        if position == 0:
            own = Encoded(micro.rows if micro.real else None, tensors)
            outcome = self._take_loss(step, micro, encoded, [own, *self.early]) or outcome
        target = outcome.loss
        for tensor, gradient in zip(tensors, self.gradients, strict=True):
            if gradient is not None and micro.real:
                target = target + (at_least_float32(tensor) * gradient[micro.rows]).sum()
        if not target.requires_grad:  # The other ranks wait for this one's backward pass.
            target = target + 0 * sum(tensor.sum() for tensor in tensors)
        return Pass(outcome, target)

    def measure(self, batch: Any) -> Outcome:
        if not isinstance(batch, Chunks):
            return self._loss_of(self.task.encode(batch))
        if self.task.config.strategy.name == "fsdp":
            self._keep_pace(batch)
        parts = []
        for micro in batch.micro_batches:
            encoded = self.task.encode(micro.batch)
            parts.append(Encoded(micro.rows, self._tensors_in(encoded, micro)))
        if parts[0].rows is None:  # No sample could be read.
            return self._loss_of(encoded)
        order = torch.cat([part.rows for part in parts if part.rows is not None]).argsort()
        columns = zip(*(part.tensors for part in parts), strict=True)
        return self._loss_of(
            with_tensors(encoded, [torch.cat(self._of_one_shape(column))[order] for column in columns])
        )

    def _keep_pace(self, batch: Chunks) -> None:
        """Sharded ranks must make equally many forward passes. What the spare ones log is dropped."""
        logs, count = self.task.logged_values, len(batch.micro_batches)
        for _ in range(max(gather(count)) - count):
            with logs.held.untouched():
                self.task.encode(copy.deepcopy(batch.micro_batches[-1].batch))
            logs.entries = []

    def _take_loss(self, step: Step, micro: MicroBatch, like: Any, parts: list[Encoded]) -> Outcome | None:
        """On every rank at once, and all compute the same. Sets `gradients`.

        Only one rank gets the outcome, so that the loss and the gradient of its own parameters count once.
        """
        task = self.task
        tables, marks = self._exchange(step, parts)
        is_present, is_real = marks.split([step.rows, ranks()])
        for table, tensor in zip(tables, parts[0].tensors, strict=True):
            table.requires_grad_(tensor.requires_grad)
        self.gradients = [None] * len(tables)
        if not is_real.any():
            return None
        rows = tables if is_present.all() else [table[is_present] for table in tables]
        reseed(task.config.seed, "loss", task.global_step, cuda=task.device.type != "cpu")
        is_counted = is_real.tolist().index(True) == rank()
        with task.logged_values.micro_batch(is_counted, 1.0, self.stepper.position_of(micro, step.size)):
            outcome = self._loss_of(with_tensors(like, rows))
            if is_counted:
                task.logged_values.weigh(outcome.weight)
        self.gradients = gradients_by(tables, outcome.loss, loss_scale(task) / step.divisor)
        return outcome if is_counted else None

    def _exchange(self, step: Step, parts: list[Encoded]) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The rows of all ranks. Then marks for the rows that could be read, and for the ranks whose first ones could.

        A row is added only to zeros, which no order changes.
        """
        real = [(part.rows, part.tensors) for part in parts if part.rows is not None]
        marks = parts[0].tensors[0].new_zeros(step.rows + ranks(), dtype=torch.int32)
        marks[step.rows + rank()].fill_(parts[0].rows is not None)
        for rows, _ in real:
            marks.index_fill_(0, rows, 1)
        marked = Sum(marks)
        sums = []
        for number, column in enumerate(zip(*(part.tensors for part in parts), strict=True)):
            first = self._of_one_shape(column)[0]
            table = first.new_zeros(step.rows, *first.shape[1:], dtype=summable(first.dtype))
            for rows, tensors in real:
                table.index_copy_(0, rows, tensors[number].detach().to(table.dtype) + 0)  # It turns -0.0 into 0.0.
            sums.append(Sum(table))
        tables = [each.tensor().to(tensor.dtype) for each, tensor in zip(sums, parts[0].tensors, strict=True)]
        return tables, marked.on_host().bool()

    def _loss_of(self, encoded: Any) -> Outcome:
        try:
            return checked_outcome(self.task.batch_loss(encoded), self.task, "batch_loss")
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise UserError(
                f"{type(self.task).__name__}.batch_loss uses a parameter, of which strategy=fsdp leaves a rank only a "
                "slice there. Have the model return it with each row, and take it from the first."
            ) from error

    def _logging(self, micro: MicroBatch, step: Step) -> contextlib.AbstractContextManager[None]:
        share = len(micro.samples) / step.rows
        return self.task.logged_values.micro_batch(micro.real, share, self.stepper.position_of(micro, step.size))

    def _tensors_in(self, encoded: Any, micro: MicroBatch) -> list[torch.Tensor]:
        tensors = tensors_in(encoded)
        if not tensors or any(each.shape[:1] != micro.samples.shape for each in tensors):
            found = ", ".join(str(list(each.shape)) for each in tensors) or f"a {type(encoded).__name__}"
            raise UserError(
                f"{type(self.task).__name__}.encode returned {found} for {len(micro.samples)} samples. "
                "Return tensors that have a row for each."
            )
        return tensors

    def _of_one_shape(self, column: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        shapes = sorted({tuple(each.shape[1:]) for each in column})
        if len(shapes) > 1:
            raise UserError(
                f"{type(self.task).__name__}.encode returned rows of shape {list(shapes[0])} and of shape "
                f"{list(shapes[1])}. Pool them, or pad them to one length."
            )
        return list(column)


@contextlib.contextmanager
def without_saved_tensors() -> Iterator[None]:
    """It takes the memory of `no_grad`, under which torch could choose other kernels than in the real pass."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
        yield


def gradients_by(
    tensors: Sequence[torch.Tensor], loss: torch.Tensor, factor: torch.Tensor | float
) -> list[torch.Tensor | None]:
    """In at least float32, and the graph stays. It is computed times `factor`, which keeps it in float16's range."""
    wanted = [each for each in tensors if each.requires_grad]
    if not (wanted and loss.requires_grad):
        return [None] * len(tensors)
    with torch.autocast(loss.device.type, enabled=False):
        found = iter(torch.autograd.grad(loss * factor, wanted, retain_graph=True, allow_unused=True))
    gradients = [next(found) if each.requires_grad else None for each in tensors]
    return [None if each is None else at_least_float32(each) / factor for each in gradients]


def tensors_in(values: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    apply_to_collection(values, torch.Tensor, tensors.append, allow_frozen=True)
    return tensors


def with_tensors(values: Any, tensors: list[torch.Tensor]) -> Any:
    others = iter(tensors)
    return apply_to_collection(values, torch.Tensor, lambda _: next(others), allow_frozen=True)


def summable(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64
