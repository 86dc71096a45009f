"""The callback that observes a run, and withdraws its claim for what it sees."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from samestep.adapter.step import ModuleStepper
from samestep.batching.arithmetic import Arithmetic
from samestep.callbacks.claim import Claim
from samestep.callbacks.step_end import StepEnd
from samestep.engine.reasons import BENCHMARK
from samestep.engine.step import Observer
from samestep.observers.calls import Calls
from samestep.observers.kernels import Complaints
from samestep.observers.state import StateWatch
from samestep.observers.unsaved import Unsaved

FIRST_STEPS = 3  # of each process. One shows what changes, and a warm-up may keep the weights still in the next.
LATER_LOOKS = 128  # Two steps are looked at from here on, and from each doubling, for what begins after a warm-up.
TURNED_OFF = "the run's own code turns torch's deterministic algorithms off. Leave that to trainer.deterministic."
REFREEZES = "the micro-batches of one step train different parameters. Freeze and unfreeze them by global_step."


class Watch(Callback, Observer):
    state_watch: StateWatch  # These two are there once a run in the fixed order trains.
    unsaved: Unsaved

    def __init__(self, claim: Claim, arithmetic: Arithmetic, step_end: StepEnd) -> None:
        self.claim = claim
        self.arithmetic = arithmetic
        self.step_end = step_end
        self.complaints = Complaints(self._on_operation)
        self.calls = Calls(self._on_finding)
        self.steps = 0  # that this process has begun
        self.saved: dict[str, str] = {}  # for `Unsaved`. A checkpoint has them only if there are any.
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
        if self.arithmetic.fixed_order:
            task.stepper.observer = self
            task.stepper.keeps_pace = self.arithmetic.deterministic_kernels == "warn"

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        self.saved = checkpoint.get("unsaved", {})

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        if self.arithmetic.fixed_order and (changed := self.unsaved.changed()):
            checkpoint["unsaved"] = changed

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not self.arithmetic.fixed_order:
            return
        self.weights = list(task.parameters())
        schedule = task.stepper.schedule
        collected = {}
        receivers = self.step_end.receivers
        roots: dict[str, object] = {"": task}
        if isinstance(task.stepper, ModuleStepper):
            collected = task.stepper.collected.habits
            roots = {key: habits.holder for key, habits in collected.items()}
            if task.sources.transfer_hooks and task.sources.datamodule:
                roots["datamodule"] = task.sources.datamodule
            receivers = task.hooks.receivers("on_train_batch_end")
        receivers[:] = map(self._watched, receivers)
        roots["optimizer"] = schedule.optimizer
        roots["schedule"] = SimpleNamespace(schedulers=[each.scheduler for each in schedule.schedulers])
        self.state_watch = StateWatch(roots, collected)
        self.unsaved = Unsaved(self.state_watch, self.saved)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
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
        if self.steps and not self.has_validated:
            self.has_validated = True
            self.validation.enter_context(self.state_watch.validation())

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.validation.close()
        if self.has_validated:
            self._hear_state_watch()

    def making_optimizer(self) -> contextlib.AbstractContextManager[None]:
        return self.calls.watching("the optimizer's setup")

    @contextlib.contextmanager
    def gradient(self) -> Iterator[None]:
        self.steps += 1
        self.trained = set()
        if self.steps == 1:
            self.unsaved.before_first_step()
        if self.claim.state.step_follows_ranks:
            yield
        else:
            with self.state_watch.close_look() if self._is_due() else self.state_watch.glance():
                yield
            if self._is_due():
                self.state_watch.note_iterators(self.calls.takers)
            self._hear_state_watch()
        if self._is_due():
            self.claim.share()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._is_looking():
            with self.state_watch.tracing(), self.calls.watching("the step"):
                yield
        else:
            yield
        self.trained.add(tuple(weight.requires_grad for weight in self.weights))
        if len(self.trained) > 1:
            self._withdraw(REFREEZES)

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        if self._is_looking():
            return self.calls.watching("the step")
        return contextlib.nullcontext()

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

    def _is_due(self) -> bool:
        """Whether the step under way gets a close look. All ranks agree."""
        is_later_look = self.steps >= LATER_LOOKS and (self.steps // 2).bit_count() == 1
        return self.steps <= FIRST_STEPS or is_later_look

    def _is_looking(self) -> bool:
        return self._is_due() and not (self.claim.state.step_follows_ranks or self.calls.met_compiled)

    def _hear_state_watch(self) -> None:
        lost = self.unsaved.lost()
        if lost and self.claim.holds:  # It is too late to refuse.
            reason = f"the resume has lost {lost[0]}, which a hook had changed. Save it in on_save_checkpoint."
            self.claim.withdraw(reason, refusable=False)
        for reason in self.state_watch.reasons[:1]:
            self._on_finding(reason, follows_ranks=True)

    def _on_finding(self, reason: str, follows_ranks: bool) -> None:
        self.claim.state.step_follows_ranks |= follows_ranks
        self._withdraw(reason)

    def _on_operation(self, name: str) -> None:
        self._withdraw(f"{name} has no deterministic kernel. Replace that operation.")

    def _withdraw(self, reason: str) -> None:
        """One cause often has several signs, and the first is enough."""
        if self.claim.holds or self.claim.refuses:
            self.claim.withdraw(reason)
