"""`init_from`: starting a new run from a checkpoint's weights alone."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.engine import checkpoint
from samestep.engine.base_model import base_source, check_base, left_out, without_lora
from samestep.engine.ema import average_name
from samestep.engine.settings import names_weights
from samestep.engine.weight_files import is_adapter
from samestep.errors import UserError
from samestep.formats import Entry

log = logging.getLogger(__name__)


def locate_start(source: str, trust: bool) -> Path:
    """The checkpoint of `init_from`, which people take for the key of any file of weights."""
    path = checkpoint.locate(Path(source), checkpoint.BEST)
    try:
        checkpoint.load(path, trust)
    except UserError as error:
        if isinstance(error, checkpoint.Foreign) or (names_weights(path) and path.suffix != ".ckpt"):
            raise UserError(f"init_from={path} was not written by samestep. Set model.weights instead.") from error
    return path


def open_start(source: str, trust: bool) -> dict[str, Any]:
    """The checkpoint of `init_from`, without its tensors' values."""
    return checkpoint.load(locate_start(source, trust), trust)


def card_of(source: str | None, trust: bool) -> dict[str, Any]:
    """The card of the checkpoint of `init_from`, or an empty one if that is not set."""
    if not source:
        return {}
    return Entry.of(open_start(source, trust)).card


def read_start(source: str, trust: bool, wanted: Iterable[str]) -> dict[str, torch.Tensor]:
    """Some of the model's tensors, whole, in the shape that the checkpoint of `init_from` has them."""
    saved = open_start(source, trust)["state_dict"]
    saved_as = {without_lora(name): _averaged(name, saved) for name in saved}
    theirs = {name: own for name in wanted if (own := saved_as.get(without_lora(f"model.{name}")))}
    tensors = {name: torch.empty(saved[name].shape, dtype=saved[name].dtype) for name in theirs.values()}
    checkpoint.read_into(locate_start(source, trust), {"state_dict": tensors}, trust)
    return {name: tensors[own] for name, own in theirs.items()}


def load_weights(task: nn.Module, source: str, trust: bool, head: Iterable[str] = ()) -> list[torch.Tensor]:
    """Returns the tensors that it fills. Those of another shape keep their values, and so do those of the `head`."""
    path = locate_start(source, trust)
    whole = checkpoint.load_verified(path, trust)
    earlier = base_source(whole)["init_from"]
    loaded = load_weights(task, earlier, trust) if earlier else []
    check_base(path, whole, task)
    apart = {without_lora(f"model.{name}") for name in head}
    saved, own = (
        {name: tensor for name, tensor in tensors.items() if without_lora(name) not in apart}
        for tensors in (whole["state_dict"], task.state_dict(keep_vars=True))
    )
    saved_as = {without_lora(name): name for name in saved}
    fitting = {}  # by their names in the checkpoint
    for name, tensor in own.items():
        theirs = saved_as.get(without_lora(name))
        if theirs and saved[theirs].shape == tensor.shape:
            fitting[theirs] = tensor
    _check_adapters(path, [name for name in saved if name not in fitting and not name.startswith("average.")])

    covered = set(map(without_lora, [*fitting, *left_out(whole)]))
    expected = [name for name in own if not is_adapter(name)]  # New adapters change nothing yet.
    fresh = [name for name in expected if without_lora(name) not in covered]
    if len(fresh) > max(2, len(expected) // 10):
        raise UserError(
            f"only {len(expected) - len(fresh)} of {len(expected)} tensors fit init_from={path}. "
            "Use its task and model.name."
        )
    sources = {_averaged(name, saved): tensor.detach() for name, tensor in fitting.items()}
    checkpoint.read_into(path, {"state_dict": sources}, trust)
    log.info(f"weights  from {path}" + (f", but for {', '.join(fresh)}" if fresh else ""))
    return [*loaded, *fitting.values()]


def _check_adapters(path: Path, unused: list[str]) -> None:
    adapters = list(filter(is_adapter, unused))
    if adapters:
        raise UserError(
            f"init_from={path} holds LoRA's adapters, and this model has no place for {adapters[0]}. Set "
            "model.lora=true with that run's model.lora_options, or export that run and give the folder as model.name."
        )


def _averaged(name: str, saved: dict[str, Any]) -> str:
    """The name of a tensor's moving average, if the checkpoint has one, and else its own."""
    averages = (f"average.{average_name(inner)}" for inner in (f"module.{name}", name.removeprefix("model.")))
    return next((average for average in averages if average in saved), name)
