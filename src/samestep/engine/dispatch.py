"""A shorter way for Lightning to call the hooks of a training step. tests/test_private_parts.py pins what it replaces.

Lightning names each call for its profiler and for its own `self.log`, also for a callback that leaves the hook alone.
A step has about a hundred such calls, which cost a small model a fifth of its time.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning import Callback
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call

OF_A_STEP = {
    *("batch_to_device", "on_train_batch_start", "training_step", "on_train_batch_end"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step"),
}


class _ToCallbacks:
    def __init__(self) -> None:
        self.callbacks: list[Any] = []
        self.listening: dict[str, list[Any]] = {}  # by hook, those of them that define it

    def __call__(self, trainer: Any, hook: str, *arguments: Any, **options: Any) -> None:
        if trainer.callbacks != self.callbacks:
            self.callbacks, self.listening = list(trainer.callbacks), {}
        if hook not in self.listening:
            methods = [(each, getattr(each, hook)) for each in self.callbacks]
            unchanged = getattr(Callback, hook)
            self.listening[hook] = [
                each for each, method in methods if callable(method) and getattr(method, "__func__", 0) is not unchanged
            ]
        for callback in self.listening[hook]:
            getattr(callback, hook)(trainer, trainer.lightning_module, *arguments, **options)


def _to_module(trainer: Any, hook: str, *arguments: Any, pl_module: Any = None, **options: Any) -> Any:
    method = getattr(trainer.lightning_module if pl_module is None else pl_module, hook)
    return method(*arguments, **options) if callable(method) else None


def _to_strategy(trainer: Any, hook: str, *arguments: Any, **options: Any) -> Any:
    return getattr(trainer.strategy, hook)(*arguments, **options)


def _only_the_batch(options: dict[str, Any], batch: Any, index: int) -> dict[str, Any]:
    """Lightning would read the signature of `training_step` in every step."""
    return options | {"batch": batch}


REPLACED = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")


@contextlib.contextmanager
def short_dispatch(own: Any, task: Any) -> Iterator[None]:
    """For this Trainer alone, and only if it has no profiler."""

    def either(short: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        def dispatch(trainer: Any, hook_name: str, *arguments: Any, **options: Any) -> Any:
            way = short if trainer is own and hook_name in OF_A_STEP else usual
            return way(trainer, hook_name, *arguments, **options)

        return dispatch

    usual = {name: getattr(call, name) for name in REPLACED}
    if isinstance(own.profiler, PassThroughProfiler):
        own.fit_loop.epoch_loop._build_kwargs = _only_the_batch
        task._call_batch_hook = lambda hook, *arguments: getattr(task, hook)(*arguments)  # Our data modules have none.
        shorts: list[Callable[..., Any]] = [_ToCallbacks(), _to_module, _to_strategy]
        vars(call).update({name: either(short, usual[name]) for name, short in zip(REPLACED, shorts, strict=True)})
    try:
        yield
    finally:
        vars(call).update(usual)
        vars(task).pop("_call_batch_hook", None)
