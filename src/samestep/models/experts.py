"""The loss that spreads tokens evenly over a mixture of experts. The model computes it, and has its coefficient."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from samestep.engine.step import at_least_float32
from samestep.errors import UserError

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def asks_for_balance(config: Any) -> bool:
    return bool(_asking_parts(config))


@contextlib.contextmanager
def without_balance(config: Any) -> Iterator[None]:
    """For generation, in which transformers fails to compute the loss from the second token on."""
    parts = _asking_parts(config)
    for part in parts:
        part.output_router_logits = False
    try:
        yield
    finally:
        for part in parts:
            part.output_router_logits = True


def _asking_parts(config: Any) -> list[Any]:
    parts = [config, config.get_text_config()] if hasattr(config, "get_text_config") else []
    return [part for part in parts if getattr(part, "output_router_logits", False)]


def balancing_loss(model: Any, output: Any) -> Tensor | None:
    """What transformers adds to the mean cross-entropy. It leaves out the padding that the attention mask marks."""
    loss = getattr(output, "aux_loss", None)
    if not isinstance(loss, Tensor):  # Some families, such as DeepSeek-V3, are balanced in another way.
        return None
    for holder in (model, model.config.get_text_config()):
        for name in COEFFICIENTS:
            if hasattr(holder, name):
                return getattr(holder, name) * at_least_float32(loss)
    raise UserError(
        f"{type(model).__name__} gives a balancing loss, but has no {' or '.join(COEFFICIENTS)} to weigh it by. "
        "Set model.options.output_router_logits=false, or add the loss in a `measure` of your own."
    )
