"""Which problem a task has. One whose own code assumes a class for each sample is refused any other."""

from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.tasks.problems.base import Problem
from samestep.tasks.problems.multilabel import MultiLabel
from samestep.tasks.problems.regression import Regression

PROBLEMS: dict[str, type[Problem]] = {"multilabel": MultiLabel, "regression": Regression}


def choose_problem(task: Task) -> Problem | None:
    """None stands for multiclass."""
    name = task.config.task.get("problem", "multiclass")
    owner = next(kind for kind in type(task).__mro__ if vars(kind).keys() & {"problems", "read", "measure"})
    if name not in vars(owner).get("problems", ("multiclass",)):
        raise UserError(
            f"{owner.__name__} does not take task.problem={name}. A task with its own read or measure lists those "
            'that it takes, as in problems = ("multiclass", "multilabel", "regression").'
        )
    trained = task.card.get("problem", "multiclass")
    if "labels" in task.card and trained != name:
        raise UserError(f"the model was trained with task.problem={trained}, which cannot change. Leave it out.")
    if name not in PROBLEMS:
        return None
    task.card["problem"] = name
    return PROBLEMS[name](task)
