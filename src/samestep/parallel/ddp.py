"""The gradient by torch's DistributedDataParallel: each rank adds up its own, and an all-reduce takes the mean."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from samestep.batching.cut import Layout
from samestep.batching.loader import Step
from samestep.collectives import ranks
from samestep.parallel.clock import Clock
from samestep.parallel.gradients import AutogradGradients, add_over_ranks
from samestep.parallel.rows import large_tables, mark_used, marked_anywhere


class DDPGradients(AutogradGradients):
    """Only a step's last backward pass all-reduces."""

    def __init__(self, clock: Clock, layout: Layout, compression: str | None) -> None:
        super().__init__(clock)
        self.compression = compression
        self.accumulates = layout.accumulation > 1 or layout.tokens
        self.bucket_views: dict[torch.Tensor, torch.Tensor | None] = {}  # by weight. None: not known yet

    def attach(self, ddp: DistributedDataParallel) -> None:
        """To a wrapper that has just been made."""
        self.ddp = ddp
        self.weights = list(ddp.module.parameters())
        self.trained = [weight.requires_grad for weight in self.weights]
        self.bucket_views = dict.fromkeys(self.bucket_views)
        tables = large_tables(ddp)
        if self.compression:  # Lightning's own argument for this is ignored on a CPU.
            ddp.register_comm_hook(None, getattr(default_hooks, f"{self.compression}_compress_hook"))
        elif tables or (self.accumulates and ranks().bit_count() > 1):
            # Without a hook, DDP divides a gradient that is in its bucket already, and multiplies any other by
            # 1 / ranks. Unless the ranks are a power of two, these round differently, and the first step after a
            # resume, which does not know the buckets yet, would differ from that of an unbroken run.
            ddp.register_comm_hook(tables, average_used_rows)

    def needs_new_wrapper(self) -> bool:
        """DDP averages only the gradients of what was trained when it was made."""
        return [weight.requires_grad for weight in self.weights] != self.trained

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        with contextlib.ExitStack() as stack:
            if position != step.last_position:
                stack.enter_context(self.ddp.no_sync())
            yield stack.enter_context(super().backward_pass(step, position, loss))

    def finish(self) -> None:
        if self.accumulates:
            self._note_buckets()
        pairs = zip(self.weights, self.trained, strict=True)  # DDP does not know yet of what this step has unfrozen.
        add_over_ranks([weight for weight, known in pairs if weight.requires_grad and not known], divisor=ranks())

    def _note_buckets(self) -> None:
        """The last backward pass has made each gradient a view of its bucket.

        In later steps, each goes there at once. Until the last pass, the sum would be a second gradient beside DDP's.
        """
        for weight in self.weights:
            if weight.requires_grad and weight.grad is not None and not weight.grad.is_sparse:
                if weight not in self.bucket_views:
                    weight.register_post_accumulate_grad_hook(self._move_to_bucket)
                self.bucket_views[weight] = weight.grad

    def _move_to_bucket(self, weight: torch.Tensor) -> None:
        view = self.bucket_views[weight]
        if view is not None and weight.grad is not None and weight.grad is not view and not weight.grad.is_sparse:
            weight.grad = view.copy_(weight.grad)


def average_used_rows(tables: set[torch.Tensor], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that takes the ranks' mean, and leaves out the rows of `tables` that no rank has used."""
    whole, share = bucket.buffer(), 1 / dist.get_world_size()
    if not tables or whole.is_sparse or tables.isdisjoint(bucket.parameters()):
        return dist.all_reduce(whole.mul_(share), async_op=True).get_future().then(lambda done: done.value()[0])
    sizes = [weight.numel() for weight in bucket.parameters()]
    places: list[tuple[torch.Tensor, torch.Tensor | slice]] = []
    for weight, gradient in zip(bucket.parameters(), whole.split(sizes), strict=True):
        if weight in tables:
            rows = gradient.view(weight.shape)
            places.append((rows, marked_anywhere(mark_used(rows))))
        else:
            places.append((gradient, slice(None)))
    parts = [gradient[chosen] for gradient, chosen in places]
    packed = torch.cat([part.flatten() for part in parts]).mul_(share)

    def unpack(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        sums = done.value()[0].split([part.numel() for part in parts])
        for (gradient, chosen), part, total in zip(places, parts, sums, strict=True):
            gradient[chosen] = total.view(part.shape)
        return whole

    return dist.all_reduce(packed, async_op=True).get_future().then(unpack)
