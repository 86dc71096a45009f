"""Making the task that a config names."""

import sys
from typing import Any

import hydra
from lightning import Callback

from samestep.config.checks import refuse_division
from samestep.config.schema import Config
from samestep.distributed.group import in_turn
from samestep.distributed.topology import Topology
from samestep.engine.predicting import check_predict_keys
from samestep.engine.protocols import WrapsModule
from samestep.engine.settings import FirstWeights
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.seeds import reseed

RETIRED_HOOKS = """assemble checked_measure measure_micro_batch finish_gradient apply_optimizer predicted_columns
add_logged_scores brings_loaders divides_by_weight prepare_on_node adopt_callbacks load_extras running_state
named_model has_own_optimizer has_plain_optimizer position_of is_logged wants_logs"""


def build_task(
    config: Config,
    card: dict[str, Any] | None = None,
    topology: Topology | None = None,
    turn: str = "downloaded",
    baseline: bool = False,
) -> Task:
    """With a `topology`, on every rank at once, and what the task downloads is there afterwards.

    A job that builds a second task gives another name for the ranks' `turn`. A `baseline` will be used untrained.
    """
    kind = task_class(config)
    reseed(config.seed, "data")
    task = kind(config, card)
    if not config.ckpt_path:  # A checkpoint must open whatever it has stored.
        check_predict_keys(task, config.predict)
    if baseline or (card is None and config.checkpoint.trainable_only is True):
        task.weight_origins.observe()
    if isinstance(task, WrapsModule):
        refuse_division(config)
        if topology:
            with in_turn(topology, name=turn):
                with task.weight_origins.watching():
                    task.wrapped_module()
                if topology.local_rank == 0:
                    task.prepare_on_node(first_of_job=topology.rank == 0)
    return task


def task_class(config: Config) -> type[Task]:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        module, _, name = config.task._target_.rpartition(".")
        cause = error.__cause__ or error
        if module in sys.modules and getattr(cause, "name", None) == config.task._target_:
            raise UserError(f"{module} has no task {name}.{did_you_mean(name, vars(sys.modules[module]))}") from error
        raise UserError(f"cannot import the task {config.task._target_}: {cause}") from error
    if not issubclass(kind, Task):
        raise UserError(f"task._target_={config.task._target_} is no subclass of samestep's Task.")
    for name in RETIRED_HOOKS.split():
        if hasattr(kind, name) and not issubclass(kind, WrapsModule):
            raise UserError(f"{kind.__name__} defines {name}, which nothing calls. See docs/guides/adding-a-task.md.")
    return kind


def wraps_module(config: Config) -> bool:
    """Before there is a task to ask."""
    return issubclass(task_class(config), WrapsModule)


def adopt_callbacks(task: Task, callbacks: dict[str, Callback]) -> dict[str, Callback]:
    """The user's callbacks by name, as the Trainer should get them."""
    return task.adopt_callbacks(callbacks) if isinstance(task, WrapsModule) else callbacks


def close_data(task: Task) -> None:
    """After the job's last use of it. One stage's data may be the very data that another's teardown would close."""
    if isinstance(task, WrapsModule):
        task.close_data()


def describe_model(task: Task) -> str:
    model = task.config.model
    name = model._target_ or model.name or type(task).__name__
    if FirstWeights.of(task.config).file:
        return f"{name}, from {model.weights}"
    return name if model._target_ else f"{name}, {'pretrained' if model.pretrained else 'from scratch'}"
