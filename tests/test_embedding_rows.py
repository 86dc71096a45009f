"""On a CPU, DDP's ranks exchange only those rows of a large embedding table that they have used."""

import json

import pytest
from launching import assert_same_run, train
from probes import probe
from torch import nn

from samestep.parallel.rows import SMALLEST, large_tables


def test_the_step_is_that_of_one_process_and_far_less_is_sent(text, tmp_path):
    job = [*text, "model.pretrained=false", f"model.options.vocab_size={SMALLEST // 16}", "trainer.precision=64-true"]
    job += ["trainer.max_steps=4", "trainer.limit_val_batches=0", "trainer.deterministic=false"]
    alone = train(tmp_path / "alone", *job, layout=(1, 6)).ok()
    spread = train(tmp_path / "spread", *job, probe("Collectives"), layout=(3, 2)).ok()
    assert_same_run(spread, alone, 1e-9)
    sizes = [size for line in (spread.path / "collectives0").read_text().splitlines() for _, size in json.loads(line)]
    assert max(sizes) == SMALLEST // 16


@pytest.mark.parametrize("change", [None, "tied", "frozen"])
def test_only_a_table_whose_gradient_is_mostly_zero_counts(change):
    model = nn.Sequential(nn.Embedding(SMALLEST, 1), nn.Embedding(9, 1), nn.Linear(1, SMALLEST))
    if change == "tied":
        model[2].weight = model[0].weight
    model[0].requires_grad_(change != "frozen")
    assert large_tables(model) == (set() if change else {model[0].weight})
