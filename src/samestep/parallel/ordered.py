"""The gradient of a step in the fixed order. This takes the place of DDP, and of autograd's own accumulation."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from samestep.batching.loader import Step
from samestep.batching.tree import tree_of
from samestep.collectives import rank, ranks
from samestep.errors import UserError
from samestep.parallel.buckets import Bucket, FlatBucket, TableBucket
from samestep.parallel.clock import Clock
from samestep.parallel.exchange import Exchange
from samestep.parallel.gradients import add_over_ranks, scaled_loss
from samestep.parallel.rows import large_tables, sparse_tables
from samestep.torch_private import parameters_of


class OrderedGradients:
    """Each micro-batch is a leaf of the tree in `batching/tree.py`. No sum depends on the rank count."""

    def __init__(self, task: Any, clock: Clock) -> None:
        self.task = task
        self.clock = clock
        self.bucket_bytes = task.config.strategy.bucket_cap_mb * 2**20
        self.exchange = Exchange(clock.waiting)
        self.sums = ParameterSums(task, [], self.bucket_bytes, self.exchange)

    def begin(self, step: Step) -> None:
        self.weights = parameters_of(self.task)
        self._follow_freezing()
        self.sums.begin(step.leaves)  # Buffers that are made among a forward pass's activations raise the peak memory.
        self.left_over = [(weight, weight.grad) for weight in self.weights if weight.grad is not None]
        for weight, _ in self.left_over:
            weight.grad = None

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor | None]:
        if position == 0 and self._follow_freezing():  # The forward pass has frozen or unfrozen some.
            self.sums.begin(step.leaves)
        if self.sums.merges:
            with self.sums.leaf(position):
                yield scaled_loss(step, position, loss)
        else:  # A rank without a leaf has run a filler, and only joins the exchange.
            yield None
        torch.clear_autocast_cache()  # A cast that the next micro-batch reused would come later in its backward pass.

    def finish(self) -> None:
        self.clock.mark("compute")
        self.sums.finish()
        if ranks() > 1:  # A later micro-batch than the first may have unfrozen some.
            add_over_ranks([weight for weight in self._trained() if id(weight) not in self.sums.ids])
        self._add_left_over()

    def _add_left_over(self) -> None:
        """A gradient that the user's code has not cleared stays in its place and grows, as under autograd."""
        for weight, earlier in self.left_over:
            if weight.grad is None:
                weight.grad = earlier
            elif earlier.is_sparse:
                weight.grad.add_(earlier)
            else:
                weight.grad = earlier.add_(weight.grad)
        self.left_over = []

    def _trained(self) -> list[torch.Tensor]:
        return [weight for weight in self.weights if weight.requires_grad]

    def _follow_freezing(self) -> bool:
        """Whether other parameters are trained by now, which takes new sums."""
        trained = self._trained()
        if set(map(id, trained)) == self.sums.ids:
            return False
        self.sums.remove_hooks()
        self.sums = ParameterSums(self.task, trained, self.bucket_bytes, self.exchange)
        return True


