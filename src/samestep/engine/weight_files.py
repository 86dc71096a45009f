"""`model.weights`: starting from a state dict that another program saved. The file is data, and runs no code."""

import argparse
import logging
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from samestep.engine.fsdp import copy_into
from samestep.engine.settings import names_weights
from samestep.errors import UserError

log = logging.getLogger(__name__)
WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")  # keys under which a state dict is saved
SCALAR = np.float64().__reduce__()[0]
BESIDE_THE_WEIGHTS: list[Any] = [  # A training script saves its best score and its arguments too. These hold no code.
    *(SCALAR, (SCALAR, "numpy.core.multiarray.scalar"), np.dtype, argparse.Namespace),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
ADDED = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.")  # by DataParallel and DDP, and by torch.compile


def find_file(location: object) -> Path:
    path = Path(str(location)).expanduser()
    if not names_weights(path):
        raise UserError(
            f"model.weights={location} is no .pth, .pt or .safetensors file. Published weights are chosen with "
            "model.pretrained=true, and a run's with init_from."
        )
    if not path.is_file():
        raise UserError(f"model.weights={location} does not exist (looked for {path.absolute()}).")
    return path


def read_tensors(location: object) -> dict[str, torch.Tensor]:
    path = find_file(location)
    advice = "Save only the tensors, with torch.save(model.state_dict(), path)."
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(BESIDE_THE_WEIGHTS):
            saved = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Damage shows as an error of almost any type.
        named = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a pickled {named[1]}, which could run any code" if named else "is damaged, or no state dict"
        raise UserError(f"model.weights={path} {cause}. {advice}") from error
    while isinstance(saved, Mapping):
        inner = [name for name, value in saved.items() if isinstance(value, Mapping) and _tensors(value)]
        chosen = next((name for name in WRAPPERS if name in inner), inner[0] if len(inner) == 1 else None)
        if chosen is None and len(inner) > 1:
            raise UserError(f"model.weights={path} holds the state dicts {', '.join(inner)}. Save the one to use.")
        if chosen is None:
            break
        if len(inner) > 1:
            log.info(f"note     of {', '.join(inner)} in {path}, {chosen} is used")
        saved = saved[chosen]
    if not isinstance(saved, Mapping) or not _tensors(saved):
        raise UserError(f"model.weights={path} holds no tensors by name. {advice}")
    return _tensors(saved)


@torch.no_grad()
def load_file(model: nn.Module, location: object) -> None:
    """Tensors that the file lacks, or has in another shape, keep their fresh values. The console names them."""
    own = {ADDED.sub("", name): tensor for name, tensor in _tensors(model.state_dict()).items()}
    saved = _renamed({ADDED.sub("", name): tensor for name, tensor in read_tensors(location).items()}, own)
    fitting = [name for name in own if name in saved and saved[name].shape == own[name].shape]
    if not any(own[name].ndim for name in fitting):  # BatchNorm's counters fit any model.
        raise UserError(
            f"nothing in model.weights={location} fits the model. The file has {_some(_shaped(saved), 2)}, and the "
            f"model {_some(_shaped(own), 2)}. Check the model and model.options."
        )
    for name in fitting:
        copy_into(own[name], saved[name].to(own[name].device, own[name].dtype))
    log.info(f"weights  {len(fitting):,} of {len(own):,} tensors from {location}")
    shared = {own[name].untyped_storage().data_ptr() for name in fitting if type(own[name]) is torch.Tensor}
    tied = [name for name in own if type(own[name]) is torch.Tensor and own[name].data_ptr() in shared]
    others = {
        "made anew, as their shape differs": [name for name in own if name in saved and name not in fitting],
        "missing from the file": [name for name in own if name not in saved and name not in tied],
        "unused": [name for name in saved if name not in own],
    }
    for what, names in others.items():
        if names:
            log.info(f"weights  {len(names):,} {what}: {_some(names, 12)}")


def _tensors(values: Mapping) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(name, str) and torch.is_tensor(value)}


def _renamed(saved: dict[str, torch.Tensor], own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """With the prefix added or dropped that lets most tensors fit, as where one side wraps the other in `model.`."""

    def rename(drop: str, add: str) -> dict[str, torch.Tensor]:
        kept = {name: tensor for name, tensor in saved.items() if not name.startswith(drop)}
        return kept | {add + name.removeprefix(drop): tensor for name, tensor in saved.items() if name.startswith(drop)}

    def fits(names: dict[str, torch.Tensor]) -> int:
        return sum(name in own and own[name].shape == tensor.shape for name, tensor in names.items())

    drops, adds = (dict.fromkeys(name.partition(".")[0] + "." for name in side) for side in (saved, own))
    ways = {f"without {drop}": rename(drop, "") for drop in drops} | {f"after {add}": rename("", add) for add in adds}
    most = max(map(fits, ways.values()))
    if most <= fits(saved):
        return saved
    best = [way for way in ways if fits(ways[way]) == most]
    if len(best) > 1:
        raise UserError(f"the names in model.weights fit as well {best[0]} as {best[1]} Rename them in the file.")
    log.info(f"weights  the file's names are read {best[0]}")
    return ways[best[0]]


def _shaped(tensors: dict[str, torch.Tensor]) -> list[str]:
    return [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
