"""The callback that observes a run, and withdraws its claim for what it sees."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from samestep.adapter.step import ModuleStepper
from samestep.batching.arithmetic import Arithmetic
from samestep.callbacks.claim import Claim
from samestep.engine.reasons import BENCHMARK
from samestep.engine.step import Observer
from samestep.observers.calls import Calls
from samestep.observers.kernels import Complaints
from samestep.observers.state import StateWatch

FIRST_STEPS = 3  # of each process. One shows what changes, and a warm-up may keep the weights still in the next.
TURNED_OFF = "the run's own code turns torch's deterministic algorithms off. Leave that to trainer.deterministic."


class Watch(Callback, Observer):
    state_watch: StateWatch

    def __init__(self, claim: Claim, arithmetic: Arithmetic) -> None:
        self.claim = claim
        self.arithmetic = arithmetic
        self.complaints = Complaints(self._on_operation)
        self.calls = Calls(self._on_finding)
        self.steps = 0  # that this process has begun

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Around training."""
        if self.claim.is_made:
            return self.complaints.listening()
        return contextlib.nullcontext()

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not self.arithmetic.fixed_order:
            return
        schedule = task.stepper.schedule
        collected = {}
        roots: dict[str, object] = {"": task}
        if isinstance(task.stepper, ModuleStepper):
            collected = task.stepper.collected.habits
            roots = {key: habits.holder for key, habits in collected.items()}
        roots["optimizer"] = schedule.optimizer
        roots["schedule"] = SimpleNamespace(schedulers=[each.scheduler for each in schedule.schedulers])
        self.state_watch = StateWatch(roots, collected)
        task.stepper.observer = self
        task.stepper.keeps_pace = self.arithmetic.deterministic_kernels == "warn"

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.complaints.renew()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not torch.are_deterministic_algorithms_enabled():
            self._withdraw(TURNED_OFF)
        if pl_module.device.type != "cpu" and torch.backends.cudnn.benchmark:
            self._withdraw(BENCHMARK)

    @contextlib.contextmanager
    def gradient(self) -> Iterator[None]:
        self.steps += 1
        is_early = self.steps <= FIRST_STEPS
        if self.claim.state.step_follows_ranks:
            yield
        else:
            with self.state_watch.close_look() if is_early else self.state_watch.glance():
                yield
            if self.state_watch.reasons:
                self._on_finding(self.state_watch.reasons[0], follows_ranks=True)
        if is_early:
            self.claim.share()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._is_looking():
            with self.state_watch.tracing(), self.calls.watching():
                yield
        else:
            yield

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        if self._is_looking():
            return self.calls.watching()
        return contextlib.nullcontext()

    def _is_looking(self) -> bool:
        return self.steps <= FIRST_STEPS and not (self.claim.state.step_follows_ranks or self.calls.met_compiled)

    def _on_finding(self, reason: str, follows_ranks: bool) -> None:
        self.claim.state.step_follows_ranks |= follows_ranks
        self._withdraw(reason)

    def _on_operation(self, name: str) -> None:
        self._withdraw(f"{name} has no deterministic kernel. Replace that operation.")

    def _withdraw(self, reason: str) -> None:
        """One cause often has several signs, and the first is enough."""
        if self.claim.holds or self.claim.refuses:
            self.claim.withdraw(reason)
