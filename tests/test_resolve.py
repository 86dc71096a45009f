"""A training job is resolved once, into a config and an arithmetic that then stay as they are."""

import pytest
import torch
from launching import train
from probes import probe

from samestep.batching.arithmetic import Arithmetic
from samestep.config.compose import compose
from samestep.distributed.topology import Topology
from samestep.run.directory import read_config
from samestep.run.job import Kept, resolve_arithmetic

FIXED, AUTO = "trainer.deterministic=true", "data.micro_batch_tokens=auto"


@pytest.mark.parametrize(
    ("overrides", "kept", "expected"),
    [
        (["trainer.accumulate_grad_batches=2"], (), (True, 6, None, 7, "warn")),
        ([AUTO], (5, 2), (True, 5, 8192, 2, "warn")),
        (["trainer.micro_batches=4", "data.micro_batch_size=2"], (5, 2), (True, 4, None, 2, "warn")),
        (["trainer.deterministic=false", "data.micro_batch_size=8", AUTO], (), (False, 6, 8192, 7, False)),
        ([FIXED], (), (True, 3, None, 1, True)),
        ([FIXED, "data.micro_batch_size=8", AUTO], (), (True, 4, 8192, 1, True)),
        ([FIXED, AUTO], (), (True, 1, 8192, 1, True)),
        (["trainer.deterministic=warn", "trainer.threads=2"], (5, 3), (True, 5, None, 2, "warn")),
        ([FIXED, "strategy=fsdp", "data.micro_batch_size=8"], (), (False, 6, None, 7, True)),
    ],
)
def test_the_arithmetic_on_three_gpus(overrides, kept, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    config = compose(["task=text_classification", "data.global_batch_size=32", *overrides])
    topology = Topology(size=3, local_size=3)
    assert resolve_arithmetic(config, topology, torch.device("cuda"), Kept(*kept)) == Arithmetic(*expected)


def test_the_task_the_checkpoint_and_the_run_directory_have_one_settled_config(lm, tmp_path):
    run = train(tmp_path, *lm, AUTO, "data.max_length=auto", "trainer.max_steps=2", probe("Configs")).ok()
    stored = run.checkpoint()["samestep"]["config"]
    assert stored == read_config(run.path / "config.yaml")[0]
    assert torch.load(run.path / "configs.pt") == [stored, stored]
    data = stored["data"]
    assert (data["micro_batch_tokens"], data["eval_batch_size"]) == (512, data["global_batch_size"])
    assert isinstance(data["max_length"], int) and stored["checkpoint"]["mode"] == "min"


def test_a_key_that_the_task_settles_with_its_model_cannot_change_on_a_resume(image, tmp_path):
    settings = [*image, "task._target_=odd_tasks.LateLength", "data.max_length=auto"]
    train(tmp_path, *settings, "trainer.max_steps=1", env={"LATE_LENGTH": "8"}).ok()
    again = train(tmp_path, *settings, "trainer.max_steps=2", env={"LATE_LENGTH": "9"})
    assert again.code == 1 and "cannot resume" in again.output and "data.max_length was 8 and is now 9" in again.output
