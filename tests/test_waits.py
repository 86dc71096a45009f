"""How often the host waits for the stand-in GPU in a step that is not logged. With -s, each wait is listed."""

import os
import socket
from functools import partial
from itertools import product
from typing import NamedTuple

import gpu_probes
import launching
import lightning as L
import pytest
import stand_in
import torch
from gpu_probes import seen
from launching import train
from tagged_words import entity_job

pytestmark = pytest.mark.slow
ACCUMULATION = 2
QUIET = ["trainer.max_steps=8", "trainer.log_every_n_steps=50", "trainer.limit_val_batches=0", "data.num_workers=0"]
MODULE = ["task=lightning", "model._target_=gpu_probes.Scoring"]


class Count(NamedTuple):
    waits: int
    drains: int  # those that last until the backward pass has ended, so that the GPU runs out of work
    own: list[str]  # what those in samestep's own lines do


def count(run, ranks):
    """On the rank that has most."""
    found = max((seen(run, "Waits", rank) for rank in range(ranks)), key=len)
    print(f"\n{run.path.name}:")
    own = []
    for wait in found:
        kind = "drains" if wait["drains"] else "waits"
        print(kind, wait["place"], "from", *wait["callers"])
        if wait["ours"]:
            own.append(kind)
    return Count(waits=len(found), drains=sum(wait["drains"] for wait in found), own=own)


def ours(path, job, ranks, *settings):
    job = [*job, *QUIET, "trainer.enable_checkpointing=false", gpu_probes.probe("Waits"), *settings]
    return count(train(path, *job, layout=(ranks, ACCUMULATION), env=stand_in.environment(ranks)).ok(), ranks)


def _fit_with_lightning(path, ranks, port):
    from stand_in import for_stock_lightning  # noqa: F401

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    torch.set_num_threads(1)
    trainer = L.Trainer(
        accelerator=stand_in.NAME,
        devices=ranks,
        max_steps=8,
        accumulate_grad_batches=ACCUMULATION,
        callbacks=[gpu_probes.Waits()],
        default_root_dir=path,
        enable_checkpointing=False,
    )
    trainer.fit(gpu_probes.Scoring(batch_size=8 // (ranks * ACCUMULATION)))


@pytest.mark.parametrize(
    ("name", "ranks"), [*product(["image", "text", "entities", "lm", "tallies"], [1, 2]), ("unused", 2)]
)
def test_a_default_step_waits_no_more_than_one_under_false(name, ranks, request, bert, tmp_path):
    if name in ("tallies", "unused"):
        job = [*MODULE, f"+model.options.{name}=true"]
    elif name == "entities":
        job = [*entity_job(bert, tmp_path), "data.global_batch_size=4"]
    else:
        job = [*request.getfixturevalue(name), "data.global_batch_size=4"]
    default = ours(tmp_path / "default", job, ranks)
    fastest = ours(tmp_path / "false", job, ranks, "trainer.deterministic=false")
    assert default.waits <= fastest.waits and default.drains <= fastest.drains
    if name == "tallies":  # Only the host can take a list's new item back, so it must know if the step is skipped.
        assert default.own == fastest.own == ["drains", "waits"]
    elif name != "unused":  # The ranks must find out that none has used it, as under DDP.
        assert default.own == fastest.own == ["waits"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_module_waits_no_more_than_under_stock_lightning(ranks, tmp_path):
    path = tmp_path / "stock"
    path.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        fit = partial(_fit_with_lightning, path, ranks, free.getsockname()[1])
    stock = count(launching._fork(fit, path, ranks, stand_in.environment(ranks)).ok(), ranks)
    default = ours(tmp_path / "default", MODULE, ranks)
    assert stock.waits > 0
    assert (default.waits, default.drains) == (1, 0)
    unfused = ours(tmp_path / "unfused", MODULE, ranks, "+model.options.fused=false")
    assert unfused.own == ["waits", "drains"] and unfused.waits <= stock.waits  # Its kernels cannot skip a step.


def test_sums_that_travel_without_a_wait_are_those_of_one_device(tmp_path):
    """With K = 2, the third device has only fillers."""
    job = [*MODULE, *QUIET, "+model.options.tallies=true", "trainer.deterministic=true", "data.micro_batch_size=4"]
    alone, spread = (
        train(tmp_path / str(ranks), *job, layout=(ranks, 1), env=stand_in.environment(ranks)).ok().result
        for ranks in (1, 3)
    )
    assert alone["seen"] == 8 * 8 and alone["total"] > alone["second"] > 0
    for name in ("digest", "total", "right", "seen", "second"):
        assert spread[name] == alone[name], name
