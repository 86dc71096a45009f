"""The weights that a new run starts from: a state dict in `model.weights`, or a checkpoint in `init_from`."""

import argparse
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.base_model import base_source, check_base, left_out, without_lora
from samestep.engine.ema import average_name
from samestep.engine.settings import names_weights
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.parallel.fsdp import copy_into

log = logging.getLogger(__name__)

WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")  # keys under which a state dict is saved
SCALAR = np.float64().__reduce__()[0]
BESIDE_THE_WEIGHTS: list[Any] = [  # A training script saves its best score and its arguments too. These hold no code.
    *(SCALAR, (SCALAR, "numpy.core.multiarray.scalar"), np.dtype, argparse.Namespace),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]
# To names, by DataParallel and DDP, by torch.compile and by peft.
ADDED = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|base_layer)\.")
HEAD = 4  # the most tensors that other labels may give another shape, in a small model


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def is_lasting(location: object) -> bool:
    """Whether a run may rely on the file. A .ckpt is another run's checkpoint, which its next save replaces."""
    return not str(location).endswith(".ckpt")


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
        cause = "is damaged, or no state dict"
        if name := checkpoint.refused_object(error):
            cause = f"holds a pickled {name}, which could run any code"
        raise UserError(f"model.weights={path} {cause}. {advice}") from error
    while isinstance(saved, Mapping):
        inner = [name for name, value in saved.items() if isinstance(value, Mapping) and _tensors(value)]
        if not inner:
            break
        chosen = next((name for name in WRAPPERS if name in inner), inner[0])
        if len(inner) > 1:
            if chosen not in WRAPPERS:
                raise UserError(f"model.weights={path} holds the state dicts {', '.join(inner)}. Save the one to use.")
            log.info(f"note     of {', '.join(inner)} in {path}, {chosen} is used")
        saved = saved[chosen]
    if not isinstance(saved, Mapping) or not _tensors(saved):
        raise UserError(f"model.weights={path} holds no tensors by name. {advice}")
    return _tensors(saved)


def read_for(own: dict[str, torch.Tensor], location: object, wanted: Iterable[str]) -> dict[str, torch.Tensor]:
    """The file's tensors for some of a model's `own`, in whatever shape it has them."""
    saved, _ = _renamed(_plain(read_tensors(location)), _plain(own))
    return {name: saved[ADDED.sub("", name)] for name in wanted if ADDED.sub("", name) in saved}


@torch.no_grad()
def load_file(
    model: nn.Module, location: object, on_pretrained: bool = False, head: dict[str, torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """Returns the tensors that it fills. The console names those that the file lacks, or has in another shape.

    `head` has tensors that stand in for the file's.
    """
    own = _plain(_tensors(model.state_dict(keep_vars=True)))
    saved, way = _renamed(_plain(read_tensors(location)), own)
    if way:
        log.info(f"weights  the file's names are read {way}")
    saved |= {name: tensor for name, tensor in _plain(head or {}).items() if name in saved}
    fitting = [name for name in own if name in saved and saved[name].shape == own[name].shape]
    _check_fit(location, own, saved, fitting, on_pretrained)
    for name in fitting:
        copy_into(own[name].detach(), saved[name].to(own[name].device, own[name].dtype))
    log.info(f"weights  {len(fitting):,} of {len(own):,} tensors from {location}")
    loaded = [own[name] for name in fitting]
    tied = _with_tied(fitting, own)
    others = {
        "made anew, as their shape differs": [name for name in own if name in saved and name not in fitting],
        "missing from the file": [
            name for name in own if name not in saved and name not in tied and not is_adapter(name)
        ],
        "unused": [name for name in saved if name not in own],
    }
    for what, names in others.items():
        if names:
            log.info(f"weights  {len(names):,} {what}: {_some(names, 12)}")
    return loaded


def _check_fit(
    location: object,
    own: dict[str, torch.Tensor],
    saved: dict[str, torch.Tensor],
    fitting: list[str],
    on_pretrained: bool,
) -> None:
    """The file must be this model's, or that of a whole part: a backbone, or a head for a pretrained model."""
    fits = [name for name in fitting if own[name].ndim]  # BatchNorm's counters fit any model.
    wanted = [name for name in own if own[name].ndim and (name in saved or not is_adapter(name))]
    offered = [name for name in saved if saved[name].ndim]
    filled = _with_tied(fits, own).intersection(wanted)
    reshaped = [name for name in wanted if name in saved and name not in fitting]
    is_the_model = 2 * len(filled) >= len(wanted) and len(reshaped) <= max(HEAD, len(wanted) // 10)
    fills_half = 2 * sum(own[name].numel() for name in filled) >= sum(own[name].numel() for name in wanted)
    is_a_part = 10 * len(fits) >= 9 * len(offered) and (on_pretrained or fills_half)
    if len(fits) >= min(2, len(wanted)) and (is_the_model or is_a_part):
        return
    theirs = _shaped({name: saved[name] for name in reshaped or saved if name not in fits})
    ours = _shaped({name: own[name] for name in reshaped or wanted if name not in fits})
    problem = f"nothing in model.weights={location} fits the model"
    if fits:
        problem = f"only {len(fits):,} of the model's {len(wanted):,} tensors are in model.weights={location}"
    raise UserError(
        f"{problem}. The file has {_some(theirs, 2) or 'no others'}, and the model {_some(ours, 2)}. "
        "Check the model and model.options. To start only a small part from a file, load it in your own code."
    )


def _with_tied(names: list[str], own: dict[str, torch.Tensor]) -> set[str]:
    identities = {id(own[name]) for name in names}
    return {name for name, tensor in own.items() if id(tensor) in identities}


def _tensors(values: Mapping) -> dict[str, torch.Tensor]:
    return {name: value for name, value in values.items() if isinstance(name, str) and torch.is_tensor(value)}


def _plain(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {ADDED.sub("", name): tensor for name, tensor in tensors.items()}


def _renamed(saved: dict[str, torch.Tensor], own: dict[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], str]:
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
        return saved, ""
    best = [way for way in ways if fits(ways[way]) == most]
    if len(best) > 1:
        raise UserError(f"the names in model.weights fit as well {best[0]} as {best[1]} Rename them in the file.")
    return ways[best[0]], best[0]


def _shaped(tensors: dict[str, torch.Tensor]) -> list[str]:
    return [f"{name} {list(tensor.shape)}" for name, tensor in tensors.items()]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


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
