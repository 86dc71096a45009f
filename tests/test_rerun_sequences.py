"""A run's whole life at random: it is stopped, given other settings and data, damaged, and run again.

Each start must go on, or refuse by name and lose nothing. In the end the run must equal one that was never stopped,
and whose settings a callback switched at the same steps.
"""

import json
import random
import re
import zipfile

import pytest
from conftest import random_rows, write_table
from damage import damage
from launching import distance, train
from probes import probe

from samestep.processes import INTERRUPTED

FIRST = {
    "optimizer.lr": 3e-3,
    "trainer.gradient_clip_val": None,
    "trainer.max_epochs": 3,
    "checkpoint.monitor": "val/loss",
    "checkpoint.every_n_steps": 1,
    "data.num_workers": 0,
    "seed": 0,
    "resume.allow": "[]",
    "train": 0,  # the seeds of the two tables
    "val": 1,
}
CHANGES = [
    *({"data.num_workers": 1}, {"checkpoint.every_n_steps": 2}, {"trainer.max_epochs": 4}, {"trainer.max_epochs": 5}),
    *({"trainer.gradient_clip_val": 0.05}, {"checkpoint.monitor": "val/auroc"}, {"val": 2}),
    *({"optimizer.lr": 2e-2, "resume.allow": "[optimizer.lr]"}, {"optimizer.lr": 1e-4}, {"seed": 1}, {"train": 3}),
]
WORDS = {"train": "the training data changed", "val": "the validation data changed"}
HARMLESS = ("data.num_workers", "checkpoint.every_n_steps", "resume.allow")


