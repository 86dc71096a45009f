"""The base of every task. A task builds a model and measures batches; it knows nothing of ranks."""

import contextlib
import importlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule
from torch import nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from samestep.batching.loader import MicroBatch, Step
from samestep.data.samples import Samples
from samestep.engine import fsdp
from samestep.engine.blocks import recompute_activations
from samestep.engine.collectives import gather
from samestep.engine.deterministic import pool_by_slices
from samestep.engine.ema import EMA
from samestep.engine.embeddings import HeadInput, as_vectors
from samestep.engine.head_names import HeadNames
from samestep.engine.heads import FirstHead, Heads
from samestep.engine.hub_kernels import turn_off_hub_kernels
from samestep.engine.optimizers import build_optimizer
from samestep.engine.origins import Origin, Origins
from samestep.engine.out_of_memory import working_on
from samestep.engine.settings import TaskConfig
from samestep.engine.step import Outcome, Stepper
from samestep.engine.sync_batch_norm import synchronise
from samestep.engine.weight_files import is_lasting, load_file
from samestep.engine.weights import load_weights
from samestep.errors import UserError
from samestep.scores.evaluation import Evaluation
from samestep.scores.logs import Logs
from samestep.seeds import reseed


class Outputs(NamedTuple):
    """For some inputs, the model's outputs and those of each file that was exported."""

    expected: torch.Tensor
    found: dict[str, torch.Tensor]


