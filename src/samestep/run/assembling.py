"""Giving a task its model: built, made ready for its device and its ranks, and filled with its first weights."""

import contextlib
import logging
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.checkpoint.base_model import SOURCE_KEYS, base_source, check_base, describe_base, left_out
from samestep.checkpoint.first_weights import find_file, is_lasting, load_file, load_weights, open_start
from samestep.checkpoint.heads import AS_LOADED, FirstHead, first_head
from samestep.collectives import rank
from samestep.engine.ema import EMA
from samestep.engine.origins import Origin
from samestep.engine.protocols import AdjustsFirstWeights, HasBatchLoss, PreparesModel, WrapsModule, named_model
from samestep.engine.settings import FirstWeights, names_weights
from samestep.engine.step import Stepper
from samestep.engine.task import Task
from samestep.engine.whole_batch import WholeBatchLoss
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.parallel import fsdp
from samestep.parallel.batch_norm import synchronise
from samestep.parallel.fsdp import recompute_activations
from samestep.seeds import reseed
from samestep.settings import keys_read

log = logging.getLogger(__name__)


def turn_off_hub_kernels(task: nn.Module) -> None:
    """`from_pretrained` turns them on unasked, and they are fetched at the model's first `eval()` on a GPU.

    A node without a network would fail there, before the run's first save. And a model that is rebuilt from its
    config, as on a resume, has none.
    """
    models: list[Any] = [part for part in task.modules() if vars(part).get("_use_kernels")]
    if models and "USE_HUB_KERNELS" not in os.environ:
        for model in models:
            model.use_kernels = False
        log.info("note     transformers' kernels from the hub are off. To keep them, set USE_HUB_KERNELS=YES")


FROM_SCRATCH = FirstWeights()


def assemble(task: Task, device: torch.device, first: FirstWeights = FROM_SCRATCH, head: FirstHead = AS_LOADED) -> Task:
    """On every rank at once. The card must be known by now, from `read` or a checkpoint."""
    decay = task.config.model.ema_decay
    with task.assembling() if isinstance(task, PreparesModel) else contextlib.nullcontext():
        _build(task, device, first.pretrained)
        _fit_to_device(task, device)
        _apply_strategy(task, device)
        _load(task, first, head)
        task.average = EMA(task.model, decay) if decay else None
        if task.config.trainer.deterministic in (True, "warn"):  # They ask for exact scores at any cost.
            task.logged_values.held.largest_sum = math.inf
        task.logged_values.held.adopt()
    task.stepper = task.make_stepper(device) if isinstance(task, WrapsModule) else Stepper(task, device)
    if isinstance(task, HasBatchLoss):
        task.stepper.objective = whole = WholeBatchLoss(task.stepper)
        task.stepper.measure_batch = whole.measure
    task.configure_optimizers = partial(task.stepper.plan_rates, task.configure_optimizers)  # type: ignore[method-assign]
    return task


def _build(task: Task, device: torch.device, pretrained: bool) -> None:
    config = task.config
    is_hollow = config.strategy.name == "fsdp" and rank() > 0  # Its slices come from rank 0.
    reseed(config.seed, "weights", cuda=device.type != "cpu")
    with fsdp.without_weights() if is_hollow else contextlib.nullcontext(), task.weight_origins.watching():
        task.model = task.build_model(pretrained and not is_hollow)
    task.weight_origins.note_built(task)
    if pretrained:
        # Loaded weights can lie at any address in a mapped file. Some CPU kernels round by alignment,
        # so they would differ from a resumed run's.
        for weight in task.parameters():
            weight.data = weight.data.clone()
    if config.trainer.precision == "64-true":
        task.double()  # Lightning converts only after a checkpoint is loaded, and so would round it.


def _fit_to_device(task: Task, device: torch.device) -> None:
    trainer = task.config.trainer
    if device.type == "cpu":
        if trainer.sync_batchnorm:
            raise UserError("trainer.sync_batchnorm needs GPUs. Leave it false on a CPU.")
        return
    if trainer.sync_batchnorm:
        task.model = synchronise(task.model)
    turn_off_hub_kernels(task)


def _apply_strategy(task: Task, device: torch.device) -> None:
    strategy = task.config.strategy
    if strategy.activation_checkpointing and not recompute_activations(task.model):
        raise UserError("strategy.activation_checkpointing found no blocks in an nn.Sequential or nn.ModuleList.")
    if strategy.name == "fsdp":
        in_bfloat16 = task.config.trainer.precision == "bf16-mixed" and strategy.gather_in_bf16
        fsdp.apply_fsdp(task.model, device, in_bfloat16)
        loose = [name for name, weight in task.named_parameters() if not fsdp.is_sharded(weight)]
        if loose:
            raise UserError(f"strategy=fsdp shards what build_model returns, and {loose[0]} is outside it.")
    if strategy.compile:  # In place, so that checkpoints keep their names.
        task.model.compile(dynamic=True, backend="inductor" if strategy.compile is True else strategy.compile)


