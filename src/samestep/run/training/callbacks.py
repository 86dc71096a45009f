"""The callbacks of a training run, in the order in which they run."""

from dataclasses import asdict
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep import redact
from samestep.adapter.hooks import is_left_to_lightning
from samestep.batching.timeline import Timeline
from samestep.callbacks.checkpoints import Checkpoints
from samestep.callbacks.closing import Closing
from samestep.callbacks.heap import Heap
from samestep.callbacks.journal import Journal
from samestep.callbacks.monitor import SpeedMonitor
from samestep.callbacks.optimizer_state import OptimizerState
from samestep.callbacks.skipped import SkippedSteps
from samestep.callbacks.step_end import StepEnd
from samestep.callbacks.stopping import Signals, Stopping
from samestep.config.stored_values import for_checkpoint
from samestep.config.unread import BUILT_IN
from samestep.data.places import Places
from samestep.distributed import cores
from samestep.engine.internals import ValidateByStep
from samestep.formats import Entry
from samestep.observers.watch import Watch
from samestep.run.tasks import adopt_callbacks, wraps_module
from samestep.run.trainer import Beginning
from samestep.run.training.resolve import Run


class RunCallbacks:
    """Those whose findings go into the result are also there by name."""

    def __init__(self, run: Run) -> None:
        job, config = run.job, run.job.config
        facts = _facts(run)
        record = facts | {"ignores_copies": run.splits.seen.ignores_copies}
        self.beginning = Beginning(job, job.recorded_batch(), record, resumed=run.start.is_resume)
        self.journal = Journal(job.directory.path, job.watchdog.activity)
        self.skipped_steps = SkippedSteps(run.task, job.directory.path, Places(run.data.splits["train"], config.data))
        self.monitor = SpeedMonitor(
            job.directory.path,
            run.task.stepper.clock,
            norm_every=config.monitor.grad_norm_every_n_steps,
            bucketed=config.sampler.pool > 0,
            crowded=cores.crowded(job.topology, job.device),
        )
        self.checkpoints = _checkpoints(run, facts, self.skipped_steps)
        own = _adopted(run)
        self.own = list(own.values())
        step_end = StepEnd(each for each in self.own if not is_left_to_lightning(each))
        is_built_in = config.task._target_ in BUILT_IN and not wraps_module(config)
        self.watch = Watch(run.claim, job.arithmetic, step_end, is_built_in)

        self.in_order: list[Callback] = [
            ValidateByStep(),
            self.beginning,
            self.journal,
            self.skipped_steps,
            Closing(self.journal, run.state, self.skipped_steps),
            *self.own,
            step_end,
            self.watch,
        ]
        if job.device.type == "cpu" and run.data.layout.has_several:
            self.in_order.append(Heap())
        self.in_order += _fitting_saved_state(run)
        if config.monitor.enabled:
            self.in_order.append(self.monitor)
        rescored = any(change.alters_scores() for change in run.changes)
        self.stopping = Stopping(own, run.state, run.data, rescored=rescored)
        self.in_order += [
            self.stopping,
            self.checkpoints,  # after all whose state it saves
            Signals(job.stop, self.checkpoints, run.own_callbacks.time_limit),
        ]


def _facts(run: Run) -> dict[str, Any]:
    """What both config.yaml and the checkpoints record of the run."""
    history = [*run.start.history, *(change.record(run.start.step) for change in run.changes)]
    earlier = run.start.earlier
    return {
        "unordered_by_default": bool(earlier and earlier.unordered_by_default) and not run.job.arithmetic.fixed_order,
        "inputs": run.inputs,
        "changes": [redact.stored_change(record) for record in history],
        **asdict(run.job.arithmetic),
    }


def _checkpoints(run: Run, facts: dict[str, Any], skipped: SkippedSteps) -> Checkpoints:
    job, config = run.job, run.job.config
    entry = Entry(
        config=for_checkpoint(config),
        card=run.task.card,
        data=str(run.inputs["train"]),
        seen=run.splits.seen.packed(),
        divides_by_weight=run.data.step_weight is not None,
        **facts,
    )
    folder = job.directory.checkpoints if config.trainer.enable_checkpointing else None
    checkpoints = Checkpoints(
        config.checkpoint, folder, config.trust_checkpoint, job.watchdog.activity, entry, run.claim, skipped, run.base
    )
    if run.start.is_own and not run.changes:
        checkpoints.saved = run.start.step, run.state.validated
    return checkpoints


def _adopted(run: Run) -> dict[str, Callback]:
    """The user's callbacks, as the task wants the Trainer to get them. One that ends a step may read what it logged."""
    own = run.own_callbacks.by_name
    run.task.logged_values.every_step = is_overridden("on_train_batch_end", run.task, LightningModule) or any(
        is_overridden("on_train_batch_end", each, Callback) for each in own.values()
    )
    return adopt_callbacks(run.task, own)


def _fitting_saved_state(run: Run) -> list[Callback]:
    start = run.start
    if not start.earlier:
        return []
    before, now = Timeline.of(start.earlier.config.trainer, len(run.data.plan)), run.data.timeline
    stretched = (before.planned, before.steps_per_epoch) != (now.planned, now.steps_per_epoch)
    changed = [change.key for change in run.changes]
    return [OptimizerState(changed, start.group_sizes, stretched or not start.schedulers_stepped)]