class Task(LightningModule):
    config: TaskConfig
    model: nn.Module
    average: EMA | None
    evaluation: Evaluation  # the one under way
    brings_loaders = False  # True: its data sets come with their batch sizes, and no validation split is held out
    divides_by_weight = False  # True: by its data's `expected_weight` at once, which spares rescaling the gradient
    predict_keys: tuple[str, ...] = ()  # those of top_k, probabilities and embeddings that it honours

    def __init__(self, config: TaskConfig, card: dict[str, Any] | None = None) -> None:
        """`card` is what the task learnt from its data and its model's source, such as label names.

        It is saved in checkpoints and handed back here, so it holds only plain values and tensors.
        """
        super().__init__()
        self.config, self.card = config, card or {}
        self.resumed_card: dict[str, Any] | None = None  # that of the checkpoint which this run continues
        self.automatic_optimization = False
        self.scores: dict[str, Any] = {}  # of the latest evaluation
        self.logged_values = Logs(self)
        self.weight_origins, self.average = Origins(), None
        self._first_head = FirstHead({})

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, trust: bool = False) -> Self:  # type: ignore[override]
        """The trained task of a checkpoint or a run directory, in evaluation mode. `trust` is as in `samestep.load`."""
        # By its public name, because reading a checkpoint's config lies in a layer above this one.
        task = importlib.import_module("samestep").load(checkpoint_path, map_location or "cpu", trust).task
        if not isinstance(task, cls):
            raise UserError(f"{checkpoint_path} holds a {type(task).__name__}, which is no {cls.__name__}.")
        return task

    def follow_labels(self, pretrained: bool, file: str | None, init_from: str | None) -> None:
        """Before a new model is assembled from those weights: work out its head. On every rank at once."""
        if not output_names(self.card) or self.card.get("problem") == "regression":
            if self.config.model.get("output_names"):
                raise UserError("model.output_names is for a task with labels, and this has none. Leave it out.")
            return
        sharded = self.config.strategy.name == "fsdp"  # Only rank 0 may then hold a whole model.
        if not sharded or dist.get_rank() == 0:
            self._first_head = Heads(self, pretrained, file, init_from, trains=True).follow_labels()
        if sharded:
            self._first_head = gather(self._first_head)[0]

    def assemble(
        self, pretrained: bool, device: torch.device, weights_from: str | None = None, weights_file: str | None = None
    ) -> Self:
        """Build the model and all that goes with it. The card must be known by now, from `read` or a checkpoint.

        `weights_from` is the checkpoint of `init_from`, and `weights_file` the state dict of `model.weights`.
        """
        config, sharded = self.config, self.config.strategy.name == "fsdp"
        hollow = sharded and dist.get_rank() > 0  # Its slices come from rank 0.
        reseed(config.seed, "weights", cuda=device.type != "cpu")
        with fsdp.without_weights() if hollow else contextlib.nullcontext(), self.weight_origins.watching():
            self.model = self.build_model(pretrained and not hollow)
        self.weight_origins.note_built(self)
        if pretrained:
            # Loaded weights can lie at any address in a mapped file. Some CPU kernels round by alignment,
            # so they would differ from a resumed run's.
            for weight in self.parameters():
                weight.data = weight.data.clone()
        if config.trainer.precision == "64-true":
            self.double()  # Lightning converts only after a checkpoint is loaded, and so would round it.
        if config.trainer.sync_batchnorm:
            if device.type == "cpu":
                raise UserError("trainer.sync_batchnorm needs GPUs. Leave it false on a CPU.")
            self.model = synchronise(self.model)
        if config.trainer.deterministic and device.type != "cpu":
            pool_by_slices(self.model)
        if device.type != "cpu":
            turn_off_hub_kernels(self)
        if config.strategy.activation_checkpointing and not recompute_activations(self.model):
            raise UserError("strategy.activation_checkpointing found no blocks in an nn.Sequential or nn.ModuleList.")
        if sharded:
            bfloat16 = config.trainer.precision == "bf16-mixed" and config.strategy.gather_in_bf16
            fsdp.apply_fsdp(self.model, device, bfloat16)
            loose = [name for name, weight in self.named_parameters() if not fsdp.is_sharded(weight)]
            if loose:
                raise UserError(f"strategy=fsdp shards what build_model returns, and {loose[0]} is outside it.")
        backend = config.strategy.compile
        if backend:  # In place, so that checkpoints keep their names.
            self.model.compile(dynamic=True, backend="inductor" if backend is True else backend)
        if weights_file:
            loaded = load_file(self.named_model, weights_file, pretrained, self._first_head.tensors)
            self.weight_origins.note_loaded(self, loaded, Origin.FILE if is_lasting(weights_file) else Origin.DERIVED)
        if weights_from:
            loaded = load_weights(self, weights_from, config.trust_checkpoint, self._first_head.tensors)
            self.weight_origins.note_loaded(self, loaded, Origin.DERIVED)
        self._load_first_head()
        if (pretrained or weights_file) and not weights_from:
            self.adjust_first_weights(from_file=bool(weights_file))
        self.average = EMA(self.model, config.model.ema_decay) if config.model.ema_decay else None
        self.stepper = self.make_stepper(device)
        self.logged_values.held.adopt()
        self.configure_optimizers = partial(self.stepper.plan_rates, self.configure_optimizers)  # type: ignore[method-assign]
        return self

    @torch.no_grad()
    def _load_first_head(self) -> None:
        tensors, origin = self._first_head
        for name, tensor in tensors.items():
            own = self.model.state_dict(keep_vars=True)[name]
            fsdp.copy_into(own.detach(), tensor.to(own.device, own.dtype))
            self.weight_origins.note_loaded(self, [own], origin)

    @property
    def named_model(self) -> nn.Module:
        """The module by whose names `model.weights` and `optimizer.groups` go."""
        return self.model

    @property
    def has_own_optimizer(self) -> bool:
        return type(self).configure_optimizers is not Task.configure_optimizers

    @property
    def has_plain_optimizer(self) -> bool:
        """Whether `optimizer.name` and `optimizer.lr` describe it."""
        optimizer = self.config.optimizer
        return not (self.has_own_optimizer or optimizer._target_ or optimizer.groups or self.config.scheduler._target_)

    def make_stepper(self, device: torch.device) -> Stepper:
        return Stepper(self, device)

    @cached_property
    def total_steps(self) -> int:
        """The run's length, or 0 outside training."""
        with contextlib.suppress(RuntimeError, AttributeError):  # There is no Trainer, or it has no plan.
            return self.trainer.datamodule.total_steps  # type: ignore[attr-defined]
        return 0

    @cached_property
    def steps_per_epoch(self) -> int:
        return self.trainer.datamodule.timeline.steps_per_epoch if self.total_steps else 0  # type: ignore[attr-defined]

    # What a task writes.

    def measure(self, batch: Any) -> Outcome:
        """Run the model on one micro-batch, in training and in evaluation alike, and return its summed loss.

        `batch` is what the data set's `collate` made, already on the device. `self.training` tells the two apart.
        Draw any random numbers from the global generators, which are seeded for this micro-batch.
        """
        raise UserError(f"{type(self).__name__} defines no measure(batch), which returns an Outcome.")

    def read(self, split: str) -> Samples | Dataset | None:
        """The "train", "val" or "test" split, or None if there is none. Training reads "train" first."""
        raise UserError(f"{type(self).__name__} defines no read(split), which returns a Dataset or None.")

    def build_model(self, pretrained: bool) -> nn.Module:
        """`pretrained` is False also when a checkpoint is about to replace the weights."""
        raise UserError(f"{type(self).__name__} defines no build_model(pretrained), which returns an nn.Module.")

    def published_head(self) -> HeadNames | None:
        """What the outputs of the pretrained model stand for, if it has a trained head."""
        return None

    def adjust_first_weights(self, from_file: bool) -> None:
        """On every rank, once pretrained weights or those of `model.weights` are in the model."""

    def metrics(self) -> Mapping[str, Metric]:
        """New metrics for one evaluation, by name."""
        return {}

    def higher_is_better(self, score: str) -> bool | None:
        """For `checkpoint.mode=auto`. None if it is not known."""
        return False if score == "loss" else getattr(self.metrics().get(score), "higher_is_better", None)

    def describe_data(self, splits: dict[str, Samples]) -> Iterable[str]:
        """Lines for the console, before training."""
        return []

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        """For the report, a row for each sample: the confidence (0 if it is right), the output said, the true one."""
        return None

    def read_inputs(self, path: str) -> Samples | Dataset:
        """Unlabelled samples for `predict`, from a path or a URL."""
        raise UserError(f"{type(self).__name__} cannot predict: it needs read_inputs(path) and predict(batch).")

    def predict(self, batch: Any) -> Mapping[str, list[Any]]:
        """The columns of the predictions file, with one value for each sample."""
        raise UserError(f"{type(self).__name__} cannot predict: it defines no predict(batch), which returns columns.")

    def find_head(self) -> nn.Module | None:
        """For predict.embeddings, the layer whose input is the embedding. None: the last nn.Linear that runs."""
        return None

    def pool(self, features: torch.Tensor, batch: Any) -> torch.Tensor:
        """From the head's input to one vector for each sample, if the head sees several, as for each token."""
        return features

    def answers(self, batch: Any) -> Mapping[str, list[Any]]:
        """For a labelled batch, the column `target`: what `predict` should have said of each sample."""
        return {}

    def batch_of(self, items: Sequence[Any]) -> Any:
        """A batch for `predict`, from inputs that a Python program holds."""
        raise UserError(f"{type(self).__name__} cannot predict from Python: it defines no batch_of.")

    def export(self, folder: Path) -> Outputs:
        raise UserError(f"{type(self).__name__} cannot be exported: it defines no export.")

    def export_adapter(self, folder: Path) -> Outputs:
        raise UserError(f"export.merge=false is for LoRA, and {type(self).__name__} defines no export_adapter.")

    def prepare_baseline(self, with_data: bool) -> Iterable[str]:
        """Fill the card, to use the starting weights without a checkpoint. Returns lines for the console."""
        self.read("train")
        return []

    # What the runner calls.

    def predicted_columns(self, batch: Any, samples: int) -> Mapping[str, list[Any]]:
        """Those of `predict`, and `embedding` if that is asked for and the task has not made it itself."""
        if not ("embeddings" in self.predict_keys and self.config.predict.embeddings):
            return self.predict(batch)
        head = HeadInput(self.model, self.find_head())
        with head.watching(compiled=bool(self.config.strategy.compile)):
            columns = self.predict(batch)
        if "embedding" in columns:
            return columns
        return {**columns, "embedding": as_vectors(self.pool(head.features(), batch), samples)}

    def continue_from(self, card: dict[str, Any]) -> None:
        """On a resume, before the data is read. `card` is the checkpoint's."""
        self.resumed_card = card

    def prepare_on_node(self, first_of_job: bool) -> None:
        """On each node's first rank, before any rank reads. Only if the task `brings_loaders`."""

    def adopt_callbacks(self, callbacks: dict[str, Callback]) -> dict[str, Callback]:
        """The user's callbacks by name, as the Trainer should get them."""
        return callbacks

    def load_extras(self, checkpoint: dict[str, Any]) -> None:
        """What a checkpoint holds beside the weights and the logged values, for a task that will not be trained."""

    # What Lightning calls.

    def log(self, *arguments: Any, **options: Any) -> None:
        """The value becomes the weighted mean over the global batch, or over the evaluated split."""
        self.logged_values.log(*arguments, **options)

    def configure_model(self) -> None:
        """Lightning's FSDP strategy insists on this hook. `assemble` has built and sharded the model by now."""

    def configure_optimizers(self) -> Any:
        return build_optimizer(self, self.config.optimizer, self.named_model, self.card.get("no_weight_decay", ()))

    def training_step(self, step: Step) -> dict[str, Any] | None:
        return self.stepper.take(step)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer.training:
            self.stepper.clock.mark("data")
        return batch

    def validation_step(self, step: Step) -> None:
        self.evaluation.run(step, self._measure_for_scores)

    def test_step(self, step: Step) -> None:
        self.validation_step(step)

    def _measure_for_scores(self, micro: MicroBatch) -> Outcome:
        with self._averaged(), working_on(micro, self.config, training=False):
            return self.stepper.measure(micro, None)

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        (micro,) = step.micro_batches
        with self._averaged(), working_on(micro, self.config, training=False):
            columns = self.predicted_columns(micro.batch, len(micro.samples))
        if not micro.real:
            return {}
        indices = micro.samples.tolist()
        if list(columns.get("id", indices)) != indices:
            raise UserError("predict returned a column id, which comes from Samples.name. Give yours another name.")
        return {"id": indices, **columns}

    def _averaged(self) -> contextlib.AbstractContextManager:
        return self.average.applied(self.model) if self.average else contextlib.nullcontext()


def output_names(card: Mapping[str, Any]) -> list[str] | None:
    """What the model's outputs stand for, if a task keeps that. A run cannot be resumed with other names."""
    return card.get("labels")
