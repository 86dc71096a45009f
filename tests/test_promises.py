"""What every task inherits. A new YAML file in conf/task is picked up, and runs with its own defaults."""

import launching  # noqa: F401  (its server imports more ahead)
import pytest
from ordinary_modules import job
from sentence_models import embedding_job
from tagged_words import entity_job

from samestep.config.project import CONF
from samestep.testing import Promises

SMALL = {"image_classification": "image", "text_classification": "text", "causal_lm": "lm"}  # fixtures


class TestPromises(Promises):
    conf = CONF

    @pytest.fixture(scope="module")
    @classmethod
    def small(cls, task, request, tmp_path_factory):
        if task == "lightning":  # tests/test_lightning_promises.py has the other modules.
            return job("classifier", noisy=True)
        if task == "token_classification":
            return entity_job(request.getfixturevalue("bert"), tmp_path_factory.mktemp("entities"))
        if task == "embedding":
            return embedding_job(request.getfixturevalue("bert"), tmp_path_factory.mktemp("triplets"))
        return request.getfixturevalue(SMALL[task]) if task in SMALL else []
