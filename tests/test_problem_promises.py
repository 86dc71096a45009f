"""The promises under task.problem. Each problem's code is the same for images and for texts."""

import launching  # noqa: F401  (its server imports more ahead)
import pytest
from conftest import write_table
from problem_data import image_numbers, label_sets

from samestep.config.project import CONF
from samestep.testing import Promises


class TestProblems(Promises):
    conf = CONF
    # These have nothing to do with the loss or the scores.
    test_a_rank_that_fails_is_named = test_another_seed_gives_another_run = test_same_step_on_three_ranks = None

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("task", ["text_classification", "image_classification"], scope="module")

    @pytest.fixture(scope="module")
    @classmethod
    def small(cls, task, text, image, tmp_path_factory):
        root = tmp_path_factory.mktemp(task)
        if task == "image_classification":
            return [*image, f"data.root={image_numbers(root)}", "task.problem=regression"]
        for split, count in [("train", 29), ("val", 11)]:
            write_table(root / f"{split}.csv", [(text, "|".join(labels)) for text, labels in label_sets(count, count)])
        problem = ["task.problem=multilabel", "data.label_separator=|", "task.class_weights=true"]
        return [*text, f"data.root={root}", *problem]
