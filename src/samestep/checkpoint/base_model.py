"""`checkpoint.trainable_only`: checkpoints that leave out the base model's frozen weights, and say where to find them.

Such a checkpoint has a `base` in its `samestep` entry. Its `source` holds the keys that name the base model's files,
and its `digests` hold one for each tensor that is left out. A source may name an `init_from`, whose
weights are then part of the base.
"""

import bz2
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from samestep import redact
from samestep.collectives import gather
from samestep.engine.origins import parameters
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.parallel.digest import LENGTH, checksums, tensor_digest

SOURCE_KEYS = ("model.name", "model.weights", "init_from")
LARGE_FILE = 2**16  # bytes


class BaseModel:
    """The frozen weights that the base model's files hold. Made and used on every rank at once."""

    def __init__(self, task: nn.Module, names: Iterable[str], source: dict[str, Any], strict: bool) -> None:
        """One that changes later is saved from then on. If `strict`, it ends the run instead."""
        own = parameters(task)
        self.weights = {name: own[name] for name in names if not own[name].requires_grad}
        self.checksums = checksums(self.weights)
        self.digests = {name: tensor_digest(weight)[:LENGTH] for name, weight in self.weights.items()}
        self.source = redact.stored({key: _absolute(key, value) for key, value in source.items()})
        self.strict = strict

    def forget_replaced(self) -> None:
        """After a whole checkpoint was loaded over the base model."""
        self.weights = {
            name: weight
            for name, weight in self.weights.items()
            if tensor_digest(weight)[:LENGTH] == self.digests[name]
        }

    def check_frozen(self) -> None:
        self._give_up([name for name, weight in self.weights.items() if weight.requires_grad], "is now trained")

    def leave_out(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        now = checksums({name: state[name] for name in self.weights})
        changed = gather([name for name in now if now[name] != self.checksums[name]])
        self._give_up([name for theirs in changed for name in theirs], "has changed since the first weights")
        if not self.weights:
            return
        for name in self.weights:
            del state[name]
        about = checkpoint["samestep"]
        about["base"] = {"source": self.source, "digests": {name: self.digests[name] for name in self.weights}}
        about["card"] = apply_to_collection(about["card"], bytes, _packed)

    def _give_up(self, names: list[str], what: str) -> None:
        if names and self.strict:
            raise UserError(
                f"checkpoint.trainable_only leaves out {names[0]}, which {what}. Run again with it set to false."
            )
        for name in names:
            self.weights.pop(name, None)


def left_out(saved: dict[str, Any]) -> dict[str, str]:
    """The digests of the tensors that a checkpoint leaves to its base model, by name."""
    base = Entry.of(saved).base
    return base["digests"] if base else {}


def base_source(saved: dict[str, Any]) -> dict[str, Any]:
    """The values of SOURCE_KEYS that give the tensors which a checkpoint leaves out."""
    base = Entry.of(saved).base
    return base["source"] if base else dict.fromkeys(SOURCE_KEYS)


def describe_base(source: dict[str, Any]) -> str:
    return next((f"{key}={source[key]}" for key in reversed(SOURCE_KEYS) if source.get(key)), "the task's own weights")


def without_lora(name: str) -> str:
    """A weight's name before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")


def check_base(path: Path, saved: dict[str, Any], task: nn.Module) -> None:
    """On every rank at once: that `task` holds the very weights which the checkpoint leaves out."""
    own = {without_lora(name): tensor for name, tensor in task.state_dict().items()}
    for name, digest in left_out(saved).items():
        if without_lora(name) not in own or not _has_digest(own[without_lora(name)], digest):
            raise UserError(
                f"{path} holds only the trained weights, and the base model is not the one it was trained on: "
                f"{name} differs. That was {describe_base(base_source(saved))}. Restore it, or point that key at a "
                "copy of it."
            )


def _has_digest(tensor: torch.Tensor, digest: str) -> bool:
    """In its own type, or in that of a run with another `trainer.precision`."""
    kinds = dict.fromkeys([tensor.dtype, torch.float32, torch.float64])
    return any(tensor_digest(tensor.to(kind))[:LENGTH] == digest for kind in kinds)


def unpack_card(saved: dict[str, Any]) -> None:
    def unpacked(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"bzip2"}:
            return bz2.decompress(value["bzip2"].numpy().tobytes())
        if type(value) is dict:
            return {key: unpacked(inner) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(unpacked, value))
        return value

    saved["samestep"]["card"] = unpacked(saved["samestep"]["card"])


@cache
def _packed(content: bytes) -> Any:
    """A tokenizer's files can be as large as the adapters. As a tensor, because torch stores bytes as text."""
    if len(content) < LARGE_FILE:
        return content
    return {"bzip2": torch.frombuffer(bytearray(bz2.compress(content)), dtype=torch.uint8)}


def _absolute(key: str, value: Any) -> Any:
    """So that it is found from any folder. A name such as resnet50 is no path, whatever folders there are."""
    if not (value and isinstance(value, str)):
        return value
    path = Path(value).expanduser()
    sign = path / "tokenizer_config.json" if key == "model.name" else path
    if sign.exists():
        return str(path.absolute())
    return value
