"""What tests/test_folds.py puts into its jobs."""

import signal
from pathlib import Path

from lightning import Callback

from samestep.checkpoint.saving import wait_for_writes


class Kill(Callback):
    """SIGKILL, once: for fold 1 in the middle of training, and for fold 3 after its last checkpoint."""

    def kill(self, trainer, task, fold):
        mark = Path(trainer.default_root_dir, "killed")
        if task.config.data.fold == fold and not mark.exists():
            mark.touch()
            wait_for_writes(60)
            signal.raise_signal(signal.SIGKILL)

    def on_train_batch_start(self, trainer, task, *_):
        if trainer.global_step == 5:
            self.kill(trainer, task, 1)

    def teardown(self, trainer, pl_module, stage):
        self.kill(trainer, pl_module, 3)
