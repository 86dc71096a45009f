"""`checkpoint.trainable_only`: checkpoints that leave out the frozen weights, and say where to find them.

Such a checkpoint has a `base` in its `samestep` entry. Its `source` holds the keys that gave the run its first weights,
and its `digests` hold one for each tensor that is left out.
"""

import bz2
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from samestep.engine.digest import LENGTH, checksums, tensor_digest
from samestep.errors import UserError

SOURCE_KEYS = ("model.name", "model.weights", "init_from")
LARGE_FILE = 2**16  # bytes


class BaseModel:
    """The weights that are frozen when a run starts. Made on every rank at once, before a checkpoint is loaded."""

    def __init__(self, task: nn.Module, source: dict[str, Any]) -> None:
        state = task.state_dict(keep_vars=True)
        self.weights = {name: w for name, w in state.items() if isinstance(w, nn.Parameter) and not w.requires_grad}
        self.checksums = checksums(self.weights)
        digests = {name: tensor_digest(weight)[:LENGTH] for name, weight in self.weights.items()}
        self.entry = {"source": {key: _absolute(key, value) for key, value in source.items()}, "digests": digests}

    def check_frozen(self) -> None:
        self._refuse([name for name, weight in self.weights.items() if weight.requires_grad], "is now trained")

    def leave_out(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        now = checksums({name: state.pop(name) for name in self.weights})
        self._refuse([name for name in now if now[name] != self.checksums[name]], "has changed since the first weights")
        about = checkpoint["samestep"]
        about |= {"base": self.entry, "card": apply_to_collection(about["card"], bytes, _packed)}

    def _refuse(self, names: list[str], what: str) -> None:
        if names:
            raise UserError(
                f"checkpoint.trainable_only leaves out {names[0]}, which {what}. Run again with it set to false."
            )


def left_out(saved: dict[str, Any]) -> dict[str, str]:
    """The digests of the tensors that a checkpoint leaves to its base model, by name."""
    return saved["samestep"].get("base", {}).get("digests", {})


def describe_base(saved: dict[str, Any]) -> str:
    source = saved["samestep"]["base"]["source"]
    return next((f"{key}={source[key]}" for key in reversed(SOURCE_KEYS) if source.get(key)), "the task's own weights")


def check_base(path: Path, saved: dict[str, Any], task: nn.Module) -> None:
    """On every rank at once: that `task` holds the very weights which the checkpoint leaves out."""
    own = task.state_dict()
    for name, digest in left_out(saved).items():
        if name not in own or tensor_digest(own[name])[:LENGTH] != digest:
            raise UserError(
                f"{path} holds only the trained weights, and the base model is not the one it was trained on: "
                f"{name} differs. That was {describe_base(saved)}. Restore it, or point that key at a copy of it."
            )


def unpack_card(saved: dict[str, Any]) -> None:
    def unpacked(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"bzip2"}:
            return bz2.decompress(value["bzip2"].numpy().tobytes())
        if type(value) is dict:
            return {key: unpacked(inner) for key, inner in value.items()}
        return type(value)(map(unpacked, value)) if type(value) in (list, tuple) else value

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
    is_path = (path / "tokenizer_config.json").exists() if key == "model.name" else path.exists()
    return str(path.absolute()) if is_path else value
