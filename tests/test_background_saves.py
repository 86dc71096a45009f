"""Saves that are written while training goes on."""

import pytest
import torch
from launching import train
from slow_writes import hold

from samestep.checkpoint.saving import host_copy
from samestep.processes import INTERRUPTED


@pytest.fixture(scope="module")
def job(text):
    """It saves after step 4, and at its end."""
    return [*text, "trainer.max_steps=7", "checkpoint.every_n_steps=4", "trainer.limit_val_batches=0"]


def planted(step, sigterm):
    return f"+callbacks.planted={{_target_:samestep.testing.promises.Fault,step:{step},sigterm:{sigterm}}}"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_goes_on_and_the_file_holds_its_own_step(job, strategy, tmp_path):
    job = [*job, f"strategy={strategy}", "model.ema_decay=0.9"]
    held = train(tmp_path / "held", *job, hold(step=6), layout=(2, 1)).ok()
    waiting = train(tmp_path / "waiting", *job, "checkpoint.background=false", layout=(2, 1)).ok()
    assert (held.path / "held0").read_text() == ""
    for name in ("previous", "last"):
        found, expected = held.checkpoint(name), waiting.checkpoint(name)
        if strategy == "fsdp":  # These are the folder's tensors alone.
            torch.testing.assert_close(found, expected, atol=0, rtol=0)
        else:
            assert_same_state(found, expected)
    assert not list(held.path.glob("checkpoints/.*"))


def assert_same_state(found, expected):
    assert found["global_step"] == expected["global_step"]
    assert found["callbacks"]["Checkpoints"] == expected["callbacks"]["Checkpoints"]
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], atol=0, rtol=0)
    ours, theirs = found["optimizer_states"][0], expected["optimizer_states"][0]
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_failed_write_ends_the_run_before_its_next_save(job, strategy, tmp_path):
    job = [*job, f"strategy={strategy}", "trainer.max_steps=999", "checkpoint.every_n_steps=null"]
    job += ["trainer.limit_val_batches=1", "trainer.val_check_interval=4", "trainer.check_val_every_n_epoch=null"]
    run = train(tmp_path, *job, hold(step=5, fail=True), layout=(2, 1))
    assert run.code == 1 and f"cannot write {tmp_path}/checkpoints/last.ckpt" in run.last_line, run.output
    assert "No space left" in run.last_line and "while saving" not in run.last_line


@pytest.mark.parametrize(("sigterm", "code", "steps"), [(True, INTERRUPTED, [4, 6]), (False, 1, [4])])
def test_a_signal_and_a_failure_wait_for_the_write(job, sigterm, code, steps, tmp_path):
    run = train(tmp_path, *job, hold(step=5, seconds=1.5), planted(5, sigterm), layout=(2, 1))
    assert run.code == code, run.output
    assert sorted(run.checkpoint(path.stem)["global_step"] for path in tmp_path.glob("checkpoints/*")) == steps


def test_the_copy_keeps_tied_weights_tied_and_shares_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    state = {"state_dict": model.state_dict(), "callback": {"seen": [1], "sparse": torch.eye(2).to_sparse()}}
    copy = host_copy(state)
    state["callback"]["seen"].append(2)
    weights = copy["state_dict"]
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr() != model[0].weight.data_ptr()
    assert weights._metadata and copy["callback"]["seen"] == [1] and copy["callback"]["sparse"].is_sparse


def test_the_copy_does_not_walk_through_a_files_bytes():
    class Whole(bytes):
        def __iter__(self):
            raise AssertionError("walked byte by byte")

    assert host_copy({"card": {"tokenizer.json": Whole(b"{}")}}) == {"card": {"tokenizer.json": b"{}"}}
