"""The callback that observes a run: it has what a step changes move once, and withdraws the claim for all else."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from samestep.adapter.step import ModuleStepper
from samestep.batching.arithmetic import Arithmetic
from samestep.batching.loader import MicroBatch, Step, training_data
from samestep.callbacks.claim import Claim
from samestep.callbacks.step_end import StepEnd
from samestep.collectives import gather, ranks
from samestep.engine.guard import Skip
from samestep.engine.reasons import BENCHMARK
from samestep.engine.step import Observer, StartAgain
from samestep.errors import UserError
from samestep.observers import as_under_ddp
from samestep.observers.calls import Calls
from samestep.observers.kept import Kept
from samestep.observers.kernels import Complaints
from samestep.observers.moving import MovingState
from samestep.observers.places import find_places, moved_by_schedulers
from samestep.observers.state import StateWatch
from samestep.observers.unsaved import Unsaved

log = logging.getLogger(__name__)
FIRST_STEPS = 3  # of each process. One shows what changes, and a warm-up may keep the weights still in the next.
LATER_LOOKS = 128  # Two steps are looked at from here on, and from each doubling, for what begins after a warm-up.
TURNED_OFF = "the run's own code turns torch's deterministic algorithms off. Leave that to trainer.deterministic."

REFREEZES = "the micro-batches of one step train different parameters. Freeze and unfreeze them by global_step."


class Watch(Callback, Observer):
    task: Any
    state_watch: StateWatch  # These three are there once it trains.
    moving: MovingState
    unsaved: Unsaved

    def __init__(self, claim: Claim, arithmetic: Arithmetic, step_end: StepEnd, is_built_in: bool) -> None:
        """A built-in task's step is known, and so is looked at only for the claim."""
        self.claim = claim
        self.arithmetic = arithmetic
        self.step_end = step_end
        self.is_built_in = is_built_in
        self.is_on = arithmetic.fixed_order
        self.complaints = Complaints(self._on_operation)
        self.calls = Calls(self._on_finding, self._on_collective)
        self.steps = 0  # that this process has begun
        self.saved: dict[str, Any] = {}  # of the checkpoint. It has these entries only if they hold anything.
        self.weights: list[torch.Tensor] = []
        self.trained: set[tuple[bool, ...]] = set()  # which of them, after each forward pass of this step
        self.has_validated = False
        self.validation = contextlib.ExitStack()

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Around training."""
        if self.claim.is_made:
            return self.complaints.listening()
        return contextlib.nullcontext()

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        self.task = task
        self.is_on |= not (self.is_built_in or task.config.strategy.compile)
        if self.is_on:
            task.stepper.observer = self
            task.stepper.keeps_pace = self.arithmetic.fixed_order and self.arithmetic.deterministic_kernels == "warn"

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        self.saved = {name: checkpoint[name] for name in ("unsaved", "moving") if name in checkpoint}

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        if self.arithmetic.fixed_order and (changed := self.unsaved.changed()):
            checkpoint["unsaved"] = changed
        if self.is_on and self.moving.places:
            checkpoint["moving"] = self.moving.state_dict()

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not self.is_on:
            return
        self.weights = list(task.parameters())
        self.first_step, self.layout = task.global_step, training_data(trainer).layout
        stepper, schedule = task.stepper, task.stepper.schedule
        collected = {}
        receivers = self.step_end.receivers
        roots: dict[str, object] = {"": task}
        if isinstance(stepper, ModuleStepper):
            collected = stepper.collected.habits
            roots = {key: habits.holder for key, habits in collected.items()}
            if task.sources.transfer_hooks and task.sources.datamodule:
                roots["datamodule"] = task.sources.datamodule
            receivers = task.hooks.receivers("on_train_batch_end")
            self.calls.is_seated = lambda: stepper.objective.gathers
        if self.arithmetic.fixed_order:
            receivers[:] = map(self._watched, receivers)
        roots |= {f"optimizer{number or ''}": each for number, each in enumerate(schedule.optimizers)}
        roots["schedule"] = SimpleNamespace(schedulers=[each.scheduler for each in schedule.schedulers])
        self.state_watch = StateWatch(roots, collected, stepper.updated_in_step())
        self.moving = MovingState(task, roots, copies_weights=not self.is_built_in)
        if "moving" in self.saved:
            self.moving.load_state_dict(self.saved["moving"])
            self.state_watch.leave_out(self.moving.places)
        self.unsaved = Unsaved(self.state_watch, self.saved.get("unsaved", {}))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self.claim.is_made:
            self.complaints.renew()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not torch.are_deterministic_algorithms_enabled():
            self._withdraw(TURNED_OFF)
        if pl_module.device.type != "cpu" and torch.backends.cudnn.benchmark:
            self._withdraw(BENCHMARK)
        if self.steps == 1:
            self.unsaved.after_first_step()
            self._hear_state_watch()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self.steps and not self.has_validated and self.arithmetic.fixed_order:
            self.has_validated = True
            self.validation.enter_context(self.state_watch.validation())

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.validation.close()
        if self.has_validated:
            self._hear_state_watch()

    def making_optimizer(self) -> contextlib.AbstractContextManager[None]:
        self.step: Step | None = None
        return self.calls.watching("the optimizer's setup")

    @contextlib.contextmanager
    def gradient(self, step: Step) -> Iterator[None]:
        if not self.steps:
            self.unsaved.before_first_step()
        watch, moving, steps = self.state_watch, self.moving, self.task.global_step - self.first_step + 1
        if steps != self.steps and self._is_due(steps):
            self.changed_before = set(watch.suspects)
        self.step, self.steps = step, steps
        self.trained = set()
        if not self._is_due(steps):
            if moving.places or moving.spare:
                moving.compared = {}
                moving.begin(looks=False)
            with watch.glance():
                yield
            self._finish_moving(step)
            self._hear_state_watch()
            if watch.moved:  # The ranks agree on it at the next close look.
                self._on_finding(_late(watch.moved), follows_ranks=True)
            return

        if watch.updated and self.layout.has_several:
            places = find_places(watch.roots).items()
            moving.compared = {path: each for path, each in places if watch.is_updated(each) and each.depth == 0}
        moving.begin(looks=self.layout.has_several)
        try:
            with watch.close_look():
                yield
            self._look_again(step)
        except StartAgain:
            moving.take_back_all()
            raise
        watch.note_iterators(self.calls.takers)
        self._hear_state_watch()
        self._settle(step)
        self._finish_moving(step)
        self.claim.share()

    def _look_again(self, step: Step) -> None:
        """On every rank at once. Only a second pass shows whether one computes with what the first has left."""
        watch, stepper = self.state_watch, self.task.stepper
        if not self.layout.has_several or step.leaves > ranks():
            return
        if not any(gather(bool(watch.untraced(self.changed_before)))):
            return
        kept = [Kept(place) for path, place in watch.places.items() if path in watch.suspects]
        gradients = [weight.grad for weight in self.weights]
        for weight in self.weights:
            weight.grad = None
        with stepper.rehearsal(step.micro_batches[0]) as micro:
            stepper.objective.forward(step, 0, micro)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        for each in kept:
            each.put_back()
        stepper.seed_for_update()

    def _settle(self, step: Step) -> None:
        """On every rank at once, after a close look. Starts the step again if it has shown something new."""
        watch, moving = self.state_watch, self.moving
        new = set().union(*gather(watch.moved))
        is_unsearched, starts_again = bool(new), False
        if moving.search:
            new |= moving.adopt_writers()
            starts_again = bool(moving.writers)
        if not (new or starts_again):
            return
        can_take_back = self.layout.has_several and all(gather(new <= moving.spare.keys()))
        late = new
        if can_take_back and self.steps <= FIRST_STEPS:
            late = new & (self.changed_before | (watch.found_late - moved_by_schedulers(watch.places, new)))
        if late and self.layout.has_several:
            self._withdraw(_late(late))
        if can_take_back:
            moving.take_back_all()
        moving.add(new)
        watch.leave_out(moving.places)
        if not can_take_back:
            moving.count_as_run(step)
            return
        if is_unsearched:
            moving.look_for_writers()
        raise StartAgain

    def _finish_moving(self, step: Step) -> None:
        moving = self.moving
        if not (moving.places or moving.compared) or not self.layout.can_differ:
            return
        for path in sorted(moving.finish()):
            if path in moving.compared:
                raise UserError(
                    f"the micro-batches of one step leave different values in {path}. Take every gradient with "
                    "self.manual_backward, which adds up those of the whole batch."
                )
            reason = as_under_ddp.state_reason(path, moving.is_number(path), step)
            self._on_finding(reason, follows_ranks=True)

    @contextlib.contextmanager
    def forward_pass(self, micro: MicroBatch) -> Iterator[None]:
        moves = self.layout.can_differ and (self.moving.places or self.moving.compared)
        with self.moving.forward_pass(micro) if moves else contextlib.nullcontext():
            if self._is_looking():
                with self.state_watch.tracing(), self.calls.watching("the step"):
                    yield
            else:
                yield
        if not self.state_watch.updated:
            self.trained.add(tuple(weight.requires_grad for weight in self.weights))
        if len(self.trained) > 1:
            self._withdraw(REFREEZES)

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        if self._is_looking():
            return self.calls.watching("the step")
        return contextlib.nullcontext()

    def take_back_if(self, skip: Skip) -> None:
        self.moving.take_back_if(skip)

    def _watched(self, hook: Callable[..., None]) -> Callable[..., None]:
        def on_train_batch_end(outputs: Any, batch: Any, *others: Any) -> None:
            if not self._is_looking():
                hook(outputs, batch, *others)
                return
            own = [value for name, value in outputs.items() if name != "loss"]
            with self.state_watch.end_of_step(given=[own, batch]):
                hook(outputs, batch, *others)
            self._hear_state_watch()

        return on_train_batch_end

    def _is_due(self, steps: int) -> bool:
        """Whether this process's step of that number gets a close look. All ranks agree."""
        return steps <= FIRST_STEPS or (steps >= LATER_LOOKS and (steps // 2).bit_count() == 1)

    def _is_looking(self) -> bool:
        return self._is_due(self.steps) and not self.calls.met_compiled

    def _hear_state_watch(self) -> None:
        lost = self.unsaved.lost()
        if lost and self.claim.holds:  # It is too late to refuse.
            reason = f"the resume has lost {lost[0]}, which a hook had changed. Save it in on_save_checkpoint."
            self.claim.withdraw(reason, refusable=False)
        for reason in self.state_watch.reasons[:1]:
            self._on_finding(reason, follows_ranks=True)

    def _on_collective(self, name: str, caller: str) -> None:
        if self.step is not None:
            as_under_ddp.check_collective(name, caller, self.step, training_data(self.task.trainer))
        self._on_finding(as_under_ddp.collective_reason(name, caller), follows_ranks=True)
        if isinstance(self.task.stepper, ModuleStepper):
            self.task.stepper.objective.note_collective()

    def _on_finding(self, reason: str, follows_ranks: bool) -> None:
        self.claim.state.step_follows_ranks |= follows_ranks
        self._withdraw(reason)

    def _on_operation(self, name: str) -> None:
        self._withdraw(f"{name} has no deterministic kernel. Replace that operation.")

    def _withdraw(self, reason: str) -> None:
        """One cause often has several signs, and the first is enough."""
        if self.claim.holds or self.claim.refuses:
            self.claim.withdraw(reason)


def _late(paths: set[str]) -> str:
    return (
        f"each micro-batch may have changed {min(paths)} before that was noticed. Keep it in a buffer that changes "
        "from the first step on, or change it in on_train_batch_end."
    )
