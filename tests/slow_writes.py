"""A callback that holds a checkpoint's write back, so that tests of saves in the background need no timing."""

import errno
import os
import threading
import time
from pathlib import Path

import torch
from lightning import Callback


class Hold(Callback):
    """Nothing of the run's first checkpoint is written until `step` steps are done, and `seconds` after that.

    With `fail`, the disk is then full. The file `held<rank>` says which checkpoints there were at that step.
    """

    def __init__(self, step, seconds=0.0, fail=False):
        self.step, self.seconds, self.fail, self.released = step, seconds, fail, threading.Event()

    def on_train_start(self, *_):
        save = torch.save

        def held(*arguments, **options):
            if threading.current_thread() is not threading.main_thread():
                self.released.wait()
                time.sleep(self.seconds)
                self.seconds = 0
                if self.fail:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return save(*arguments, **options)

        torch.save = held

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            names = [path.name for path in Path(trainer.default_root_dir).glob("checkpoints/*.ckpt")]
            Path(trainer.default_root_dir, f"held{trainer.global_rank}").write_text(" ".join(names))
            self.released.set()
        if self.fail and self.released.is_set():
            time.sleep(0.1)


def hold(**options):
    return f"+callbacks.hold={{_target_:slow_writes.Hold,{','.join(f'{k}:{v}' for k, v in options.items())}}}"
