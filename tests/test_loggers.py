"""A resumed run continues its record in MLflow and W&B, and a logger that cannot write says so."""

import json
import os

import pytest
from launching import assert_same_run, train
from probes import probe

KILL = {"FAULT": json.dumps({"action": "SIGKILL", "step": 5})}  # two steps after the checkpoint


@pytest.mark.slow
def test_mlflow_keeps_one_run_with_each_point_once(text, tmp_path):
    from mlflow import MlflowClient

    store = f"sqlite:///{tmp_path}/mlflow.db"
    job = [*text, "logger=mlflow", f"logger.tracking_uri={store}", "scheduler=constant", probe("Planned")]
    assert train(tmp_path / "run", *job, layout=(1, 2), env=KILL).code < 0
    train(tmp_path / "run", *job, layout=(1, 2)).ok()
    run = train(tmp_path / "run", *job, "trainer.max_epochs=3", layout=(2, 1)).ok()
    client = MlflowClient(store)
    (kept,) = client.search_runs([client.get_experiment_by_name("samestep").experiment_id])
    for name, count in (("train/loss", 9), ("val/loss", 3)):
        points = sorted((point.step, point.value) for point in client.get_metric_history(kept.info.run_id, name))
        assert points == run.series(name) and len(points) == count
    assert (kept.data.params["trainer.max_epochs"], kept.data.tags["trainer.max_epochs after step 6"]) == ("2", "3")
    assert kept.info.status == "FINISHED"


def records(path):
    """Of an offline run's file, which is a log of protobuf messages in LevelDB's framing after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:  # the padding at a block's end
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        message, at = message + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole message, or the last part of one
            yield Record.FromString(message)
            message = b""


def test_wandb_offline_has_every_step_once_under_one_id(text, tmp_path):
    job = [*text, "logger=wandb", "logger.offline=true", "scheduler=constant", probe("Planned")]
    env = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for stop, step in (("SIGTERM", 0), ("SIGKILL", 5)):
        assert train(tmp_path / "run", *job, env=env | {"FAULT": json.dumps({"action": stop, "step": step})}).code
    run = train(tmp_path / "run", *job, "trainer.max_epochs=3", env=env).ok()
    assert_same_run(run, train(tmp_path / "reference", *text, "scheduler=constant", "trainer.max_epochs=3").ok())
    parts = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(list(run.path.glob("wandb/killed/*/*.wandb"))) == 1
    assert len(parts) == 2 and len({part.name for part in parts}) == 1
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for part in parts
        for record in records(part)
    ]
    for name in ("train/loss", "val/loss"):
        assert [(row["trainer/global_step"], row[name]) for row in rows if name in row] == run.series(name)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")  # noqa: PTH110
def test_a_full_disk_under_tensorboard_is_named_with_the_path(text, tmp_path):
    run = train(tmp_path, *text, "logger=tensorboard", "trainer.max_steps=99", probe("FullDisk", under="tensorboard"))
    assert run.code == 1 and f"cannot write {tmp_path / 'tensorboard'}" in run.last_line, run.output
    assert "No space left on device" in run.last_line and "Traceback" not in run.output
