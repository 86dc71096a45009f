"""Choosing the checkpoint that a training run continues, and refusing one that does not fit."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from samestep import atomic
from samestep.engine import checkpoint
from samestep.engine.averaging import average_name
from samestep.engine.checkpoint import BEST, LAST, PREVIOUS
from samestep.engine.collectives import gather
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.run.changes import LENGTH, changes
from samestep.run.rank import Job
from samestep.settings import Settings

log = logging.getLogger(__name__)


class Start(NamedTuple):
    path: str | None = None
    step: int = 0
    validated: int = 0  # the step of the latest validation
    stopped: bool = False  # a callback ended the run early, and its settings still stand
    config: Settings | None = None
    fingerprint: str = ""

    def check_settings(self, config: Settings) -> None:
        if self.config and (found := changes(self.config, config)):
            self._refuse("; ".join(found))

    def check_data(self, fingerprint: str) -> None:
        if self.path and self.fingerprint != fingerprint:
            self._refuse(f"the training data changed (it was {self.fingerprint}, and is now {fingerprint})")

    def _refuse(self, reason: str) -> None:
        raise UserError(
            f"cannot resume {self.path}: {reason}. Undo that, or start from its weights alone "
            f"in a new run_dir with init_from={self.path}"
        )


def find_start(job: Job) -> Start:
    """The run directory's own checkpoint comes before `ckpt_path`, so that the same command always continues."""
    path = None
    if job.place.rank == 0:
        path = _newest_whole(job.directory.checkpoints)
        if not path and job.config.ckpt_path:
            path = checkpoint.locate(Path(job.config.ckpt_path), LAST)
            checkpoint.verify(path)
    if not (path := gather(path)[0]):
        return Start()
    saved = checkpoint.load(path)
    config, state = Settings(saved["samestep"]["config"]), saved["callbacks"]["Checkpoints"]
    stopped = state["stopped"] and not changes(config, job.config, LENGTH)
    return Start(str(path), saved["global_step"], state["validated"], stopped, config, saved["samestep"]["data"])


def _newest_whole(folder: Path) -> Path | None:
    damaged, steps = [], {}
    for path in (folder / name for name in (LAST, PREVIOUS, BEST) if (folder / name).exists()):
        try:
            checkpoint.verify(path)
            steps[path] = checkpoint.load(path)["global_step"]
        except checkpoint.Damaged:
            damaged.append(path)
        if folder / LAST in steps:
            break
    if damaged and not steps:
        raise UserError(f"{' and '.join(map(str, damaged))}: damaged, with no other checkpoint. Choose a new run_dir.")
    newest = max(steps, key=steps.__getitem__, default=None)
    for path in damaged:  # Set aside, or the next save would put it in the place of the good one.
        atomic.replace(path, path.with_suffix(".damaged"))
        log.warning(f"warning: {path} is damaged, and is set aside as {path.stem}.damaged. Using {newest}.")
    return newest


def load_weights(task: Task, source: str) -> None:
    """For `init_from`. Tensors of another shape, such as a head for other labels, keep their fresh values."""
    path = checkpoint.locate(Path(source), BEST)
    saved: dict[str, Any] = checkpoint.load(path)["state_dict"]
    own = task.state_dict()
    fitting = {name: own[name] for name in own if name in saved and saved[name].shape == own[name].shape}
    if len(own) - len(fitting) > max(2, len(own) // 10):
        raise UserError(f"only {len(fitting)} of {len(own)} tensors fit init_from={path}. Use its task and model.name.")
    averaged = {name: f"average.{average_name(name.removeprefix('model.'))}" for name in fitting}
    sources = {averaged[name] if averaged[name] in saved else name: tensor for name, tensor in fitting.items()}
    checkpoint.read_into(path, {"state_dict": sources})
    fresh = f", but for {', '.join(name for name in own if name not in fitting)}" if len(fitting) < len(own) else ""
    log.info(f"weights  from {path}{fresh}")
