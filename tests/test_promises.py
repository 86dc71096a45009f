"""What every task inherits. A new YAML file in conf/task is picked up, and runs with its own defaults."""

import pytest
from launching import assert_same_run, distance, forked, train
from probes import probe

from samestep.processes import INTERRUPTED
from samestep.run.compose import CONF

# Fixtures, for tasks with large defaults.
SMALL = {"image_classification": "image", "text_classification": "text", "causal_lm": "lm"}


@pytest.fixture(scope="module", params=sorted(path.stem for path in (CONF / "task").glob("*.yaml")))
def job(request):
    small = request.getfixturevalue(SMALL[request.param]) if request.param in SMALL else []
    return [f"task={request.param}", *small, "trainer.max_steps=6", "trainer.precision=64-true", "data.num_workers=1"]


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), *job, "data.num_workers=0", layout=(1, 4)).ok()


@pytest.mark.parametrize("layout", [(2, 2), (4, 1)])
def test_same_step_on_any_layout(job, reference, layout, tmp_path):
    assert_same_run(train(tmp_path, *job, layout=layout).ok(), reference, 1e-9)


def test_same_step_on_three_ranks(job, reference, tmp_path):
    alone, spread = (train(tmp_path / str(layout[0]), *job, layout=layout).ok() for layout in [(1, 3), (3, 1)])
    assert_same_run(spread, alone, 1e-9)


def test_another_seed_gives_another_run(job, reference, tmp_path):
    assert distance(train(tmp_path, *job, "seed=1", layout=(1, 4)).ok().weights, reference.weights) > 1e-6


def test_exact_metrics_at_any_rank_count(reference, tmp_path):
    last = reference.path / "checkpoints" / "last.ckpt"
    scored = forked("eval", f"ckpt_path={last}", path=tmp_path, ranks=3).ok().result
    expected = {name: value for name, value in reference.result.items() if name.startswith("val/")}
    assert {name: scored[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_exact_resume_on_other_layouts(job, reference, tmp_path):
    assert train(tmp_path, *job, probe("Fault", action="SIGTERM", step=0), layout=(2, 2)).code == INTERRUPTED
    assert train(tmp_path, *job, probe("Fault", action="SIGTERM", step=2), layout=(4, 1)).code == INTERRUPTED
    assert_same_run(train(tmp_path, *job, layout=(1, 4)).ok(), reference, 1e-9)


def test_a_rank_that_fails_is_named(job, tmp_path):
    run = train(tmp_path, *job, probe("Fault", action="raise", step=1, rank=1), layout=(2, 1))
    assert run.code == 1 and run.result["status"] == "failed"
    assert run.last_line.startswith("error: rank 1 on") and run.last_line.endswith("ValueError: planted")
