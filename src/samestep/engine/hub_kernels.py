"""transformers' kernels from the hub, in a model that the user's own code has loaded."""

import logging
import os
from typing import Any

from torch import nn

log = logging.getLogger(__name__)


def turn_off_hub_kernels(task: nn.Module) -> None:
    """`from_pretrained` turns them on unasked, and they are fetched at the model's first `eval()` on a GPU.

    A node without a network would fail there, before the run's first save. And a model that is rebuilt from its
    config, as on a resume, has none.
    """
    models: list[Any] = [part for part in task.modules() if vars(part).get("_use_kernels")]
    if models and "USE_HUB_KERNELS" not in os.environ:
        for model in models:
            model.use_kernels = False
        log.info("note     transformers' kernels from the hub are off. To keep them, set USE_HUB_KERNELS=YES")
