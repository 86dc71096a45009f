"""Keeping cuDNN's attention away from shapes that vary.

From the H100 on, torch prefers it. It builds a plan for each new shape, which can take ten times as long as the step.
"""

import contextlib
from collections.abc import Iterator

import torch

from samestep.engine.settings import TaskConfig

FIXED_SHAPES = ("samestep.tasks.image_classification.ImageClassification",)


@contextlib.contextmanager
def attention_for(config: TaskConfig) -> Iterator[None]:
    """Around all use of a task. Code within may still choose otherwise.

    The shapes of a user's task or LightningModule are taken to vary. To switch once they are seen to would make the
    kernel depend on what a rank has met since it started.
    """
    backends = torch.backends.cuda
    others = backends.flash_sdp_enabled(), backends.mem_efficient_sdp_enabled(), backends.math_sdp_enabled()
    has_chosen = not (backends.cudnn_sdp_enabled() and all(others))
    if has_chosen or config.task._target_ in FIXED_SHAPES:
        yield
        return
    backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(True)