def _load(task: Task, first: FirstWeights, head: FirstHead) -> None:
    origins = task.weight_origins
    if first.file:
        loaded = load_file(named_model(task), first.file, first.pretrained, head.tensors)
        origins.note_loaded(task, loaded, Origin.FILE if is_lasting(first.file) else Origin.DERIVED)
    if first.init_from:
        loaded = load_weights(task, first.init_from, task.config.trust_checkpoint, head.tensors)
        origins.note_loaded(task, loaded, Origin.DERIVED)
    with torch.no_grad():
        for name, tensor in head.tensors.items():
            own = task.model.state_dict(keep_vars=True)[name]
            fsdp.copy_into(own.detach(), tensor.to(own.device, own.dtype))
            origins.note_loaded(task, [own], head.origin)
    if (first.pretrained or first.file) and not first.init_from and isinstance(task, AdjustsFirstWeights):
        task.adjust_first_weights(from_file=bool(first.file))


def check_first_weights(task: Task) -> None:
    """The keys that give a new model its weights, before any data is read."""
    model = task.config.model
    is_built_in = type(task).build_model.__module__.startswith("samestep.")
    if model.weights and (is_built_in or FirstWeights.of(task.config).file):
        find_file(model.weights)
    reads_images = any(kind.__module__ == "samestep.tasks.image_classification" for kind in type(task).__mro__)
    has_weights = model.weights or task.config.init_from or (model.options or {}).get("pretrained")
    if model._target_ and model.pretrained and (is_built_in or reads_images) and not has_weights:
        raise UserError(
            f"model.pretrained=true loads nothing into model._target_={model._target_}. Give its weights with "
            "model.weights. If it loads them itself, or is to be trained from scratch, set model.pretrained=false."
        )


def assemble_new(task: Task, device: torch.device, keeps_head: bool = False) -> FirstWeights:
    """With the weights that a run starts from. Unless it `keeps_head`, the head's rows follow the labels' names."""
    config = task.config
    has_labels = task.card.get("labels") and task.card.get("problem") != "regression"
    if config.model.get("output_names") and not has_labels:
        raise UserError("model.output_names is for a task with labels, and this has none. Leave it out.")
    first = with_bases(FirstWeights.of(config), config.trust_checkpoint)
    weights, key = config.model.weights, (type(config.model), "weights")
    keys_read.discard(key)
    assemble(task, device, first, first_head(task, first) if has_labels and not keeps_head else AS_LOADED)
    if weights and key not in keys_read:
        find_file(weights)  # One that is no file, such as IMAGENET1K_V2, is for a task that reads it itself.
    keys_read.add(key)
    return first


def with_bases(first: FirstWeights, trust: bool) -> FirstWeights:
    """A checkpoint that holds only the trained weights is loaded over its base model, which may be a file."""
    pretrained, file, base = first
    met = set()
    while base:
        if base in met:
            raise UserError(
                f"{base} holds only the trained weights, and names itself as their base. Restore that base."
            )
        met.add(base)
        saved = open_start(base, trust)
        pretrained = pretrained and bool(left_out(saved))
        file = file or base_source(saved)["model.weights"]
        base = base_source(saved)["init_from"]
    return first._replace(pretrained=pretrained, file=file if names_weights(file) else None)


def assemble_on_base(task: Task, device: torch.device, path: Path, saved: dict[str, Any]) -> FirstWeights:
    """For a checkpoint that holds only the trained weights. The task's config may give its base another place."""
    source, config = base_source(saved), task.config
    file, init_from = (source[key] and (config.flat().get(key) or source[key]) for key in SOURCE_KEYS[1:])
    # The weights that it leaves out may include frozen ones that were drawn, with its own seed.
    seed, config["seed"] = config.seed, Entry.of(saved).config["seed"]
    try:
        first = with_bases(FirstWeights(config.model.pretrained, file, init_from), config.trust_checkpoint)
        assemble(task, device, first)
    except UserError as error:
        raise UserError(f"{path} holds only the trained weights, and needs {describe_base(source)}: {error}") from error
    finally:
        config["seed"] = seed
    check_base(path, saved, task)
    return first
