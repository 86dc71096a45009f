"""How the model is spread over the ranks: not at all, as replicas (DDP), or in slices (FSDP2)."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from samestep.batching.arithmetic import Arithmetic
from samestep.engine import checkpoint
from samestep.engine.base_model import left_out
from samestep.engine.collectives import Sum, gather, ranks
from samestep.engine.digest import checksums
from samestep.engine.embedding_rows import average_used_rows, large_tables
from samestep.engine.internals import copy_first_rank, wrap_again
from samestep.engine.settings import StrategySettings, TaskConfig
from samestep.errors import UserError


def build_strategy(config: TaskConfig, arithmetic: Arithmetic, device: torch.device) -> Strategy:
    if not torch.distributed.is_initialized():
        return Alone(device)
    if config.strategy.name == "fsdp":
        return Sharded(config.trust_checkpoint)
    return Unwrapped() if arithmetic.fixed_order else Replicated(config.strategy)


def start_alike(module: Any, buffers: bool) -> None:
    """Give every rank the weights of rank 0. A frozen one is sent only if some rank holds other values."""
    weights = dict(module.named_parameters())
    frozen = checksums({name: weight for name, weight in weights.items() if not weight.requires_grad})
    shapes, sums = zip(*gather(([weight.shape for weight in weights.values()], frozen)), strict=True)
    for rank, theirs in enumerate(shapes):
        if theirs != shapes[0]:
            raise UserError(f"rank {rank} has built a model with other parameters than rank 0. Build the same on all.")
    copy_first_rank(module, [name for name in frozen if all(each.get(name) == frozen[name] for each in sums)], buffers)


class WholeModel(Strategy):
    """What the strategies share in which a rank holds all weights."""

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """What the checkpoint leaves to its base model is in place already."""
        own = self.lightning_module.state_dict()  # type: ignore[union-attr]
        checkpoint["state_dict"].update({name: own[name] for name in left_out(checkpoint)})
        super().load_model_state_dict(checkpoint, strict)

    def teardown(self) -> None:
        """Lightning copies each rank's model and optimizer to the host, which may not have room for them all."""
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()


class Alone(SingleDeviceStrategy, WholeModel):
    pass


class Unwrapped(DDPStrategy, WholeModel):
    """Replicas without DistributedDataParallel, for a step that exchanges the gradient itself, in the fixed order."""

    def configure_ddp(self) -> None:
        start_alike(self.model, buffers=True)


class Replicated(DDPStrategy, WholeModel):
    def __init__(self, config: StrategySettings) -> None:
        self.compression = config.compression
        self.bucket_views: dict[torch.Tensor, torch.Tensor | None] = {}  # by weight. None: not known yet
        super().__init__(
            broadcast_buffers=False,  # The step averages BatchNorm's statistics instead.
            init_sync=False,  # It would send the frozen weights too.
            gradient_as_bucket_view=True,
            bucket_cap_mb=config.bucket_cap_mb,
            # This also stops DDP from regrouping its buckets after a process's first step, which would
            # make a resumed run add its gradients in another order.
            find_unused_parameters=True,
        )

    def configure_ddp(self) -> None:
        start_alike(self.model, buffers=False)
        super().configure_ddp()

    def determine_ddp_device_ids(self) -> None:
        """Given its device, DDP would move each batch there before a module's own transfer hooks have seen it."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.weights = list(trainer.lightning_module.parameters())
        self.trained = [weight.requires_grad for weight in self.weights]
        self._prepare_buckets()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP averages only the gradients of what was trained when it was set up, so unfreezing needs a new one."""
        trained = [weight.requires_grad for weight in self.weights]
        if trained != self.trained:
            self.trained = trained
            wrap_again(self)
            self._prepare_buckets()

    def note_buckets(self) -> None:
        """After a step's last backward pass, which has made each gradient a view of its bucket.

        In later steps, each goes there at once. Until the last pass, the sum would be a second gradient beside DDP's.
        """
        for weight in self.weights if self.accumulates else ():
            if weight.requires_grad and weight.grad is not None and not weight.grad.is_sparse:
                if weight not in self.bucket_views:
                    weight.register_post_accumulate_grad_hook(self._move_to_bucket)
                self.bucket_views[weight] = weight.grad

    def _move_to_bucket(self, weight: torch.Tensor) -> None:
        view = self.bucket_views[weight]
        if view is not None and weight.grad is not None and weight.grad is not view and not weight.grad.is_sparse:
            weight.grad = view.copy_(weight.grad)

    def average_unfrozen(self) -> None:
        """After the last backward pass. DDP does not know yet of what this very step has unfrozen."""
        late = [
            each for each, known in zip(self.weights, self.trained, strict=True) if each.requires_grad and not known
        ]
        if not late:
            return
        layouts = gather([None if weight.grad is None else str(weight.grad.layout) for weight in late])
        for weight, found in zip(late, zip(*layouts, strict=True), strict=True):
            if any(found):
                own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                mean = Sum(own / self.world_size).tensor()
                weight.grad = mean if str(torch.strided) in found else mean.to_sparse(1)

    def _prepare_buckets(self) -> None:
        layout = self.lightning_module.trainer.datamodule.layout  # type: ignore[union-attr]
        self.accumulates = bool(layout.accumulation > 1 or layout.tokens)
        self.bucket_views = dict.fromkeys(self.bucket_views)
        if isinstance(self.model, torch.nn.parallel.DistributedDataParallel):
            if self.compression:  # Lightning's own argument for this is ignored on a CPU.
                self.model.register_comm_hook(None, getattr(default_hooks, f"{self.compression}_compress_hook"))
            elif self.root_device.type == "cpu" and (tables := large_tables(self.model)):
                self.model.register_comm_hook(tables, average_used_rows)
            elif self.accumulates and ranks().bit_count() > 1:
                self.model.register_comm_hook(None, _mean_of_ranks)


def _mean_of_ranks(_: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP divides a gradient that is in its bucket already, and multiplies any other by 1 / ranks.

    Unless the ranks are a power of two, these round differently. The first step after a resume would then differ from
    that of an unbroken run, because it does not know the buckets yet.
    """
    work = torch.distributed.all_reduce(bucket.buffer().mul_(1 / ranks()), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


class Sharded(ModelParallelStrategy):
    """Its checkpoints number the optimizer's state as DDP's do, so either strategy continues the other's run."""

    def __init__(self, trust: bool) -> None:
        super().__init__(data_parallel_size=torch.distributed.get_world_size(), tensor_parallel_size=1)
        self.trust = trust

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()  # type: ignore[union-attr]

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, state: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        checkpoint.save_sharded(state, Path(filepath), self.global_rank, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        path, task = Path(checkpoint_path), self.lightning_module
        assert task is not None
        saved = checkpoint.load(path, self.trust)
        checkpoint.read_weights(path, task, self.trust)
        for optimizer, state in zip(self.optimizers, saved["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for index, entries in state["state"].items():
                for key, value in entries.items():
                    if not torch.is_tensor(value):
                        continue
                    sliced = value.shape == weights[index].shape
                    entries[key] = torch.empty_like(weights[index]) if sliced else torch.empty_like(value, device="cpu")
        checkpoint.read_into(path, {"optimizer_states": saved["optimizer_states"]}, self.trust)
        for optimizer, state in zip(self.optimizers, saved["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)
        return saved
