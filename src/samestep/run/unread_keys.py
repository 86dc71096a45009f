"""Naming the keys that a task of the user's was given and has not read."""

import logging
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from samestep.config.schema import Config
from samestep.config.unread import still_unread

log = logging.getLogger(__name__)


class UnreadKeys(Callback):
    """When the task has had its chance: after a validation, or at the end. A likely slip is named after one step."""

    def __init__(self, config: Config) -> None:
        self.config, self.has_stepped = config, False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self.has_stepped:
            self.has_stepped = True
            self.warn(trainer, only_slips=True)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.warn(trainer)

    def warn(self, trainer: Trainer, *_: Any, only_slips: bool = False, **__: Any) -> None:
        if trainer.is_global_zero:
            for warning in still_unread(self.config, trainer.state.fn == TrainerFn.FITTING, only_slips):
                log.warning(warning)

    on_train_end = on_test_end = on_predict_end = warn
