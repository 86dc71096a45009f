"""The promises as pytest tests, for the tasks of any project. docs/start/new-project.md shows their use."""

from samestep.testing.promises import Promises
from samestep.testing.runs import Run, assert_same_run

__all__ = ["Promises", "Run", "assert_same_run"]
