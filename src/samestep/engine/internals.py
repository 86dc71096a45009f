"""Where we reach past Lightning's public interface, beside dispatch.py.  test_steps.py and test_resume.py pin it."""

import sys
from typing import Any

from lightning import Callback

from samestep import torch_private


def disarm_signal_handling(trainer: Any) -> None:
    """Lightning's handlers run collectives and can deadlock, and it polls for them with a broadcast each step."""
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def place_loop(trainer: Any, epoch: int, step: int) -> None:
    """Start `fit` in this epoch with this many steps done. Lightning's own restart replays or skips work."""
    for counter in (trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_progress.total):
        counter.ready = counter.started = counter.processed = counter.completed = epoch
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def count_step(trainer: Any) -> None:
    """Raise `global_step` by one, as the step of one of Lightning's own optimizers would."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def mode_of(loaders: Any) -> str:
    """That of a CombinedLoader."""
    return loaders._mode


def wrap_again(strategy: Any) -> None:
    """Replace the strategy's DistributedDataParallel with a new one around the same module."""
    torch_private.remove_hooks_of(strategy.model)
    strategy.model = strategy._setup_model(strategy.lightning_module)


class ValidateByStep(Callback):
    """Lightning counts batches from where a process started. The timeline counts steps from the run's start."""

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        trainer.datamodule.end_batch()
        due = trainer.datamodule.timeline.validates_after(trainer.global_step)
        trainer.val_check_batch = 1 if due else sys.maxsize
