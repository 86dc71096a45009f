"""How the model is spread over the ranks: not at all, as replicas (DDP), or in slices (FSDP2)."""

from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from samestep.engine import checkpoint
from samestep.engine.collectives import Sum, gather
from samestep.engine.internals import copy_first_rank, wrap_again
from samestep.engine.settings import StrategySettings, TaskConfig, has_fixed_order


def build_strategy(config: TaskConfig, device: torch.device) -> Strategy:
    if not torch.distributed.is_initialized():
        return Alone(device)
    if config.strategy.name == "fsdp":
        return Sharded(config.trust_checkpoint)
    return Unwrapped() if has_fixed_order(config) else Replicated(config.strategy)


class StaysOnDevice(Strategy):
    def teardown(self) -> None:
        """Lightning copies each rank's model and optimizer to the host, which may not have room for them all."""
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()


class Alone(SingleDeviceStrategy, StaysOnDevice):
    pass


class Unwrapped(DDPStrategy, StaysOnDevice):
    """Replicas without DistributedDataParallel, for a step that exchanges the gradient itself, in the fixed order."""

    def configure_ddp(self) -> None:
        copy_first_rank(self.model)


class Replicated(DDPStrategy, StaysOnDevice):
    def __init__(self, config: StrategySettings) -> None:
        self.compression = config.compression
        super().__init__(
            broadcast_buffers=False,  # The step averages BatchNorm's statistics instead.
            gradient_as_bucket_view=True,
            bucket_cap_mb=config.bucket_cap_mb,
            # This also stops DDP from regrouping its buckets after a process's first step, which would
            # make a resumed run add its gradients in another order.
            find_unused_parameters=True,
        )

    def determine_ddp_device_ids(self) -> None:
        """Given its device, DDP would move each batch there before a module's own transfer hooks have seen it."""

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self.weights = list(trainer.lightning_module.parameters())
        self.trained = [weight.requires_grad for weight in self.weights]
        self._compress()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP averages only the gradients of what was trained when it was set up, so unfreezing needs a new one."""
        trained = [weight.requires_grad for weight in self.weights]
        if trained != self.trained:
            self.trained = trained
            wrap_again(self)
            self._compress()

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

    def _compress(self) -> None:
        if self.compression and isinstance(self.model, torch.nn.parallel.DistributedDataParallel):
            # Lightning's own argument for this is ignored on a CPU.
            self.model.register_comm_hook(None, getattr(default_hooks, f"{self.compression}_compress_hook"))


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
        checkpoint.save_sharded(state, Path(filepath), self.global_rank)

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
