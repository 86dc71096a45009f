"""Building the model of a training run, which under `checkpoint.trainable_only` always starts from its base."""

import logging

import torch

from samestep.engine import checkpoint
from samestep.engine.base_model import SOURCE_KEYS, BaseModel, left_out
from samestep.engine.task import Task
from samestep.run.rerun.resume import Start
from samestep.run.tasks import assemble_new, assemble_on_base

log = logging.getLogger(__name__)


def assemble_to_train(task: Task, device: torch.device, start: Start | None, trainable_only: bool) -> BaseModel | None:
    """Returns what this run's checkpoints leave out. Lightning loads the checkpoint of `start` later."""
    config = task.config
    saved = checkpoint.load(start.path, config.trust_checkpoint) if start else None
    init_from = start.earlier.config.init_from if start else None
    if start and saved and left_out(saved):
        init_from = saved["samestep"]["base"]["source"]["init_from"]
        assemble_on_base(task, device, start.path, saved)
    elif start and not trainable_only:
        task.assemble(False, device, None)
    else:
        assemble_new(task, device, init_from)
    if not trainable_only:
        return None
    values = config.flat() | {"init_from": config.init_from or init_from}
    base = BaseModel(task, {key: values.get(key) for key in SOURCE_KEYS})
    if not base.weights:
        log.warning("warning: checkpoint.trainable_only has no effect, because the model has no frozen weights.")
    return base if base.weights else None
