"""What every task inherits. A new YAML file in conf/task is picked up, and runs with its own defaults."""

import launching  # noqa: F401  (its server imports more ahead)
import pytest

from samestep.config.project import CONF
from samestep.testing import Promises

SMALL = {"image_classification": "image", "text_classification": "text", "causal_lm": "lm"}  # fixtures


class TestPromises(Promises):
    conf = CONF

    @pytest.fixture(scope="module")
    @classmethod
    def small(cls, task, request):
        return request.getfixturevalue(SMALL[task]) if task in SMALL else []
