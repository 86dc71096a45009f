"""How the model is spread over the ranks: not at all, as replicas, or in slices (FSDP2).

Each strategy's `exchange` gives the step its way of adding up the micro-batches.
"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy

from samestep.batching.arithmetic import Arithmetic
from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.base_model import left_out
from samestep.checkpoint.saving import save_sharded
from samestep.collectives import gather
from samestep.engine.internals import wrap_again
from samestep.engine.settings import TaskConfig
from samestep.errors import UserError
from samestep.parallel.ddp import DDPGradients
from samestep.parallel.digest import checksums
from samestep.parallel.gradients import AutogradGradients, Gradients
from samestep.parallel.ordered import OrderedGradients
from samestep.parallel.tally import OrderedTally, Tally
from samestep.torch_private import copy_first_rank


def build_strategy(config: TaskConfig, arithmetic: Arithmetic, device: torch.device) -> Strategy:
    if not torch.distributed.is_initialized():
        return AloneInOrder(device) if arithmetic.fixed_order else Alone(device)
    if config.strategy.name == "fsdp":
        return Sharded(config.trust_checkpoint)
    return Unwrapped() if arithmetic.fixed_order else Replicated(config.strategy.bucket_cap_mb)


def start_alike(module: Any, buffers: bool) -> None:
    """Give every rank the weights of rank 0. A frozen one is sent only if some rank holds other values."""
    weights = dict(module.named_parameters())
    frozen = checksums({name: weight for name, weight in weights.items() if not weight.requires_grad})
    shapes, sums = zip(*gather(([weight.shape for weight in weights.values()], frozen)), strict=True)
    for rank, theirs in enumerate(shapes):
        if theirs != shapes[0]:
            raise UserError(f"rank {rank} has built a model with other parameters than rank 0. Build the same on all.")
    copy_first_rank(module, [name for name in frozen if all(each.get(name) == frozen[name] for each in sums)], buffers)


def by_autograd(task: Any) -> tuple[Gradients, Tally]:
    return AutogradGradients(task.stepper.clock), Tally()


def in_order(task: Any) -> tuple[Gradients, Tally]:
    return OrderedGradients(task, task.stepper.clock), OrderedTally()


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
    exchange = staticmethod(by_autograd)


class AloneInOrder(Alone):
    exchange = staticmethod(in_order)


class Replicas(DDPStrategy, WholeModel):
    @property
    def launcher(self) -> None:
        """The ranks are running already. Lightning's launcher would replace the run's threads with its own choice."""


class Unwrapped(Replicas):
    """Replicas without DistributedDataParallel."""

    exchange = staticmethod(in_order)

    def configure_ddp(self) -> None:
        start_alike(self.model, buffers=True)


class Replicated(Replicas):
    """Replicas in torch's DistributedDataParallel."""

    model: Any

    def __init__(self, bucket_cap_mb: float) -> None:
        super().__init__(
            broadcast_buffers=False,  # The step averages BatchNorm's statistics instead.
            init_sync=False,  # It would send the frozen weights too.
            gradient_as_bucket_view=True,
            bucket_cap_mb=bucket_cap_mb,
            # This also stops DDP from regrouping its buckets after a process's first step, which would
            # make a resumed run add its gradients in another order.
            find_unused_parameters=True,
        )

    def configure_ddp(self) -> None:
        start_alike(self.model, buffers=False)
        super().configure_ddp()

    def determine_ddp_device_ids(self) -> None:
        """Given its device, DDP would move each batch there before a module's own transfer hooks have seen it."""

    def setup(self, trainer: Any) -> None:
        task = trainer.lightning_module
        frozen = [weight for weight in task.parameters() if not weight.requires_grad]
        super().setup(trainer)
        if trainer.state.fn == "fit":
            if any(weight.requires_grad for weight in frozen):  # Lightning calls configure_optimizers after wrapping.
                wrap_again(self)
            self.gradients = DDPGradients(
                task.stepper.clock, trainer.datamodule.layout, task.config.strategy.compression
            )
            self.gradients.attach(self.model)

    def exchange(self, task: Any) -> tuple[Gradients, Tally]:
        return self.gradients, Tally()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """The step runs inside the wrapper, and so cannot replace it."""
        if self.gradients.needs_new_wrapper():
            wrap_again(self)
            self.gradients.attach(self.model)


class Sharded(ModelParallelStrategy):
    """Its checkpoints number the optimizer's state as DDP's do, so either strategy continues the other's run."""

    exchange = staticmethod(by_autograd)

    def __init__(self, trust: bool) -> None:
        super().__init__(data_parallel_size=torch.distributed.get_world_size(), tensor_parallel_size=1)
        self.trust = trust

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.lightning_module.state_dict()  # type: ignore[union-attr]

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, state: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        save_sharded(state, Path(filepath), self.global_rank, storage_options)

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
