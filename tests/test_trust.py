"""A checkpoint is data: opening one runs no code that it names, and damage is found by whatever reads it."""

import json
import pickle
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import torch
from damage import damage
from launching import forked, train

import samestep
from samestep.errors import UserError

TASK = """
from pathlib import Path
from samestep.tasks import text_classification as base

Path(__file__).with_name("imported").touch()

class Between(base.TextClassification): ...
class Mine(Between): ...
"""


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), *text, "trainer.max_steps=1").ok()


@pytest.fixture(scope="module")
def sharded(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("sharded"), *text, "trainer.max_steps=1", "strategy=fsdp", layout=(2, 1)).ok()


@pytest.fixture
def edited(trained, tmp_path):
    """Writes the trained checkpoint to `name`, with other values in its `samestep` entry."""

    def write(changes, name="download/model.ckpt"):
        saved = trained.checkpoint()
        for key, value in changes.items():
            *parents, last = key.split("/")
            node = saved["samestep"]
            for parent in parents:
                node = node[parent]
            node[last] = value(node[last]) if callable(value) else value
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def predict(tables, tmp_path):
    def run(path, *more, cwd=tmp_path):
        files = [f"input={tables / 'val.csv'}", f"output={tmp_path / 'out.csv'}"]
        return forked("predict", f"ckpt_path={path}", *files, *more, path=tmp_path / "out", env={"WORK_IN": str(cwd)})

    return run


def with_json(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


@pytest.mark.parametrize(
    "changes",
    [
        {"config/task/_target_": "subprocess.Popen"},
        {"config/task/_target_": "this.s"},  # Importing it prints a poem.
        {"config/task/_target_": "samestep.__main__.main"},
        {"config/task/_target_": "samestep.callbacks.profile.Profile"},
        {"config/task/_target_": "torch.nn.Linear"},
        {"config/task/_target_": "this.s", "config/task._target_": "samestep.engine.task.Task"},
        {"config/model/parts": [{"_target_": "os.system", "command": "true"}]},
        {"config/model/parts": {"_target_": "torch.load"}},
        {"card/part": {"_target_": "timm.models.resnet.ResNet"}},
        {"config/model/lora_options": {"megatron_config": {"a": 1}, "megatron_core": "this"}},
        {"config/model/trust_remote_code": True},
        {"card/remote_code": True},
        {"card/files/config.json": with_json(attn_implementation="someone/kernel")},
        {"card/files/config.json": with_json(model_type="own", auto_map={"AutoConfig": "own.Config"})},
    ],
)
def test_named_code_is_refused_by_name(edited, changes):
    with pytest.raises(UserError, match="trust_checkpoint=true"):
        samestep.load(edited(changes | {"config/trust_checkpoint": True}))  # The file cannot vouch for itself.
    assert "this" not in sys.modules


def test_every_command_refuses_a_callable_and_a_pickled_object(edited, predict, text, tmp_path):
    named = edited({"config/task/_target_": "builtins.print"})
    for run in (predict(named), forked("eval", f"ckpt_path={named}"), forked("export", f"ckpt_path={named}")):
        assert run.code == 2 and "builtins.print" in run.last_line and "trust_checkpoint" in run.last_line, run.output
    pickled = edited({"card/extra": Touch(tmp_path / "ran")})
    starts = [train(tmp_path / key, *text, f"{key}={pickled}") for key in ("ckpt_path", "init_from")]
    assert all(run.code and "trust_checkpoint" in run.last_line for run in (predict(pickled), *starts))
    assert not (tmp_path / "ran").exists()
    predict(pickled, "trust_checkpoint=true").ok()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("checkpoint", "module", "cwd"),
    [
        ("download/model.ckpt", "download/code.py", "."),
        ("download/model.ckpt", "download/folder/mine.py", "download"),
        ("download/checkpoints/best.ckpt", "download/mine.py", "download"),
    ],
)
def test_nothing_is_imported_from_a_folder_that_came_with_it(edited, predict, checkpoint, module, cwd, tmp_path):
    dotted = ".".join(Path(module).relative_to(cwd).with_suffix("").parts)
    path = edited({"config/task/_target_": f"{dotted}.Mine"}, checkpoint)
    (module := tmp_path / module).parent.mkdir(exist_ok=True)
    module.write_text(TASK)
    assert "trust_checkpoint" in predict(path, cwd=tmp_path / cwd).last_line
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="came with the checkpoint"):
        patch.syspath_prepend(tmp_path / cwd)
        samestep.load(path)
    assert not module.with_name("imported").exists()
    predict(path, "trust_checkpoint=true", cwd=tmp_path / cwd).ok()
    assert module.with_name("imported").exists()


