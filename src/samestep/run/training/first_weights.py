"""Building the model of a training run: its first weights, its mode, and what its checkpoints leave out."""

import logging
from typing import Any, Literal

import torch
from torch import nn

from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.base_model import BaseModel, describe_base, left_out
from samestep.checkpoint.first_weights import card_of, is_lasting
from samestep.collectives import gather
from samestep.engine.optimizers import no_weight_decay
from samestep.engine.origins import Origin
from samestep.engine.protocols import WrapsModule, named_model
from samestep.engine.settings import FirstWeights
from samestep.engine.task import Task
from samestep.models import vocabulary
from samestep.run.assembling import assemble, assemble_new, assemble_on_base, check_first_weights
from samestep.run.rerun.resume import Start

log = logging.getLogger(__name__)


def prepare_first_weights(task: Task, start: Start) -> None:
    """Before the data is read. A model from the hub stays at the commit that the earlier run had."""
    config = task.config
    card = start.card
    if not start.is_resume:
        check_first_weights(task)
        card = card_of(config.init_from, config.trust_checkpoint)
    if "revisions" in card:
        task.card["revisions"] = card["revisions"]
    vocabulary.inherit(task.card, card, resumed=start.is_resume)


def assemble_to_train(
    task: Task, device: torch.device, start: Start, trainable_only: Literal["auto"] | bool
) -> BaseModel | None:
    """Returns what this run's checkpoints leave out. Lightning loads the checkpoint of `start` later."""
    config = task.config
    saved = checkpoint.load(start.path, config.trust_checkpoint) if start.path else {}
    leaves_out = _leaves_out(task, start, saved, trainable_only)
    if leaves_out:
        task.weight_origins.observe()
    first = FirstWeights()
    if not start.path:
        first = assemble_new(task, device)
    elif left_out(saved):
        first = assemble_on_base(task, device, start.path, saved)
    elif leaves_out:
        pretrained, file, _ = FirstWeights.of(config)
        first = FirstWeights(pretrained, file if is_lasting(file) else None)
        assemble(task, device, first)
    else:
        assemble(task, device)
    # A LightningModule chooses its own modes, and a run that began in evaluation mode goes on in it.
    sets_mode = not isinstance(task, WrapsModule) and start.card.get("training_mode", True)
    task.card["training_mode"] = sets_mode and _set_training_mode(task)
    task.card["no_weight_decay"] = start.card.get("no_weight_decay", no_weight_decay(named_model(task)))
    if start.path:
        checkpoint.check_fit(start.path, saved, task)
    if not leaves_out:
        return None

    names = gather(task.weight_origins.names(Origin.FILE))[0]  # Under FSDP only rank 0 reads the files.
    if saved and left_out(saved):
        names = [name for name in names if name in left_out(saved)]
    file = first.file if is_lasting(first.file) else None
    source = {"model.name": config.model.name, "model.weights": file, "init_from": None}
    base = BaseModel(task, names, source, strict=trainable_only is True)
    if start.path and not left_out(saved):
        checkpoint.read_weights(start.path, task, config.trust_checkpoint)
        base.forget_replaced()
    if base.weights:
        log.info(f"note     checkpoints leave out the frozen weights of {describe_base(base.source)}, and need them")
        return base
    if trainable_only is True:
        log.warning(
            "warning: checkpoint.trainable_only has no effect: no frozen weight is one of a base model's files."
        )
    return None


def _leaves_out(task: Task, start: Start, saved: dict[str, Any], trainable_only: Literal["auto"] | bool) -> bool:
    if not trainable_only:
        return False
    if not saved:
        return trainable_only is True or (bool(task.config.model.lora) and not isinstance(task, WrapsModule))
    if left_out(saved):
        return True
    # A run that began from a whole checkpoint has never read a base model, and may have none.
    return trainable_only is True and not start.inputs.get("init_from")


def _set_training_mode(task: Task) -> bool:
    """`from_pretrained` gives a model with its dropout off, and Lightning leaves it so. Returns whether there was one.

    Any other part of the model stays in the mode that the task gave it, and so do frozen teachers and frozen BatchNorm.
    """
    loaded = [part for part in task.modules() if part is task.model or hasattr(part, "from_pretrained")]
    idle = [part for part in loaded if not part.training and _learns(part)]
    for part in idle:
        frozen = [layer for layer in part.modules() if _has_frozen_statistics(layer)]
        part.train()
        for layer in frozen:
            layer.eval()
    return bool(idle)


def _learns(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _has_frozen_statistics(layer: nn.Module) -> bool:
    return bool(getattr(layer, "track_running_stats", False) and list(layer.parameters())) and not _learns(layer)
