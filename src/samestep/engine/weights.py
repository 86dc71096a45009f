"""`init_from`: starting a new run from a checkpoint's weights alone."""

import logging
from pathlib import Path

from torch import nn

from samestep.engine import checkpoint
from samestep.engine.base_model import check_base, left_out
from samestep.engine.ema import average_name
from samestep.engine.settings import names_weights
from samestep.errors import UserError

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


def needs_base_model(source: str, trust: bool) -> bool:
    return bool(left_out(checkpoint.load(locate_start(source, trust), trust)))


def load_weights(task: nn.Module, source: str, trust: bool) -> None:
    """Tensors of another shape, such as a head for other labels, keep their fresh values."""
    path = locate_start(source, trust)
    whole = checkpoint.load_verified(path, trust)
    check_base(path, whole, task)
    saved = whole["state_dict"]
    own = {name: tensor for name, tensor in task.state_dict().items() if name not in left_out(whole)}
    fitting = {name: own[name] for name in own if name in saved and saved[name].shape == own[name].shape}
    if len(own) - len(fitting) > max(2, len(own) // 10):
        raise UserError(f"only {len(fitting)} of {len(own)} tensors fit init_from={path}. Use its task and model.name.")
    averaged = {name: f"average.{average_name(name.removeprefix('model.'))}" for name in fitting}
    averaged |= {name: key for name in fitting if (key := f"average.{average_name(f'module.{name}')}") in saved}
    sources = {averaged[name] if averaged[name] in saved else name: tensor for name, tensor in fitting.items()}
    checkpoint.read_into(path, {"state_dict": sources}, trust)
    fresh = f", but for {', '.join(name for name in own if name not in fitting)}" if len(fitting) < len(own) else ""
    log.info(f"weights  from {path}{fresh}")
