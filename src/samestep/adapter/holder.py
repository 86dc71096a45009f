"""The model of `task=lightning`, through which the module's steps are called."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


class Halt(BaseException):
    """Leaves the module's step midway. No `except Exception` of the user's catches it."""


class Holder(nn.Module):
    """FSDP and torch.compile attach to a module's `forward`, which a LightningModule's steps need not go through."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.argument_counts: dict[str, int] = {}
        self.trained: list[bool] = []  # Under FSDP, each parameter's requires_grad as the latest step left it.

    def forward(self, step: str, *arguments: Any) -> Any:
        try:
            result = getattr(self.module, step)(*arguments)
        except Halt:  # It is caught here, because FSDP's hooks must see the call return.
            result = None
        if isinstance(self, FSDPModule):
            self.trained = [weight.requires_grad for weight in self.parameters()]
        return result

    def run(self, step: str, batch: Any, index: int, loader: int | None = None) -> Any:
        """`loader` is the batch's, if there are several.

        Under FSDP, a step freezes and unfreezes gathered copies, so the slices have to follow.
        """
        if step not in self.argument_counts:
            self.argument_counts[step] = _count_arguments(getattr(self.module, step))
        count = self.argument_counts[step] if loader is None else 3
        result = self(step, *(batch, index, loader or 0)[:count])
        for trained, weight in zip(self.trained, self.parameters(), strict=False):
            weight.requires_grad_(trained)
        return result


def _count_arguments(step: Callable[..., Any]) -> int:
    """How many of batch, batch_idx and dataloader_idx it is given."""
    asked = inspect.getfullargspec(inspect.unwrap(step))
    named = len(asked.args) - 1  # without self
    if named - len(asked.defaults or ()) >= 3:
        return 3
    if named >= 2 or asked.varargs:
        return 2
    return 1