class ParameterSums:
    """Each backward pass starts without gradients, and what it leaves in `grad` is taken away as one leaf.

    The buckets decide when something is added and sent, and never in which order.
    """

    def __init__(self, model: nn.Module, trained: list[torch.Tensor], bucket_bytes: float, exchange: Exchange) -> None:
        self.model = model
        self.bucket_bytes = bucket_bytes
        self.exchange = exchange
        self.ids = set(map(id, trained))
        self.hooks: list[tuple[Any, RemovableHandle]] = []  # A node of autograd's lives only as long as it is held.
        self.position: int | None = None  # of the micro-batch whose backward pass is under way
        self.has_finished_a_step = False
        tables = set()
        if ranks() > 1:
            tables = large_tables(model) | sparse_tables(model)
        self.tables = [TableBucket(weight) for weight in trained if weight in tables]
        # As a rule, the backward pass reaches the parameters in the reverse of their order.
        self.others = [weight for weight in reversed(trained) if weight not in tables]
        self.buckets = self._fill_buckets(self.others)

    def _fill_buckets(self, weights: list[torch.Tensor]) -> list[Bucket]:
        groups: list[list[torch.Tensor]] = []
        filling: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
        sizes: dict[tuple[torch.dtype, torch.device], int] = {}
        for weight in weights:
            kind = weight.dtype, weight.device
            filling.setdefault(kind, []).append(weight)
            sizes[kind] = sizes.get(kind, 0) + weight.nbytes
            if sizes[kind] >= self.bucket_bytes:
                groups.append(filling.pop(kind))
                sizes[kind] = 0
        groups += filling.values()
        if ranks() == 1:
            return [Bucket(group) for group in groups]
        return [FlatBucket(group, self.bucket_bytes) for group in groups]

    def begin(self, leaves: int) -> None:
        share = tree_of(leaves, ranks()).shares[rank()]
        self.leaves = leaves
        self.merges = share.merges  # for each of this rank's leaves
        self.sent = 0  # of the buckets
        self.is_reentrant = False  # whether a backward pass of this step has reached a parameter twice
        for bucket in self.buckets + self.tables:
            bucket.begin(len(share.nodes))
        if not self.hooks and (ranks() > 1 or leaves > 1):
            self._add_hooks()

    def _add_hooks(self) -> None:
        """They are on autograd's nodes, as DDP's are, and so run after any that the user put on a parameter."""
        for bucket in self.buckets + self.tables:
            for weight in bucket.weights:
                node = get_gradient_edge(weight).node
                self.hooks.append((node, node.register_hook(partial(self._arrived, bucket, id(weight)))))

    def remove_hooks(self) -> None:
        for _, hook in self.hooks:
            hook.remove()
        self.hooks = []

    @contextlib.contextmanager
    def leaf(self, position: int) -> Iterator[None]:
        """Around the backward pass of this rank's micro-batch at `position`. The last sends buckets as they fill."""
        self.awaited = {bucket: set(map(id, bucket.weights)) for bucket in self.buckets + self.tables}
        self.taken: set[Bucket] = set()
        self.addresses: set[int] = set()
        self.position = position
        yield
        self.position = None
        for bucket in self.awaited:
            if bucket not in self.taken:
                bucket.take(self.merges[position], self.addresses)
            elif self.is_reentrant:  # It may have been reached again since.
                bucket.take(1, self.addresses)

    def _arrived(self, bucket: Bucket, weight_id: int, *_: Any) -> None:
        if self.position is None:  # This pass is no leaf: the user's own step has called `backward`, for example.
            return
        awaited = self.awaited[bucket]
        if weight_id not in awaited:
            self._note_second_arrival(weight_id)
            return
        awaited.remove(weight_id)
        if awaited:
            return
        merges = self.merges[self.position]
        if ranks() == 1 and (self.is_reentrant or not merges):  # The pass may add more, or no memory would be freed.
            return
        bucket.take(merges, self.addresses)
        self.taken.add(bucket)
        if self.position == len(self.merges) - 1:
            # All ranks must send in one order, so a bucket waits for those before it.
            while self.sent < len(self.buckets) and self.buckets[self.sent] in self.taken:
                self.buckets[self.sent].send(self.exchange, self.leaves)
                self.sent += 1

    def _note_second_arrival(self, weight_id: int) -> None:
        if ranks() > 1:
            name = next(name for name, weight in self.model.named_parameters() if id(weight) == weight_id)
            raise UserError(
                f"one backward pass reached {name} twice, which DDP cannot follow either. "
                "Give torch.utils.checkpoint use_reentrant=False."
            )
        self.is_reentrant = True

    def finish(self) -> None:
        """On every rank at once."""
        for bucket in self.buckets[self.sent :] + self.tables:
            bucket.send(self.exchange, self.leaves)
        self.exchange.wait()
        for bucket in self.buckets + self.tables:
            bucket.finish()
        if not self.has_finished_a_step:
            self._put_unused_last()
        self.has_finished_a_step = True

    def _put_unused_last(self) -> None:
        """A parameter that no rank's backward pass reaches would hold up its own bucket, and all later ones."""
        unused = [weight for weight in self.others if weight.grad is None]
        if unused and len(self.buckets) > 1:
            used = [weight for weight in self.others if weight.grad is not None]
            self.remove_hooks()
            self.buckets = self._fill_buckets(used) + self._fill_buckets(unused)
            self.awaited, self.taken = {}, set()  # They would keep the old buffers.