def test_a_task_of_your_own_loads_and_the_rest_of_your_project_stays_shut(edited, predict, tmp_path, monkeypatch):
    (package := tmp_path / "own_project").mkdir()
    (package / "__init__.py").write_text("from .tasks import Mine")
    (package / "tasks.py").write_text(TASK)
    (package / "script.py").write_text("from pathlib import Path\ndef build(): ...\nclass Tool: ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("Path", "build", "Tool"):
        with pytest.raises(UserError, match="is not a task"):
            samestep.load(edited({"config/task/_target_": f"own_project.script.{name}"}))
    assert not (package / "imported").exists()

    parts = [{"_target_": name} for name in ("torch.nn.GELU", "torchvision.transforms.v2.Resize")]
    path = edited(
        {"config/task/_target_": "own_project.Mine", "config/model/parts": parts}, "runs/a/checkpoints/best.ckpt"
    )
    predict("runs/a").ok()
    assert type(samestep.load(path).task).__name__ == "Mine"

    built = edited({"config/model/net": {"_target_": "own_project.script.build"}})
    with pytest.raises(UserError, match="trust_checkpoint"):
        samestep.load(built)
    assert samestep.load(built, trust=True).predict(["w1"])
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "mine.yaml").write_text("net: {_target_: own_project.script.build}")
    assert samestep.load(built).predict(["w1"])


def test_the_index_of_an_fsdp_checkpoint_is_data_too(sharded, predict, text, tmp_path):
    path = shutil.copytree(sharded.path / "checkpoints" / "last.ckpt", tmp_path / "model.ckpt")
    index = pickle.loads((path / ".metadata").read_bytes())
    index.planner_data = Touch(tmp_path / "ran")
    (path / ".metadata").write_bytes(pickle.dumps(index))
    assert "is damaged" in predict(path, "trust_checkpoint=true").last_line
    meta = torch.load(path / "meta.pt")  # Whoever writes such an index can write its checksum too.
    meta["shard_checksums"][".metadata"] = zlib.crc32((path / ".metadata").read_bytes())
    torch.save(meta, path / "meta.pt")
    resumed = train(tmp_path / "run", *text, f"ckpt_path={path}", "strategy=fsdp", layout=(2, 1))
    assert all(".metadata names builtins.exec" in run.last_line for run in (predict(path), resumed))
    assert "trust_checkpoint" in resumed.last_line and not (tmp_path / "ran").exists()
    predict(path, "trust_checkpoint=true").ok()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["trained", "sharded"])
def test_every_command_finds_damage(kind, request, predict, text, tmp_path):
    run = shutil.copytree(request.getfixturevalue(kind).path, tmp_path / "run")
    damage(best := run / "checkpoints" / "best.ckpt")
    runs = [
        predict(run),
        forked("eval", f"ckpt_path={run}"),
        forked("export", f"ckpt_path={run}", f"output={tmp_path / 'model'}"),
        train(tmp_path / "new", *text, f"init_from={run}"),
        train(tmp_path / "continued", *text, f"ckpt_path={best}"),
    ]
    assert [bool(run.code) and f"{best} is damaged" in run.last_line for run in runs] == [True] * 5
    with pytest.raises(UserError, match="is damaged"):
        samestep.load(run)
    assert not (tmp_path / "out.csv").exists() and not (tmp_path / "model").exists()


@pytest.mark.parametrize("name", ["meta.pt", ".metadata", "__1_0.distcp"])
def test_any_file_of_an_fsdp_checkpoint_that_is_changed_or_lost_is_damage(sharded, name, tmp_path):
    file = shutil.copytree(sharded.path, tmp_path / "run") / "checkpoints" / "best.ckpt" / name
    content = bytearray(file.read_bytes())
    content[300] ^= 1
    for harm in (lambda: file.write_bytes(content), file.unlink):
        harm()
        with pytest.raises(UserError, match=r"best\.ckpt.* is damaged"):
            samestep.load(tmp_path / "run")
