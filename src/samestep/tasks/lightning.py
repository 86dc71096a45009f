"""`task=lightning`: an ordinary LightningModule, unchanged, on the loaders that it or its data module gives."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import Callback
from torch import nn
from torch.utils.data import default_collate

from samestep import redact
from samestep.adapter.attributes import Attributes
from samestep.adapter.collected import Collected
from samestep.adapter.evaluating import check_takes_loader, columns_of
from samestep.adapter.from_ddp import differences_from_ddp
from samestep.adapter.holder import Holder
from samestep.adapter.hooks import Hooks, check_callback, defines, is_a, is_left_to_lightning, unread_settings
from samestep.adapter.hyperparameters import plain_hyperparameters
from samestep.adapter.mean_loss import MeanLossWatch
from samestep.adapter.sources import Sources
from samestep.adapter.step import ModuleStepper
from samestep.adapter.steppers import stepper_for
from samestep.adapter.tracing import without_tracers
from samestep.adapter.trainer_view import TrainerView
from samestep.batching.loader import Step
from samestep.callbacks.own import without_progress_bars
from samestep.checkpoint.plain_values import NotPlain, from_plain, to_plain
from samestep.collectives import rank
from samestep.data.extras import loader_settings_of
from samestep.data.samples import Samples
from samestep.data.splits.sets import without_loader
from samestep.engine.task import Outputs, Task
from samestep.errors import UserError
from samestep.scores.logs import ModuleLogs
from samestep.tasks.settings import BuiltInConfig

STEPS = {"val": "validation_step", "test": "test_step"}
HANDED_ON = (  # Lightning calls these on the task, and the module's own can stand in as they are.
    *("backward", "lr_scheduler_step", "on_validation_model_train", "on_validation_model_zero_grad"),
    *("on_test_model_eval", "on_test_model_train", "on_predict_model_eval"),
)


class LightningTask(Task):
    """`task=lightning`: runs the LightningModule of `model._target_` unchanged, with the loaders that it has."""

    config: BuiltInConfig
    model: Holder
    stepper: ModuleStepper

    def __init__(self, config: BuiltInConfig, card: dict[str, Any] | None = None) -> None:
        super().__init__(config, card)
        if config.trainer.get("reload_dataloaders_every_n_epochs"):
            raise UserError("trainer.reload_dataloaders_every_n_epochs is refused: a run trains on one data set.")
        self.view = TrainerView(self)
        self.sources, self.hooks = Sources(config, self.view), Hooks(self)
        self.attributes, self.collected = Attributes(), Collected()
        self.logged_values: ModuleLogs = ModuleLogs(self)
        self.training_modes: dict[str, bool] = {}  # of each submodule, while a validation has them all off

    @property
    def module(self) -> Any:
        """Your LightningModule. After training, `samestep.load(path).task.module` gives it with its trained weights."""
        return self.sources.module

    def wrapped_module(self) -> nn.Module:
        return self.module

    # Data

    def prepare_on_node(self, first_of_job: bool) -> None:
        self.sources.prepare(first_of_job)

    def close_data(self) -> None:
        self.sources.tear_down_data()

    def read(self, split: str) -> Samples | None:
        if split in STEPS and not defines(self.module, STEPS[split]):
            return None
        samples = self.sources.read(split)
        if samples is None and split == "train":
            raise UserError(f"{self._data_owner()} has no train_dataloader. Name your data module with data._target_.")
        own = loader_settings_of(samples) if samples else None
        if own and split == "train" and self.config.data.global_batch_size is None:
            self.config.data["global_batch_size"] = own.batch_size
        return samples

    def further_loaders(self, split: str) -> Sequence[Samples]:
        further = self.sources.read_all(split)[1:] if self.read(split) else []
        if further:
            check_takes_loader(self.module, STEPS[split])
        return further

    def read_inputs(self, path: str) -> Samples:
        if path:
            raise UserError("task=lightning predicts on predict_dataloader. Leave input out, and set data.options.")
        samples = self.sources.read("predict")
        if samples is None:
            raise UserError(f"{self._data_owner()} has no predict_dataloader, which gives the inputs.")
        return samples

    def batch_of(self, items: Sequence[Any]) -> Any:
        return default_collate(list(items)), len(items)

    def prepare_baseline(self, with_data: bool) -> list[str]:
        return []

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        module, datamodule = self.module, self.sources.datamodule
        for split, step in STEPS.items():
            has_loader = any(defines(owner, f"{split}_dataloader") for owner in (module, datamodule))
            if split not in splits and has_loader != defines(module, step):
                missing = step if has_loader else f"{split}_dataloader"
                yield f"warning: there is no {missing}, so no {split} scores."
        for train in self.sources.read_all("train"):
            yield from differences_from_ddp(train, self.config)
        yield from unread_settings(self.config, self.module_has_optimizer())
        left_out = plain_hyperparameters(module, self.config.model)[1]
        if left_out:
            yield f"note     checkpoints hold no objects, so load_from_checkpoint must be given {', '.join(left_out)}"

    def _data_owner(self) -> str:
        return str(self.config.data._target_ or self.config.model._target_)

    # The model

    def build_model(self, pretrained: bool) -> nn.Module:
        module, logs = self.module, self.logged_values
        log = torch.compiler.disable(logs.log) if self.config.strategy.compile else logs.log
        module.log = log
        self.sources.set_up_module("fit")
        for part in module.modules():
            if is_a(part, "LightningModule"):
                part.trainer, part.log, part.all_gather = self.view, log, self.view.all_gather
        return Holder(module)

    @contextlib.contextmanager
    def assembling(self) -> Iterator[None]:
        yield
        module = self.module
        self.attributes.add_modules(module)
        self.collected.add("", module)
        self.first_flags = self._flags()
        for hook in HANDED_ON:
            if defines(module, hook):
                setattr(self, hook, getattr(module, hook))

    def set_up_again(self, stage: str) -> None:
        """A `setup` that makes its layers anew for every stage must not lose their weights."""
        if stage != "fit" and defines(self.module, "setup"):
            weights, before = self.state_dict(), list(self.parameters())
            self.sources.set_up_module(stage)
            if any(old is not new for old, new in zip(before, self.parameters(), strict=False)):
                self.module.to(before[0].dtype)
                self.load_state_dict(weights)

    def module_has_optimizer(self) -> bool:
        return defines(self.module, "configure_optimizers")

    def configure_optimizers(self) -> Any:
        if self.module_has_optimizer():
            return self.module.configure_optimizers()
        return super().configure_optimizers()

    def adopt_callbacks(self, callbacks: dict[str, Any]) -> dict[str, Callback]:
        own = self.module.configure_callbacks() or []
        if not isinstance(own, Sequence):
            own = [own]
        named = {f"{type(each).__name__}_{number}": each for number, each in enumerate(own)}
        callbacks = callbacks | without_progress_bars(named)
        left: dict[str, Callback] = {"hooks": self.hooks}
        if not hasattr(self.module, "batch_weight"):
            left["mean loss"] = MeanLossWatch()
        for name, callback in callbacks.items():
            check_callback(callback)
            if is_left_to_lightning(callback):
                left[name] = callback
                continue
            self.hooks.callbacks.append(callback)
            callback.log, callback.log_dict = self.module.log, self.module.log_dict
            if not type(callback).__module__.startswith("lightning."):
                self.attributes.add(f"callbacks.{name}", callback)
                self.collected.add(f"callbacks.{name}", callback)
        self.hooks.found.clear()
        self.logged_values.every_step |= any(map(self.hooks.receivers, ("on_train_batch_start", "on_train_batch_end")))
        return left

    # Steps

    def make_stepper(self, device: torch.device) -> ModuleStepper:
        return stepper_for(self, device)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The user's hooks take each micro-batch later, once it is seeded."""
        if self.sources.transfer_hooks or device.type == "cpu":
            return batch
        return super().transfer_batch_to_device(batch, device, 0)

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self.hooks.call("on_before_backward", loss)

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        return self.stepper.evaluator.predict(step.micro_batches[0])

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        """For `samestep.load`, whose `batch_of` gives the batch and its size."""
        inputs, size = batch
        return columns_of(self.model.run("predict_step", self.sources.transfer(inputs, self.device), 0), size)

    # Scores

    def higher_is_better(self, score: str) -> bool | None:
        """By the metric of that name: `self.val_wer` or `self.wer`, for a monitored val_wer."""
        name = without_loader(self.config["checkpoint"].monitor).replace("/", "_")
        held = {path.rpartition(".")[2]: metric for path, metric in self.logged_values.held.by_path.items()}
        metric = held.get(name, held.get(name.partition("_")[2]))
        return getattr(metric, "higher_is_better", None)

    # Checkpoints. They have the module's own names, so that its class can load them.

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = self.module.state_dict(*arguments, **options)
        if self.average:
            state |= self.average.state_dict(prefix="average.")
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if self.average:
            averages = {name: state_dict[f"average.{name}"] for name in self.average.state_dict()}
            self.average.load_state_dict(averages)
            state_dict = {name: state_dict[name] for name in self.module.state_dict()}
        return self.module.load_state_dict(state_dict, strict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        module = self.module
        if module.hparams:
            checkpoint["hyper_parameters"] = plain_hyperparameters(module, self.config.model)[0]
            checkpoint["hparams_name"] = getattr(module, "_hparams_name", None)
        datamodule = self.sources.datamodule
        if datamodule is not None:
            checkpoint["datamodule_hyper_parameters"] = plain_hyperparameters(datamodule, self.config.data)[0]
            checkpoint["datamodule_hparams_name"] = getattr(datamodule, "_hparams_name", None)
            if state := _state_of(datamodule):
                checkpoint[type(datamodule).__qualname__] = state
        self.hooks.call("on_save_checkpoint", checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.hooks.call("on_load_checkpoint", checkpoint)

    def load_extras(self, checkpoint: dict[str, Any]) -> None:
        self.on_load_checkpoint(checkpoint)
        state = checkpoint["callbacks"]["Checkpoints"]
        if self.config["checkpoint"].monitor == "val/loss" and state["best"] is not None:
            self.logged_values.keep_loss_of(state["scores"])

    def running_state(self) -> dict[str, Any]:
        self.collected.share(self.device)
        if rank():  # Beside what they have logged, all ranks now hold the same.
            return {}
        flags = self._flags()
        if self.trainer.evaluating:
            flags |= self.training_modes
        own = {
            "attributes": self.attributes.state_dict(),
            "flags": {name: flag for name, flag in flags.items() if flag != self.first_flags.get(name)},
            "data": _state_of(self.sources.datamodule),
            "callbacks": {callback.state_key: _state_of(callback) for callback in self.hooks.callbacks},
            "step": self.stepper.state_dict(),
        }
        return {"module": own}

    def load_running_state(self, saved: list[dict[str, Any]], training: bool) -> None:
        own, device = saved[0]["module"], self.stepper.clock.device
        self.attributes.load_state_dict(own["attributes"], device)
        self.sources.load_data_state(from_plain(own["data"], device))
        if not training:
            return
        self.stepper.load_state_dict(own["step"])
        for callback in self.hooks.callbacks:
            if own["callbacks"].get(callback.state_key):
                callback.load_state_dict(from_plain(own["callbacks"][callback.state_key], device))
        flags = self.first_flags | own["flags"]
        for name, part in self.module.named_modules():
            part.training = flags.get(f"training {name}", part.training)
        for name, weight in self.module.named_parameters():
            weight.requires_grad_(flags.get(f"requires_grad {name}", weight.requires_grad))

    def on_validation_model_eval(self) -> None:
        self.training_modes = {name: flag for name, flag in self._flags().items() if name.startswith("training ")}
        self.module.on_validation_model_eval()

    def _flags(self) -> dict[str, bool]:
        """Hooks switch these as the epochs go by, as when they unfreeze a backbone."""
        modes = {f"training {name}": part.training for name, part in self.module.named_modules()}
        return modes | {f"requires_grad {name}": each.requires_grad for name, each in self.module.named_parameters()}

    def export(self, folder: Path) -> Outputs:
        """A file as Lightning's own Trainer writes it, with every hyperparameter. It is compared by its weights."""
        module = self.module
        saved = {"pytorch-lightning_version": lightning.__version__, "state_dict": module.state_dict()}
        if module.hparams:
            saved["hyper_parameters"] = redact.stored(dict(module.hparams))
            saved["hparams_name"] = getattr(module, "_hparams_name", None)
        module.on_save_checkpoint(saved)
        torch.save(saved, folder / "model.ckpt")
        written = torch.load(folder / "model.ckpt", weights_only=False)["state_dict"]
        expected, found = (
            torch.cat([value.double().flatten() for value in state.values() if torch.is_tensor(value)])
            for state in (module.state_dict(), written)
        )
        return Outputs(expected, {"model.ckpt": found})


def _state_of(owner: Any) -> Any:
    try:
        return None if owner is None else to_plain(without_tracers(owner.state_dict()))
    except NotPlain as error:
        raise UserError(
            f"{type(owner).__name__}.state_dict holds a {error}, and a checkpoint is data. "
            "Return tensors, numbers, texts, and lists and dicts of those."
        ) from error
