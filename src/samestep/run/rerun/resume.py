"""Where a training run starts, and what of the earlier run still holds there."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from samestep.callbacks.checkpoints import check_monitor
from samestep.checkpoint import format as checkpoint
from samestep.checkpoint import recovery
from samestep.checkpoint.format import BEST, LAST
from samestep.checkpoint.state import RunState
from samestep.collectives import gather
from samestep.config.schema import Config
from samestep.data.samples import Samples
from samestep.engine.task import output_names
from samestep.errors import UserError
from samestep.formats import Entry, Inputs, outdated_reading
from samestep.run.directory import Earlier
from samestep.run.job import Job
from samestep.run.rerun import changes
from samestep.run.rerun.changes import Change
from samestep.run.rerun.inputs import with_reasons

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """A checkpoint that is continued. The defaults are those of a new run, which has nothing to keep or to compare."""

    path: Path | None = None
    step: int = 0
    earlier: Earlier | None = None
    unsaved: Earlier | None = None  # this very run, if it has begun before and left no checkpoint
    is_own: bool = False  # The checkpoint is in the run directory, and not from ckpt_path.
    has_best: bool = False  # The run directory holds best.ckpt.
    state: RunState = field(default_factory=RunState)
    card: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)  # the changes of earlier resumes
    group_sizes: list[list[int]] = field(default_factory=list)  # of its optimizers
    schedulers_stepped: bool = True
    divides_by_weight: bool = True  # False if its loss scale was found for losses that are divided by the sample count

    @classmethod
    def fresh(cls) -> Self:
        return cls()

    @property
    def is_resume(self) -> bool:
        return self.path is not None

    @property
    def inputs(self) -> Inputs:
        return self.earlier.inputs if self.earlier else {}

    @property
    def continued(self) -> Earlier | None:
        """The run whose arithmetic is kept."""
        return self.earlier or self.unsaved

    def setting_changes(self, config: Config) -> list[Change]:
        """Those that are allowed. Any other is refused."""
        if not self.earlier:
            return []
        found = changes.setting_changes(self.earlier, config)
        found = [change for change in found if self.is_own or change.key != "ckpt_path"]
        changes.check_allowed(found, config, self.path)
        return found

    def check_settings(self, config: Config) -> None:
        found = self.setting_changes(config)
        # Found only at the next validation, a slip here would cost the run its best. But the task may have a new score.
        same_task = not any(change.within("task") for change in found)
        named = config.checkpoint.monitor != "val/loss"  # The default is never a slip.
        if self.state.scores and same_task and named and "checkpoint.monitor" not in config.resume.allow:
            advice = " If it is a new score, add 'resume.allow=[checkpoint.monitor]'."
            check_monitor(config.checkpoint.monitor, self.state.scores, advice)

    def check_data(
        self, config: Config, card: dict[str, Any], splits: dict[str, Samples], inputs: Inputs
    ) -> list[Change]:
        """Once the data is read. Returns the changes of `inputs` that are allowed."""
        if not self.earlier:
            return []
        # Reading has settled keys such as data.max_length, whose change would pass for other data.
        self.setting_changes(config)
        found = with_reasons(changes.input_changes(self.earlier, config, inputs), self.earlier, splits)
        found += changes.model_changes(self.card, card)
        changes.check_allowed(found, config, self.path)
        if output_names(self.card) != output_names(card):
            raise UserError(
                f"cannot resume {self.path}: the labels have changed, so its outputs would mean something else. "
                f"Start from its weights alone in a new run_dir with init_from={self.path}"
            )
        return found

    def state_after(self, found: list[Change]) -> RunState:
        """The best score and a request to stop hold only as long as what they were judged by."""
        state = self.state
        rescored = any(change.alters_scores() for change in found)
        if rescored or not self.has_best or any(change.within(*changes.SCORING) for change in found):
            state = replace(state, best=None, best_step=None)
        askers = [f"callbacks.{name}" for name in state.stopped_by]
        if rescored or any(change.within(*askers) and not _is_stricter(change) for change in found):
            state = replace(state, stopped=False, stopped_by=[])
        return state


def _is_stricter(change: Change) -> bool:
    """Whether early stopping would now have stopped no later than it did."""
    if change.was is None or change.now is None:
        return False
    if change.key.endswith(".patience"):
        return change.now < change.was
    return change.key.endswith(".min_delta") and change.now > change.was


def find_start(job: Job) -> Start:
    """On every rank at once. Only rank 0 looks, because that may fix the run directory."""
    start = None
    if job.topology.rank == 0:
        start = _find_checkpoint(job.config, job.directory.checkpoints) or _from_step_zero(job)
    return gather(start)[0] or Start.fresh()


def _from_step_zero(job: Job) -> Start | None:
    """A run that is cut before its first save must end as the unbroken one too."""
    begun = job.directory.recorded_run()
    if not begun or not begun.fixed_order:
        return None
    found = changes.setting_changes(begun, job.config)
    if any(change.defines_run() or change.key == "trainer.deterministic" for change in found):
        return None
    return Start(unsaved=begun)


def _find_checkpoint(config: Config, folder: Path) -> Start | None:
    """The run directory's own comes before `ckpt_path`, so that the same command always continues."""
    path = own = recovery.newest_whole(folder, config.trust_checkpoint)
    if path:
        saved = checkpoint.load(path, config.trust_checkpoint)
    elif config.ckpt_path:
        path = checkpoint.locate(Path(config.ckpt_path), LAST)
        saved = checkpoint.load_verified(path, config.trust_checkpoint)
    else:
        return None
    entry = Entry.of(saved)
    earlier = Earlier.of(entry)
    if entry.read_by:
        log.warning(f"warning: {outdated_reading(entry.read_by)}.")
    return Start(
        path=path,
        step=saved["global_step"],
        earlier=earlier,
        is_own=own is not None,
        has_best=(folder / BEST).exists(),
        state=RunState(**saved["callbacks"]["Checkpoints"]),
        card=entry.card,
        history=entry.changes,
        group_sizes=[[len(group["params"]) for group in each["param_groups"]] for each in saved["optimizer_states"]],
        schedulers_stepped=entry.schedulers_stepped,
        divides_by_weight=entry.divides_by_weight or earlier.config.trainer.precision != "16-mixed",
    )
