"""No behaviour depends on the text of a user's source: not on a comment, a string, or a key that is only printed."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import write_table
from launching import ROOT, forked

from samestep.config import project
from samestep.config.schema import Config
from samestep.config.trust import check_named_code
from samestep.engine.predicting import check_predict_keys
from samestep.errors import Untrusted, UserError
from samestep.run.predictions import carried_names
from samestep.tasks.text_classification import TextClassification

TALKATIVE = '''
from samestep.tasks.text_classification import TextClassification

UNUSED = ["gain", "augment", "max_lenght"]


class Talkative(TextClassification):
    """It has nothing to do with config.task.gain."""

    def read(self, split):
        print(f"fold {self.config.data.fold} of {self.config.data.folds}, by {self.config.data.group_column}")
        return super().read(split)

    def measure(self, batch):
        if not self.training:
            assert getattr(self.config.task, "mar" + "gin") and self.config.get("DECODING".lower()).beams
        return super().measure(batch)
'''


class Commented(TextClassification):
    """Under self.config.predict, it knows neither "top_k" nor "columns"."""

    predict_keys = ()

    def measure(self, batch):  # self.config.task.problem is not for this task
        return super().measure(batch)


class Binary(Commented):
    problems = ("binary",)


@pytest.fixture(scope="module")
def talkative(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("talkative")
    (folder / "talkative.py").write_text(TALKATIVE)
    job = [*text, "task._target_=talkative.Talkative", "logger=none", "data.folds=3", "data.fold=1"]
    keys = ["+task.gain=2", "data.augment=strong", "+data.max_lenght=9", "+task.margin=1", "+decoding.beams=2"]
    keys += ["data.max_length=20", "data.separator=,"]
    return forked("train", *job, *keys, path=folder / "run", env={"WORK_IN": str(folder)}).ok()


def test_printing_the_fold_leaves_cross_validation_on(talkative):
    assert "fold 1 of 3, by None" in talkative.output
    assert "19 train, 10 val" in talkative.output  # of the 29 rows of train.csv. val.csv has 11.
    assert len((talkative.path / "val_predictions.jsonl").read_text().splitlines()) == 10


def test_a_key_is_unread_if_it_is_only_mentioned_and_read_if_it_is_never_spelt(talkative):
    warnings = [line for line in talkative.result["warnings"] if "nothing reads" in line]
    named = [line.partition("nothing reads ")[2].split()[0].rstrip(".:") for line in warnings]
    assert sorted(named) == ["data.augment", "data.max_lenght", "task.gain"]
    assert talkative.output.count("warning: nothing reads data.max_lenght. The nearest key is data.max_length.") == 1


def test_a_comment_does_not_make_a_key_the_tasks_own():
    with pytest.raises(UserError, match=r"Commented does not take task\.problem=regression"):
        Commented(Config({"task": {"problem": "regression"}}))
    with pytest.raises(UserError, match=r"does not take predict\.top_k"):
        check_predict_keys(Commented(Config({})), {"top_k": 3})
    assert carried_names(Config({"predict": {"columns": ["id"]}}).predict) == ["id"]


def test_a_task_declares_a_problem_of_its_own():
    assert Binary(Config({"task": {"problem": "binary"}})).other_problem is None


@pytest.mark.parametrize("mention", ["# _target_: os.system", f"note: {json.dumps('_target_: os.system')}"])
def test_a_comment_or_a_text_earns_no_trust(mention, tmp_path, monkeypatch):
    folder, path = tmp_path / "project", Path(tmp_path, "downloaded/model.ckpt")
    (folder / "conf").mkdir(parents=True)
    (folder / "conf/mine.yaml").write_text(f"{mention}\nmodel: {{_target_: os.getcwd}}\n")
    (folder / "chatty.py").write_text('"""class Net(torch.nn.Module): ..."""\n# def __call__(self):\nclass Net: ...\n')
    monkeypatch.setattr(project, "folders", [folder / "conf"])
    monkeypatch.syspath_prepend(folder)
    check_named_code(path, {"model._target_": "os.getcwd"}, {})
    for target in ("os.system", "chatty.Net"):
        with pytest.raises(Untrusted, match="which is no module"):
            check_named_code(path, {"model._target_": target}, {})


def test_what_the_public_table_reads_for_a_task_counts_as_read(tmp_path):
    write_table(tmp_path / "data/train.csv", [(n, n % 3, 2 * n) for n in range(20)], ("a", "b", "label"))
    keys = [f"data.root={tmp_path / 'data'}", "data.separator=,", "data.quoted=true", "data.max_length=9"]
    (tmp_path / "conf/task").mkdir(parents=True)
    shutil.copy(ROOT / "docs/example/regression.yaml", tmp_path / "conf/task")
    shutil.copy(ROOT / "docs/example/regression.py", tmp_path)
    job = ["task=regression", "task._target_=regression.Regression", "task.columns=[a,b,label]", "trainer.max_steps=1"]
    run = forked("train", *job, *keys, path=tmp_path / "run", env={"WORK_IN": str(tmp_path)}).ok()
    unread = [line for line in run.result["warnings"] if "nothing reads" in line]
    assert len(unread) == 1 and "data.max_length: regression.Regression does not use it" in unread[0]
