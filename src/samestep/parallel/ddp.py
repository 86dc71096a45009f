"""The gradient by torch's DistributedDataParallel: each rank adds up its own, and an all-reduce takes the mean."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from samestep.batching.cut import Layout
from samestep.batching.loader import Step
from samestep.collectives import Sum, gather, ranks
from samestep.parallel.clock import Clock
from samestep.parallel.gradients import scaled_loss

SMALLEST = 2**20  # weights. Below, one more collective costs more than it saves


class DDPGradients:
    """Only a step's last backward pass all-reduces."""

    def __init__(self, clock: Clock, layout: Layout, compression: str | None) -> None:
        self.clock = clock
        self.compression = compression
        self.accumulates = layout.accumulation > 1 or layout.tokens
        self.bucket_views: dict[torch.Tensor, torch.Tensor | None] = {}  # by weight. None: not known yet

    def attach(self, ddp: DistributedDataParallel) -> None:
        """To a wrapper that has just been made."""
        self.ddp = ddp
        self.weights = list(ddp.module.parameters())
        self.trained = [weight.requires_grad for weight in self.weights]
        self.bucket_views = dict.fromkeys(self.bucket_views)
        tables = large_tables(ddp) if ddp.device_type == "cpu" else set()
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

    def begin(self, step: Step) -> None:
        pass

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        scaled = scaled_loss(step, position, loss, factor=ranks())  # DDP divides by the ranks again.
        if position == step.last_position:
            self.clock.mark_backward(scaled, "compute")
            yield scaled
        else:
            with self.ddp.no_sync():
                yield scaled

    def finish(self) -> None:
        if self.accumulates:
            self._note_buckets()
        self._average_unfrozen()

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

    def _average_unfrozen(self) -> None:
        """DDP does not know yet of what this very step has unfrozen."""
        pairs = zip(self.weights, self.trained, strict=True)
        late = [weight for weight, known in pairs if weight.requires_grad and not known]
        if not late:
            return
        everyone = gather({n: weight.grad.is_sparse for n, weight in enumerate(late) if weight.grad is not None})
        for number, weight in enumerate(late):
            are_sparse = [found[number] for found in everyone if number in found]
            if not are_sparse:  # No rank has used it.
                continue
            own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            weight.grad = Sum(own / ranks()).tensor()
            if all(are_sparse):
                weight.grad = weight.grad.to_sparse(1)


def large_tables(model: nn.Module) -> set[torch.Tensor]:
    """Those that are trained and not tied to another layer, which would give every row a gradient."""
    uses = Counter[torch.Tensor](weight for part in model.modules() for weight in part.parameters(recurse=False))
    tables = (part.weight for part in model.modules() if type(part) is nn.Embedding and not part.sparse)
    return {table for table in tables if table.requires_grad and uses[table] == 1 and table.numel() >= SMALLEST}


def average_used_rows(tables: set[torch.Tensor], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that takes the ranks' mean, and leaves out the rows of `tables` that no rank has touched.

    A step reads a few hundred of a vocabulary's rows, and on a CPU sending the others' zeros costs as much as a small
    model's forward pass. Finding the rows makes the host wait, so a GPU is given no tables.
    """
    whole, share = bucket.buffer(), 1 / dist.get_world_size()
    if not tables or whole.is_sparse or tables.isdisjoint(bucket.parameters()):
        return dist.all_reduce(whole.mul_(share), async_op=True).get_future().then(lambda done: done.value()[0])
    sizes = [weight.numel() for weight in bucket.parameters()]
    places: list[tuple[torch.Tensor, torch.Tensor | slice]] = []
    for weight, gradient in zip(bucket.parameters(), whole.split(sizes), strict=True):
        if weight in tables:
            rows = gradient.view(weight.shape)
            used = rows.view(torch.uint8).amax(1)  # any bit, which is several times quicker than `any`
            dist.all_reduce(used, dist.ReduceOp.MAX)
            places.append((rows, used.nonzero()[:, 0]))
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
