"""The module's `hparams`, as a checkpoint holds them."""

from typing import Any

from torch import nn

from samestep import redact
from samestep.checkpoint.plain_values import NotPlain, to_plain
from samestep.settings import Settings


def plain_hyperparameters(module: Any, section: Settings) -> tuple[dict[str, Any], list[str]]:
    """Those that a checkpoint can hold, which is data, and the names that `load_from_checkpoint` must be given.

    An argument that is no module, such as an optimizer's partial, is kept as its config. Loading seldom calls it.
    """
    options = section.plain().get("options") or {}
    kept, left_out = {}, []
    for name, value in module.hparams.items():
        try:
            kept[name] = to_plain(value)
        except NotPlain:
            if name in options and not isinstance(value, nn.Module):
                kept[name] = options[name]
            elif name in options:  # Otherwise it is the argument's default.
                left_out.append(name)
    return redact.stored(kept), left_out