class Life:
    def __init__(self, text, folder, rng):
        self.text, self.folder, self.rng, self.path = text, folder, rng, folder / "run"
        self.settings, self.accepted = dict(FIRST), dict(FIRST)
        self.by_step = []  # the settings under which each step of the surviving run was taken
        self.judged_from = set()  # the steps at which the console said that the best is judged anew
        self.backups = {}

    def train(self, path, *more, env=None):
        for split, count in (("train", 29), ("val", 11)):
            write_table(self.folder / "data" / f"{split}.csv", random_rows(count, self.settings[split]))
        keys = {key: "null" if value is None else value for key, value in self.settings.items() if key not in WORDS}
        fixed = [f"data.root={self.folder / 'data'}", "scheduler=constant", probe("Planned")]
        return train(path, *self.text, *fixed, *(f"{key}={value}" for key, value in keys.items()), *more, env=env)

    def whole(self):
        def is_whole(path):
            return zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip() is None

        return [path for path in sorted(self.path.glob("checkpoints/[lpb]*.ckpt")) if is_whole(path)]

    def change(self):
        change = self.rng.choice(CHANGES)
        if change.get("trainer.max_epochs", 9) >= self.settings["trainer.max_epochs"]:
            self.settings |= change

    def damage(self):
        if not (whole := self.whole()):
            return
        target = self.rng.choice([*whole, *whole, self.path / "result.json"])
        if target.suffix == ".ckpt":
            self.backups |= {path: target.read_bytes() for path in whole if path.samefile(target)}
            damage(target, self.rng.choice(["zero", "flip", "truncate"]))
        elif target.exists():
            target.write_bytes(target.read_bytes()[:20])

    def start(self, stop=None):
        """Returns whether the run is finished."""
        more, env = [], {}
        if stop == "time":
            more = ["trainer.max_time=00:00:00:00"]
        elif stop:
            step = self.rng.randrange(3 * self.settings["trainer.max_epochs"])
            at = self.rng.choice(["start", "backward", "save"] if step % 3 else ["start", "validation", "save"])
            action = "kill_in_save" if at == "save" and stop == "SIGKILL" else stop
            env = {"FAULT": json.dumps({"action": action, "step": step, "at": at})}
        result = self.path / "result.json"
        before, whole = result.exists() and result.read_bytes(), {path.read_bytes() for path in self.whole()}
        run = self.train(self.path, *more, env=env)
        print(f"--- {stop} {env} {self.settings}\n{run.output}")

        if run.code in (1, 2) and "planted" not in run.last_line:
            assert not before or b"}" not in before or result.read_bytes() == before
            assert whole <= {path.read_bytes() for path in self.whole()}
            self.undo(run.last_line)
            return False
        assert run.code in (0, INTERRUPTED) or stop
        if "has already finished" not in run.output:
            found = re.search(r"resumed at step (\d+)", run.output)
            step = int(found[1]) if found else 0
            assert found or not whole
            if step:  # What defines the run got through only if it was allowed.
                free = {"optimizer.lr"} if "optimizer.lr" in self.settings["resume.allow"] else set()
                defining = {"seed", "train", "optimizer.lr"} - free
                assert all(self.settings[key] == self.by_step[step - 1][key] for key in defining)
            self.by_step[step:] = [dict(self.settings)] * (3 * self.settings["trainer.max_epochs"] - step)
            if "judged anew" in run.output:
                self.judged_from.add(step)
            self.accepted = dict(self.settings)
        return run.code == 0

    def undo(self, refusal):
        """Do as the refusal says, which is possible only if it names the cause."""
        if "damaged" in refusal:
            named = [path for path in self.backups if str(path) in refusal.partition(" damaged")[0]]
            assert named, refusal
            for path in named:
                path.write_bytes(self.backups.pop(path))
            return
        earlier = [self.accepted, *reversed(self.by_step)]
        named = [key for key in FIRST if key not in HARMLESS and WORDS.get(key, f"{key} was") in refusal]
        assert named, refusal
        for key in named:
            self.settings[key] = next(each[key] for each in earlier if each[key] != self.settings[key])

    def assert_equals_the_unbroken_run(self):
        steps = [[each["optimizer.lr"], each["trainer.gradient_clip_val"]] for each in self.by_step]
        unbroken = self.train(self.folder / "unbroken", probe("Switch"), env={"SWITCH": json.dumps(steps)}).ok()
        run = type(unbroken)(0, "", self.path)
        assert distance(run.weights, unbroken.weights) == 0 and run.series() == unbroken.series()
        scores = [key for key in unbroken.result if key.startswith("val/") or key in ("status", "step")]
        assert [run.result[key] for key in scores] == [unbroken.result[key] for key in scores]

        judged = [(each["checkpoint.monitor"], each["val"]) for each in self.by_step]
        since = max(step for step in range(len(judged)) if step == 0 or judged[step] != judged[step - 1])
        monitor = self.settings["checkpoint.monitor"]
        best = min if monitor == "val/loss" else max
        possible = set()  # The step of a resume counts if its validation was still to come.
        for first in (step + more for step in {since, *self.judged_from} if step >= since for more in (0, 1)):
            candidates = [point for point in unbroken.series(monitor) if point[0] >= first]
            possible.add(best(candidates or unbroken.series(monitor)[-1:], key=lambda point: point[1])[0])
        assert run.checkpoint("best")["global_step"] in possible


# Seeds 69, 81 and 89 damage the last checkpoint of a finished run, whose result must then not hide the loss.
@pytest.mark.parametrize("seed", [69, 81, 89, *range(12)])
@pytest.mark.slow
def test_any_sequence_ends_as_the_unbroken_run_or_in_a_refusal(text, seed, tmp_path):
    rng = random.Random(seed)
    life = Life(text, tmp_path, rng)
    for _ in range(6):
        life.start(rng.choice(["SIGKILL", "SIGKILL", "SIGTERM", "raise", "time", None]))
        for event in rng.choice([[life.change], [life.damage], [life.change, life.damage], []]):
            event()
    assert any(life.start() for _ in range(6))  # Each refusal is answered by undoing what it names.
    life.assert_equals_the_unbroken_run()
